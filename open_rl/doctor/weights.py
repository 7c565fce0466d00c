"""Checks that weights reach a real vLLM server, by comparing its logprobs with transformers'."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from open_rl.config.file import load_config
from open_rl.doctor.tiny_task import write_tiny_task
from open_rl.doctor.verdict import Skipped, require_within
from open_rl.model.hf_model import load_hf_model
from open_rl.rollout.publisher import Weights
from open_rl.run.plan import make_plan
from open_rl.run.rollouts import Rollouts
from open_rl.run.sizing.fit import size_run
from open_rl.samplers.transfer.base import WeightBucket
from open_rl.storage.saved_rollouts import load_groups, saved_steps
from open_rl.types import TokenSequence

# Both sides compute in float32, whose rounding gives gaps near 1e-5.
_LIMIT = 1e-3


def check_weights(folder: Path, gpus: int) -> str:
    """Send two sets of weights: by file with no GPU, by IPC with one, and by NCCL with two."""
    if not (gpus or find_spec("vllm")):
        raise Skipped("vLLM is not installed, and a CPU run does without it")
    settings = [
        "actor.backend=vllm",
        "trainer.precision=float32",
        "actor.vllm_args=[--enforce-eager]",
        f"resources.gpus_per_node={gpus}",
    ]
    plan = make_plan(load_config(write_tiny_task(folder), settings))
    model, sizing, gaps = load_hf_model(plan.model).requires_grad_(False), size_run(plan), {}

    def buckets() -> Iterator[WeightBucket]:
        weights = [(name, w.to(sizing.trainer.device)) for name, w in model.named_parameters()]
        yield from (dict(weights[:1]), dict(weights[1:]))

    with Rollouts(plan, sizing, folder, folder / "saved") as rollouts:
        for version, name in enumerate(("first weights", "after an update")):
            for weight in model.parameters():
                weight += 0.05 * torch.randn_like(weight)
            rollouts.publisher.publish(Weights(buckets, version))
            rollouts.evaluate()
            groups = load_groups(saved_steps(folder / "saved/eval/test")[version]).values()
            sequences = (episode.sequences[0] for group in groups for episode in group.episodes)
            gaps[name] = np.max([_gap(model, sequence) for sequence in sequences])
    return require_within(gaps, _LIMIT, "vLLM's worst logprob gap to transformers")


def _gap(model: Any, sequence: TokenSequence) -> float:
    """Return the largest difference between the sampler's logprobs and those of `model`."""
    ids, start = torch.from_numpy(sequence.token_ids).long(), len(sequence.prompt_ids)
    logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    chosen = logprobs.gather(1, ids[start:, None])[:, 0]
    return float(np.abs(chosen.numpy() - sequence.logprobs).max())
