"""`open-rl report`."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path

from rich import filesize

from open_rl.system.terminal import say


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    report = add("report", _report)
    report.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="several are compared")
    report.add_argument(
        "--out", metavar="FILE", type=Path, help="default: report.html in the first RUN_DIR"
    )
    report.add_argument(
        "--steps",
        metavar="A-B",
        type=_step_range,
        default=range(sys.maxsize),
        help="include the rollouts of these steps only; the curves stay whole",
    )


def _step_range(text: str) -> range:
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not (ends and (steps := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
        raise argparse.ArgumentTypeError(f"expected a step or a range such as 40-60, not {text!r}")
    return steps


def _report(args: argparse.Namespace) -> None:
    """write the curves and rollouts of runs as one HTML file"""
    from open_rl.report.html.page import write_report
    from open_rl.storage.run_dir import RunDir

    runs = list(map(RunDir, args.run_dirs))
    out = (args.out or runs[0].path / "report.html").expanduser()
    for note in write_report(runs, out, args.steps):
        say(note)
    say(f"Wrote {out} ({filesize.decimal(out.stat().st_size)})")
