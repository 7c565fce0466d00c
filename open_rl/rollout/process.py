"""Rank 0's handle on the rollout process. Every wait on that process has a deadline."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from open_rl.errors import OpenRLError, StallError, Stopped
from open_rl.samplers.base import Health
from open_rl.samplers.transfer.base import WeightBucket
from open_rl.system.worker import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_CLOSE_SECONDS = 12
# A number of seconds, and the key of the config that sets it.
Timeout = tuple[float, str]


class RolloutProcess:
    """Calls the methods of a `RolloutService` in another process, and watches its progress.

    A wait fails once nothing has been sampled or scored for the time `stall`. The limit is `start`
    while the sampler starts, and `update` during a weight update.
    """

    def __init__(self, log: Path, stall: Timeout, start: Timeout, update: Timeout) -> None:
        self._log, self._stall, self._start, self._update = log, stall, start, update
        # Once this returns True, any wait raises Stopped.
        self.stopping: Callable[[], bool] = lambda: False
        self._report: Future[Any] | None = None
        self._progress: list[int] = []
        self._failures_logged = 0
        self.begin_wait()

    def start(self, target: str, *args: Any, transfer: Callable[..., float]) -> None:
        """Start a process that runs the service `target(*args)`. `transfer` sends it weights."""
        self._worker, self._transfer = Worker("rollout", target, *args, log=self._log), transfer
        # The actors start now, while the trainer loads and compiles.
        self._startup = [self._worker.started, self._worker.submit("connect")]

    def close(self) -> None:
        """Stop the actors first, so that they are gone, and not just ending, on return."""
        try:
            with suppress(OpenRLError, RuntimeError, TimeoutError):
                if self._worker.started.done():
                    self._worker.submit("close").result(_CLOSE_SECONDS)
        finally:
            self._worker.stop()

    def submit(self, method: str, *args: Any) -> Future[Any]:
        self.begin_wait()
        return self._worker.submit(method, *args)

    def send_weights(self, buckets: Iterable[WeightBucket], version: int) -> float:
        """Give the sampler these weights, and return the seconds for which it paused."""
        return self._transfer(self, buckets, version)

    def evaluate(self) -> Future[Any]:
        """Start an evaluation. Its future never resolves if a stop signal comes first."""
        outcome: Future[Any] = Future()

        def accept(done: Future[Any]) -> None:
            if not self.stopping():  # The signal may have killed workers and spoilt the result.
                error = done.exception()
                outcome.set_exception(error) if error else outcome.set_result(done.result())

        self.submit("evaluate").add_done_callback(accept)
        return outcome

    def begin_wait(self) -> None:
        """Restart the stall clock, and forget any report of health from before this wait."""
        self._moved_at = time.monotonic()
        self.health, self._report_is_current = Health(), False

    def result(self, call: Future[Any]) -> Any:
        """Return the result of a call in a weight update, while the other ranks are blocked."""
        while not self.poll(call, timeout=self._update):
            pass
        return call.result()

    def poll_startup(self) -> bool:
        """Wait a moment for the sampler to start, and return whether it has."""
        while self._startup and self.poll(self._startup[0], timeout=self._start):
            del self._startup[0]
            self.begin_wait()
        return not self._startup

    def poll(
        self, call: Future[Any], wake_on: Future[Any] | None = None, timeout: Timeout | None = None
    ) -> bool:
        """Wait a moment for `call` or `wake_on`, and return whether `call` is done.

        Raise an error if the call failed, the process has stalled, or the run should stop.
        """
        done = call in wait({call, wake_on or call}, _POLL_SECONDS, FIRST_COMPLETED).done
        if self.stopping():  # This comes first, since the signal may have spoilt the result.
            raise Stopped("a signal stopped the run")
        if done:
            call.result()
        if self._report and self._report.done():
            self._read_report(*self._report.result())
            self._report = None
        if self._worker.started.done() and not self._report:
            self._report, self._report_is_current = self._worker.submit("report"), True
        seconds, key = timeout or self._stall
        if not done and time.monotonic() - self._moved_at > seconds:
            raise StallError(
                f"nothing was sampled or scored for {seconds:g} s ({key}), "
                f"while the trainer waited. See {self._log}"
            )
        return done

    def _read_report(self, progress: list[int], health: Health, notices: list[str]) -> None:
        for notice in notices:
            log.warning(notice)
        if progress != self._progress or health.starting:  # An actor's start has its own deadline.
            self._moved_at = time.monotonic()
        for loss in health.losses[self._failures_logged :]:
            log.warning("Replacing an actor: %s", loss)
        self._progress, self._failures_logged = progress, len(health.losses)
        self.health = health if self._report_is_current else Health()
