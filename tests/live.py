"""A run that a test watches and stops, and whose processes must all end with it."""

import subprocess
import time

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


class Run:
    def __init__(self, *args):
        command = [*tiny.OPEN_RL, *map(str, args)]
        self.process = psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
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
        self.output += self.process.stdout.read()
        assert survivors(children) == []
        return self.process.wait()
