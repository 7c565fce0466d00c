"""Computes the metrics of scored groups. docs/metrics.md describes each one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import comb
from statistics import fmean, pstdev

from open_rl.config import pass_at_sizes
from open_rl.rollout.missing_imports import missing_modules
from open_rl.types import Episode, Group


def step_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
    """Return a training step's metrics.

    Rewards and lengths cover dropped groups too, since without them a rising reward looks flat.
    """
    episodes, kept = _episodes(groups), sum(group.trained for group in groups)
    trained = [episode for episode in episodes if episode.status == "trained"]
    metrics: dict[str, float] = {
        "samples/trained": len(trained),
        **{
            f"samples/dropped_{reason}": sum(episode.status == reason for episode in episodes)
            for reason in ("equal_rewards", "abstained", "truncated")
        },
        "groups/trained": kept,
        "groups/dropped": len(groups) - kept,
        "reward/wrong": sum(episode.score.wrong for episode in episodes),
        "reward/timeouts": sum(episode.score.timed_out for episode in episodes),
        "reward/errors": sum(episode.score.error is not None for episode in episodes),
        "reward/missing_imports": sum(bool(missing_modules(episode)) for episode in episodes),
        "reply/length_mean": fmean(episode.length for episode in episodes),
        "reply/length_max": max(episode.length for episode in episodes),
        "reply/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "tokens/sampled": sum(episode.trained_tokens for episode in episodes),
    }
    metrics |= {f"episode/{name}": value for name, value in _interaction(episodes).items()}
    metrics |= _by_dataset(groups)
    if rewards := _judged(episodes):
        metrics |= {"reward/mean": fmean(rewards), "reward/std": pstdev(rewards)}
    if ages := [step - 1 - episode.policy_versions[0] for episode in trained]:
        metrics |= {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
    metrics |= {f"reward/{label}/mean": mean for label, mean in _part_means(episodes).items()}
    logged = _means(episode.score.metrics.items() for episode in episodes)
    return metrics | {f"logged/{name}": mean for name, mean in logged.items()}


def eval_metrics(groups: Sequence[Group], pass_reward: float, prefix: str = "") -> dict[str, float]:
    """Return an eval set's metrics. An abstention is left out of the mean, and is no pass."""
    episodes, samples = _episodes(groups), len(groups[0].episodes)
    rewards = _judged(episodes)
    metrics = {"reward": fmean(rewards)} if rewards else {}
    passes = [group.passes(pass_reward) for group in groups]
    for k in pass_at_sizes(samples):
        metrics[f"pass@{k}"] = fmean(pass_at_k(samples, passed, k) for passed in passes)
    metrics["reply_length"] = fmean(episode.length for episode in episodes)
    metrics["truncated_fraction"] = fmean(episode.truncated for episode in episodes)
    metrics |= {"samples": len(episodes), "abstained": len(episodes) - len(rewards)}
    metrics["abstained_fraction"] = 1 - len(rewards) / len(episodes)
    metrics |= {f"episode/{name}": value for name, value in _interaction(episodes).items()}
    if len({group.task.dataset for group in groups}) > 1:
        metrics |= _by_dataset(groups)
    metrics |= {f"reward/{label}": mean for label, mean in _part_means(episodes).items()}
    return {prefix + key: value for key, value in metrics.items()}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include a pass."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _by_dataset(groups: Sequence[Group]) -> dict[str, float]:
    datasets: dict[str, list[Episode]] = defaultdict(list)
    metrics = {}
    for group in groups:
        datasets[f"dataset/{group.task.dataset}"] += group.episodes
    for name, episodes in datasets.items():
        metrics[f"{name}/samples"] = float(len(episodes))
        metrics[f"{name}/reply_length"] = fmean(episode.length for episode in episodes)
        if rewards := _judged(episodes):
            metrics[f"{name}/reward"] = fmean(rewards)
    return metrics


def _interaction(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the mean turns, tool calls and so on, or nothing if no episode was interactive."""
    if not any(episode.interactive for episode in episodes):
        return {}

    def of(episode: Episode) -> dict[str, float]:
        results = [m["content"] for m in episode.text.messages if m["role"] == "tool"]
        return {
            "turns": len(episode.turns),
            "forks": len(episode.sequences) - 1,
            "tool_calls": len(results),
            "tool_errors": sum(result.startswith("Error:") for result in results),
            **{f"out_of_{limit}": episode.limit == limit for limit in ("tokens", "turns", "time")},
        }

    return _means(of(episode).items() for episode in episodes)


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
