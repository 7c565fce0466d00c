"""Builds the null GPU's library with gcc, against the CUDA headers that torch's wheels bring."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from filelock import FileLock

# The library and every compile cache live here, so that they last as long as the installed
# packages do. Point NULL_GPU_CACHE at an empty folder for a cold start.
CACHE = Path(os.environ.get("NULL_GPU_CACHE", Path(sys.prefix, "null-gpu"))).absolute()

_SOURCES = Path(__file__).with_name("src")
_PACKAGES = Path(sysconfig.get_path("purelib"))
_CUDA = _PACKAGES / "nvidia" / "cu13"
_REPLACED_LIBRARIES = [
    _CUDA / "lib" / "libcudart.so.13",
    _CUDA / "lib" / "libcublas.so.13",
    _CUDA / "lib" / "libcublasLt.so.13",
    _PACKAGES / "nvidia" / "nccl" / "lib" / "libnccl.so.2",
]
# The driver and NVML come with a GPU and not with a wheel, so their callers supply their names.
_DRIVER_HEADERS = [
    _CUDA / "include" / "cuda.h",
    _PACKAGES / "triton" / "backends" / "nvidia" / "include" / "cuda.h",
]
_NVML_BINDINGS = [_PACKAGES / "pynvml.py", _PACKAGES / "vllm" / "third_party" / "pynvml.py"]


@cache
def library() -> Path:
    """Return the path of the library, and build it first if its sources have changed."""
    if not _CUDA.is_dir():
        raise RuntimeError("the null GPU needs the CUDA builds, which `make test-cuda` installs")
    inputs = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(_SOURCES.iterdir())])
    packages = " ".join(sorted(path.name for path in _PACKAGES.glob("nvidia_*.dist-info")))
    folder = CACHE / f"library-{hashlib.sha256(inputs + packages.encode()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "built").exists():
            _build(folder)
            (folder / "built").touch()
    return folder / "libcuda.so.1"


def _build(folder: Path) -> None:
    def gcc(*arguments: object) -> None:
        subprocess.run(["gcc", "-fPIC", *map(str, arguments)], cwd=folder, check=True)

    warnings = ["-Wall", "-Werror=implicit-function-declaration", "-isystem", _CUDA / "include"]
    gcc("-O1", "-D_GNU_SOURCE", *warnings, "-r", "-o", "written.o", *_SOURCES.glob("*.c"))
    missing = sorted(_api_names() - _defined_names(folder / "written.o"))
    # In all five APIs, 0 means success.
    stubs = "".join(f"int {name}(void) {{ return 0; }}\n" for name in missing)
    (folder / "generated.c").write_text(stubs)
    linking = ["-shared", "-Wl,-soname,libcuda.so.1", "-ldl", "-lpthread"]
    gcc("-o", "libcuda.so.1", "written.o", "generated.c", *linking)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).unlink(missing_ok=True)
        (folder / alias).symlink_to("libcuda.so.1")


def _api_names() -> set[str]:
    """Return the name of every function that a caller might look for in the library."""
    exported = _defined_names("--dynamic", *_REPLACED_LIBRARIES)
    names = {name for name in exported if re.match(r"(cuda|__cuda|cublas|nccl)[A-Z]", name)}
    for header in _DRIVER_HEADERS:
        names.update(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    for bindings in _NVML_BINDINGS:
        names.update(re.findall(r'"(nvml\w+)"', bindings.read_text()))
    return names | {"nvmlInit", "nvmlInit_v2"}


def _defined_names(*arguments: object) -> set[str]:
    listing = subprocess.check_output(["nm", "--defined-only", *map(str, arguments)], text=True)
    return set(re.findall(r"(?m)^[0-9a-f]+ \w (\w+)", listing))
