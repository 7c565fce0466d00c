"""Times a step of the train module under each objective and addition, beside the default."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.result import print_result
from benchmarks.trainer import plan_for, time_step
from benchmarks.workloads import WORKLOADS
from open_rl import GRPOTrainModule
from open_rl.cluster.memory import GIB
from open_rl.run.sizing.memory import state_bytes
from open_rl.run.sizing.trainer import size_trainer

VARIANTS = [
    "objective=dapo",
    "objective=cispo",
    "objective=sapo",
    "objective=gspo objective.minibatches=1",
    "objective=gspo",
    "objective.entropy_coef=0.01",
    "objective.kl_coef=0.04",
    "objective=distill teacher=MODEL",
    "lora.rank=32",
    "lora.rank=32 objective.kl_coef=0.04",
]


def measure(model: str, overrides: list[str], workload: str, steps: int) -> dict[str, float]:
    load, rng = WORKLOADS[workload], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        plan = plan_for(load, model, Path(scratch), overrides)
    module = GRPOTrainModule(plan.config, plan.model, size_trainer(plan))
    module.warm_up()
    timed = [time_step(module, load, rng)[-2:].sum() for _ in range(steps)]
    state = state_bytes(plan, module.sizing.precision) / GIB
    return {"seconds": float(min(timed)), "estimated_state_gib": state}


if __name__ == "__main__":
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", choices=WORKLOADS, default="reasoning" if gpu else "cpu")
    parser.add_argument("--steps", type=int, default=4, help="of which the fastest counts")
    args, results = parser.parse_args(), {}
    for variant in VARIANTS:
        torch.compiler.reset()
        overrides = variant.replace("MODEL", args.model).split()
        results[variant] = result = measure(args.model, overrides, args.workload, args.steps)
        result["ratio"] = result["seconds"] / results[VARIANTS[0]]["seconds"]
    print_result(results, gpu)
