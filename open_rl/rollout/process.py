"""The first rank's handle on the rollout process. No wait on it is without a deadline."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from open_rl.cluster.nodes import Node
from open_rl.errors import OpenRLError, StallError, Stopped
from open_rl.run.plan import Plan
from open_rl.run.sizing.fit import Sizing
from open_rl.samplers.base import Health
from open_rl.samplers.transfer import base as transfer
from open_rl.samplers.transfer.ipc import by_cuda_ipc
from open_rl.system.processes import private_folder
from open_rl.system.worker import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 12
_STALL_SECONDS = 3600.0


class RolloutProcess:
    def __init__(
        self,
        plan: Plan,
        sizing: Sizing,
        nodes: list[Node],
        logs: Path,
        saved: Path | None,
        stopping: Callable[[], bool],
    ) -> None:
        config, self._stopping, self._log = plan.config, stopping, logs / "rollout.log"
        allowed = [config.rollout.max_seconds, *(reward.timeout or 0 for reward in config.reward)]
        self.stall_seconds = config.rollout.stall_timeout or max(_STALL_SECONDS, 2 * max(allowed))
        self.start_seconds = max(self.stall_seconds, config.actor.timeout)
        self._update_seconds = 0.8 * config.resources.timeout
        self.health, self._report_is_current = Health(), False
        self._report: Future[Any] | None = None
        self._progress: list[int] = []
        self._losses, self._moved_at = 0, time.monotonic()
        logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            private = stack.enter_context(private_folder())
            self.send_weights = partial(_sender(plan, sizing, private, logs.parent, stack), self)
            nodes = [replace(nodes[0], private=str(private)), *nodes[1:]]
            target = "open_rl.rollout.service:RolloutService"
            self._worker = Worker(
                "rollout", target, plan, sizing, nodes, logs, saved, log=self._log
            )
            stack.callback(self._worker.stop)
            stack.callback(self._close_actors)
            self.close = stack.pop_all().close
        # The actors start now, while the trainer loads and compiles.
        self.started, self.connected = self._worker.started, self._worker.submit("connect")

    def submit(self, method: str, *args: Any) -> Future[Any]:
        return self.watch(self._worker.submit(method, *args))

    def watch(self, call: Future[Any]) -> Future[Any]:
        """A wait begins, so what was heard before it no longer counts."""
        self._moved_at = time.monotonic()
        self.health, self._report_is_current = Health(), False
        return call

    def result(self, call: Future[Any]) -> Any:
        """Of a call in the middle of an update, when the other ranks wait in a collective."""
        while not self.poll(call, min(self.stall_seconds, self._update_seconds)):
            pass
        return call.result()

    def poll(self, call: Future[Any], patience: float, other: Future[Any] | None = None) -> bool:
        """Waits a moment for `call` or `other`. Raises if the run cannot or should not go on."""
        done = call in wait({call, other or call}, _POLL_SECONDS, FIRST_COMPLETED).done
        # Before the result: the signal may have reached the workers too, and spoilt it.
        if self._stopping():
            raise Stopped
        if done:
            call.result()
        if self._report and self._report.done():
            self._note(*self._report.result())
            self._report = None
        if self.started.done() and not self._report:
            self._report, self._report_is_current = self._worker.submit("report"), True
        if not done and time.monotonic() - self._moved_at > patience:
            raise StallError(
                f"nothing was sampled or scored for {patience:g} s (rollout.stall_timeout), "
                f"while the trainer waited. See {self._log}"
            )
        return done

    def _note(self, progress: list[int], health: Health, notices: list[str]) -> None:
        for notice in notices:
            log.warning(notice)
        if progress != self._progress or health.starting:  # A start has a deadline of its own.
            self._moved_at = time.monotonic()
        for loss in health.losses[self._losses :]:
            log.warning("Replacing an actor: %s", loss)
        self._progress, self._losses = progress, len(health.losses)
        self.health = health if self._report_is_current else Health()

    def _close_actors(self) -> None:
        """They would end a moment after their parent anyway. This has them gone on return."""
        with suppress(OpenRLError, RuntimeError, TimeoutError):
            if self.started.done():
                self._worker.submit("close").result(_CLOSE_SECONDS)


def _sender(
    plan: Plan, sizing: Sizing, private: Path, shared: Path, stack: ExitStack
) -> Callable[..., float]:
    if sizing.transfer == "ipc":
        return by_cuda_ipc
    if sizing.transfer == "nccl" and plan.train:
        from open_rl.samplers.transfer.nccl import NcclTransfer

        nccl = NcclTransfer()
        stack.callback(nccl.close)
        return nccl
    if plan.config.actor.urls or any(seat.node for seat in sizing.placement.actors):
        private = stack.enter_context(private_folder(shared))
    return partial(transfer.by_file, folder=private)
