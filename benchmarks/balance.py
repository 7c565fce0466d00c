"""How much of a step the ranks are busy, with packs spread over them and with packs filled in turn.

python -m benchmarks.balance
"""

import json

import numpy as np

from open_rl import Episode, pack_sequences, rank_batches
from open_rl.packing.batches import RankBatch, cost_of, deal_packs
from open_rl.packing.packs import empty_pack

PACK_LENGTH = 16384


def episodes(groups: int) -> list[Episode]:
    """16 replies of about 1,000 tokens to each prompt of 200."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(0, 50000, (groups, 200)).repeat(16, axis=0)
    lengths = rng.lognormal(6.6, 0.8, len(prompts)).astype(int).clip(1, 8192)
    return [
        Episode(prompt, rng.integers(0, 50000, length), np.zeros(length))
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def duration(batches: list[RankBatch]) -> float:
    """In tokens. Each round of packs lasts as long as its dearest."""
    return np.array([list(map(cost_of, batch["packs"])) for batch in batches]).max(axis=0).sum()


if __name__ == "__main__":
    for groups, ranks in [(8, 4), (8, 8), (128, 32), (1280, 32)]:
        step = episodes(groups)
        ones = [1.0] * len(step)
        spread = rank_batches(step, ones, PACK_LENGTH, ranks=ranks)
        packs = pack_sequences(step, PACK_LENGTH)
        ideal = sum(map(cost_of, packs)) / ranks
        result = {
            "tokens": int(spread[0]["token_counts"].sum()),
            "ranks": ranks,
            "busy_spread": ideal / duration(spread),
            "busy_filled": ideal / duration(deal_packs([packs], ones, ranks, empty_pack(1))),
        }
        print(json.dumps({name: round(float(value), 2) for name, value in result.items()}))
