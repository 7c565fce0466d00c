"""Process 1 of a sandbox. It forks once for each program, so that Python starts only once.

This process never reads a program or its input, so no program can find an earlier one in the memory
that it inherits. The file's text is passed to `python -c` inside the sandbox, so it must import
nothing from open_rl.
"""

import atexit
import bisect
import builtins
import ctypes
import gc
import io
import marshal
import math
import mmap
import os
import resource
import signal
import site
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

# These modules are imported once before forking, so that programs get them at no cost.
_COMMON_MODULES = (
    "bisect collections copy datetime decimal fractions functools heapq itertools json random re "
    "statistics string typing"
)
# These variables are set to 1, since a thread for each core would use up a program's memory and CPU
# time.
_THREAD_POOL_SIZES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_STREAM_PATHS = {
    path: number
    for number, name in enumerate(("stdin", "stdout", "stderr"))
    for path in (f"/dev/{name}", f"/dev/fd/{number}", f"/proc/self/fd/{number}")
}
_THREADS = 64
_OPEN_FILES = 64
_SCRATCH_FILES = 10_000
# This stack allows deep recursion. The kernel leaves at least this much free below the stack.
_STACK_BYTES = 120 << 20
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2

_prctl = ctypes.CDLL(None, use_errno=True).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def serve(control: socket.socket, scratch_bytes: int, seccomp: bytes, preloaded_bytes: int) -> None:
    """Run one program for each request on `control`, until the socket closes.

    A request carries file descriptors: stdin, stdout, stderr, the job file and perhaps a channel.
    The reply holds the exit status, the CPU seconds, whether /tmp is over its limits, and whether
    /tmp is untouched, so that the sandbox can be reused.
    """
    steps = ctypes.create_string_buffer(seccomp)
    sock_fprog = struct.pack("HP", len(seccomp) // 8, ctypes.addressof(steps))
    header = ctypes.create_string_buffer(sock_fprog)
    untouched = os.stat("/tmp").st_ctime_ns
    gc.freeze()
    control.send(b"ready")
    while files := socket.recv_fds(control, 1, 5)[1]:
        if not (child := os.fork()):
            try:
                control.close()
                _run(_confine(files, ctypes.addressof(header), preloaded_bytes))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        for file in files:
            os.close(file)
        status, seconds = _wait(child, control, scratch_bytes)
        reusable = os.stat("/tmp").st_ctime_ns == untouched
        control.send(struct.pack("id??", status, seconds, _overfull(scratch_bytes), reusable))


def _prepare(user: int) -> None:
    """Become `user`, protect this process from programs, and set up what they all inherit."""
    if user != os.getuid():
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    _call_prctl(_PR_SET_DUMPABLE, 0)
    _check_thread_limit()
    # Process 1 receives only signals that it has a handler for, so with no handlers, no program can
    # signal it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    _deepen_stack()
    os.environ.clear()
    del sys.argv[1:]
    site.setquit()
    sys.set_int_max_str_digits(0)
    for name in _COMMON_MODULES.split():
        __import__(name)
    _emulate_stream_paths()


def _emulate_stream_paths() -> None:
    """Make opening /dev/stdin and similar paths return a duplicate of the stream's descriptor.

    Linux provides those paths through /proc, which would expose the host and which a container may
    be unable to mount. A duplicate also shares the stream's position, so opening /dev/stdout erases
    no earlier output.
    """

    def descriptor(path: Any) -> int | None:
        is_path = isinstance(path, str | bytes | os.PathLike)
        return _STREAM_PATHS.get(os.fsdecode(path)) if is_path else None

    def redirected(function: Callable[..., Any], on_stream: Callable[..., Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and (number := descriptor(args[0])) is not None:
                return on_stream(number, *args[1:], **kwargs)
            try:
                return function(*args, **kwargs)
            except OSError as error:
                error.__traceback__ = None  # The model should see only its own code's frames.
                raise

        return staticmethod(call)  # Like a builtin, it must not bind as a method in a class.

    plain_open = open
    builtins.open = io.open = redirected(open, lambda n, *a, **k: plain_open(os.dup(n), *a, **k))
    os.open = redirected(os.open, lambda number, *_, **__: os.dup(number))
    os.stat = redirected(os.stat, lambda number, **_: os.fstat(number))


def _load_packages(folder: str, *preloaded: str) -> int:
    """Import `preloaded` from `folder`, and return the bytes of address space that they take."""
    before = _address_space()
    sys.path.append(folder)
    for name in _THREAD_POOL_SIZES:
        os.putenv(name, "1")
    for name in preloaded:
        # If the import fails, the program meets the same error in its own import.
        with suppress(Exception, SystemExit):
            __import__(name)
    sys.stdout.flush()
    # Python reseeds its own generator in each program, but NumPy does not.
    if generator := sys.modules.get("numpy.random"):
        os.register_at_fork(after_in_child=generator.seed)
    return _address_space() - before


def _address_space() -> int:
    """Return the size of this process's address space in bytes, rounded up to a MiB.

    There is no /proc to ask, so this bisects for the lowest limit that still allows a new mapping.
    """
    limits = resource.getrlimit(resource.RLIMIT_AS)

    def can_grow(limit: int) -> bool:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (limit, limits[1]))
            mmap.mmap(-1, 1, mmap.MAP_PRIVATE).close()
        except (OSError, MemoryError):
            return False
        except ValueError:
            pass  # This limit exceeds the hard limit, so the process fits under it.
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        return True

    return bisect.bisect_left(range(0, 1 << 40, 1 << 20), True, key=can_grow) << 20


def _deepen_stack() -> None:
    """Raise the stack limit for deep recursion, and tell Python's overflow check about it."""
    most = resource.getrlimit(resource.RLIMIT_STACK)[1]
    with suppress(ValueError, AttributeError):
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, most))
        # Python checks for overflow against the stack size that it found at startup, which is 4 MB
        # when there is no /proc.
        python = ctypes.pythonapi
        python.PyThreadState_Get.restype = ctypes.c_void_p
        top = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "__libc_stack_end").value
        size = _STACK_BYTES - (1 << 20)  # The arguments and the environment lie above `top`.
        arguments = map(ctypes.c_void_p, (python.PyThreadState_Get(), top - size, size))
        python.PyUnstable_ThreadState_SetStackProtection(*arguments)


def _check_thread_limit() -> None:
    """Exit unless the kernel enforces RLIMIT_NPROC, which limits a program's threads."""
    before = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, before[1]))
    with suppress(BlockingIOError):
        if not os.fork():
            os._exit(0)
        sys.exit("this kernel does not hold this user to RLIMIT_NPROC")
    resource.setrlimit(resource.RLIMIT_NPROC, before)


def _wait(child: int, control: socket.socket, scratch_bytes: int) -> tuple[int, float]:
    """Return the child's exit status and CPU seconds. Kill the child if it overfills /tmp."""
    while True:
        signal.sigtimedwait([signal.SIGCHLD], 0.05)
        ended, status, usage = os.wait4(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        with suppress(BlockingIOError):
            control.recv(1, socket.MSG_DONTWAIT)
            os._exit(0)  # The owner has hung up or died. The kernel kills the rest of the sandbox.
        if _overfull(scratch_bytes):
            os.kill(child, signal.SIGKILL)


def _overfull(scratch_bytes: int) -> bool:
    """Return whether /tmp holds too many bytes or too many files.

    Bubblewrap cannot limit the number of files, and its old versions cannot limit their size.
    """
    scratch = os.statvfs("/tmp")
    used = (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize
    return used > scratch_bytes or scratch.f_files - scratch.f_ffree > _SCRATCH_FILES


def _confine(files: list[int], filter_address: int, preloaded_bytes: int) -> dict[str, Any]:
    """Apply the job's limits and the seccomp filter to this forked child, and return the job."""
    stdin, stdout, stderr, job_file, *channel = files
    job: dict[str, Any] = marshal.loads(os.pread(job_file, os.fstat(job_file).st_size, 0))
    for number, file in enumerate([stdin, stdout, stderr]):
        os.dup2(file, number)
    for limit, value in [
        (resource.RLIMIT_AS, job["memory_bytes"] + preloaded_bytes),
        (resource.RLIMIT_FSIZE, job["output_bytes"]),
        # The timer below is more exact, but a program can cancel it, so this is the backstop.
        (resource.RLIMIT_CPU, math.ceil(job["seconds"]) + 1),
        (resource.RLIMIT_NPROC, _THREADS),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ]:
        resource.setrlimit(limit, (value, value))
    _call_prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, filter_address)
    # An empty job file tells the owner that any later failure is the program's own.
    os.ftruncate(job_file, 0)
    if channel:
        os.dup2(channel[0], 3)
    os.closerange(3 + len(channel), max(files) + 1)
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    return job


def _call_prctl(option: int, value: int, address: int = 0) -> None:
    if _prctl(option, value, address, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _run(job: dict[str, Any]) -> NoReturn:
    """Run the job as `python program.py` would, but skip the interpreter's slow shutdown."""
    for name, code in job["modules"]:
        sys.modules[name] = ModuleType(name)
        exec(marshal.loads(code), vars(sys.modules[name]))
    main = sys.modules["__main__"] = ModuleType("__main__")
    status = 0
    try:
        exec(compile(job["source"], "<program>", "exec"), vars(main))
    except SystemExit as stop:
        status = stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    if not status and (threading := sys.modules.get("threading")):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        if stream and not getattr(stream, "closed", False):
            stream.flush()
    vars(main).clear()  # This flushes any files that the program left open.
    os._exit(status)


if __name__ == "__main__":
    _control, _user, _scratch_bytes = map(int, sys.argv[1:4])
    _seccomp, *_packages = sys.argv[4:]
    _prepare(_user)
    _preloaded_bytes = _load_packages(*_packages)
    serve(socket.socket(fileno=_control), _scratch_bytes, bytes.fromhex(_seccomp), _preloaded_bytes)
