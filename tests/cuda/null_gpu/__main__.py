"""Runs a command on null GPUs, and then prints how much memory it took on each."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The package is not installed.

import null_gpu


def main() -> int:
    parser = argparse.ArgumentParser("python tests/cuda/null_gpu", description=__doc__)
    parser.add_argument("--old-driver", action="store_true", help="play a CUDA 12 driver")
    parser.add_argument("--weightless", action="store_true", help="the trainer reads no weights")
    parser.add_argument("--keep-values", action="store_true", help="copies really copy")
    parser.add_argument("card", choices=null_gpu.CARDS)
    parser.add_argument("count", type=int, help="the number of GPUs")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = vars(parser.parse_args())
    if not (command := options.pop("command")):
        parser.error("give a command to run")
    env = null_gpu.environment(**options)
    process = subprocess.Popen(command, env=env)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to the command too.
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    for gpu, peak in enumerate(null_gpu.gpu_peaks(env)):
        print(f"null GPU {gpu}: a peak of {peak / 2**30:.2f} GiB", file=sys.stderr)
        for own in null_gpu.process_peaks(env):
            if own.gpu == gpu:
                print(f"  {own.bytes / 2**30:6.2f} GiB  {own.command:.80}", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
