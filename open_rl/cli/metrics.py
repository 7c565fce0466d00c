"""`open-rl metrics` computes the metrics of a run again from its saved rollouts."""

import json
from argparse import Namespace
from collections import defaultdict

from open_rl.config.file import load_config
from open_rl.errors import RunDirError
from open_rl.rollout.metrics import eval_metrics, step_metrics
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import has_field, load_groups, saved_evaluations, saved_steps


def run(args: Namespace) -> None:
    run_dir = RunDir(args.run_dir)
    run_dir.require_known_format()
    pass_reward = load_config(run_dir.config).eval.pass_reward
    lines: dict[int, dict[str, float]] = defaultdict(dict)
    for step, file in saved_steps(run_dir.rollouts).items():
        lines[step] |= step_metrics(list(load_groups(file).values()), step)
        # Rollouts that an older version saved lack this field, and 0 would be misleading.
        if not has_field(file, "wrong"):
            del lines[step]["reward/wrong"]
    for name, files in saved_evaluations(run_dir.rollouts).items():
        for step, file in files.items():
            groups = list(load_groups(file).values())
            lines[step] |= eval_metrics(groups, pass_reward, f"eval/{name}/")
    if not lines:
        raise RunDirError(f"{run_dir.rollouts} holds no rollouts")
    for step, metrics in sorted(lines.items()):
        print(json.dumps({"step": step} | dict(sorted(metrics.items()))))
