"""Saves each trained token's logprob gap beside its rollout, for the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import on_first_rank
from open_rl.records import save_gaps


@dataclass
class GapsCallback(Callback):
    folder: Path
    _trained: bool = False

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._trained = bool(batch["token_counts"].any())

    def post_train_batch(self) -> None:
        if self._trained:
            module: Any = self.trainer.train_module
            gaps, episodes, forks, _ = module.token_gaps()
            # The sort is stable, and the tokens of one sequence are in order.
            on_first_rank(
                lambda: save_gaps(self.folder, self.step, gaps[np.lexsort((forks, episodes))])
            )
