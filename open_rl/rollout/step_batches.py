"""From the groups of a step to each rank's batch."""

from collections.abc import Sequence
from functools import partial

from open_rl.config import Config
from open_rl.objective.advantages import Advantages
from open_rl.packing.batches import RankBatch, rank_batches
from open_rl.run.sizing.memory import TrainerSizing
from open_rl.types import Group


def step_batches(
    groups: Sequence[Group], config: Config, sizing: TrainerSizing, ranks: int
) -> list[RankBatch]:
    """Also gives each trained episode its advantage. Their ids follow the order of `groups`."""
    pack = partial(
        rank_batches,
        pack_length=sizing.pack_length,
        ranks=ranks,
        pad=sizing.compile,
        minibatches=config.objective.minibatches,
    )
    if trained := Advantages(config.objective).assign(groups):
        return pack(trained, [episode.advantage or 0.0 for episode in trained])
    # A broken sampler earns equal rewards, so an empty step must still measure parity.
    # With no tokens counted, these episodes carry no weight.
    probe = groups[0].episodes
    batches = pack(probe, [0.0] * len(probe))
    for batch in batches:
        batch["token_counts"][:] = 0
        for minibatch in batch["minibatches"]:
            minibatch.token_counts[:] = 0
    return batches
