"""Hosts an object in a child process, and lets the parent call the object's methods."""

import asyncio
import inspect
import itertools
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from open_rl.errors import ActorError, OpenRLError
from open_rl.system.processes import Child


class Worker:
    """Builds an object in a new process, and calls its methods through futures.

    The object's async methods run concurrently, and its other methods run one at a time. The future
    `started` completes once the object is built. If the process dies, every pending or later call
    fails with an ActorError.

    :param name: What error messages call the process.
    :param target: The class or factory to call, as "module:name".
    :param args: The arguments for `target`, which must be picklable.
    :param log: A file for the process's output.
    :param env: Variables to add to the process's environment.
    """

    def __init__(
        self,
        name: str,
        target: str,
        *args: Any,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, theirs = Pipe()
        arguments = [__name__, target, str(theirs.fileno())]
        self._child = Child(arguments, env=env, log=log, pass_fds=[theirs.fileno()])
        theirs.close()
        self._name = name
        self._death = ActorError(f"the {name} process died" + (f"; see {log}" if log else ""))
        # This maps each pending call's id to its future, and is None once the process is gone.
        self._calls: dict[int, Future[Any]] | None = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()
        # Sending blocks while the child is busy, so a separate thread does the sending.
        self._sender = ThreadPoolExecutor(1)
        self.started = self.submit("__init__", *args)
        threading.Thread(target=self._receive, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._calls is not None

    @property
    def status(self) -> int | None:
        return self._child.status

    def submit(self, method: str, *args: Any) -> Future[Any]:
        """Call `method` in the child, and return a future of its result.

        An OpenRLError arrives as it was raised. Any other exception arrives as a RuntimeError that
        holds the child's traceback.
        """
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._calls is None:
                future.set_exception(self._death)
            else:
                call = next(self._ids)
                self._calls[call] = future
                self._sender.submit(self._send, call, method, args)
        return future

    def stop(self) -> None:
        """End the process, and fail every pending call."""
        self._child.stop()
        self._abandon_calls()

    def _send(self, call: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            payload = ForkingPickler.dumps((call, method, args))
        except Exception as error:  # The child never hears of this call, so it is answered here.
            with self._lock:
                future = self._calls.pop(call) if self._calls else None
            if future:
                failure = f"could not send the arguments of {method} to the {self._name} process"
                future.set_exception(ActorError(f"{failure}: {error!r}"))
        else:
            self._connection.send_bytes(payload)  # If the child has died, `_receive` reports it.

    def _receive(self) -> None:
        try:
            while True:
                call, result, error = self._connection.recv()
                with self._lock:
                    if self._calls is None:
                        return
                    future = self._calls.pop(call)
                future.set_exception(error) if error else future.set_result(result)
        except (EOFError, OSError):
            pass
        finally:
            self._abandon_calls()

    def _abandon_calls(self) -> None:
        with self._lock:
            calls, self._calls = self._calls or {}, None
        self._sender.shutdown(wait=False, cancel_futures=True)
        for future in calls.values():
            future.set_exception(self._death)


def _serve(target: str, connection: Connection) -> None:
    """Answer calls from the parent until it closes the connection.

    Synchronous methods run on the main thread, where users' code may set alarms or run an event
    loop of its own. Coroutines run on a loop in a second thread.
    """
    loop, sending, instance = asyncio.new_event_loop(), threading.Lock(), None

    def answer(call: int, outcome: Callable[[], Any]) -> None:
        message: tuple[int, Any, Exception | None]
        try:
            message = (call, outcome(), None)
        except OpenRLError as error:
            message = (call, None, error)
        except Exception:
            message = (call, None, RuntimeError(f"in {target}:\n{traceback.format_exc()}"))
        if inspect.iscoroutine(message[1]):
            running = asyncio.run_coroutine_threadsafe(message[1], loop)
            running.add_done_callback(lambda done: answer(call, done.result))
            return
        try:
            payload = pickle.dumps(message)
        except Exception as error:  # Without an answer, the caller would wait for ever.
            payload = pickle.dumps((call, None, RuntimeError(f"in {target}: {error}")))
        with sending:
            connection.send_bytes(payload)

    def invoke(method: str, args: tuple[Any, ...]) -> Any:
        nonlocal instance
        if method != "__init__":
            return getattr(instance, method)(*args)
        instance = resolve_name(target)(*args)
        return None

    def run_loop() -> None:
        try:
            loop.run_forever()
        finally:
            os._exit(1)  # A coroutine called sys.exit(), and its callers must not wait for ever.

    threading.Thread(target=run_loop, daemon=True).start()
    with suppress(EOFError):  # The parent has gone.
        while True:
            call, method, args = connection.recv()
            answer(call, partial(invoke, method, args))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[2]), False)
    os.dup2(2, 1)  # What users' code prints must not land in a command's JSON.
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
