"""Runs a program within limits in a reusable sandbox, and reports how the program ended."""

import ctypes
import marshal
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import IO, Literal

from open_rl.sandbox.bubblewrap import PACKAGES_FOLDER, Sandbox, SandboxError
from open_rl.sandbox.packages import Packages, find_packages

Limit = Literal["cpu", "wall", "output", "scratch"]

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1

# Each set of preloaded modules needs its own sandboxes, so idle ones are capped lest they pile up.
_MOST_IDLE = 16
_idle: list[Sandbox] = []
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class SandboxLimits:
    """The resources that one program may use."""

    # This is CPU time, so that a busy machine does not turn a right answer into a timeout.
    seconds: float = 10.0
    memory_mb: int = 1024
    # This limit applies separately to stdout, stderr and each file.
    output_bytes: int = 16 << 20
    # This wall-clock limit stops a program that sleeps or blocks. None derives it from `seconds`.
    wall_seconds: float | None = None

    @property
    def wall(self) -> float:
        return 6 * self.seconds + 10 if self.wall_seconds is None else self.wall_seconds


@dataclass(frozen=True)
class Result:
    """How a program ended, with its output and the CPU seconds that it used.

    `status` is the exit status, or minus the number of the signal that killed the program.
    `limit_met` names the limit that it reached, if any. Running out of memory is not among those
    limits, as it raises MemoryError in the program.
    """

    status: int
    stdout: str
    stderr: str
    seconds: float
    limit_met: Limit | None

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.limit_met is None

    @property
    def timed_out(self) -> bool:
        return self.limit_met in ("cpu", "wall")


def require_sandbox(packages: Packages | None = None) -> None:
    """Check that a sandbox works and can read `packages`, or raise an error that gives the fix."""
    source = f"import os; os.chdir('{PACKAGES_FOLDER}')\n"
    source += "print(*(name for name in os.listdir() if not os.access(name, os.R_OK)), end='')"
    if not (result := run(source, packages=packages)).ok:
        raise SandboxError(f"the sandbox cannot run a simple program: {result}")
    if result.stdout:
        raise SandboxError(
            f"the sandbox's user cannot read these in site-packages: {result.stdout}. Under root, "
            "programs run as `nobody`, so make them readable with `chmod -R a+rX`"
        )


def run(
    source: str,
    stdin: str = "",
    limits: SandboxLimits | None = None,
    packages: Packages | None = None,
) -> Result:
    """Run `source` as a script and wait for its result. Any thread may call this function."""
    with started(source, stdin, limits or SandboxLimits(), packages=packages) as result:
        return result()


@contextmanager
def started(
    source: str,
    stdin: str,
    limits: SandboxLimits,
    modules: Sequence[ModuleType] = (),
    channel: socket.socket | None = None,
    packages: Packages | None = None,
) -> Iterator[Callable[[], Result]]:
    """Start `source` as a script, and yield a function that waits for its result.

    Leaving the block ends the program.

    :param modules: Modules that the program can import. Each may itself import only the standard
        library and the modules before it.
    :param channel: A socket that becomes the program's descriptor 3. The caller's copy is closed.
    :param packages: The packages that the program sees. None gives the default packages.
    """
    job = {
        "source": source,
        "modules": [(module.__name__, _compiled(module)) for module in modules],
        "seconds": max(limits.seconds, 1e-3),
        "memory_bytes": limits.memory_mb << 20,
        "output_bytes": limits.output_bytes,
    }
    sandbox, reusable = _take_sandbox(packages or find_packages().preloaded_for(source)), False
    deadline = time.monotonic() + limits.wall

    def result() -> Result:
        nonlocal reusable
        limit: Limit | None = None
        if report := _await_report(sandbox, deadline):
            status, seconds, overfull, reusable = struct.unpack("id??", report)
            if _size(job_file):
                raise SandboxError(f"the sandbox could not confine a program: {_text(stderr)}")
            if status == -signal.SIGPROF or seconds > limits.seconds:
                limit = "cpu"
            elif status == -signal.SIGXFSZ or _size(stdout) >= limits.output_bytes:
                limit = "output"
            elif overfull:
                limit = "scratch"
        else:
            sandbox.close()
            status, seconds, limit = -signal.SIGKILL, 0.0, "wall"
        return Result(status, _text(stdout), _text(stderr), seconds, limit)

    with ExitStack() as stack:
        stack.callback(lambda: _idle.append(sandbox) if reusable else sandbox.close())
        # Unlike pipes, files in memory need no draining, and RLIMIT_FSIZE bounds their size.
        contents = [stdin.encode(errors="replace"), b"", b"", marshal.dumps(job)]
        files = [stack.enter_context(_memory_file(content)) for content in contents]
        _, stdout, stderr, job_file = files
        numbers = [file.fileno() for file in files] + ([channel.fileno()] if channel else [])
        try:
            socket.send_fds(sandbox.control, [b"!"], numbers)
        except OSError as error:
            raise SandboxError(f"the sandbox has died ({error})") from None
        if channel:
            channel.close()
        yield result


def _take_sandbox(packages: Packages) -> Sandbox:
    """Return an idle sandbox that has `packages`, or else start a new one."""
    for sandbox in _idle[::-1]:
        if sandbox.packages == packages and _claim(sandbox):
            if sandbox.process.poll() is None:
                return sandbox
            sandbox.close()
    for sandbox in filter(_claim, _idle[:-_MOST_IDLE]):
        sandbox.close()
    return Sandbox(packages)


def _claim(sandbox: Sandbox) -> bool:
    """Take a sandbox off the idle list. Return False if another thread has taken it first."""
    with suppress(ValueError):
        _idle.remove(sandbox)
        return True
    return False


def _await_report(sandbox: Sandbox, deadline: float) -> bytes | None:
    """Return the sandbox's report on its program, or None if `deadline` passes first."""
    sandbox.control.settimeout(max(deadline - time.monotonic(), 1e-3))
    try:
        if report := sandbox.control.recv(64):
            return report
    except TimeoutError:
        return None
    except OSError:
        pass
    raise SandboxError("the sandbox died while it ran a program")


@cache
def _compiled(module: ModuleType) -> bytes:
    return marshal.dumps(compile(Path(str(module.__file__)).read_bytes(), module.__name__, "exec"))


def _memory_file(content: bytes) -> IO[bytes]:
    # This calls libc directly, since conda's Python lacks os.memfd_create.
    if (number := _libc.memfd_create(b"sandbox", _MFD_CLOEXEC)) < 0:
        raise SandboxError(f"cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    os.pwrite(number, content, 0)
    return open(number, "rb", buffering=0)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), _size(file), 0).decode(errors="replace")
