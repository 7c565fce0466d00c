"""Gives the sampler the trainer's weights before the first step and after each one."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.model.weights import hf_buckets
from open_rl.packing.batches import RankBatch
from open_rl.rollout.client import Rollouts
from open_rl.training.callbacks.parity import ParityCallback


@dataclass
class WeightSyncCallback(Callback):
    """The version of the weights is the number of the step that made them."""

    priority: ClassVar[int] = 1  # Before an evaluation.

    rollouts: Rollouts

    def pre_train(self) -> None:
        self._publish()
        self.rollouts.take_paused_seconds()  # It had nothing to do yet.

    def post_train_batch(self) -> None:
        start = time.perf_counter()
        self._publish()
        self.trainer.record_metric("time/weight_update", time.perf_counter() - start)
        self.trainer.record_metric("time/sampler_paused", self.rollouts.take_paused_seconds())

    def _publish(self) -> None:
        module: Any = self.trainer.train_module
        gather = partial(
            hf_buckets, module.policy, module.compute_dtype, module.sizing.bucket_bytes
        )
        self.rollouts.publish(gather, self.step, self._check_restarted_actor)

    def _check_restarted_actor(self, replies: RankBatch) -> None:
        for callback in self.trainer.callbacks.values():
            if isinstance(callback, ParityCallback):
                callback.check_restarted_actor(replies)
