"""Starts child processes and temporary folders that cannot outlive the process that made them."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from open_rl.errors import writing

# These variables are set for the trainer's ranks. A child that inherited them would try to join the
# ranks' process group.
_RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_LOG_TAIL_BYTES = 64 * 1024
# A Unix socket's path has at most 107 bytes, and vLLM puts a UUID in the name of each socket.
_MAX_TMPDIR_LENGTH = 50

# This script asks the process group $1 to end, and kills what is left after $2 tenths of a second.
_END_GROUP = """
kill -s TERM -- "-$1"
left=$2
while [ "$left" -gt 0 ] && kill -s 0 -- "-$1"; do sleep 0.1; left=$((left - 1)); done
kill -s KILL -- "-$1"
"""


class Finalizer:
    """Runs a shell command once: on `run()`, or when this process ends, even by `kill -9`."""

    def __init__(self, command: str, *arguments: object) -> None:
        # `read` returns when its pipe closes, which the kernel does when this process ends. The
        # shell ignores signals, since a scheduler signals every process of a job and the shell must
        # be the last to go.
        script = f"trap '' HUP INT TERM; read _; {command}"
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "open-rl-finalizer", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._running = threading.Lock()

    def run(self) -> None:
        with self._running:
            if self._shell.returncode is None:
                self._shell.communicate()


@contextmanager
def private_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder for sockets or weights, which only this user may enter.

    The folder is removed when the block ends, or when this process dies.
    """
    if parent is None and len(tempfile.gettempdir()) > _MAX_TMPDIR_LENGTH:
        parent = Path("/tmp")
    folder = Path(tempfile.mkdtemp(prefix="open-rl-", dir=parent)).absolute()
    removal = Finalizer('rm -rf -- "$1"', folder)
    try:
        yield folder
    finally:
        removal.run()


class Child:
    """Runs `python -m` in a process group of its own, so that Ctrl-C reaches only the parent.

    :param arguments: The module to run, and then its arguments.
    :param env: Variables to add to the inherited environment.
    :param log: A file to append stdout and stderr to. With None, the child shares the parent's.
    :param pass_fds: The file descriptors that the child inherits.
    :param grace: The seconds between SIGTERM and SIGKILL, when the child is stopped or its parent
        dies.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
        grace: int = 0,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not _RANK_VARIABLES.fullmatch(k)}
        with writing(log):
            opened = log.open("ab") if log else nullcontext()
        with opened as output:
            self._log, self._log_start = log, output.tell() if output else 0
            self.process = subprocess.Popen(
                # -P keeps files in the working directory from shadowing the modules that we import.
                [sys.executable, "-P", "-m", *arguments],
                env={**inherited, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self._end_group = Finalizer(_END_GROUP, self.process.pid, 10 * grace)
        self.ended = threading.Event()
        # A dead process counts as a member of its group until it is reaped, which would make
        # `_END_GROUP` wait out the grace period.
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self.process.wait()
        self.ended.set()

    @property
    def status(self) -> int | None:
        return self.process.returncode

    def stop(self) -> None:
        """End the process and the rest of its process group, and wait until the process is gone."""
        self._end_group.run()
        self.ended.wait()

    def error_tail(self) -> str:
        """Return the last errors in the child's log and the log's path, to quote in a failure."""
        if not (self._log and self._log.exists()):
            return ""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
        text = re.sub(r"(?m)^.*\bWARNING\b.*", "", text)  # vLLM's warnings quote harmless errors.
        errors = dict.fromkeys(re.findall(r"\b(?:\w+Error|\w*Exception|error): .*", text))
        return "".join(f"\n  {error:.400}" for error in list(errors)[-3:]) + f"\n  See {self._log}"


def describe_exit(status: int | None) -> str:
    """Return how a process ended, as a phrase to follow its name. None means a lost node."""
    if status is None:
        return "was lost with its node"
    if status >= 0:
        return f"exited with status {status}"
    cause = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}{cause}"
