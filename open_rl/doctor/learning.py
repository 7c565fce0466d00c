"""Checks that a tiny model learns through `open-rl train`, on all of this machine's GPUs."""

import subprocess
import sys
from pathlib import Path

from open_rl.doctor.tiny_task import write_tiny_task
from open_rl.doctor.verdict import CheckFailed
from open_rl.storage.metrics_log import read_metrics
from open_rl.storage.run_dir import RunDir
from open_rl.system.processes import describe_exit

# For comparison, the untrained model earns about 0.15.
_LEAST_REWARD = 0.6


def check_learning(folder: Path) -> str:
    """Train on the tiny task in `folder`, and require a high enough held-out reward at the end."""
    command = [sys.executable, "-P", "-m", "open_rl", "train", str(write_tiny_task(folder))]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    print(done.stderr)  # The check's log gets all of the output, and the report only its end.
    if done.returncode:
        ending = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise CheckFailed(f"open-rl train {describe_exit(done.returncode)}:\n{ending}")
    lines, _ = read_metrics(RunDir(folder / "run").metrics)
    before, after = (lines[step]["eval/test/reward"] or 0.0 for step in (0, max(lines)))
    text = (
        f"held-out reward went from {before:.2f} to {after:.2f} in {max(lines)} steps (at least "
        f"{_LEAST_REWARD}); mean logprob gap at step 1: {lines[1]['parity/logprob_gap_mean']:.2g}"
    )
    if not after >= _LEAST_REWARD:
        raise CheckFailed(text)
    return text
