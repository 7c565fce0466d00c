"""Runs the doctor's checks, and prints one line of the report for each."""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from open_rl.cluster.memory import GIB
from open_rl.cluster.nodes import LOOPBACK_ONLY
from open_rl.config import Config
from open_rl.doctor import machine
from open_rl.doctor.verdict import CheckFailed, Skipped
from open_rl.errors import OpenRLError
from open_rl.system.terminal import say
from open_rl.system.worker import Worker

OK, FAILED, SKIPPED = "ok", "FAIL", "skip"
_HOST = "open_rl.doctor.verdict:CheckHost"
_NO_GPU = "it needs a GPU"
# A check takes a minute or two, so this timeout only ends one that hangs.
_SECONDS = 900
_OFFLINE = LOOPBACK_ONLY | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# These two figures limit how many checks run at once. A check starts several processes, and each
# process has its own CUDA context.
_CORES_PER_CHECK, _GPU_BYTES_PER_CHECK = 2, 3 * GIB


class Doctor:
    """One examination of this machine. Its logs are kept only if a check fails."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="open-rl-doctor-"))
        self._failed: list[str] = []
        self._workers: list[Worker] = []

    def examine(self, config: Config | None) -> bool:
        """Print each check's line as the check ends, and return True if no check failed."""
        start = time.monotonic()
        for line in machine.describe_machine():
            say(line)
        gpus = torch.cuda.device_count()
        self._check("driver", machine.check_driver)
        self._check("card", machine.check_gpus, self._obstacle("driver") if gpus else _NO_GPU)
        self._check("compiler", machine.check_compiler)
        self._check("sandbox", machine.check_sandbox)
        self._check_the_loop(gpus, config)
        took = f"in {time.monotonic() - start:.0f} s"
        if self._failed:
            say(f"Failed {took}: {', '.join(self._failed)}. The logs are in {self._folder}")
        else:
            shutil.rmtree(self._folder)
            say(f"No check failed, {took}." + ("" if gpus else " Nothing ran on a GPU."))
        return not self._failed

    def _check_the_loop(self, gpus: int, config: Config | None) -> None:
        """Run the checks of training, weight transfer and kernels, as many at once as fit."""
        broken = self._obstacle("driver", "card", "compiler") if gpus else None
        no_gpu = broken if gpus else _NO_GPU
        one_gpu = no_gpu or ("it needs two GPUs" if gpus < 2 else None)
        local = "weights by IPC" if gpus else "weights by file"
        weights, folder = "open_rl.doctor.weights:check_weights", self._folder
        checks: list[tuple[Any, ...]] = [
            ("learning", broken, "open_rl.doctor.learning:check_learning", folder / "learning"),
            (local, broken, weights, folder / "local", min(gpus, 1)),
            ("weights by NCCL", one_gpu, weights, folder / "nccl", 2),
            ("attention", no_gpu, "open_rl.doctor.kernels:check_attention"),
            ("head", broken, "open_rl.doctor.kernels:check_head"),
        ]
        # Unlike the number of cores, torch's thread count follows a scheduler's limit.
        at_once = torch.get_num_threads() // _CORES_PER_CHECK
        if not no_gpu:
            memory = torch.cuda.get_device_properties(0).total_memory
            at_once = min(at_once, memory // _GPU_BYTES_PER_CHECK)
        pool = ThreadPoolExecutor(max(1, at_once))
        try:
            for running in [pool.submit(self.check_in_subprocess, *check) for check in checks]:
                running.result()
        finally:  # After Ctrl-C, the threads would otherwise keep waiting for their checks.
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.stop()
        if config:  # This check runs last and alone, because it needs all of the GPU's memory.
            target = "open_rl.doctor.largest_step:check_largest_step"
            self.check_in_subprocess("largest step", broken, target, config)

    def _obstacle(self, *needed: str) -> str | None:
        """Return why a check cannot run, if one of the checks that it needs has failed."""
        return next((f"the {name} check failed" for name in needed if name in self._failed), None)

    def check_in_subprocess(self, name: str, obstacle: str | None, target: str, *args: Any) -> None:
        """Run the check `target`, a "module:function", in a new process, and print its line.

        If `obstacle` is given, skip the check and print that as the reason.
        """
        self._check(name, partial(self._in_own_process, name, target, *args), obstacle)

    def _in_own_process(self, name: str, target: str, *args: Any) -> str:
        log = self._folder / f"{name.replace(' ', '-')}.log"
        worker = Worker(f"{name} check's", _HOST, log=log, env=_OFFLINE)
        self._workers.append(worker)
        try:
            return worker.submit("run", target, *args).result(_SECONDS)
        except TimeoutError:
            raise CheckFailed(f"it did not end in {_SECONDS} s") from None
        # The check raised an unexpected error. This holds its traceback.
        except RuntimeError as error:
            with log.open("a") as file:
                print(error, file=file)
            raise CheckFailed("\n".join(str(error).strip().splitlines()[-6:])) from None
        finally:
            worker.stop()

    def _check(self, name: str, check: Callable[[], str], obstacle: str | None = None) -> None:
        start = time.monotonic()
        try:
            status, detail = (SKIPPED, obstacle) if obstacle else (OK, check())
        except Skipped as reason:
            status, detail = SKIPPED, str(reason)
        except OpenRLError as error:
            status, detail = FAILED, str(error)
        except Exception as error:
            status, detail = FAILED, f"{type(error).__name__}: {error}"
        if status == FAILED:
            self._failed.append(name)
        head = f"{status:<5} {name:<16} {time.monotonic() - start:3.0f} s  "
        # People paste the report into bug reports, so it hides the name of their home folder.
        detail = detail.replace(f"{Path.home()}/", "~/")
        say(head + detail.replace("\n", "\n" + " " * len(head)))
