"""A private Slurm of two nodes on loopback. All of it lives in one temporary folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

NODES = ("one", "two")
CPUS = 2
MEGABYTES = 4000
_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
_SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
GresTypes=gpu
NodeName=DEFAULT CPUs={cpus} RealMemory={megabytes}
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
NodeName=cards NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} Gres=gpu:fake:2
PartitionName=main Nodes=one,two Default=YES
PartitionName=graceful Nodes=one,two GraceTime=120
PartitionName=urgent Nodes=one,two PriorityTier=2
PartitionName=gpu Nodes=cards
"""


def wait_until(condition, seconds=60, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def _daemon(log, name, *args):
    command = [shutil.which(name, path=_PATH), *args]
    process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def cancel_all():
    run("scancel", "--full", "--signal=KILL", f"--user={getpass.getuser()}", "--quiet")
    wait_until(lambda: not run("squeue", "--noheader"))


@contextmanager
def private_cluster():
    """Points Slurm's commands at the cluster, or skips the test if there can be none."""
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(program, path=_PATH):
            pytest.skip(f"{program} is missing; `make slurm` installs it")
    with ExitStack() as stack:
        # Not under pytest's folder, whose path is too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        settings = _SETTINGS.format(
            folder=folder,
            host=socket.gethostname().partition(".")[0],
            user=getpass.getuser(),
            ports=_free_ports(4),
            cpus=CPUS,
            megabytes=MEGABYTES,
        )
        (folder / "slurm.conf").write_text(settings)
        # Slurm takes any device for a GPU.
        (folder / "gres.conf").write_text(
            "NodeName=cards Name=gpu Type=fake File=/dev/null\n"
            "NodeName=cards Name=gpu Type=fake File=/dev/zero\n"
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in list(os.environ):  # They could name a real cluster, or a job on one.
            if name.startswith(("SLURM_", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_")):
                patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        log = stack.enter_context((folder / "daemons.log").open("a"))

        def start(*command):
            return stack.enter_context(_daemon(log, *command))

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        daemons = [start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)]

        def require(condition):
            wait_until(lambda: any(d.poll() is not None for d in daemons) or condition())
            if any(daemon.poll() is not None for daemon in daemons):
                pytest.skip(f"Slurm cannot run here: {Path(log.name).read_text()[-500:]}")

        require((folder / "munge.socket").exists)
        daemons.append(start("slurmctld", "-D"))
        daemons += [start("slurmd", "-D", "-N", node) for node in (*NODES, "cards")]
        sinfo = ["sinfo", "--noheader", "--format=%t"]
        require(lambda: subprocess.run(sinfo, capture_output=True).stdout.split() == [b"idle"])
        stack.callback(cancel_all)
        yield folder
