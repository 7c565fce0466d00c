"""Child processes that cannot outlive their parent."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

# Set by torchrun for the trainer's ranks. A child that saw them would try to join.
_RANK_VARIABLES = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


class Finalizer:
    """Runs a shell command on `run()`, or when this process ends in any way, `kill -9` too."""

    def __init__(self, command: str, argument: str) -> None:
        # `read` returns when the pipe closes, and the kernel closes it with the process.
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; {command}", "open-rl-finalizer", argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self) -> None:
        self._shell.communicate()


class Child:
    """A command in a process group of its own, so that Ctrl-C reaches only the parent."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.log = log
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
        self._kill_group = Finalizer('kill -s KILL -- "-$1"', str(self.process.pid))

    def stop(self, grace: float = 0.0) -> None:
        """Ends the command and all it started, after `grace` seconds to tidy up."""
        if grace:
            self.process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        self._kill_group.run()
        self.process.wait()
