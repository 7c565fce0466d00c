"""Compares objectives when every sample is exactly `--lag` steps old.

In an ordinary run, timing decides the staleness, which on a CPU stays well below its bound. Here
the sampler runs in step with the trainer, but is given the weights of `--lag` steps before.
"""

import argparse
import gc
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from olmo_core.train import Duration, TrainerConfig

import open_rl
from benchmarks.result import print_result
from open_rl.doctor.tiny_task import write_tiny_task
from open_rl.model.weights import hf_buckets
from open_rl.rollout.publisher import Weights
from open_rl.samplers.transfer.base import WeightBucket
from open_rl.storage.metrics_log import read_metrics
from open_rl.training.callbacks.weight_sync import WeightSyncCallback


@dataclass
class LaggingSync(WeightSyncCallback):
    """Publishes old weights, except after the last step, so that the evaluation sees the newest."""

    lag: int = 0
    _versions: deque[list[WeightBucket]] = field(default_factory=deque)

    def _publish(self) -> None:
        module: Any = self.trainer.train_module
        buckets = hf_buckets(module.model, module.compute_dtype, module.sizing.bucket_bytes)
        self._versions.append([{name: w.clone() for name, w in b.items()} for b in buckets])
        if len(self._versions) > self.lag + 1:
            self._versions.popleft()
        weights = self._versions[-1 if self.step == self.trainer.max_steps else 0]
        self.rollouts.publisher.publish(Weights(lambda: iter(weights), self.step))


def _run(file: str, overrides: list[str], lag: int, folder: Path) -> dict[str, float]:
    config = open_rl.load_config(file, [*overrides, "rollout.max_staleness=0"])
    plan = open_rl.make_plan(config)
    sizing = open_rl.size_run(plan)
    with open_rl.Rollouts(plan, sizing, folder / "logs") as rollouts:
        TrainerConfig(
            save_folder=str(folder),
            device=sizing.trainer.device,
            max_duration=Duration.steps(config.steps),
            no_checkpoints=True,
            callbacks={
                "weights": LaggingSync(rollouts, lag),
                "eval": open_rl.EvalCallback(rollouts),
                "metrics": open_rl.MetricsFileCallback(folder / "metrics.jsonl"),
            },
        ).build(
            open_rl.GRPOTrainModule(config, plan.model, sizing.trainer),
            open_rl.RolloutDataLoader(rollouts, folder),
        ).fit()
    steps: Any = read_metrics(folder / "metrics.jsonl")[0]
    reward = f"eval/{config.data.eval[0].label}/reward"
    stale = [steps[step] for step in range(lag + 1, config.steps + 1)]
    return {
        "first_reward": steps[0][reward],
        "last_reward": steps[config.steps][reward],
        "clipped": fmean(step["loss/clip_fraction"] for step in stale),
        "capped": fmean(step["loss/capped_fraction"] for step in stale),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", nargs="?", default="configs/quickstart.yaml")
    add("--tiny", action="store_true", help="in place of a config, the task of `open-rl doctor`")
    add("--lag", type=int, default=4)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--set", action="append", default=[], metavar="key=value")
    args = parser.parse_args()
    for seed in args.seeds:
        for ratio_to in ("trainer", "sampler"):
            overrides = [*args.set, f"seed={seed}", f"objective.ratio_to={ratio_to}"]
            with tempfile.TemporaryDirectory() as folder:
                file = write_tiny_task(Path(folder)) if args.tiny else args.config
                result = _run(str(file), overrides, args.lag, Path(folder))
            gc.collect()  # The Trainer and its callbacks hold each other, and the weights.
            print_result({"seed": seed, "ratio_to": ratio_to} | result, torch.cuda.is_available())


if __name__ == "__main__":
    main()
