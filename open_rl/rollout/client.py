"""The trainer's side of the rollouts. Every rank makes the same calls, and the first acts."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from olmo_core.distributed.utils import get_world_size

from open_rl.cluster.memory import explaining_out_of_memory
from open_rl.cluster.nodes import Node
from open_rl.cluster.ranks import is_rank_zero, on_rank_zero, scatter_from_rank_zero
from open_rl.errors import RolloutError, Stopped
from open_rl.packing.batches import RankBatch
from open_rl.rollout.process import RolloutProcess
from open_rl.rollout.service import Step
from open_rl.rollout.stream import StreamState
from open_rl.run.plan import Plan
from open_rl.run.sizing.fit import Sizing
from open_rl.samplers.transfer.base import WeightBucket, call


class _Weights(NamedTuple):
    gather: Callable[[], Iterator[WeightBucket]]
    version: int
    check: Callable[[RankBatch], None]


class Rollouts:
    """Entering starts the processes without waiting for them; leaving always stops them.

    Samples are saved under `saved`, if given. Once `stopping` is true, any wait raises Stopped.
    """

    def __init__(
        self,
        plan: Plan,
        sizing: Sizing,
        logs: Path,
        saved: Path | None = None,
        *,
        nodes: list[Node] | None = None,
        stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self._arguments = (plan, sizing, nodes or [Node()], logs, saved, stopping)
        self._stopping, self._has_actors = stopping, sizing.backend == "vllm"
        self._weights: _Weights | None = None
        self._owner = self._connected = self._unsent = self._evaluation_comes_first = False
        self._evaluation: Future[Any] | None = None
        self._paused_seconds = 0.0

    def __enter__(self) -> Self:
        self._owner = is_rank_zero()
        if self._owner:
            self._process = RolloutProcess(*self._arguments)
        return self

    def __exit__(self, *_: object) -> None:
        if self._owner:
            self._process.close()

    def publish(
        self,
        gather: Callable[[], Iterator[WeightBucket]],
        version: int,
        check: Callable[[RankBatch], None] = lambda replies: None,
    ) -> None:
        """Returns once the sampler uses the weights, unless an evaluation still needs the old.

        They are then sent as it ends. A restarted actor has them gathered again, and serves only
        after `check` has seen a few of its replies without raising.
        """
        with suppress(Stopped):
            self._connect()
            self._weights, self._unsent = _Weights(gather, version, check), True
            if not on_rank_zero(self._is_evaluating):
                self._send_weights()

    def take_paused_seconds(self) -> float:
        """For which updates have held up the sampler since the last call."""
        seconds, self._paused_seconds = self._paused_seconds, 0.0
        return seconds

    def next_step(self, cursor: StreamState, ranks: int) -> Step:
        """This rank's part of the step after `cursor`."""
        self._connect()
        if not self._weights or self._weights.version != cursor.step:
            raise RolloutError(
                f"step {cursor.step + 1} was asked for, but the sampler has not been given the "
                f"weights of step {cursor.step}; publish them after every step"
            )
        parts = self._call(lambda: self._process.submit("next_step", cursor, ranks))
        if self._evaluation and self._evaluation_comes_first:
            self._call(lambda: self._evaluation)
        return scatter_from_rank_zero(lambda: parts)

    def evaluate(self) -> dict[str, float]:
        self.begin_evaluation()
        result = self.finished_evaluation(wait=True)
        assert result
        return result[1]

    def begin_evaluation(self, *, before_next_step: bool = False) -> None:
        """With `before_next_step`, that step is sampled beside it, but not handed over."""
        self._connect()
        if self._unsent:
            self._send_weights()
        outcome: Future[Any] = Future()
        self._evaluation, self._evaluation_comes_first = outcome, before_next_step

        def accept(done: Future[Any]) -> None:
            if not self._stopping():  # The signal may have reached the workers too, and spoilt it.
                error = done.exception()
                outcome.set_exception(error) if error else outcome.set_result(done.result())

        if self._owner:
            self._process.submit("evaluate").add_done_callback(accept)

    def finished_evaluation(self, *, wait: bool) -> tuple[int, dict[str, float]] | None:
        """The version that was evaluated and its metrics, once."""
        if not (evaluation := self._evaluation):
            return None
        if wait:
            self._call(lambda: evaluation)
        elif on_rank_zero(self._is_evaluating):
            return None
        self._evaluation = None
        return on_rank_zero(evaluation.result)

    def _is_evaluating(self) -> bool:
        return bool(self._evaluation and not self._evaluation.done())

    def _connect(self) -> None:
        if not self._connected:
            self._call(lambda: self._process.started)
            self._call(lambda: self._process.connected)
            self._connected = True

    def _call(self, submit: Callable[[], Any]) -> Any:
        """Gives the first rank the result. All hear from it often, so silence is a fault."""
        pending: Any = self._process.watch(submit()) if self._owner else None

        def poll() -> tuple[bool, bool]:
            process = self._process
            patience = process.stall_seconds if self._connected else process.start_seconds
            done = process.poll(pending, patience, self._evaluation if self._unsent else None)
            needed = process.health.wants_weights and not done
            if self._unsent:  # A new actor can wait for the evaluation, unless that waits for it.
                needed = not self._is_evaluating() or (needed and not process.health.serving)
            return done, needed

        while True:
            done, wanted = on_rank_zero(poll)
            if wanted and self._weights:
                self._send_weights()
            if done:
                return pending and pending.result()

    @explaining_out_of_memory()
    def _send_weights(self) -> None:
        assert self._weights
        gather, version, check = self._weights
        buckets, self._unsent = gather(), False

        def send() -> float:
            try:
                return self._process.send_weights(buckets, version)
            finally:
                deque(buckets, maxlen=0)  # Each is a collective that the others have entered.

        if not self._owner:
            deque(buckets, maxlen=0)
        self._paused_seconds += on_rank_zero(send)
        while self._has_actors and self._check_restarted_actor(check):
            pass

    def _check_restarted_actor(self, check: Callable[[RankBatch], None]) -> bool:
        """Return whether an actor was waiting. The trainer still has the weights that it sent."""
        batches: list[RankBatch] = []

        def sample() -> str | None:
            actor, batches[:] = call(self._process, "sample_restarted_actor", get_world_size())
            return actor

        if actor := on_rank_zero(sample):
            check(scatter_from_rank_zero(lambda: batches))
            on_rank_zero(lambda: call(self._process, "admit_actor", actor))
        return bool(actor)
