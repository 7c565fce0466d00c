"""Decides when to save a checkpoint, and which checkpoints to keep."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from olmo_core.aliases import PathOrStr
from olmo_core.distributed.utils import (
    all_gather_object,
    barrier,
    get_local_tensor,
    get_local_world_size,
)
from olmo_core.io import is_url
from olmo_core.train import MetricMergeStrategy, ReduceType
from olmo_core.train.callbacks import CheckpointerCallback
from olmo_core.utils import flatten_dict

from open_rl.cluster.memory import free_host_bytes
from open_rl.cluster.ranks import on_rank_zero, ranks_can_act_together
from open_rl.errors import OpenRLError, StorageError
from open_rl.storage.exports import Exporter
from open_rl.storage.saved_rollouts import free_disk_space
from open_rl.system.terminal import say
from open_rl.training.checkpoints import AtomicCheckpointer, remove_partial_checkpoints

log = logging.getLogger(__name__)


class CheckpointCallback(CheckpointerCallback):
    """Saves atomic checkpoints in the Trainer's `save_folder`, a local folder or a bucket's URL.

    Besides the periodic saves, it saves when training ends, and after an error that leaves the
    weights sound. Unlike OLMo-core's callback, it saves nothing at step 0, and it also prunes the
    checkpoints of earlier launches.

    :param every: The number of steps between checkpoints, or None for no periodic ones.
    :param keep: How many of the newest checkpoints to keep, or None to keep all.
    :param best_metric: A metric, such as `eval/test/reward`, whose best steps are saved and spared
        from pruning. Higher is better, unless the name ends in `/loss`.
    :param keep_best: How many of those best steps to keep.
    :param background: Whether training goes on while the files are written. By default it does if
        host memory has room for a copy of the state.
    :param export_every: A second interval at which to save, so that each export has a checkpoint.
    :param exporter: It is told of each new checkpoint, and those it has yet to export are kept.
    :param rollouts: The folder of saved rollouts. If a checkpoint finds the disk full, the oldest
        files in this folder are deleted to make room.
    """

    priority: ClassVar[int] = -10  # It runs last, so a checkpoint follows its step's evaluation.

    def __init__(
        self,
        every: int | None = 50,
        keep: int | None = 3,
        *,
        best_metric: str | None = None,
        keep_best: int = 1,
        background: bool | None = None,
        export_every: int | None = None,
        exporter: Exporter | None = None,
        rollouts: Path | None = None,
    ) -> None:
        super().__init__(save_interval=every, max_checkpoints=keep, save_async=background)
        self._best_metric, self._keep_best, self._exporter = best_metric, keep_best, exporter
        self._export_every, self._saved_step, self._rollouts = export_every, 0, rollouts
        # The best scores so far by step, best first, and those steps as of the latest save.
        self._best: dict[int, float] = {}
        self._best_when_saved: set[int] = set()
        # The step, token count and loader state to rewind to. None once an update has begun.
        self._rewind_to: tuple[int, int, dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": {self._best_metric: self._best}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict.get("best", {}).get(self._best_metric, {})

    def post_attach(self) -> None:
        self._atomic = AtomicCheckpointer(self.checkpointer, self._prune)
        self.trainer.checkpointer = self._atomic

    def post_checkpoint_loaded(self, path: PathOrStr) -> None:
        self._saved_step = self.step

    def pre_train(self) -> None:
        state = flatten_dict(self.trainer.train_module.state_dict_to_save()).values()
        own_bytes = sum(get_local_tensor(t).nbytes for t in state if isinstance(t, torch.Tensor))
        self._checkpoint_bytes = sum(all_gather_object(own_bytes))
        if self.save_async is None:
            has_room = 2 * own_bytes * get_local_world_size() < free_host_bytes()
            self.save_async = all(all_gather_object(has_room))
        if self.save_async and dist.is_initialized():
            # The collectives of a background save must not mix with those of training.
            self.checkpointer.process_group = dist.new_group(backend="gloo")
        on_rank_zero(lambda: remove_partial_checkpoints(self.save_folder))
        if self.step:  # If a failure cut this step's evaluation short, it has only now been made.
            self._update_best()

    def pre_load_batch(self) -> None:
        loader_state = self.trainer.data_loader.state_dict()
        self._rewind_to = (self.step, self.trainer.global_train_tokens_seen, loader_state)

    def pre_optim_step(self) -> None:
        self._rewind_to = None

    def post_train_batch(self) -> None:
        """Do nothing. The base class saves here, which is before the step's evaluation."""

    def post_step(self) -> None:
        intervals = (self.save_interval, self._export_every)
        due = self._update_best() or any(n and self.step % n == 0 for n in intervals)
        with self._retrying_on_a_full_disk():
            self._atomic.check()
        if due:
            self._save(block=self.step == self.trainer.max_steps)

    def pre_log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        # The Trainer hears of a background save only at the end of a step, so this is too long.
        metrics.pop("checkpoint/save_async_duration_s", None)

    def post_train(self) -> None:
        self._save(block=True)

    def on_error(self, exc: BaseException) -> None:
        half_updated = getattr(self.trainer.train_module, "half_updated", False)
        if half_updated or not ranks_can_act_together(exc):
            return
        self._rewind_unfinished_step()
        try:
            self._save(block=True)
        except Exception as failure:  # The error that ended the run is the one to raise.
            cause = failure if isinstance(failure, OpenRLError) else repr(failure)
            log.warning(f"Step {self.step} could not be saved: {cause}")

    def _rewind_unfinished_step(self) -> None:
        """Rewind a step that failed before it changed the weights, so that a resume repeats it."""
        trainer = self.trainer
        if self._rewind_to and self._rewind_to[0] != self.step:
            # The Trainer has no public way to discard metrics. The save would log those of the
            # failed step, and would hang in reducing them if the ranks had recorded different ones.
            trainer._metrics.pop(self.step, None)
            trainer.global_step, trainer.global_train_tokens_seen, loader_state = self._rewind_to
            trainer.data_loader.load_state_dict(loader_state)

    def _update_best(self) -> bool:
        """Rank this step's `best_metric`, if it has one. Return whether it is among the best."""
        name = self._best_metric
        score = self.trainer.get_metric(name) if name else None
        if name is None or score is None or not math.isfinite(score):
            return False
        sign = 1 if name.endswith("/loss") else -1
        scores = self._best | {self.step: float(score)}
        ranked = sorted(scores.items(), key=lambda pair: (sign * pair[1], pair[0]))
        self._best = dict(ranked[: self._keep_best])
        if self.step in self._best:
            say(f"Keeping step {self.step} for its {name} of {float(score):.3f}")
        return self.step in self._best

    def _save(self, *, block: bool) -> None:
        """Wait for the previous save, then save this step unless it has been saved already."""
        start = time.perf_counter()
        with self._retrying_on_a_full_disk():
            self._atomic.check(block=True)
            if self.step != self._saved_step:
                self._write(block=block)
                # The Trainer's own figure leaves out background saves, and the wait for one.
                self.trainer.record_metric(
                    "checkpoint/save_duration_s",
                    time.perf_counter() - start,
                    ReduceType.max,
                    merge_strategy=MetricMergeStrategy.latest,
                )

    def _write(self, *, block: bool) -> None:
        """Save through the Trainer, which logs its metrics first so that they are never behind."""
        self._saved_step, self._best_when_saved = self.step, set(self._best)
        if self.save_async and not block:
            self.trainer.save_checkpoint_async()
        else:
            self.trainer.save_checkpoint()

    @contextmanager
    def _retrying_on_a_full_disk(self) -> Iterator[None]:
        """If a save fails on a full disk, make room and save the current step.

        Saved rollouts leave room for checkpoints, but a quota or another program can take it.
        """
        try:
            yield
        except StorageError as error:
            if not self._make_room(error):
                raise
            with self._retrying_on_a_full_disk():
                self._write(block=True)

    def _make_room(self, error: StorageError) -> bool:
        """If a full disk caused the error, delete the oldest rollouts. Return whether any went."""
        folder, size = self._rollouts, self._checkpoint_bytes
        if not folder or is_url(self.save_folder) or not ranks_can_act_together(error):
            return False
        barrier()  # After this, every rank has removed its part of the failed checkpoint.

        def remove() -> int:
            # torch.save does not say why a write has failed, so the free space is checked too.
            is_full = error.disk_is_full or shutil.disk_usage(folder.parent).free < size
            return free_disk_space(folder, size) if is_full else 0

        if removed := on_rank_zero(remove):
            log.warning(f"The disk is full, so the {removed:,} oldest files of {folder} are gone.")
        return bool(removed)

    def _prune(self) -> None:
        """Remove old checkpoints and wake the exporter, now that a new checkpoint is complete.

        The best steps are those of that checkpoint, so a former best stays until its successor is
        on the disk.
        """
        saved = sorted(self._atomic.find_checkpoints(self.save_folder))
        for step, path in saved[: -self.max_checkpoints] if self.max_checkpoints else ():
            awaits_export = self._exporter and self._exporter.needs(step)
            if not awaits_export and step not in self._best_when_saved:
                self._atomic.remove(path)
        if self._exporter:
            self._exporter.catch_up()
