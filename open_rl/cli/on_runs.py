"""The commands that take a run folder."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from open_rl.errors import ConfigError, RunDirError
from open_rl.system.terminal import say

if TYPE_CHECKING:
    from open_rl.storage.run_dir import RunDir

_REPLAY_MAY_CHANGE = ("objective", "teacher", "trainer", "optim.lr", "optim.max_grad_norm")


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    export, metrics, replay = (
        add("export", _export),
        add("metrics", _metrics),
        add("replay", _replay),
    )
    for command in (export, metrics, replay):
        command.add_argument("run_dir", metavar="RUN_DIR")
    export.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    export.add_argument("--step", type=int, help="default: the latest checkpoint")
    export.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as in the run")
    export.add_argument("--adapter", action="store_true", help="of a LoRA run: only a PEFT adapter")
    replay.add_argument("--step", type=int, required=True)
    replay.add_argument("--json", action="store_true", help="print the replayed metrics as JSON")
    replay.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="such as objective=cispo"
    )


def _open(args: argparse.Namespace) -> "RunDir":
    from open_rl.storage.run_dir import RunDir

    run_dir = RunDir(args.run_dir)
    run_dir.require_known_format()
    return run_dir


def _export(args: argparse.Namespace) -> None:
    """write a checkpoint as a Hugging Face folder"""
    from open_rl.config.file import load_config

    run_dir = _open(args)
    saved, config = run_dir.saved_checkpoints(), load_config(run_dir.config)
    step = max(saved, default=None) if args.step is None else args.step
    if step not in saved:
        steps = ", ".join(map(str, saved))
        raise RunDirError(
            f"{run_dir.path} has "
            + (f"checkpoints of steps {steps} only" if saved else "no checkpoint")
        )
    if args.adapter and not config.lora:
        raise RunDirError(f"--adapter: the run in {run_dir.path} trained all weights, with no lora")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise RunDirError(f"{args.out} exists and is not an empty folder")

    from open_rl.model.export import export_adapter, export_checkpoint

    export = export_adapter if args.adapter else export_checkpoint
    dtype = args.dtype or config.checkpoint.export_dtype
    export(saved[step], run_dir.description, args.out.resolve(), dtype)
    say(f"Wrote step {step} to {args.out}")


def _metrics(args: argparse.Namespace) -> None:
    """recompute reward and reply metrics from the saved rollouts, as JSON lines"""
    from open_rl.config.file import load_config
    from open_rl.rollout.metrics import eval_metrics, step_metrics
    from open_rl.storage.saved_rollouts import (
        has_field,
        load_groups,
        saved_evaluations,
        saved_steps,
    )

    run_dir = _open(args)
    pass_reward = load_config(run_dir.config).eval.pass_reward
    lines: dict[int, dict[str, float]] = defaultdict(dict)
    for step, file in saved_steps(run_dir.rollouts).items():
        lines[step] |= step_metrics(list(load_groups(file).values()), step)
        if not has_field(file, "wrong"):
            del lines[step]["reward/wrong"]
    for name, files in saved_evaluations(run_dir.rollouts).items():
        for step, file in files.items():
            lines[step] |= eval_metrics(
                list(load_groups(file).values()), pass_reward, f"eval/{name}/"
            )
    if not lines:
        raise RunDirError(f"{run_dir.rollouts} holds no rollouts")
    for step, metrics in sorted(lines.items()):
        print(json.dumps({"step": step} | dict(sorted(metrics.items()))))


def _replay(args: argparse.Namespace) -> None:
    """run a saved step through the trainer again, with no sampler"""
    from open_rl.config.file import load_config
    from open_rl.storage.run_dir import differences

    run_dir = _open(args)
    for key in (override.partition("=")[0] for override in args.overrides):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in _REPLAY_MAY_CHANGE)):
            raise ConfigError(f"{key}: a replay can change only {', '.join(_REPLAY_MAY_CHANGE)}")
    original = load_config(run_dir.config)
    # The saved config spells out every key, and those would win over another preset's.
    own = {k: v for k, v in original.objective if k == "name" or original.objective.departs_in(k)}
    changed = load_config(run_dir.config, [f"objective={json.dumps(own)}", *args.overrides])
    for change in differences(original.model_dump(), changed.model_dump()):
        print(change, file=sys.stderr)

    from open_rl.run.replay import replay
    from open_rl.storage.metrics_log import read_metrics

    replayed = replay(run_dir, args.step, original, changed)
    if args.json:
        print(json.dumps({"step": args.step} | dict(sorted(replayed.items()))))
        return
    logged = read_metrics(run_dir.metrics)[0].get(args.step, {})
    print(f"{f'step {args.step}':32}{'logged':>14}{'replayed':>14}")
    for name, value in sorted(replayed.items()):
        if name.startswith(("loss/", "optim/", "parity/", "samples/", "tokens/")):
            before = "" if logged.get(name) is None else f"{logged[name]:.6g}"
            print(f"{name:32}{before:>14}{value:>14.6g}")
