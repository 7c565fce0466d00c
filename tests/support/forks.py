"""Runs a command in a process of its own, since it sets signal handlers and the environment.

Forking that from a server saves the seconds of its imports each time.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from multiprocessing import forkserver
from unittest.mock import patch

import spares
from open_rl import cli
from open_rl.system.library_settings import LIBRARY_SETTINGS

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["open_rl.run.leader", "open_rl.run.rollout_parts", "transformers.models.qwen3.modeling_qwen3"]
)


def run(function, *args, **env):
    """As `subprocess.run` with its output captured. The function returns the exit status."""
    with patch.dict(os.environ, LIBRARY_SETTINGS):  # The command sets them before its imports.
        forkserver.ensure_running()
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        given = ((out.name, err.name), os.environ | env, function, args)
        (process := _FORKS.Process(target=_call, args=given)).start()
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(args, process.exitcode, out.read(), err.read())


def open_rl(*args):
    return run(_command, list(map(str, args)))


def _command(args):
    with spares.standing_by() if args[0] in ("train", "eval") else nullcontext():
        return cli.main(args)


def _call(outputs, env, function, args):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    os.environ.clear()
    os.environ.update(env)
    for stream, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    sys.exit(function(*args))
