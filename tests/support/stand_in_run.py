"""Treats signals, checkpoints and exit statuses as a node of `open-rl train` does, but quickly.

A first start waits for SIGTERM, and a resumed one finishes. STAND_IN changes what it does.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import yaml

config = yaml.safe_load(Path(sys.argv[1]).read_text())
run_dir, node, act = Path(config["run_dir"]), os.environ["SLURM_PROCID"], os.environ["STAND_IN"]
resumed = "SLURM_RESTART_COUNT" in os.environ

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
seen = {
    "config": config,
    "cwd": os.getcwd(),
    "cpus": os.environ["SLURM_CPUS_PER_TASK"],
    "gpus": os.getenv("SLURM_STEP_GPUS"),
}
(run_dir / f"{'resumed' if resumed else 'started'}-{node}").write_text(json.dumps(seen))
if resumed or act == "finishes":
    sys.exit(0)
if act == "loses a node" and node == "1":
    while not (run_dir / "started-0").exists():
        time.sleep(0.05)
    sys.exit(1)

signal.sigwait([signal.SIGTERM])
if node != "0":
    sys.exit(0)
if act == "dies":
    sys.exit(1)
time.sleep(0.5)  # A run that is killed right after the signal saves nothing.
if act != "saves nothing":
    (run_dir / "checkpoints" / "step3").mkdir(parents=True)
    (run_dir / "checkpoints" / "step3" / ".metadata.json").touch()
sys.exit(1 if act == "fails to stop" else 130)
