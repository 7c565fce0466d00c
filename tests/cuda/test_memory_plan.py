"""The memory plan against the peak that torch's real allocator reserves, at real models' shapes."""

import gc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import null_gpu
import shapes
from open_rl import Episode, load_config
from open_rl.cluster.memory import GIB
from open_rl.doctor.largest_step import SimulatedRank, largest_episodes
from open_rl.run.sizing.fit import size_for
from open_rl.run.sizing.memory import Gpu, outside_allocator, trainer_bytes
from paths import ROOT

CONFIGS = ROOT / "configs"
LORA, LONG = {"lora": {}}, {"rollout": {"max_tokens": 8192}}


def recipe(name):
    """Return the sections of a config in configs/ that bear on memory."""
    sections = {"rollout", "objective", "trainer", "resources"}
    settings = load_config(CONFIGS / f"{name}.yaml").model_dump(
        include=sections, exclude_unset=True
    )
    return settings | {"longest": 2048}


# Each case is a card and a config's sections. The cases of one shape share a process.
CASES = {
    "qwen3-4b": [
        ("h100", LONG),
        ("4090", LORA),
        ("h100", recipe("qwen3_4b_dapo_math")),
        ("h100", recipe("qwen3_4b_python_agent")),
    ],
    "olmo3-7b": [("h100", LORA), ("h100", recipe("olmo3_7b_math_code"))],
    "qwen3-0.6b": [("h100", {}), ("4080", {}), ("h100", LORA)],
    "olmo2-1b": [("4090", {"rollout": recipe("gsm8k")["rollout"]}), ("h100", LORA)],
}


def varied_episodes(rng, tokens, max_tokens):
    episodes = []
    while sum(len(episode.sequences[0].reply_ids) for episode in episodes) < tokens:
        prompt = rng.integers(1000, size=200)
        for length in rng.geometric(3 / max_tokens, 4).clip(max=max_tokens):
            episodes.append(Episode(prompt, rng.integers(1000, size=length), np.zeros(length)))
    return episodes


def measure(shape, card, sections):
    """Plan for `card`, and run without the plan's cap, so that the allocator is left free."""
    plan, total = shapes.plan(shape, **sections), null_gpu.CARDS[card].memory_bytes
    gpu = Gpu(total - null_gpu.CONTEXT_BYTES, total, 500 * GIB)
    sizing = size_for(plan, None, gpu, plan.config.resources.gpus_per_node or 1)
    trainer, rng = sizing.trainer, np.random.default_rng(0)
    # Offloaded moments would really fill the host, with 30 GiB at 4B, if they were written.
    with patch.object(torch, "zeros_like", torch.empty_like):
        rank = SimulatedRank(plan, replace(sizing, trainer=replace(trainer, memory_limit=None)))
    graphs = counters["stats"]["unique_graphs"]
    for packs in (2.3, 0.02, 1.4, 0.6):
        rank.step(varied_episodes(rng, packs * trainer.pack_length, plan.config.rollout.max_tokens))
    rank.step(largest_episodes(plan, trainer.pack_length))
    return {
        "plan": sizing.describe(),
        "reserved": torch.cuda.max_memory_reserved() / GIB,
        "planned": trainer_bytes(plan, trainer) / GIB,
        "room": (trainer.memory_limit or gpu.free_bytes - outside_allocator(True)) / GIB,
        "recompiles": counters["stats"]["unique_graphs"] - graphs,
    }


def measure_cases(shape):
    results = []
    for card, sections in CASES[shape]:
        assert torch.cuda.memory_reserved() < GIB / 8, "the last case has left memory behind"
        results.append(measure(shape, card, sections))
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # One may lie in a large block, and so keep it.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("shape", CASES)
def test_the_allocator_stays_within_the_plan_and_the_plan_within_the_card(shape):
    results = null_gpu.call(null_gpu.environment("h100"), measure_cases, shape)
    print(*results, sep="\n")
    for result in results:
        # A plan that is far too large would shut out cards, or take room from the KV cache.
        assert 0.85 * result["planned"] < result["reserved"] <= result["planned"] <= result["room"]
        assert not result["recompiles"]
