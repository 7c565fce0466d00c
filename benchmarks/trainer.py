"""Times the train module alone, on random episodes of a workload, with no sampler."""

import argparse
import resource
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.utils import counters

from benchmarks.result import print_result
from benchmarks.stand_in import SHAPES, build_stand_in
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, Workload
from open_rl import GRPOTrainModule, ModelSource, PackedBatch, load_config, rank_batches
from open_rl.cluster.memory import GIB
from open_rl.model.onednn import product
from open_rl.run.sizing.fit import size_for
from open_rl.run.sizing.memory import Gpu, moment_bytes, parameter_count
from open_rl.run.spec import RunSpec, make_spec
from open_rl.types import Task

_H100_FLOPS = 989e12  # Dense bfloat16.


def model_flops(source: ModelSource, pack: PackedBatch) -> float:
    """Of one forward and one backward pass. Padding and recomputation do not count."""
    config, real = source.config, pack.attention_masks > 0
    table = config.vocab_size * config.hidden_size
    blocks = parameter_count(source) - table * (2 - config.tie_word_embeddings)
    per_key = 2 * config.num_hidden_layers * config.num_attention_heads * source.head_dim
    keys = (pack.position_ids[real] + 1).sum()
    return 6.0 * (blocks * real.sum() + table * len(pack.targets) + per_key * keys)


def _cpu_flops() -> float:
    square = torch.randn(2048, 2048)
    product(square, square)
    start = time.perf_counter()
    product(square, square)
    return 2 * len(square) ** 3 / (time.perf_counter() - start)


def plan_for(load: Workload, model: str, scratch: Path, overrides: list[str]) -> RunSpec:
    keys = ("prompts_per_step", "samples_per_prompt", "max_tokens")
    file = scratch / "run.yaml"
    file.write_text("{model: stand-in, data: {train: none.jsonl}}")
    config = load_config(file, [*(f"rollout.{k}={getattr(load, k)}" for k in keys), *overrides])
    task = Task("", "", {}, np.zeros(load.prompt_tokens))
    teacher = config.teacher and ModelSource.open(config.teacher.model)
    return make_spec(config, ModelSource.open(model), [task], {}, teacher)


def time_step(module: GRPOTrainModule, load: Workload, rng: np.random.Generator) -> np.ndarray:
    source, sizing = module.model.source, module.sizing
    episodes = load.episodes(rng, source.config.vocab_size)
    advantages = rng.normal(size=len(episodes)).tolist()
    layout = {"pad": sizing.compile, "minibatches": module.config.objective.minibatches}
    (batch,) = rank_batches(episodes, advantages, sizing.pack_length, **layout)
    start = time.perf_counter()
    tokens = module.accumulate_gradients(batch)["tokens/trained"]  # It waits for the device.
    passed = time.perf_counter()
    module.apply_gradients(LEARNING_RATE)
    module.zero_grads()
    if sizing.device == "cuda":
        torch.cuda.synchronize()
    seconds = (passed - start, time.perf_counter() - passed)
    print(f"{tokens:,} tokens in {seconds[0]:.2f} + {seconds[1]:.2f} s", file=sys.stderr)
    masks = np.concatenate([pack.attention_masks for pack in batch["packs"]])
    flops = sum(model_flops(source, pack) for pack in batch["packs"])
    return np.array([tokens, flops, np.count_nonzero(masks), len(masks), *seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--shape", choices=SHAPES, default="0.6B")
    parser.add_argument("--steps", type=int, default=3, help="to time, after one more")
    parser.add_argument("--set", action="append", default=[], metavar="key=value")
    parser.add_argument("--profile", action="store_true", help="also lists a step's dearest ops")
    args, gpu, rng = parser.parse_args(), torch.cuda.is_available(), np.random.default_rng(0)
    load = WORKLOADS[args.workload] if gpu else WORKLOADS[args.workload].miniature()
    with tempfile.TemporaryDirectory() as scratch:
        model = build_stand_in(Path(scratch), args.shape, load.mean_reply, not gpu)
        plan = plan_for(load, str(model), Path(scratch), args.set)
        device = Gpu.first() if gpu else None
        sizing = size_for(plan, 1, device, 2 * gpu).trainer  # As if the actor had another GPU.
        module = GRPOTrainModule(plan.config, plan.model, sizing)
    start = time.perf_counter()
    module.warm_up()
    warm_up, graphs = time.perf_counter() - start, counters["stats"]["unique_graphs"]
    _, *steps = (time_step(module, load, rng) for _ in range(args.steps + 1))
    tokens, flops, real, padded, passes, update = np.sum(steps, axis=0).tolist()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = torch.cuda.max_memory_allocated() if gpu else usage.ru_maxrss * 1024
    result = {
        "tokens_per_second": tokens / (passes + update),
        "without_optimizer": tokens / passes,
        "mfu": flops / passes / (_H100_FLOPS if gpu else _cpu_flops()),
        "padding": 1 - real / padded,
        "peak_gib": peak / GIB,
        "moments_gib": 0 if sizing.offload_optimizer else moment_bytes(plan) / GIB,
        "compile_seconds": warm_up,
        "recompilations": counters["stats"]["unique_graphs"] - graphs,
    }
    if args.profile:
        with torch.profiler.profile() as profile:
            time_step(module, load, rng)
        order = f"self_{'device' if gpu else 'cpu'}_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=20), file=sys.stderr)
    about = {"workload": args.workload, "shape": args.shape, "miniature": not gpu}
    print_result(result | about | {"sizing": asdict(sizing)}, gpu)


if __name__ == "__main__":
    main()
