"""Decides when the trainer's weights go to the sampler, and sends them.

Gathering weights is a collective, so every rank makes the same calls here. Rank 0 alone talks to
the rollout process, and tells the others what to do twice a second.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any, NamedTuple

from olmo_core.distributed.utils import get_world_size

from open_rl.cluster.memory import explaining_out_of_memory
from open_rl.cluster.ranks import is_rank_zero, on_rank_zero, scatter_from_rank_zero
from open_rl.packing.batches import RankBatch
from open_rl.rollout.process import RolloutProcess
from open_rl.samplers.transfer.base import WeightBucket, call


class Weights(NamedTuple):
    """The weights after `version` steps. `gather` yields them in buckets, on every rank."""

    gather: Callable[[], Iterator[WeightBucket]]
    version: int
    # This raises an error if a restarted actor's replies disagree with these weights.
    check_parity: Callable[[RankBatch], None] = lambda replies: None


class State(Enum):
    EMPTY = auto()  # The trainer has published nothing yet.
    DUE = auto()  # The trainer has newer weights than the sampler, and they can be sent now.
    HELD = auto()  # The trainer has newer weights, but an evaluation still needs the old ones.
    SENT = auto()  # The sampler has the newest weights. Only a restarted actor needs them again.


class WeightPublisher:
    """Owns every weight update, the update of a restarted actor, and the hold for an evaluation."""

    def __init__(self, process: RolloutProcess) -> None:
        self._process = process
        self.weights: Weights | None = None
        self._sent: Weights | None = None
        # This is the evaluation that has started and not been collected, if there is one.
        self._evaluation: Future[Any] | None = None
        self.evaluating_version: int | None = None
        # Updates have paused the sampler for this long. Whoever logs it sets it back to 0.
        self.paused_seconds = 0.0

    @property
    def state(self) -> State:
        """The present state. Only rank 0 hears an evaluation end, so only it may act on this."""
        if self.weights is None:
            return State.EMPTY
        if self.weights is self._sent:
            return State.SENT
        return State.HELD if self._evaluation and not self._evaluation.done() else State.DUE

    def publish(self, weights: Weights) -> None:
        """Send the weights now or, if an evaluation holds them, during a later `wait_for`."""
        self.weights = weights
        self.wait_for(None)

    def start_evaluation(self) -> None:
        """Evaluate the newest weights, and hold any newer ones until that evaluation ends."""
        self.wait_for(None)
        self.evaluating_version = self.weights.version if self.weights else 0
        self._evaluation = self._process.evaluate() if is_rank_zero() else Future()

    def collect_evaluation(self, *, wait: bool) -> tuple[int, dict[str, float]] | None:
        """Return the evaluated version and its metrics once, or None if there is no result."""
        if not (evaluation := self._evaluation):
            return None
        if wait:
            self.wait_for(evaluation)
        elif not on_rank_zero(evaluation.done):
            return None
        self._evaluation = self.evaluating_version = None
        return on_rank_zero(evaluation.result)

    def wait_for(self, pending: Future[Any] | None) -> None:
        """Wait until the sampler is up and rank 0's `pending` is done. Send any due weights."""
        self._process.begin_wait()
        done = False
        while not done:
            done, send = on_rank_zero(lambda: self._poll(pending))
            if send:
                self._send()

    def _poll(self, pending: Future[Any] | None) -> tuple[bool, bool]:
        """Wait a moment. Return whether the wait is over, and whether to send weights now."""
        process = self._process
        if not process.poll_startup():
            return False, False
        wake_on = None if self.state is State.SENT else self._evaluation
        done = pending is None or process.poll(pending, wake_on)
        actor_waits = process.health.wants_weights and not done
        if self.state is State.HELD:
            # Hold new weights until the evaluation ends, unless no actor is left to finish it.
            return done, actor_waits and not process.health.serving
        return done, self.state is State.DUE or (self.state is State.SENT and actor_waits)

    @explaining_out_of_memory()
    def _send(self) -> None:
        assert self.weights
        gather, version, check_parity = self._sent = self.weights
        buckets = gather()

        def send() -> float:
            try:
                return self._process.send_weights(buckets, version)
            finally:
                deque(buckets, maxlen=0)  # The other ranks have entered each bucket's collective.

        if not is_rank_zero():
            deque(buckets, maxlen=0)
        self.paused_seconds += on_rank_zero(send)
        while self._admit_restarted_actor(check_parity):
            pass

    def _admit_restarted_actor(self, check_parity: Callable[[RankBatch], None]) -> bool:
        """Let one restarted actor serve once it passes the check. Return False if none waits."""
        batches: list[RankBatch] = []

        def sample() -> str | None:
            actor, batches[:] = call(self._process, "sample_restarted_actor", get_world_size())
            return actor

        if actor := on_rank_zero(sample):
            check_parity(scatter_from_rank_zero(lambda: batches))
            on_rank_zero(lambda: call(self._process, "admit_actor", actor))
        return bool(actor)
