"""Work on a run's steps that is done in the background, and tried again if it fails."""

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
    """Each `wake` has a thread call `work` on every step that is `due` by then."""

    def __init__(
        self, name: str, log: Path, due: Callable[[], Iterable[int]], work: Callable[[int], None]
    ) -> None:
        self._name, self._log, self._due, self._work = name, log, due, work
        self._thread = ThreadPoolExecutor(1)
        # Two, so that `wake` never waits for a process to start or end.
        self._round_lock, self._worker_lock = threading.Lock(), threading.Lock()
        self._round: Future[list[str]] = Future()
        self._round.set_result([])
        self._worker: Worker | None = None
        self._warned: set[int] = set()
        self._stopped = False

    def wake(self) -> Future[list[str]]:
        """Gives the failures of a round that begins after this call."""
        with self._round_lock:
            if not self._stopped and (self._round.running() or self._round.done()):
                self._round = self._thread.submit(self._work_through)
            return self._round

    def call(self, module: str, function: str, *args: Any, timeout: float | None = None) -> Any:
        """In a new process, so that its memory is given back and its death costs one attempt."""
        with self._worker_lock:
            if self._stopped:
                raise Stopped("the run has ended")
            self._worker = Worker(self._name, "importlib:import_module", module, log=self._log)
        try:
            self._worker.started.result()
            return self._worker.submit(function, *args).result(timeout)
        finally:
            with self._worker_lock:
                self._worker.stop()

    def stop(self) -> None:
        with self._round_lock:
            self._stopped = True
        with self._worker_lock:
            if self._worker:
                self._worker.stop()
        self._thread.shutdown()

    def _work_through(self) -> list[str]:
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
