"""Writes an sbatch script and submits it. job.sh is the part that every script shares."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from open_rl.cluster.launch.job import TRAIN, freeze, job_name, with_gpus
from open_rl.config import Config
from open_rl.errors import ClusterError, writing
from open_rl.storage.run_dir import RunDir
from open_rl.system.terminal import say

CPUS_PER_GPU = 8
MEGABYTES_PER_GPU = 48 * 1024
WARNING_SECONDS = 300

# Set in a shell that is itself a job. The new job's srun would take them for its own.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(CPU_BIND|MEM_PER_|TRES_|GPUS|NTASKS|NPROCS)|SRUN_CPUS")


class NodeSize(NamedTuple):
    gpus: int
    cpus: int
    megabytes: int


def launch(config: Config, run_dir: RunDir, *, dry_run: bool) -> None:
    try:
        nodes = _node_sizes(config.slurm.partition)
    except ClusterError:  # A dry run needs no Slurm, and sbatch will say what is wrong.
        nodes = []
    config = with_gpus(config, available=not nodes or any(node.gpus for node in nodes))
    script = write_script(config, run_dir, nodes)
    if dry_run:
        print(script, end="")
        return
    with writing(run_dir.logs):  # The job would have nowhere to say so.
        run_dir.logs.mkdir(parents=True, exist_ok=True)
    job = _call_slurm("sbatch", "--parsable", text=script).strip().partition(";")[0]
    say(f"Submitted job {job}, with {config.resources.gpus_per_node or 'no'} GPU(s) on each node.")
    say(f"Its log will be {run_dir.logs / f'slurm-{job}.log'}")


def write_script(config: Config, run_dir: RunDir, nodes: list[NodeSize]) -> str:
    variables = {
        "workdir": Path.cwd(),
        "checkpoints": run_dir.checkpoints.absolute(),
        "logs": run_dir.logs.absolute(),
        "python": sys.executable,
        "config": freeze(config),
    }
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote_flag(flag)}" for flag in _flags(config, run_dir, nodes)),
        "",
        *(f"{name}={shlex.quote(str(value))}" for name, value in variables.items()),
        f'train=("$python" {TRAIN})',
        "",
        Path(__file__).with_name("job.sh").read_text(),
    ]
    return "\n".join(lines)


def _flags(config: Config, run_dir: RunDir, nodes: list[NodeSize]) -> list[str]:
    slurm, gpus = config.slurm, config.resources.gpus_per_node or 0
    # A default never rules out a node that has the GPUs. Some memory is the system's.
    suitable = [node for node in nodes if node.gpus >= gpus]
    cpus = min([CPUS_PER_GPU * max(gpus, 1), *(node.cpus for node in suitable)])
    memory = min([MEGABYTES_PER_GPU * max(gpus, 1), *(n.megabytes * 9 // 10 for n in suitable)])
    values = {
        "job-name": job_name(run_dir),
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": config.resources.nodes,
        "ntasks-per-node": 1,
        "gres": gpus and f"gpu:{gpus}",
        "cpus-per-task": slurm.cpus or cpus,
        "mem": slurm.memory or f"{memory}M",
        "signal": f"B:USR1@{min(slurm.seconds // 4 or WARNING_SECONDS, WARNING_SECONDS)}",
        "output": os.devnull,
    }
    # Of two flags that set one thing, sbatch takes the later.
    return [*(f"--{k}={v}" for k, v in values.items() if v), "--requeue", *slurm.args]


def _quote_flag(flag: str) -> str:
    """sbatch reads these lines itself, by other rules than a shell's."""
    name, equals, value = flag.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return name + equals + value


def _node_sizes(partition: str | None) -> list[NodeSize]:
    """Those of the partition that the job will be in."""
    partition = partition or os.getenv("SBATCH_PARTITION")
    only = [f"--partition={partition}"] if partition else []
    nodes, table = [], _call_slurm("sinfo", "--noheader", "--exact", "--format=%P %c %m %G", *only)
    for line in table.splitlines():
        name, cpus, megabytes, resources = line.split(maxsplit=3)
        gpus = re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)", resources)  # As in gpu:h100:8(S:0-1).
        if partition or name.endswith("*"):
            nodes.append(NodeSize(sum(map(int, gpus)), int(cpus), int(megabytes)))
    return nodes


def _call_slurm(*command: str, text: str = "") -> str:
    env = {name: value for name, value in os.environ.items() if not _OF_ANOTHER_JOB.match(name)}
    try:
        reply = subprocess.run(command, input=os.fsencode(text), capture_output=True, env=env)
    except OSError as error:
        raise ClusterError(f"cannot run Slurm's {command[0]}: {error.strerror}") from None
    if reply.returncode:
        raise ClusterError(f"{command[0]} failed: {os.fsdecode(reply.stderr).strip()}")
    return os.fsdecode(reply.stdout)
