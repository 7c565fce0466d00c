"""Times the packing of a step of 2 million tokens, and of ten times that, on one core."""

import json
import time
from timeit import repeat

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload
from open_rl import Episode, pack_sequences, rank_batches

TOKENS, PACK_LENGTH, VOCABULARY = 2_000_000, 16384, 150_000


def step_of(load: Workload, tokens: int) -> list[Episode]:
    """Each episode's prompt counts towards `tokens`."""
    rng, episodes = np.random.default_rng(0), []
    while tokens > 0:
        episodes += (more := load.episodes(rng, VOCABULARY))
        tokens -= sum(len(episode.sequences[0].token_ids) for episode in more)
    return episodes


def seconds_to_pack(episodes: list[Episode], ranks: int) -> float:
    """For each token, at the best of three."""
    ones = [1.0] * len(episodes)
    times = repeat(
        lambda: rank_batches(episodes, ones, PACK_LENGTH, ranks=ranks, pad=True),
        "import gc; gc.enable()",
        time.process_time,
        repeat=3,
        number=1,
    )
    return min(times) / sum(len(episode.sequences[0].token_ids) for episode in episodes)


def useful_share(load: Workload) -> float:
    """Of the padded packs of ordinary steps: what is neither padding nor a repeated prompt."""
    rng = np.random.default_rng(0)
    steps = [load.episodes(rng, VOCABULARY) for _ in range(50)]
    needed = len(steps) * load.prompts_per_step * load.prompt_tokens
    needed += sum(len(episode.sequences[0].reply_ids) for step in steps for episode in step)
    packs = (pack for step in steps for pack in pack_sequences(step, PACK_LENGTH, pad=True))
    return needed / sum(len(pack.input_ids) for pack in packs)


if __name__ == "__main__":
    for name, load in WORKLOADS.items():
        small, large = step_of(load, TOKENS), step_of(load, 10 * TOKENS)
        result = {"episodes": len(small), "useful_share": useful_share(load)}
        for ranks in (1, 32):
            once, tenfold = (seconds_to_pack(step, ranks) for step in (small, large))
            result |= {f"seconds_{ranks}": once * TOKENS, f"tenfold_{ranks}": 10 * tenfold / once}
        print(json.dumps({"workload": name} | {k: round(v, 3) for k, v in result.items()}))
