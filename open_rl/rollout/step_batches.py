"""Turns the scored groups of a step into one batch for each rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from open_rl.config import ObjectiveConfig
from open_rl.objective.advantages import Advantages
from open_rl.packing.batches import RankBatch, rank_batches
from open_rl.types import Episode, Group


@dataclass(frozen=True)
class StepPacker:
    """Packs have at most `pack_length` tokens. With `pad`, they are padded to whole tiles."""

    objective: ObjectiveConfig
    pack_length: int
    pad: bool = False

    def step_batches(self, groups: Sequence[Group], ranks: int) -> list[RankBatch]:
        """Give each trained episode its advantage, and pack those episodes in the groups' order."""
        if trained := Advantages(self.objective).assign(groups):
            return self.pack(trained, ranks, self.objective.minibatches)
        # A broken sampler can give every reply the same reward, so an empty step still needs its
        # parity check. It packs one group, with token counts of 0 so that nothing is trained.
        batches = self.pack(groups[0].episodes, ranks, self.objective.minibatches)
        for batch in batches:
            batch["token_counts"][:] = 0
            for minibatch in batch["minibatches"]:
                minibatch.token_counts[:] = 0
        return batches

    def pack(self, episodes: list[Episode], ranks: int, minibatches: int = 1) -> list[RankBatch]:
        advantages = [episode.advantage or 0.0 for episode in episodes]
        return rank_batches(
            episodes,
            advantages,
            self.pack_length,
            ranks=ranks,
            pad=self.pad,
            minibatches=minibatches,
        )
