"""A run that a test watches and stops, and whose processes must all end with it."""

import os
import subprocess
import time
from contextlib import suppress

import psutil

import tiny


def survivors(processes, seconds=15):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def descendants(process, word):
    """Those with `word` in their command line."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def vllm_servers(process):
    return descendants(process, "api_server.entry")


def listening(processes):
    connections = (c for process in processes for c in process.net_connections())
    return [c.laddr for c in connections if c.status == psutil.CONN_LISTEN]


def draws(run_dir):
    """The number of each group that the run has saved, in the order of its steps."""
    files = sorted((run_dir / "rollouts").glob("step_*.jsonl"))
    return [line["group"] for f in files for line in tiny.read_jsonl(f) if not line["sample"]]


class Run:
    def __init__(self, *args, launcher=tiny.OPEN_RL, node=0):
        env = os.environ | {"OPEN_RL_NODE": str(node), "OPEN_RL_HOST": "127.0.0.1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = psutil.Popen([*launcher, *map(str, args)], **pipes, text=True, env=env)
        self.output = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()

    def wait_for(self, text):
        while text not in self.output:
            line = self.process.stdout.readline()
            assert line, self.output
            self.output += line

    def end(self, signal, target=None):
        """Signals the run, or one of its processes, and returns the run's exit status."""
        children = self.process.children(recursive=True)
        assert children
        (target or self.process).send_signal(signal)
        status = self.wait()
        assert survivors(children) == []
        return status

    def wait(self):
        self.output += self.process.stdout.read()
        return self.process.wait()
