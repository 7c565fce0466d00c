"""Reads the peaks of memory from the file in which the library counts it. See src/ledger.c.

The figures count what processes took from CUDA, which for torch is its reserved memory, and they
include each process's context.
"""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MAX_GPUS = 8
_BytesByGpu = ctypes.c_int64 * MAX_GPUS


class _Account(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("has_ended", ctypes.c_int64),
        ("bytes", _BytesByGpu),
        ("peak_bytes", _BytesByGpu),
        ("command", ctypes.c_ubyte * 256),
    )


class _Ledger(ctypes.Structure):
    _fields_ = (
        ("peak_bytes", _BytesByGpu),
        ("account_count", ctypes.c_int64),
        ("accounts", _Account * 256),
    )


class ProcessPeak(NamedTuple):
    pid: int
    # The start of the command line when the process first used a GPU. vLLM's starts with "VLLM::".
    command: str
    gpu: int
    bytes: int


def gpu_peaks(env: Mapping[str, str]) -> list[int]:
    """Return, for each GPU, the most bytes that all processes together held on it at one time."""
    return _read(env).peak_bytes[: int(env["NULL_GPU_COUNT"])]


def process_peaks(env: Mapping[str, str]) -> list[ProcessPeak]:
    """Return each process's own peak on each GPU that it used, in the order of first use."""
    ledger = _read(env)
    return [
        ProcessPeak(account.pid, _command(account), gpu, peak)
        for account in ledger.accounts[: ledger.account_count]
        for gpu, peak in enumerate(account.peak_bytes)
        if peak
    ]


def _read(env: Mapping[str, str]) -> _Ledger:
    content = Path(env["NULL_GPU_LEDGER"]).read_bytes()  # It is empty until a GPU is used.
    return _Ledger.from_buffer_copy(content.ljust(ctypes.sizeof(_Ledger), b"\0"))


def _command(account: _Account) -> str:
    return bytes(account.command).replace(b"\0", b" ").decode(errors="replace").strip()
