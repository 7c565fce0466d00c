"""The memory plan for a GPU, worked out without one."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import Qwen3Config

import tiny
from open_rl import ModelSource
from open_rl.cluster.memory import GIB
from open_rl.errors import ConfigError
from open_rl.run.sizing.fit import Gpu, require_host_memory, size_for
from open_rl.run.sizing.memory import outside_allocator, parameter_count, trainer_bytes
from open_rl.run.spec import make_spec
from open_rl.types import Task

SHAPES = {"0.6B": (1024, 3072, 28, 16), "1.7B": (2048, 6144, 28, 16), "4B": (2560, 9728, 36, 32)}
H100, RTX_4090 = Gpu(78 * GIB, 79 * GIB, 48 * GIB), Gpu(23 * GIB, 24 * GIB)


def plan_for(shape, max_tokens=4096, prompt=200, **sections):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = Qwen3Config(
        **dict(zip(names, SHAPES[shape], strict=True)),
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    settings = tiny.config(rollout={"max_tokens": max_tokens}, **sections)
    task = Task("", "", {}, np.zeros(prompt))
    return make_spec(settings, ModelSource(shape, None, config, None, (), None), [task])


@pytest.mark.parametrize(
    ("shape", "gpu", "ranks", "recomputes"),
    [
        ("0.6B", H100, 1, False),
        ("1.7B", H100, 1, True),
        ("0.6B", RTX_4090, 1, True),
        ("4B", H100, 4, True),
    ],
)
def test_trainer_and_actor_fit_together_with_no_tuning(shape, gpu, ranks, recomputes):
    plan = plan_for(shape)
    sizing = size_for(plan, ranks, gpu, ranks)
    trainer = sizing.trainer
    assert (sizing.backend, trainer.precision, trainer.compile) == ("vllm", "bfloat16", True)
    assert bool(trainer.recomputed_layers) == recomputes
    assert trainer.pack_length % 128 == 0 and trainer.pack_length >= 4296
    assert sizing.actor.kv_cache_tokens >= sizing.actor.max_sequence_length == 4296
    actor = sizing.actor.gpu_share * gpu.total_bytes
    assert actor == pytest.approx(sizing.actor.kv_cache_bytes + 2 * parameter_count(plan.model))
    assert trainer_bytes(plan, trainer) <= trainer.memory_limit < gpu.free_bytes - actor - GIB


def test_adapters_let_4b_keep_everything_on_one_h100_and_a_teacher_takes_room():
    plain, adapted = plan_for("4B", 8192), plan_for("4B", 8192, lora={})
    whole, light = (size_for(plan, None, H100, 1) for plan in (plain, adapted))
    assert whole.trainer.offload_optimizer and not light.trainer.offload_optimizer
    assert light.actor.kv_cache_tokens > whole.actor.kv_cache_tokens
    taught = replace(adapted, teacher=plain.model)
    extra = trainer_bytes(taught, light.trainer) - trainer_bytes(adapted, light.trainer)
    assert extra == pytest.approx(2 * parameter_count(plain.model), rel=0.02)


def test_padded_packs_are_no_longer_than_a_ranks_share_of_a_minibatch():
    plans = (plan_for("0.6B", 512, objective={"minibatches": count}) for count in (1, 4))
    whole, split = (size_for(plan, 4, H100, 8).trainer.pack_length for plan in plans)
    assert 128 * 512 / 16 < split < whole / 3


def test_4b_with_long_replies_fits_one_h100_once_its_moments_are_on_the_host():
    plan = plan_for("4B", 8192)
    sizing = size_for(plan, None, H100, 1)
    assert sizing.trainer.offload_optimizer and sizing.transfer == "ipc"
    assert sizing.actor.kv_cache_tokens > 16 * 8192  # A whole group at its longest.
    actor = sizing.actor.gpu_share * H100.total_bytes
    assert actor + trainer_bytes(plan, sizing.trainer) <= H100.free_bytes - 3 * GIB
    with pytest.raises(ConfigError, match="4B and its actor need"):
        size_for(plan, None, replace(H100, host_bytes=32 * GIB), 1)
    assert "36 layers recomputed; Adam's moments in the host's memory" in sizing.describe()
    tight = Gpu(47 * GIB, 48 * GIB, 99 * GIB)
    assert not size_for(plan_for("1.7B", 1024), None, tight, 1).trainer.offload_optimizer


def test_no_more_layers_are_recomputed_than_must_be():
    plan = plan_for("4B", 8192, trainer={"pack_length": 16384})
    trainer = size_for(plan, None, H100, 8).trainer
    fewer = replace(trainer, recomputed_layers=trainer.recomputed_layers - 1)
    assert 0 < trainer.recomputed_layers < 36
    room = 0.9 * H100.free_bytes - outside_allocator(uses_nccl=True)
    assert trainer_bytes(plan, trainer) <= room < trainer_bytes(plan, fewer)
    every = plan_for("0.6B", trainer={"activation_checkpointing": True})
    assert size_for(every, None, H100, 1).trainer.recomputed_layers == 28


def test_a_pack_has_room_to_share_a_very_long_prompt():
    plan = plan_for("0.6B", 1024, prompt=15000)
    assert size_for(plan, None, H100, 1).trainer.pack_length > 15000 + 16 * 1024


def test_a_cached_token_of_the_smallest_qwen3_takes_112_kib():
    sizing = size_for(plan_for("0.6B", actor={"kv_cache_gib": 7}), 1, H100, 1)
    assert sizing.actor.kv_cache_tokens == 7 * GIB // (112 * 1024)


def test_a_model_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(ConfigError, match=r"4B and its actor need about \d+ GiB.* has 23 GiB free"):
        size_for(plan_for("4B"), 1, RTX_4090, 1)


def test_without_a_gpu_nothing_needs_vllm():
    sizing = size_for(plan_for("0.6B", 16), 1, None, 0)
    assert (sizing.backend, sizing.trainer.precision, sizing.trainer.compile) == (
        "embedded",
        "float32",
        False,
    )
    assert sizing.trainer.pack_length == 2048


def test_a_model_too_large_for_the_hosts_memory_is_refused():
    adam, sgd = plan_for("1.7B"), plan_for("1.7B", optim={"name": "sgd"})
    require_host_memory(sgd, size_for(sgd, 1, None, 0), 24 * GIB)
    with pytest.raises(ConfigError, match="need over 32 GiB, and this machine has 24 GiB"):
        require_host_memory(adam, size_for(adam, 1, None, 0), 24 * GIB)


def test_actors_with_gpus_of_their_own_get_them_whole_and_weights_by_nccl():
    sizing = size_for(plan_for("4B", 8192), None, H100, 8)
    assert (len(sizing.placement.rank_nodes), len(sizing.placement.actors)) == (4, 4)
    assert sizing.transfer == "nccl" and 0.75 < sizing.actor.gpu_share < 0.9
    split = size_for(plan_for("4B", 8192, resources={"tensor_parallel": 2}), None, H100, 8)
    assert (
        2 * sizing.actor.kv_cache_tokens
        < split.actor.kv_cache_tokens
        < 2.3 * sizing.actor.kv_cache_tokens
    )
    assert size_for(plan_for("0.6B"), None, H100, 1).transfer == "ipc"


def test_a_trainer_too_large_for_half_of_the_gpus_takes_more():
    placement = size_for(plan_for("4B"), None, RTX_4090, 8).placement
    assert 4 < len(placement.rank_nodes) == 8 - len(placement.actors) < 8
    with pytest.raises(ConfigError, match="Use more GPUs"):
        size_for(plan_for("4B", resources={"ranks": 4}), None, RTX_4090, 8)


@pytest.mark.parametrize(("gpu", "shards"), [(H100, 8), (RTX_4090, 16)])
def test_each_node_holds_a_whole_copy_if_that_is_cheap(gpu, shards):
    plan = plan_for("4B", resources={"nodes": 4})
    assert size_for(plan, None, gpu, 8).trainer.shard_degree == shards
    with pytest.raises(ConfigError, match="3 does not divide the 16 ranks"):
        size_for(
            plan_for("4B", resources={"nodes": 4, "ranks": 16, "shard_degree": 3}), None, gpu, 8
        )
