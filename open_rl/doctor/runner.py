"""Runs each check in a process of its own, and prints the report."""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from open_rl.cluster.nodes import LOOPBACK_ONLY
from open_rl.config import Config
from open_rl.doctor import machine
from open_rl.doctor.verdict import CheckFailed, Skipped
from open_rl.errors import OpenRLError
from open_rl.run.sizing.memory import GIB
from open_rl.system.terminal import say
from open_rl.system.worker import Worker

OK, FAILED, SKIPPED = "ok", "FAIL", "skip"
# A check takes a minute or two. This limit only ends one that hangs.
_SECONDS = 900
_OFFLINE = LOOPBACK_ONLY | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# Each check that runs beside others starts several processes, with a CUDA context for each.
_CORES_PER_CHECK, _GPU_BYTES_PER_CHECK = 2, 3 * GIB


class Doctor:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="open-rl-doctor-"))
        self._failed: list[str] = []
        self._workers: list[Worker] = []

    def examine(self, config: Config | None) -> bool:
        """Print each check's line as it ends, and return whether none failed."""
        start = time.monotonic()
        for line in machine.describe_machine():
            say(line)
        gpus = torch.cuda.device_count()
        self._check("driver", machine.check_driver)
        self._check("card", machine.check_gpus, self._obstacle("driver", gpus=gpus))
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
        broken = self._obstacle("driver", "card", "compiler") if gpus else None
        no_gpu = broken or self._obstacle(gpus=gpus)
        one_gpu = no_gpu or ("it needs two GPUs" if gpus < 2 else None)
        near = "weights by IPC" if gpus else "weights by file"
        folder = {name: self._folder / name for name in ("learning", "near", "nccl")}
        checks: list[tuple[Any, ...]] = [
            ("learning", broken, f"{__package__}.learning:check_learning", folder["learning"]),
            (near, broken, f"{__package__}.weights:check_weights", folder["near"], min(gpus, 1)),
            ("weights by NCCL", one_gpu, f"{__package__}.weights:check_weights", folder["nccl"], 2),
            ("attention", no_gpu, f"{__package__}.kernels:check_attention"),
            ("head", broken, f"{__package__}.kernels:check_head"),
        ]
        at_once = torch.get_num_threads() // _CORES_PER_CHECK  # This follows a scheduler's limit.
        if not no_gpu:
            memory = torch.cuda.get_device_properties(0).total_memory
            at_once = min(at_once, memory // _GPU_BYTES_PER_CHECK)
        pool = ThreadPoolExecutor(max(1, at_once))
        try:
            for running in [pool.submit(self.check_in_subprocess, *check) for check in checks]:
                running.result()
        finally:  # On Ctrl-C, the threads would otherwise wait for their checks.
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.stop()
        if config:  # This one comes last and alone, because it needs the whole GPU.
            self.check_in_subprocess(
                "largest step", broken, f"{__package__}.largest_step:check_largest_step", config
            )

    def _obstacle(self, *needed: str, gpus: int = 1) -> str | None:
        """Return why a check cannot run, if one of those that it needs has failed."""
        failed = [name for name in needed if name in self._failed]
        if not gpus:
            return "it needs a GPU"
        return f"the {failed[0]} check failed" if failed else None

    def check_in_subprocess(self, name: str, obstacle: str | None, target: str, *args: Any) -> None:
        """Report on `target`, a "module:function", unless an obstacle keeps it from running."""
        self._check(name, partial(self._in_own_process, name, target, *args), obstacle)

    def _in_own_process(self, name: str, target: str, *args: Any) -> str:
        log = self._folder / f"{name.replace(' ', '-')}.log"
        worker = Worker(
            f"{name} check's", f"{__package__}.verdict:CheckHost", log=log, env=_OFFLINE
        )
        self._workers.append(worker)
        try:
            return worker.submit("run", target, *args).result(_SECONDS)
        except TimeoutError:
            raise CheckFailed(f"it did not end in {_SECONDS} s") from None
        except RuntimeError as error:  # The worker sends an unexpected error with its traceback.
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
        # The report gets pasted into bug reports, so it leaves out the user's name.
        detail = detail.replace(f"{Path.home()}/", "~/")
        say(head + detail.replace("\n", "\n" + " " * len(head)))
