"""Starts a bubblewrap sandbox, and decides which files it sees and which user it runs as."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from open_rl.errors import RewardError
from open_rl.sandbox.packages import Packages
from open_rl.sandbox.syscalls import MACHINES, seccomp_filter

SCRATCH_BYTES = 64 << 20
START_SECONDS = 60.0
PACKAGES_FOLDER = Path("/python/packages")
_NOBODY = 65534

_INSTALL = (
    "Install it with `apt install bubblewrap`, `dnf install bubblewrap` or, without root, "
    "`conda install -c conda-forge bubblewrap`"
)
_PERMIT = (
    "It needs bubblewrap 0.5 or later, and the right to make user namespaces. Give Docker "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`. On a host, "
    "`sysctl user.max_user_namespaces` must be above 0, and Ubuntu 24.04 needs an AppArmor "
    "profile for bwrap. See docs/sandbox.md"
)


class SandboxError(RewardError):
    """The sandbox is unavailable or has failed. The program itself may well be correct."""


class Sandbox:
    """One bubblewrap process, which runs one program at a time.

    The sandbox ends when its `control` socket closes, so it cannot outlive the process that owns
    it.
    """

    def __init__(self, packages: Packages) -> None:
        self.packages = packages
        command = _command() + _package_files(packages) + ["--remount-ro", "/"]
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with tempfile.TemporaryFile() as log:
            with theirs:
                self.process = _launch(command, theirs.fileno(), log, packages.preloaded)
            self.control.settimeout(START_SECONDS)
            with suppress(OSError):
                if self.control.recv(16):
                    return
            self.process.kill()
            self.close()
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise SandboxError(f"the sandbox did not start ({cause or 'no message'}). {_PERMIT}")

    def close(self) -> None:
        """End the sandbox, and wait until nothing in it is running."""
        with suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        self.control.close()
        self.process.wait()


def _launch(
    command: list[str], control: int, log: IO[bytes], preloaded: frozenset[str]
) -> subprocess.Popen[bytes]:
    """Start bwrap with `first_process.py` as its process 1, which serves the socket `control`."""

    def spawn(options: list[str], user: int, *files: int) -> subprocess.Popen[bytes]:
        # The sandbox cannot see open_rl, so the script is one argument. Linux allows it 128 KiB.
        script = Path(__file__).with_name("first_process.py").read_text()
        python = ["/python/bin/python", "-BPSs", "-Xutf8", "-c", script]
        arguments = [control, user, SCRATCH_BYTES, seccomp_filter(platform.machine()).hex()]
        arguments += [PACKAGES_FOLDER, *sorted(preloaded)]
        # --die-with-parent would end the sandbox when the thread that started it ends, so it is not
        # used.
        return subprocess.Popen(
            [*command, *options, *python, *map(str, arguments)],
            env={},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[control, *files],
            start_new_session=True,
        )

    if not _is_real_root():
        return spawn([], os.getuid())
    # Root is exempt from RLIMIT_NPROC, even in a user namespace. The namespace therefore gets a
    # second user, `nobody`. Process 1 becomes that user after bwrap has mounted the files that only
    # root can reach.
    (info, their_info), (gate, their_gate) = socket.socketpair(), socket.socketpair()
    with info, gate:
        with their_info, their_gate:
            files = their_info.fileno(), their_gate.fileno()
            options = ["--info-fd", str(files[0]), "--userns-block-fd", str(files[1])]
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            process = spawn(options, _NOBODY, *files)
        try:
            with info.makefile("rb") as stream:
                child = json.load(stream)["child-pid"]
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{child}/{name}").write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")
        except ValueError:
            pass  # bwrap has failed already, and its log says why.
        except OSError as error:
            gate.close()
            process.wait()
            raise SandboxError(f"root cannot become `nobody` in the sandbox ({error})") from None
    return process


def _is_real_root() -> bool:
    """Return whether the kernel sees this user as root. In a rootless container it does not."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]


def _command() -> list[str]:
    """Return the bwrap command that all sandboxes share, or raise if bwrap is unavailable."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SandboxError(f"running code needs a sandbox: Linux on {' or '.join(MACHINES)}")
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError(f"running code needs a sandbox, and bwrap is not on PATH. {_INSTALL}")
    size = ["--size", str(SCRATCH_BYTES)] if _limits_tmpfs(bwrap) else []
    return [
        *[bwrap, "--unshare-all", "--unshare-user", "--hostname", "sandbox", "--as-pid-1"],
        *["--new-session", "--cap-drop", "ALL", *_python_files()],
        *["--dev-bind", "/dev/null", "/dev/null", "--dev-bind", "/dev/urandom", "/dev/urandom"],
        *["--perms", "1777", *size, "--tmpfs", "/tmp", "--chdir", "/tmp"],
        # A fixed hash seed fixes the order of sets, so the same reply always gets the same verdict.
        *["--setenv", "PYTHONHASHSEED", "0"],
        # With more malloc arenas, each thread would reserve 64 MB of the memory limit.
        *["--setenv", "MALLOC_ARENA_MAX", "1"],
    ]


def _package_files(packages: Packages) -> list[str]:
    """Return the bwrap options that mount the packages read-only under PACKAGES_FOLDER."""
    folders = {folder for _, path in packages.paths for folder in Path(path).parents}
    options = [word for folder in sorted(folders) for word in ("--dir", PACKAGES_FOLDER / folder)]
    for root, path in packages.paths:
        options += ["--ro-bind", Path(root, path), PACKAGES_FOLDER / path]
    return list(map(str, options))


@cache
def _limits_tmpfs(bwrap: str) -> bool:
    """Return whether this version of bwrap can limit the size of a tmpfs."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


@cache
def _python_files() -> list[str]:
    """Return the bwrap options that mount Python, its standard library and shared libraries.

    Any site-packages folder inside those mounts is hidden under an empty tmpfs.
    """
    libraries, inside = Path(os.__file__).parents[1], Path("/python", sys.platlibdir)
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    system = next(Path(name).parent for name in mapped if Path(name).name.startswith("ld-"))
    # The user `nobody` cannot enter folders that bwrap creates implicitly, so these are explicit.
    options = ["--dir", "/dev", "--dir", "/python", "--dir", "/python/bin"]
    options += ["--ro-bind", os.path.realpath(sys.executable), "/python/bin/python"]
    options += ["--ro-bind", str(libraries), str(inside), "--ro-bind", str(system), "/system"]
    for loader in Path("/").glob("lib*/ld-*.so.*"):
        options += ["--dir", str(loader.parent), "--ro-bind-try", str(loader), str(loader)]
    for folder, seen_at in [(libraries, inside), (system, Path("/system"))]:
        for packages in folder.glob("python*/*-packages"):
            if packages.resolve().is_relative_to(folder.resolve()):
                hidden = str(seen_at / packages.resolve().relative_to(folder.resolve()))
                options += ["--tmpfs", hidden, "--remount-ro", hidden]
    return [*options, "--setenv", "LD_LIBRARY_PATH", f"{inside}:/system"]
