"""Child processes that cannot outlive their parent."""

import os
import re
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

# Set by torchrun for the trainer's ranks. A child that saw them would try to join.
_RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")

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
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; {command}", "open-rl-finalizer", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate()


class Child:
    """A command in a process group of its own, so that Ctrl-C reaches only the parent.

    When it is stopped, or its parent dies, it has `grace` seconds to tidy up.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
        grace: int = 0,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not _RANK_VARIABLES.fullmatch(k)}
        with log.open("ab") if log else nullcontext() as output:
            self.process = subprocess.Popen(
                command,
                env={**inherited, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self._end_group = Finalizer(_END_GROUP, self.process.pid, 10 * grace)
        # Until it is waited for, a dead process still counts as a member of its group.
        threading.Thread(target=self.process.wait, daemon=True).start()

    def stop(self) -> None:
        """Ends the command and all that it started."""
        self._end_group.run()
        self.process.wait()
