"""Saves checkpoints, and keeps only the newest few."""

import shutil
from pathlib import Path
from typing import ClassVar

from olmo_core.aliases import PathOrStr
from olmo_core.distributed.utils import get_rank
from olmo_core.train.callbacks import CheckpointerCallback

from open_rl.errors import RolloutError


class CheckpointCallback(CheckpointerCallback):
    """Unlike its base, it prunes the checkpoints of earlier launches too, and saves none at 0."""

    priority: ClassVar[int] = -10  # Last, so that a checkpoint follows its step's evaluation.

    def __init__(self, every: int | None = 50, keep: int | None = 3) -> None:
        super().__init__(save_interval=every, max_checkpoints=keep)
        self._saved_step = 0

    def post_checkpoint_loaded(self, path: PathOrStr) -> None:
        self._saved_step = self.step

    def pre_train(self) -> None:
        pass

    def post_train_batch(self) -> None:
        pass

    def post_step(self) -> None:
        if self.save_interval and self.step % self.save_interval == 0:
            self._save()

    def post_train(self) -> None:
        self._save()

    def on_error(self, exc: BaseException) -> None:
        # These arise between updates, and on every rank, so the state is whole.
        if isinstance(exc, RolloutError):
            self._save()

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        self.trainer.save_checkpoint()
        self._saved_step = self.step
        if self.max_checkpoints and get_rank() == 0:
            saved = sorted(self.checkpointer.find_checkpoints(self.save_folder))
            for _, folder in saved[: -self.max_checkpoints]:
                # Without this file, a half-removed folder no longer counts as a checkpoint.
                Path(folder, self.checkpointer.METADATA_FNAME).unlink()
                shutil.rmtree(folder)
