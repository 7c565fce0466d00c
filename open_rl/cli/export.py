"""`open-rl export` writes a checkpoint as a Hugging Face folder."""

from argparse import Namespace

from open_rl.config.file import load_config
from open_rl.errors import RunDirError
from open_rl.storage.run_dir import RunDir
from open_rl.system.terminal import say


def run(args: Namespace) -> None:
    run_dir = RunDir(args.run_dir)
    run_dir.require_known_format()
    saved, config = run_dir.saved_checkpoints(), load_config(run_dir.config)
    step = max(saved, default=None) if args.step is None else args.step
    if step not in saved:
        steps = ", ".join(map(str, saved))
        held = f"checkpoints of steps {steps} only" if saved else "no checkpoint"
        raise RunDirError(f"{run_dir.path} has {held}")
    if args.adapter and not config.lora:
        raise RunDirError(f"--adapter: the run in {run_dir.path} trained all weights, with no lora")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise RunDirError(f"{args.out} exists and is not an empty folder")

    # Importing torch takes seconds, so bad arguments are refused first.
    from open_rl.model.export import export_adapter, export_checkpoint

    export = export_adapter if args.adapter else export_checkpoint
    dtype = args.dtype or config.checkpoint.export_dtype
    export(saved[step], run_dir.description, args.out.resolve(), dtype)
    say(f"Wrote step {step} to {args.out}")
