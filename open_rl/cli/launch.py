"""`open-rl launch`."""

from argparse import Namespace

from open_rl.cluster.launch import beaker, slurm
from open_rl.run.train import open_run


def run(args: Namespace) -> None:
    config, run_dir = open_run(args.config, args.overrides)
    run_dir.require_fit_for(config)
    launch = slurm.launch if args.scheduler == "slurm" else beaker.launch
    launch(config, run_dir, dry_run=args.dry_run)
