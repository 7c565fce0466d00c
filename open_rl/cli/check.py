"""`open-rl check`."""

from argparse import Namespace

from open_rl.run.train import check_run, open_run
from open_rl.system.terminal import say


def run(args: Namespace) -> None:
    config, run_dir = open_run(args.config, args.overrides)
    plan = check_run(config, run_dir).plan

    from open_rl.cli.summary import describe_plan

    for line in describe_plan(plan):
        say(line)
    step = run_dir.newest_step()
    say(f"OK: would {f'resume from step {step}' if step else 'start a new run'} in {run_dir.path}")
