"""Writes an sbatch script and submits it. `job.sh` is the body that every such script shares."""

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
# Slurm warns the job at most this long before its time limit, so that the run can save.
WARNING_SECONDS = 300

# These variables are set when `launch` itself runs inside a Slurm job. The new job would inherit
# them, and its srun would mistake them for its own settings.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(CPU_BIND|MEM_PER_|TRES_|GPUS|NTASKS|NPROCS)|SRUN_CPUS")


class NodeSize(NamedTuple):
    """The resources of one kind of node, as sinfo reports them."""

    gpus: int
    cpus: int
    megabytes: int


def launch(config: Config, run_dir: RunDir, *, dry_run: bool) -> None:
    """Submit the run to Slurm or, with `dry_run`, only print its script."""
    try:
        nodes = _node_sizes(config.slurm.partition)
    # A dry run needs no Slurm. In a real launch, sbatch will report the fault.
    except ClusterError:
        nodes = []
    config = with_gpus(config, available=not nodes or any(node.gpus for node in nodes))
    script = write_script(config, run_dir, nodes)
    if dry_run:
        print(script, end="")
        return
    # Check the log folder now, because a job that cannot write its log fails silently.
    with writing(run_dir.logs):
        run_dir.logs.mkdir(parents=True, exist_ok=True)
    job = _call_slurm("sbatch", "--parsable", text=script).strip().partition(";")[0]
    say(f"Submitted job {job}, with {config.resources.gpus_per_node or 'no'} GPU(s) on each node.")
    say(f"Its log will be {run_dir.logs / f'slurm-{job}.log'}")


def write_script(config: Config, run_dir: RunDir, nodes: list[NodeSize]) -> str:
    """Return the sbatch script: its flags, the variables that `job.sh` reads, and `job.sh`."""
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
    # The default CPUs and memory must fit every node that has enough GPUs. A tenth of a node's
    # memory is left to the system.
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
    # The user's flags come last, because sbatch takes the later of two that set the same thing.
    return [*(f"--{k}={v}" for k, v in values.items() if v), "--requeue", *slurm.args]


def _quote_flag(flag: str) -> str:
    """Quote a flag for an #SBATCH line, which sbatch parses by other rules than a shell's."""
    name, equals, value = flag.partition("=")
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return name + equals + value


def _node_sizes(partition: str | None) -> list[NodeSize]:
    """Return the kinds of node in `partition`, or in the default partition if that is None."""
    partition = partition or os.getenv("SBATCH_PARTITION")
    only = [f"--partition={partition}"] if partition else []
    nodes, table = [], _call_slurm("sinfo", "--noheader", "--exact", "--format=%P %c %m %G", *only)
    for line in table.splitlines():
        name, cpus, megabytes, resources = line.split(maxsplit=3)
        # sinfo prints a node's GPUs in a form such as gpu:h100:8(S:0-1).
        gpus = re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)", resources)
        if partition or name.endswith("*"):
            nodes.append(NodeSize(sum(map(int, gpus)), int(cpus), int(megabytes)))
    return nodes


def _call_slurm(*command: str, text: str = "") -> str:
    """Run a Slurm command with `text` as its input, and return its output."""
    env = {name: value for name, value in os.environ.items() if not _OF_ANOTHER_JOB.match(name)}
    try:
        reply = subprocess.run(command, input=os.fsencode(text), capture_output=True, env=env)
    except OSError as error:
        raise ClusterError(f"cannot run Slurm's {command[0]}: {error.strerror}") from None
    if reply.returncode:
        raise ClusterError(f"{command[0]} failed: {os.fsdecode(reply.stderr).strip()}")
    return os.fsdecode(reply.stdout)
