"""Every attempt here is bounded, and aimed at things that the test itself has made."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import packaging
import psutil
import pytest

import open_rl
from open_rl.envs.builtin import python_tool
from open_rl.envs.builtin.python_tool import python
from open_rl.errors import OpenRLError
from open_rl.sandbox import bubblewrap, programs
from open_rl.sandbox.bubblewrap import SandboxError
from open_rl.sandbox.programs import SandboxLimits, run, started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

COUNT_THREADS = """
import threading
threading.stack_size(1 << 16)
done, count = threading.Event(), 0
try:
    for count in range(200):
        threading.Thread(target=done.wait).start()
finally:
    done.set()
    print(count)
"""
SPIN = "import time\nwhile time.process_time() < 20: pass"


@pytest.fixture
def no_idle_sandbox(monkeypatch):
    idle = []
    monkeypatch.setattr(programs, "_idle", idle)
    yield idle
    for sandbox in idle:
        sandbox.close()


def error_of(source, **limits):
    return run(source, limits=SandboxLimits(**limits)).stderr.strip().rpartition("\n")[2]


def running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_has_stdin_stdout_stderr_and_a_status():
    result = run("import sys; print(input()[::-1]); print('e', file=sys.stderr); exit(3)", "añb\n")
    assert (result.stdout, result.stderr, result.status, result.ok) == ("bña\n", "e\n", 3, False)


@pytest.mark.parametrize(
    "source",
    [
        "import threading; threading.Timer(0.05, print, [1]).start()",
        "import atexit; atexit.register(print, 1)",
        "out = open(1, 'w'); out.write('1\\n')",
        "import asyncio; print(asyncio.run(asyncio.sleep(0, 1)))",
        "import hashlib, sqlite3, statistics, zlib; print(1)",
        "import functools, sys; sys.setrecursionlimit(10**6)\n"
        "f = functools.cache(lambda n: f(n - 1) if n else 1); print(f(50_000))",
    ],
)
def test_ordinary_programs_work(source):
    result = run(source)
    assert (result.stdout, result.ok) == ("1\n", True), result.stderr


def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run(f"import socket; socket.create_connection({server.getsockname()}, 2)")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert "PermissionError" in result.stderr


def test_no_files_of_the_user(tmp_path, monkeypatch, no_idle_sandbox):
    (secret := tmp_path / "secret").write_text("x")
    monkeypatch.chdir(tmp_path)
    with secret.open() as held:
        os.set_inheritable(held.fileno(), True)
        for path in (str(secret), "secret"):
            assert error_of(f"open({path!r})").startswith("FileNotFoundError")
        assert "Bad file" in error_of(f"open({held.fileno()})")
    seen = run("import os; print(*os.listdir('/'))").stdout.split()
    assert set(seen) <= {"dev", "lib", "lib32", "lib64", "libx32", "python", "system", "tmp"}


def test_no_site_packages_and_nothing_writable_but_scratch():
    listed = run("import glob; print(glob.glob('/python/*/python*/*-packages/*'))")
    assert listed.stdout == "[]\n"
    read_only = (
        "import os\nfor path in '/', '/dev', '/system', os.__file__, '/tmp':\n"
        "    print(os.statvfs(path).f_flag & os.ST_RDONLY, end='')"
    )
    assert run(read_only).stdout == "11110"


def test_no_environment(monkeypatch, no_idle_sandbox):
    monkeypatch.setenv("MADE_UP_TOKEN", "x")
    source = "import os; print(dict(os.environ), os.path.exists('/proc/self/environ'))"
    assert run(source).stdout == "{} False\n"
    process = psutil.Process(no_idle_sandbox[0].process.pid)
    assert "MADE_UP_TOKEN" not in process.environ()


def test_no_capabilities():
    assert error_of("import os; os.chroot('/tmp')").startswith("PermissionError")
    assert run("import os; os.setuid(os.getuid() ^ 65534)").status == 1


def test_a_program_leaves_nothing_to_the_next():
    assert run("import math; math.pi = 3; open('note', 'w').write('x')").ok
    assert run("import math, os; print(os.listdir(), math.pi > 3)").stdout == "[] True\n"
    assert run("import os; os.chmod('/tmp', 0o500)").limit_met is None
    assert run("open('note', 'w')").ok


def test_a_program_cannot_harm_its_sandbox(no_idle_sandbox):
    source = "import os, signal\nfor s in 'SIGKILL SIGSTOP SIGINT'.split():\n"
    assert run(source + "    os.kill(1, getattr(signal, s))").ok
    for attempt in ("resource.prlimit(1, resource.RLIMIT_AS)", "os.setpriority(0, 1, 5)"):
        assert error_of(f"import os, resource; {attempt}").startswith("PermissionError")
    assert len(no_idle_sandbox) == 1


def test_cpu_limit():
    assert run(SPIN, limits=SandboxLimits(seconds=0.1)).limit_met == "cpu"


def test_cpu_limit_holds_for_a_program_that_stops_the_timer():
    source = f"import signal; signal.setitimer(signal.ITIMER_PROF, 0)\n{SPIN}"
    result = run(source, limits=SandboxLimits(seconds=0.1))
    assert (result.limit_met, result.status) == ("cpu", -signal.SIGKILL)


def test_waiting_does_not_count_as_cpu_time():
    assert run("import time; time.sleep(0.5)", limits=SandboxLimits(seconds=0.2)).ok


def test_wall_limit_leaves_no_process(no_idle_sandbox):
    run("")
    top = psutil.Process(no_idle_sandbox[0].process.pid)
    with started("import time; time.sleep(60)", "", SandboxLimits(wall_seconds=0.3)) as result:
        wait_until(lambda: len(top.children(recursive=True)) == 2)
        processes = [top, *top.children(recursive=True)]
        assert result().limit_met == "wall"
    assert not running(processes)


def test_nothing_survives_kill_9_of_the_caller():
    script = "from open_rl.sandbox.programs import run; run('import time; time.sleep(60)')"
    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        family = psutil.Process(caller.pid)
        wait_until(lambda: sum(c.name() == "python" for c in family.children(recursive=True)) == 2)
        processes = family.children(recursive=True)
        caller.kill()
    wait_until(lambda: not running(processes))


def test_a_sandbox_outlives_the_thread_that_started_it(no_idle_sandbox):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run, "").result()
    [first] = no_idle_sandbox
    assert run("import time; time.sleep(0.1)").ok
    assert no_idle_sandbox == [first]


def test_memory_limit():
    assert run("bytearray(200 << 20)").ok
    assert error_of("bytearray(200 << 20)", memory_mb=128) == "MemoryError"
    lift = "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))"
    assert error_of(lift).startswith("ValueError")


@pytest.mark.parametrize(
    "attempt",
    [
        "import os; os.fork()",
        "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])",
        "import ctypes; libc = ctypes.CDLL(None, use_errno=True)\n"
        "if libc.memfd_create(b'x', 0) < 0: raise OSError(ctypes.get_errno(), 'memfd_create')",
        "import mmap; mmap.mmap(-1, 4096)",
    ],
)
def test_no_second_process_and_no_memory_outside_the_limit(attempt):
    assert error_of(attempt).startswith("PermissionError")


def test_thread_limit():
    assert 8 < int(run(COUNT_THREADS).stdout) < 64


def test_output_limit():
    result = run("for _ in range(10**5): print('x' * 99)", limits=SandboxLimits(output_bytes=5000))
    assert (result.limit_met, len(result.stdout), result.timed_out) == ("output", 5000, False)


def test_scratch_limits(monkeypatch, no_idle_sandbox):
    fill = "for name in range(10): open(str(name), 'wb').write(bytes(10 << 20))"
    assert "No space left" in error_of(fill) or run(fill).limit_met == "scratch"
    assert run("for name in range(11_000): open(str(name), 'w')").limit_met == "scratch"
    monkeypatch.setattr(bubblewrap, "_limits_tmpfs", lambda _: False)
    assert run(fill).limit_met == "scratch"


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_limits_hold_for_an_ordinary_user():
    def as_user(*command, **options):
        user = {"user": 54321, "group": 54321, "extra_groups": []}
        return subprocess.run(command, capture_output=True, text=True, **user, **options)

    def usable(interpreter):
        with suppress(OSError):
            return as_user(interpreter, "-c", "import tomllib").returncode == 0

    if not (interpreter := next(filter(usable, [sys.executable, "/usr/bin/python3"]), None)):
        pytest.skip("no recent Python that another user can run")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(Path(open_rl.__file__).parent, Path(folder, "open_rl"))
        shutil.copytree(Path(packaging.__file__).parent, Path(folder, "packaging"))
        script = (
            "import sys; from open_rl.sandbox.programs import Packages, run\n"
            "for source in sys.argv[1:]:\n"
            "    r = run(source, packages=Packages((), frozenset()))\n"
            "    print(r.stdout.strip() or r.status)"
        )
        attempts = ["import os; os.fork()", f"open('{folder}/open_rl/errors.py')"]
        attempts += ["import os; os.chmod('/tmp', 0o500)", "open('note', 'w')"]
        done = as_user(interpreter, "-c", script, COUNT_THREADS, *attempts, cwd=folder)
    assert done.returncode == 0, done.stderr
    threads, *statuses = map(int, done.stdout.split())
    assert 8 < threads < 64
    assert statuses == [1, 1, 0, 0]


def test_without_bwrap_it_refuses(tmp_path, monkeypatch, no_idle_sandbox):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OpenRLError, match="apt install bubblewrap"):
        programs.require_sandbox()
    with pytest.raises(SandboxError):
        python("1")


def test_without_user_namespaces_it_refuses(tmp_path, monkeypatch, no_idle_sandbox):
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2; exit 1\n")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match=r"No permissions.*user namespaces"):
        programs.require_sandbox()


def test_a_program_that_cannot_be_confined_does_not_run(monkeypatch, no_idle_sandbox):
    monkeypatch.setattr(bubblewrap, "seccomp_filter", lambda _: b"\xff" * 8)
    with pytest.raises(SandboxError, match="could not confine"):
        run("")


def test_the_death_of_a_sandbox_is_an_error_and_the_next_run_works(no_idle_sandbox):
    run("")
    [first_process] = psutil.Process(no_idle_sandbox[0].process.pid).children()
    with started("import time; time.sleep(60)", "", SandboxLimits()) as result:
        first_process.kill()
        with pytest.raises(SandboxError, match="died"):
            result()
    assert run("").ok


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("x = 6\nprint('a')\nx * 7", "a\n42"),
        ("'a'", "'a'"),
        ("x = 1", "(no output)"),
        ("print(1)", "1"),
        ("print('a'); exit(2)", "a\nExited with status 2."),
        ("import ctypes; print('a'); ctypes.string_at(0)", "a\nCrashed: Segmentation fault."),
    ],
)
def test_tool_shows(code, shown):
    assert python(code) == shown


def test_tool_shows_errors_with_only_the_models_own_lines():
    shown = python("print('a')\n1 / 0")
    assert shown.startswith('a\nTraceback (most recent call last):\n  File "<code>", line 2')
    assert shown.endswith("ZeroDivisionError: division by zero")
    assert "SyntaxError" in python("def (")
    assert python("open('absent')").count("File ") == 1


def test_tool_names_the_limit_and_keeps_earlier_output(monkeypatch):
    shown = python("for _ in range(10**4): print('x' * 999)")
    assert len(shown) < python_tool.LIMITS.output_bytes + 200
    assert "bytes on output" in shown
    monkeypatch.setattr(python_tool, "LIMITS", SandboxLimits(seconds=0.1))
    assert python(f"print('a')\n{SPIN}") == "a\nStopped at the time limit of 0.1 s of CPU."


def test_tool_serves_many_threads_with_few_sandboxes(monkeypatch, no_idle_sandbox):
    monkeypatch.setattr(python_tool, "_slots", threading.BoundedSemaphore(2))
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(python, map(str, range(64)))) == list(map(str, range(64)))
    assert len(no_idle_sandbox) <= 2
