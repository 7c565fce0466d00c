"""Does a task for each of a run's steps in the background, and tries again after a failure."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from open_rl.errors import Stopped
from open_rl.system.worker import Worker

logger = logging.getLogger(__name__)


class RetryQueue:
    """Works in rounds on one thread. Each round calls `work` on every step that `due` returns."""

    def __init__(
        self, name: str, log: Path, due: Callable[[], Iterable[int]], work: Callable[[int], None]
    ) -> None:
        self._name, self._log, self._due, self._work = name, log, due, work
        self._thread, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._round: Future[list[str]] = Future()
        self._worker: Worker | None = None
        self._warned: set[int] = set()
        self._stopped = False

    def wake(self) -> Future[list[str]]:
        """Queue a round in place of any that has not begun, and return a future of its failures."""
        self._round.cancel()
        self._round = self._thread.submit(self._run_round)
        return self._round

    def call(self, module: str, function: str, *args: Any, timeout: float | None = None) -> Any:
        """Call a function in a new process, which frees its memory and can die without harm."""
        with self._lock:
            if self._stopped:
                raise Stopped("the run has ended")
            self._worker = Worker(self._name, "importlib:import_module", module, log=self._log)
        try:
            self._worker.started.result()
            return self._worker.submit(function, *args).result(timeout)
        finally:
            with self._lock:
                self._worker.stop()

    def stop(self) -> None:
        """Kill the process of the current call, and wait for the thread to end."""
        with self._lock:
            self._stopped = True
            if self._worker:
                self._worker.stop()
        self._thread.shutdown()

    def _run_round(self) -> list[str]:
        failures = []
        for step in sorted(self._due()):
            try:
                self._work(step)
            except Exception as error:
                failures.append(f"the {self._name} of step {step} failed: {error}")
                if not self._stopped and step not in self._warned:
                    self._warned.add(step)
                    logger.warning("Will try again later: %s", failures[-1])
        return failures
