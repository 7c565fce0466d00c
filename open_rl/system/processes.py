"""Child processes that cannot outlive their parent."""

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

# Set for the trainer's ranks. A child that saw them would try to join.
_RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_LOG_TAIL_BYTES = 64 * 1024
# A socket's whole path has at most 107 bytes, and vLLM names its own with UUIDs.
_MAX_TMPDIR_LENGTH = 50

# Asks the process group $1 to end, and kills what is left of it after $2 tenths of a second.
_END_GROUP = """
kill -s TERM -- "-$1"
left=$2
while [ "$left" -gt 0 ] && kill -s 0 -- "-$1"; do sleep 0.1; left=$((left - 1)); done
kill -s KILL -- "-$1"
"""


class Finalizer:
    """Runs a shell command on `run()`, or when this process ends in any way, `kill -9` too."""

    def __init__(self, command: str, *arguments: object) -> None:
        # `read` returns when the pipe closes, and the kernel closes it with the process.
        # A scheduler signals every process of a job, and this one has to be the last to go.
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
    """For sockets and weights: only this user may enter it, and it goes with this process."""
    if parent is None and len(tempfile.gettempdir()) > _MAX_TMPDIR_LENGTH:
        parent = Path("/tmp")
    folder = Path(tempfile.mkdtemp(prefix="open-rl-", dir=parent)).absolute()
    removal = Finalizer('rm -rf -- "$1"', folder)
    try:
        yield folder
    finally:
        removal.run()


class Child:
    """A Python module in a process group of its own, so that Ctrl-C reaches only the parent.

    When it is stopped, or its parent dies, it has `grace` seconds to tidy up.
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
        # Until it is waited for, a dead process still counts as a member of its group.
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        self.process.wait()
        self.ended.set()

    @property
    def status(self) -> int | None:
        return self.process.returncode

    def stop(self) -> None:
        """Ends the process and all that it started."""
        self._end_group.run()
        self.ended.wait()

    def error_tail(self) -> str:
        """The last errors that it logged, to quote when it fails."""
        if not (self._log and self._log.exists()):
            return ""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            text = file.read().decode(errors="replace")
        text = re.sub(r"(?m)^.*\bWARNING\b.*", "", text)  # vLLM quotes harmless errors in these.
        errors = dict.fromkeys(re.findall(r"\b(?:\w+Error|\w*Exception|error): .*", text))
        return "".join(f"\n  {error:.400}" for error in list(errors)[-3:]) + f"\n  See {self._log}"


def describe_exit(status: int | None) -> str:
    if status is None:
        return "was lost with its node"
    if status >= 0:
        return f"exited with status {status}"
    cause = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status}{cause}"
