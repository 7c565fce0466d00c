"""The null GPU itself, since the other tests believe what it tells them."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

import null_gpu
from null_gpu import CARDS, CONTEXT_BYTES

GIB = 2**30
# This holds the number of GiB that it is given until its input closes.
HOLD_MEMORY = """
import ctypes, sys
size = ctypes.c_size_t(int(sys.argv[1]) << 30)
print(ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), size), flush=True)
sys.stdin.read()
"""


def test_processes_compete_for_a_card_and_the_ledger_keeps_their_peaks():
    env, processes = null_gpu.environment("4060", 2), []

    def holds(gib, gpu=1):
        command = [sys.executable, "-c", HOLD_MEMORY, str(gib)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        visible = {"CUDA_VISIBLE_DEVICES": str(gpu)}
        processes.append(subprocess.Popen(command, env=env | visible, **pipes))
        return int(processes[-1].stdout.readline()) == 0

    assert null_gpu.gpu_peaks(env) == [0, 0]
    assert holds(4) and holds(2) and not holds(3) and holds(3, gpu=0)
    processes[0].kill()
    os.waitid(os.P_PID, processes[0].pid, os.WEXITED | os.WNOWAIT)  # It stays a zombie.
    assert holds(3)
    for process in processes:
        process.communicate()
    assert null_gpu.gpu_peaks(env) == [3 * GIB + CONTEXT_BYTES, 6 * GIB + 2 * CONTEXT_BYTES]
    peaks = null_gpu.process_peaks(env)
    own = [(peak.gpu, (peak.bytes - CONTEXT_BYTES) / GIB) for peak in peaks]
    assert own == [(1, 4), (1, 2), (0, 3), (1, 3)]
    assert peaks[0].pid == processes[0].pid and peaks[0].command.startswith(sys.executable)


def use_the_allocator():
    def used():
        free, total = torch.cuda.mem_get_info()
        return total - free - CONTEXT_BYTES

    tensor = torch.empty(5 * GIB, dtype=torch.uint8, device="cuda")
    assert used() == torch.cuda.memory_reserved() >= 5 * GIB
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(tensor)
    del tensor
    torch.cuda.empty_cache()
    assert used() == 0
    try:
        reduce_tensor(torch.empty(2**20, device="cuda"))
    except RuntimeError as error:
        return str(error)
    return "exported"


@pytest.mark.parametrize(("expandable", "export"), [(False, "exported"), (True, "not permitted")])
def test_both_allocators_are_counted_and_only_the_plain_one_can_export(expandable, export):
    env = null_gpu.environment("4060", PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")
    assert export in null_gpu.call(env, use_the_allocator)
    assert 5 * GIB < null_gpu.gpu_peaks(env)[0] <= CARDS["4060"].memory_bytes


def register_memory():
    torch.cuda.init()
    tensor, runtime = torch.zeros(4096), torch.cuda.cudart()
    pinned = [tensor.is_pinned()]
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    pinned.append(tensor.is_pinned())
    with pytest.raises(torch.cuda.CudaError, match="already mapped"):
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    torch.cuda.check_error(runtime.cudaHostUnregister(tensor.data_ptr()))
    return [*pinned, tensor.is_pinned(), tensor.pin_memory().is_pinned()]


def test_memory_is_pinned_while_it_is_registered():
    assert null_gpu.call(null_gpu.environment(), register_memory) == [False, True, False, True]


def ask_for_versions():
    versions, library = [], ctypes.CDLL("libcuda.so.1")
    for name in ("cudaDriverGetVersion", "cuDriverGetVersion", "nvmlSystemGetCudaDriverVersion"):
        getattr(library, name)(ctypes.byref(version := ctypes.c_int()))
        versions.append(version.value)
    with pytest.raises(RuntimeError, match="driver on your system is too old"):
        torch.cuda.init()
    return versions, torch.cuda.is_available()


def test_an_old_driver_is_old_in_every_api_and_torch_refuses_it():
    env = null_gpu.environment(old_driver=True)
    assert null_gpu.call(env, ask_for_versions) == ([12080] * 3, False)


def test_the_command_line_passes_on_the_status_and_prints_the_peaks():
    program = HOLD_MEMORY.replace("sys.stdin.read()", "sys.exit(3)")
    command = [sys.executable, *null_gpu.__path__, "t4", "1", "python", "-c", program, "2"]
    assert "a peak of 2.49 GiB" in null_gpu.run(os.environ, *command, status=3).stderr
