"""Metrics that describe scored groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import comb
from statistics import fmean, pstdev

from open_rl.episode import Episode, Group
from open_rl.rollout.stream import StepGroups


def step_metrics(groups: StepGroups) -> dict[str, float]:
    """Rewards and lengths cover dropped groups too: without them, a rising reward looks flat."""
    kept, dropped = _episodes(groups.kept.values()), _episodes(groups.dropped.values())
    episodes = kept + dropped
    trained = [episode for episode in kept if episode.score.reward is not None]
    abstained = sum(episode.score.reward is None for episode in episodes)
    metrics: dict[str, float] = {
        "samples/trained": len(trained),
        "samples/dropped_equal_rewards": len(episodes) - len(trained) - abstained,
        "samples/dropped_abstained": abstained,
        "groups/trained": len(groups.kept),
        "groups/dropped": len(groups.dropped),
        "groups/pending": len(groups.cursor.pending),
        "reward/timeouts": sum(episode.score.timed_out for episode in episodes),
        "reward/errors": sum(episode.score.error is not None for episode in episodes),
        "reply/length_mean": fmean(len(episode.reply_ids) for episode in episodes),
        "reply/length_max": max(len(episode.reply_ids) for episode in episodes),
        "reply/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "tokens/sampled": sum(len(episode.reply_ids) for episode in episodes),
    }
    if rewards := _judged(episodes):
        metrics |= {"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)}
    if ages := [groups.cursor.step - 1 - episode.policy_versions[0] for episode in trained]:
        metrics |= {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
    metrics |= {f"reward/{label}/mean": mean for label, mean in _part_means(episodes).items()}
    logged = _means(episode.score.metrics.items() for episode in episodes)
    return metrics | {f"logged/{name}": mean for name, mean in logged.items()}


def eval_metrics(groups: Sequence[Group], pass_reward: float) -> dict[str, float]:
    """An abstention is left out of the mean reward, and does not count as a pass."""
    episodes, samples = _episodes(groups), len(groups[0].episodes)
    rewards = _judged(episodes)
    metrics = {"reward": fmean(rewards)} if rewards else {}
    # The margin lets weights such as 0.7, 0.2 and 0.1 add up to 1.
    passes = [sum(r >= pass_reward - 1e-9 for r in _judged(group.episodes)) for group in groups]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"pass@{k}"] = fmean(pass_at_k(samples, passed, k) for passed in passes)
    metrics["reply_length"] = fmean(len(episode.reply_ids) for episode in episodes)
    metrics["truncated_fraction"] = fmean(episode.truncated for episode in episodes)
    metrics["abstained_fraction"] = 1 - len(rewards) / len(episodes)
    return metrics | {f"reward/{label}": mean for label, mean in _part_means(episodes).items()}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _episodes(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _judged(episodes: Iterable[Episode]) -> list[float]:
    return [episode.score.reward for episode in episodes if episode.score.reward is not None]


def _part_means(episodes: Iterable[Episode]) -> dict[str, float]:
    return _means(episode.score.parts.items() for episode in episodes)


def _means(records: Iterable[Iterable[tuple[str, float | None]]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in (pair for record in records for pair in record):
        if value is not None:
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
