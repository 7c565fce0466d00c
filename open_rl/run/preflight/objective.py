"""Tries an objective's functions on made-up numbers, so that a fault shows before a run."""

import torch

from open_rl.config import Config
from open_rl.errors import ConfigError, nearest
from open_rl.objective.advantages import Advantages
from open_rl.objective.function import SETTINGS
from open_rl.objective.loss import Loss, Tokens
from open_rl.types import Episode, Group, Score, Task

_TOKENS = 64


def try_objective(config: Config, task: Task, reward_labels: list[str]) -> None:
    """Raise a ConfigError if an option is unused, or if a function fails on made-up input."""
    objective = config.objective
    loss, advantages = Loss(objective, config.rollout.max_tokens), Advantages(objective)
    taken = loss.surrogate.takes | advantages.takes
    for name in objective.options.keys() - taken:
        raise ConfigError(f"objective.options: no function takes {name!r}; {nearest(name, taken)}")
    if config.supervised:
        return
    for key in filter(objective.departs_in, sorted(set(SETTINGS) - taken)):
        raise ConfigError(f"objective.{key}: the surrogate {objective.surrogate} does not take it")
    if objective.ratio_to == "sampler" and not loss.surrogate.takes & {"ratio", "sequence_ratio"}:
        raise loss.surrogate.fault(
            "does not take `ratio`, so nothing would correct it for stale samples. Use `ratio` in "
            "place of `logprobs`, or set objective.ratio_to=trainer"
        )
    _try_surrogate(loss)
    samples = range(config.rollout.samples_per_prompt)
    advantages.assign([Group(task, [_episode(number, reward_labels) for number in samples])])


def _episode(number: int, reward_labels: list[str]) -> Episode:
    ones, reward = torch.ones(number + 1).numpy(), float(number % 2)
    episode = Episode(ones, ones, -ones)
    episode.score = Score(reward, dict.fromkeys(reward_labels, reward))
    episode.text.completion, episode.status = "42", "trained"
    return episode


def _try_surrogate(loss: Loss) -> None:
    """Require a finite gradient, and a loss of each token that no other token affects."""
    columns = torch.rand(8, _TOKENS, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def total(part: slice) -> torch.Tensor:
        logprobs, entropy = columns[:2, part]
        sampled, old, advantages, lengths, *sums = columns[2:, part].detach()
        tokens = Tokens(-logprobs, entropy, -sampled, -old, advantages - 0.5, (9 * lengths).ceil())
        tokens.episode_log_ratios = torch.stack(sums, dim=1) - 0.5
        return loss(tokens)["policy"]

    whole = total(slice(None))
    if not whole.requires_grad:
        raise loss.surrogate.fault("returns a loss that has no gradient")
    if not torch.autograd.grad(whole.sum(), columns)[0].isfinite().all():
        raise loss.surrogate.fault("gives a gradient that is not finite")
    total(slice(0))  # A rank without work runs an empty pack.
    repeats, few = torch.equal(whole, total(slice(None))), slice(_TOKENS // 8)
    if repeats and not torch.allclose(whole[few], total(few), atol=1e-6):
        raise loss.surrogate.fault(
            "makes a token's loss depend on other tokens, so the gradient would change with the "
            "packing. For a whole sample, take `sequence_ratio` or `lengths`"
        )
