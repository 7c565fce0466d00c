"""Gives the sampler the trainer's weights before the first step and after each one."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.errors import Stopped
from open_rl.model.weights import hf_buckets
from open_rl.packing.batches import RankBatch
from open_rl.rollout.client import RolloutClient
from open_rl.rollout.publisher import Weights
from open_rl.training.callbacks.interrupt import InterruptCallback
from open_rl.training.callbacks.parity import ParityCallback
from open_rl.training.loader import RolloutDataLoader


@dataclass
class WeightSyncCallback(Callback):
    """Publishes the weights, whose version is the number of the step that made them.

    It also waits for each step's rollouts, since the sampler may need weights during that wait.

    :param rollouts: The run's `Rollouts`.
    """

    priority: ClassVar[int] = 1  # It runs before EvalCallback, which needs the new weights.

    rollouts: RolloutClient

    def pre_train(self) -> None:
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, InterruptCallback):
                self.rollouts.process.stopping = callback.is_asked
        self.rollouts.set_last_step(self.trainer.max_steps or 0)
        self._publish()
        self.rollouts.publisher.paused_seconds = 0.0  # The sampler had nothing to do yet.

    def pre_load_batch(self) -> None:
        if isinstance(loader := self.trainer.data_loader, RolloutDataLoader):
            self.rollouts.set_last_step(self.trainer.max_steps or 0)  # A callback may change it.
            loader.wait_for_step()

    def post_train_batch(self) -> None:
        start, publisher = time.perf_counter(), self.rollouts.publisher
        self._publish()
        self.trainer.record_metric("time/weight_update", time.perf_counter() - start)
        self.trainer.record_metric("time/sampler_paused", publisher.paused_seconds)
        publisher.paused_seconds = 0.0

    def _publish(self) -> None:
        module: Any = self.trainer.train_module
        gather = partial(hf_buckets, module.model, module.compute_dtype, module.sizing.bucket_bytes)
        with suppress(Stopped):  # The step is finished and should be saved. The next wait raises.
            self.rollouts.publisher.publish(Weights(gather, self.step, self._check_parity))

    def _check_parity(self, replies: RankBatch) -> None:
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, ParityCallback):
                callback.check_restarted_actor(replies)
