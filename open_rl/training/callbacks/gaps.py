"""Saves each trained token's logprob gap beside its rollout, for the report."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import is_rank_zero
from open_rl.errors import StorageError
from open_rl.storage.saved_rollouts import save_gaps, step_file


@dataclass
class GapsCallback(Callback):
    """Writes the gaps of each step whose rollouts were saved in `folder`."""

    folder: Path
    _trained: bool = False

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._trained = bool(batch["token_counts"].any())

    def post_train_batch(self) -> None:
        if self._trained:
            module: Any = self.trainer.train_module
            gaps = module.token_gaps()
            # The rollouts may not have been saved, or may have filled the disk.
            if is_rank_zero() and step_file(self.folder, self.step).exists():
                with suppress(StorageError):
                    save_gaps(self.folder, self.step, gaps.in_order())
