"""The trainer's side of the rollouts. Every rank makes the same calls, and rank 0 acts on them."""

from open_rl.cluster.ranks import is_rank_zero, scatter_from_rank_zero
from open_rl.errors import RolloutError
from open_rl.rollout.process import RolloutProcess
from open_rl.rollout.publisher import WeightPublisher
from open_rl.rollout.service import Step
from open_rl.rollout.stream import StreamState


class RolloutClient:
    """Asks the rollout process for steps and evaluations. An epoch has `steps_per_epoch` steps."""

    def __init__(self, process: RolloutProcess, steps_per_epoch: int) -> None:
        self.process, self.publisher = process, WeightPublisher(process)
        self.steps_per_epoch = steps_per_epoch

    def set_last_step(self, step: int) -> None:
        """Tell the stream where training ends, so that it samples nothing beyond that step."""
        if is_rank_zero():
            self.process.submit("set_last_step", step)

    def next_step(self, state: StreamState, ranks: int) -> Step:
        """Wait for the step that follows `state`, and return this rank's part of it."""
        weights = self.publisher.weights
        if not weights or weights.version != state.step:
            raise RolloutError(
                f"step {state.step + 1} was asked for, but the sampler has not been given the "
                f"weights of step {state.step}; publish them after every step"
            )
        parts = self.process.submit("next_step", state, ranks) if is_rank_zero() else None
        self.publisher.wait_for(parts)
        return scatter_from_rank_zero(lambda: parts.result() if parts else [])

    def evaluate(self) -> dict[str, float]:
        """Evaluate the newest weights on every eval set, and return the metrics."""
        self.publisher.start_evaluation()
        result = self.publisher.collect_evaluation(wait=True)
        assert result
        return result[1]
