"""Decides when to save a checkpoint, and which to keep."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from olmo_core.aliases import PathOrStr
from olmo_core.distributed.utils import barrier
from olmo_core.train.callbacks import CheckpointerCallback

from open_rl.cluster.ranks import on_rank_zero, ranks_can_act_together
from open_rl.errors import OpenRLError, StorageError
from open_rl.storage.exports import Exporter
from open_rl.storage.saved_rollouts import free_disk_space
from open_rl.system.terminal import say
from open_rl.training.checkpoints import CheckpointWriter

log = logging.getLogger(__name__)


class CheckpointCallback(CheckpointerCallback):
    """Unlike its base, it prunes the checkpoints of earlier launches too, and saves none at 0.

    After an error it saves if the weights are sound. If a checkpoint finds the disk full, it takes
    the room from the oldest files under `rollouts`.
    """

    priority: ClassVar[int] = -10  # Last, so that a checkpoint follows its step's evaluation.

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
        # The steps with the best scores so far, best first.
        self._best: dict[int, float] = {}
        self._best_when_saved: set[int] = set()
        self._writer: CheckpointWriter | None = None
        # The step, the token count and the loader's state, until the next step's first update.
        self._last_step: tuple[int, int, dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": {self._best_metric: self._best}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict.get("best", {}).get(self._best_metric, {})

    def post_checkpoint_loaded(self, path: PathOrStr) -> None:
        self._saved_step = self.step

    def pre_train(self) -> None:
        self._writer = CheckpointWriter(self.trainer, self.save_async, self._prune)
        if self.step:
            self._is_among_best()  # A failure may have put its evaluation off until now.

    def pre_load_batch(self) -> None:
        trainer = self.trainer
        place = trainer.data_loader.state_dict()
        self._last_step = (self.step, trainer.global_train_tokens_seen, place)

    def pre_optim_step(self) -> None:
        self._last_step = None

    def post_train_batch(self) -> None:
        pass

    def post_step(self) -> None:
        assert self._writer
        intervals = (self.save_interval, self._export_every)
        due = self._is_among_best() or any(n and self.step % n == 0 for n in intervals)
        with self._retrying_on_a_full_disk():
            self._writer.check()
        if due:
            self._save(now=self.step == self.trainer.max_steps)

    def post_train(self) -> None:
        self._save(now=True)

    def on_error(self, exc: BaseException) -> None:
        half_updated = getattr(self.trainer.train_module, "half_updated", False)
        if half_updated or not ranks_can_act_together(exc):
            return
        self._forget_unfinished_step()
        try:
            self._save(now=True)
        except Exception as failure:  # The error that ended the run is the one to report.
            cause = failure if isinstance(failure, OpenRLError) else repr(failure)
            log.warning(f"Step {self.step} could not be saved: {cause}")

    def _forget_unfinished_step(self) -> None:
        """Rewind a step that failed before it changed the weights, so that a resume repeats it."""
        trainer = self.trainer
        if self._last_step and self._last_step[0] != self.step:
            trainer._metrics.pop(self.step, None)
            trainer.global_step, trainer.global_train_tokens_seen, place = self._last_step
            trainer.data_loader.load_state_dict(place)

    def _is_among_best(self) -> bool:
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

    def _save(self, *, now: bool) -> None:
        if self._writer is None:
            return
        start = time.perf_counter()
        with self._retrying_on_a_full_disk():
            self._writer.check(wait_for_it=True)
            if self.step != self._saved_step:
                self._write(now=now)
                seconds = time.perf_counter() - start
                self.trainer.record_metric("checkpoint/save_duration_s", seconds)

    def _write(self, *, now: bool) -> None:
        assert self._writer
        self._saved_step, self._best_when_saved = self.step, set(self._best)
        self._writer.write(now=now)

    @contextmanager
    def _retrying_on_a_full_disk(self) -> Iterator[None]:
        """A quota, or another program, can take the room that the rollouts had left free."""
        try:
            yield
        except StorageError as error:
            if not self._make_room(error):
                raise
            with self._retrying_on_a_full_disk():
                self._write(now=True)

    def _make_room(self, error: StorageError) -> bool:
        """If a full disk caused the error, delete the oldest rollouts. Return whether any went."""
        assert self._writer
        folder, size = self._rollouts, self._writer.checkpoint_bytes
        if not (folder and ranks_can_act_together(error)):
            return False
        barrier()  # Every rank has removed its part of the failed checkpoint.

        def remove() -> int:
            # torch.save does not say why a write has failed.
            is_full = error.disk_is_full or shutil.disk_usage(folder.parent).free < size
            return free_disk_space(folder, size) if is_full else 0

        if removed := on_rank_zero(remove):
            log.warning(f"The disk is full, so the {removed:,} oldest files of {folder} are gone.")
        return bool(removed)

    def _prune(self) -> None:
        """A newer checkpoint is whole by now. The last best stays until the next is written."""
        assert self._writer
        saved = self._writer.saved()
        for step in list(saved)[: -self.max_checkpoints] if self.max_checkpoints else ():
            if not (
                step in self._best_when_saved or (self._exporter and self._exporter.needs(step))
            ):
                self._writer.remove(saved[step])
        if self._exporter:
            self._exporter.catch_up()
