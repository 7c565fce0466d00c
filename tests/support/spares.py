"""Gives a command's rollout process and second rank a head start of several seconds.

Each of them would start a new Python and import torch. A spare is instead forked from the command,
which has made those imports, before it has any thread. It waits until the command starts such a
child, and then becomes that child. Runs that a test starts with a launcher or with `live.Run` have
no spares, so they cover the real start.
"""

import os
import pickle
import runpy
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager
from fcntl import F_DUPFD, fcntl
from unittest.mock import patch

_TARGETS = ("open_rl.run.rollout_parts:build_service", "open_rl.run.rank")


class _Spare:
    """Has the part of `subprocess.Popen` that the package's `Child` uses."""

    def __init__(self, others):
        self._socket, theirs = socket.socketpair()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            for spare in (self, *others):
                spare.dismiss()
            _become_child(theirs)
        theirs.close()
        self._socket.recv(1)  # It now has a process group of its own.

    def start(self, command, *, env, stdout, pass_fds, **_):
        files = {1: stdout.fileno(), 2: stdout.fileno()} | {fd: fd for fd in pass_fds}
        socket.send_fds(self._socket, [b"."], files.values())
        self._socket.sendall(pickle.dumps((command[command.index("-m") + 1 :], env, list(files))))
        self.dismiss()
        return self

    def dismiss(self):
        self._socket.close()

    def wait(self):
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _become_child(parent):
    """Wait for a module to run, and run it as `python -m` would. This never returns."""
    status = 1
    try:
        os.setsid()
        parent.send(b".")
        _, received, _, _ = socket.recv_fds(parent, 1, 8)
        if received:
            with parent, parent.makefile("rb") as file:
                sys.argv, env, places = pickle.load(file)
            # The copies have high numbers, so that placing one cannot overwrite another.
            for place, fd in zip(places, [fcntl(fd, F_DUPFD, 512) for fd in received], strict=True):
                os.dup2(fd, place)
            os.environ.clear()
            os.environ.update(env)
            sys.modules.pop(sys.argv[0], None)  # It is about to run again, as __main__.
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


@contextmanager
def standing_by():
    """Fork one spare for each target. A further child starts in the ordinary way."""
    waiting = {}
    for target in _TARGETS:
        waiting[target] = _Spare(waiting.values())

    def popen(command, **options):
        for target in waiting.keys() & set(command):
            return waiting.pop(target).start(command, **options)
        return subprocess.Popen(command, **options)

    try:
        with patch("open_rl.system.processes.subprocess", wraps=subprocess) as module:
            module.Popen, module.PIPE, module.DEVNULL = popen, subprocess.PIPE, subprocess.DEVNULL
            yield
    finally:
        for spare in waiting.values():
            spare.dismiss()
