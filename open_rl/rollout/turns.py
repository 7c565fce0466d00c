"""Samples the turns of one episode within its limits, and records each as it was sampled."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from open_rl.envs.env import LimitReached
from open_rl.errors import EnvError
from open_rl.types import Episode, Turn, common_prefix

# Samples one turn, given the context's ids, a limit on its tokens, and extra stop tokens.
Generate = Callable[[np.ndarray, int, tuple[int, ...]], Awaitable[Turn]]

# An agent loop may return the tokens to train on under these keys, which are TRL's.
_ID_KEYS = ("prompt_ids", "completion_ids")
_MASK_KEYS = ("env_mask", "tool_mask")
TOKEN_KEYS = (*_ID_KEYS, *_MASK_KEYS, "logprobs")


@dataclass(frozen=True)
class EpisodeLimits:
    """The bounds of one episode. `tokens` counts all that follow the prompt, whoever wrote them."""

    tokens: int
    prompt_tokens: int
    turns: int = 1
    turn_tokens: int | None = None


class TurnSampler:
    """Builds `episode` one turn at a time."""

    def __init__(self, generate: Generate, limits: EpisodeLimits, prompt_ids: np.ndarray) -> None:
        self._generate, self.limits = generate, limits
        self.episode = Episode(prompt_ids)

    async def sample(
        self, context: np.ndarray, max_tokens: int | None = None, stop_ids: tuple[int, ...] = ()
    ) -> Turn:
        """Sample and record the turn after `context`. Raise LimitReached if there is no room."""
        episode, limits = self.episode, self.limits
        if not episode.turns and not 0 < len(context) <= limits.prompt_tokens:
            raise EnvError(
                f"the prompt has {len(context):,} tokens, and there is room for 1 to "
                f"{limits.prompt_tokens:,} (data.max_prompt_tokens)"
            )
        if len(episode.turns) == limits.turns:
            raise LimitReached("turns")
        after_prompt = len(context) - len(episode.prompt_ids) if episode.turns else 0
        used = max(episode.trained_tokens, after_prompt)
        if (room := min(limits.tokens - used, limits.turn_tokens or limits.tokens)) < 1:
            raise LimitReached("tokens")
        turn = await self._generate(context, min(room, max_tokens or room), stop_ids)
        episode.add_turn(context, turn)
        if turn.truncated and len(turn.reply_ids) == room:
            episode.limit = "tokens"
        return turn

    def keep_only(self, given: Mapping[str, Any]) -> None:
        """Train on the ids and the mask that an agent loop returned, in place of every turn.

        Each token that the mask trains must have been sampled after exactly the tokens before it.
        Its signals come from that sampling, and never from the loop.
        """
        try:
            prompt, reply = (np.array(given[key], np.int32) for key in _ID_KEYS)
            mask = next((given[key] for key in _MASK_KEYS if given.get(key) is not None), None)
            (kept,) = Episode(prompt, reply, np.zeros(len(reply)), mask).sequences
            tokens, trained = kept.token_ids, kept.trained
        except (KeyError, ValueError, TypeError, OverflowError) as error:
            raise EnvError(
                f"the loop must return lists {' and '.join(_ID_KEYS)}: {error}"
            ) from None
        sampled = np.zeros(len(tokens), bool)
        signals = {
            name: np.zeros_like(values, shape=(len(tokens), *values.shape[1:]))
            for name, values in self.episode.sequences[0].signals.items()
        }
        for sequence in self.episode.sequences:
            places = len(sequence.prompt_ids) + np.flatnonzero(sequence.trained)
            same = places < common_prefix(tokens, sequence.token_ids)
            sampled[places[same]] = True
            for name, values in sequence.signals.items():
                signals[name][places[same]] = values[sequence.trained][same]
        if len(forged := np.flatnonzero(trained & ~sampled[len(prompt) :])):
            raise EnvError(
                f"completion_ids[{forged[0]}] has mask 1, but was not sampled after the tokens "
                "before it. Mask what the environment wrote, and never re-encode sampled text"
            )
        end = len(np.trim_zeros(trained, "b"))  # Tokens after the last trained one have no effect.
        kept.reply_ids, kept.tool_mask = reply[:end], trained[:end]
        kept.signals = {name: values[len(prompt) :][:end] for name, values in signals.items()}
        self.episode.sequences = [kept]
