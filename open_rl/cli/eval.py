"""`open-rl eval`."""

import json
import shutil
import sys
import tempfile
from argparse import Namespace

from open_rl.config.file import load_config
from open_rl.run.train import LISTED_ROWS
from open_rl.system.terminal import printable


def run(args: Namespace) -> None:
    config = load_config(args.config, args.overrides)

    from open_rl.run.plan import make_plan
    from open_rl.run.rollouts import Rollouts
    from open_rl.run.sizing.fit import size_run

    plan = make_plan(config, training=False)
    for skipped in plan.skipped:
        print(printable(skipped.describe(LISTED_ROWS)), file=sys.stderr)
    if config.sampler:
        logs = tempfile.mkdtemp(prefix="open-rl-eval-")
        with Rollouts(plan, size_run(plan), logs) as rollouts:
            metrics = rollouts.evaluate()
        shutil.rmtree(logs)  # After a failure the logs stay, and the error names them.
    else:
        from open_rl.run.supervised import held_out_losses
        from open_rl.training.module import GRPOTrainModule

        module = GRPOTrainModule(config, plan.model, size_run(plan).trainer, plan.teacher)
        metrics = held_out_losses(module, plan)
    print(json.dumps(metrics, indent=2))
