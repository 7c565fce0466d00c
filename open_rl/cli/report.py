"""`open-rl report` writes the curves and rollouts of runs as one HTML file."""

from argparse import Namespace

from rich import filesize

from open_rl.report.html.page import write_report
from open_rl.storage.run_dir import RunDir
from open_rl.system.terminal import say


def run(args: Namespace) -> None:
    runs = list(map(RunDir, args.run_dirs))
    out = (args.out or runs[0].path / "report.html").expanduser()
    for note in write_report(runs, out, args.steps):
        say(note)
    say(f"Wrote {out} ({filesize.decimal(out.stat().st_size)})")
