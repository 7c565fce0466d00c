"""The trainer's handle on the rollout process and its vLLM server."""

import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch

from open_rl.errors import ActorError
from open_rl.plan import Plan
from open_rl.processes import Child, Finalizer
from open_rl.rollout import transfer, vllm_server
from open_rl.rollout.service import Step
from open_rl.rollout.stream import Cursor
from open_rl.sizing import Sizing
from open_rl.worker import Worker

# A socket's whole path has at most 107 bytes, and vLLM names its own with UUIDs.
_MAX_TMPDIR_LENGTH = 50


class Rollouts:
    """Entering starts the processes without waiting for them; leaving always stops them.

    One rank owns it. Samples are saved under `saved`, if given.
    """

    def __init__(self, plan: Plan, sizing: Sizing, logs: Path, saved: Path | None = None) -> None:
        self._plan, self._sizing, self._logs, self._saved = plan, sizing, logs, saved
        self._server: Child | None = None
        self._connected = False

    def __enter__(self) -> Self:
        self._logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # Only this user may enter the folder, and so reach the sockets and weights in it.
            parent = None if len(tempfile.gettempdir()) <= _MAX_TMPDIR_LENGTH else "/tmp"
            self._private = Path(tempfile.mkdtemp(prefix="open-rl-", dir=parent))
            stack.callback(Finalizer('rm -rf -- "$1"', self._private).run)
            if self._sizing.backend == "vllm":
                log = self._logs / "vllm.log"
                self._server = vllm_server.start_server(
                    self._plan, self._sizing, self._private, log
                )
                stack.callback(self._server.stop)
            self._worker = Worker(
                "rollout",
                "open_rl.rollout.service:RolloutService",
                *(self._plan, self._sizing, vllm_server.socket_path(self._private), self._saved),
                log=self._logs / "rollout.log",
            )
            stack.callback(self._worker.stop)
            self._stop = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def publish(self, weights: Iterable[tuple[str, torch.Tensor]], version: int) -> None:
        """Gives the sampler weights under their Hugging Face names. Returns once it uses them."""
        held = dict(weights)
        same_gpu = self._server is not None and self._sizing.trainer.device == "cuda"
        with (
            transfer.by_cuda_ipc(held)
            if same_gpu
            else transfer.by_file(held, self._private) as info
        ):
            self._call("update_weights", info, version)

    def next_step(self, cursor: Cursor, ranks: int) -> Step:
        return self._call("next_step", cursor, ranks)

    def evaluate(self) -> dict[str, float]:
        return self._call("evaluate")

    def _call(self, method: str, *args: Any) -> Any:
        if not self._connected:
            self._result(self._worker.started)
            self._result(self._worker.submit("connect"))
            self._connected = True
        return self._result(self._worker.submit(method, *args))

    def _result(self, call: Future[Any]) -> Any:
        if self._server is None:
            return call.result()
        try:
            while not wait([call], timeout=0.5).done:
                if (status := self._server.process.returncode) is not None:
                    raise ActorError(f"vLLM exited with status {status}")
            return call.result()
        except ActorError as error:
            raise ActorError(f"{error}{vllm_server.last_words(self._logs / 'vllm.log')}") from None
