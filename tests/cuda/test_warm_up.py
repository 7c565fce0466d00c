"""Once the train module has warmed up, no pack makes it compile or wait for the GPU."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import null_gpu
import tiny
from open_rl import Episode, GRPOTrainModule, ModelSource
from open_rl.packing.batches import rank_batches
from open_rl.training.sizing import TrainerSizing

# Inductor chooses some kernels by size, so packs span the lengths of a real run's.
PACK_LENGTH = 16384
PROMPT_LENGTH = 30
# Each entry gives the lengths of the replies in one step's group.
STEPS = [
    [1],
    [2],
    [tiny.VOCAB],
    [5, 90, 33, 7],
    [300],
    [400, 500],
    [1000, 3, 1000],
    [4000],
    [9000],
    [PACK_LENGTH - PROMPT_LENGTH],
    [16000, 15000, 12000, 9000, 8000, 200],
]


class Step(NamedTuple):
    pack_lengths: list[int]
    compilations: tuple[int, int]
    host_syncs: int


def compilations():
    """Count Dynamo's graphs and Inductor's, which compiles a backward pass at its first use."""
    inductor = counters["inductor"]
    compiled_or_loaded = sum(inductor[f"fxgraph_cache_{end}"] for end in ("hit", "miss", "bypass"))
    return counters["stats"]["unique_graphs"], compiled_or_loaded


def train_on_many_lengths(folder, sections):
    sizing = TrainerSizing(
        "cuda", "bfloat16", compile=True, recomputed_layers=1, pack_length=PACK_LENGTH
    )
    module = GRPOTrainModule(tiny.config(folder, **sections), ModelSource.open(str(folder)), sizing)
    module.warm_up()
    warm_up, steps, rng = compilations(), [], np.random.default_rng(0)
    torch.cuda.set_sync_debug_mode("warn")
    for replies in STEPS:
        prompt = rng.integers(tiny.VOCAB, size=PROMPT_LENGTH)
        episodes = [Episode(prompt, rng.integers(tiny.VOCAB, size=n), [-4] * n) for n in replies]
        (batch,) = rank_batches(episodes, rng.normal(size=len(episodes)), PACK_LENGTH, pad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module.accumulate_gradients(batch)
        module.apply_gradients(lr=1e-3)
        module.zero_grads()
        syncs = sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)
        steps.append(Step([len(pack.input_ids) for pack in batch["packs"]], compilations(), syncs))
    return warm_up, steps, list(counters["graph_break"])


@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        pytest.param("olmo3", {"objective": {"kl_coef": 0.1}}, id="full with KL"),
        pytest.param("qwen3", {"lora": {}, "objective": {"entropy_coef": 0.1}}, id="LoRA"),
    ],
)
def test_no_pack_compiles_or_waits_after_the_warm_up(kind, sections, tiny_model):
    env = null_gpu.environment("h100")
    warm_up, steps, breaks = null_gpu.call(env, train_on_many_lengths, tiny_model(kind), sections)
    assert len({length for step in steps for length in step.pack_lengths}) >= 10
    assert len(steps[0].pack_lengths) == 1 and len(steps[-1].pack_lengths) >= 4
    assert min(warm_up) > 0 and breaks == []
    assert [step for step in steps if step.compilations != warm_up] == []
    # A step reads its losses and its parity gaps once each, however many packs it has.
    assert [step.host_syncs for step in steps] == [2] * len(STEPS)
