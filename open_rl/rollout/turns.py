"""Samples the turns of one episode within its limits, and records each as it was sampled."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from open_rl.envs.env import LimitReached
from open_rl.errors import EnvError
from open_rl.types import Episode, common_prefix

# From a context, a limit on tokens and further stop tokens, to one turn.
Generate = Callable[[np.ndarray, int, tuple[int, ...]], Awaitable[Episode]]

_ID_KEYS = ("prompt_ids", "completion_ids")
_MASK_KEYS = ("env_mask", "tool_mask")
TOKEN_KEYS = (*_ID_KEYS, *_MASK_KEYS, "logprobs")


@dataclass(frozen=True)
class EpisodeLimits:
    # After the prompt, whoever wrote them.
    tokens: int
    prompt_tokens: int
    turns: int = 1
    turn_tokens: int | None = None


class Turns:
    def __init__(self, generate: Generate, limits: EpisodeLimits, prompt_ids: np.ndarray) -> None:
        self._generate, self.limits = generate, limits
        self.episode = Episode(prompt_ids, np.empty(0), np.empty(0), turns=0)

    async def sample(
        self, context: np.ndarray, max_tokens: int | None = None, stop_ids: tuple[int, ...] = ()
    ) -> Episode:
        episode, limits = self.episode, self.limits
        if not episode.turns:
            if not 0 < len(context) <= limits.prompt_tokens:
                raise EnvError(
                    f"the prompt has {len(context):,} tokens, and there is room for 1 to "
                    f"{limits.prompt_tokens:,} (data.max_prompt_tokens)"
                )
            episode.prompt_ids = context
        used = max(episode.trained_tokens, len(context) - len(episode.prompt_ids))
        room = min(limits.tokens - used, limits.turn_tokens or limits.tokens)
        if episode.turns == limits.turns or room < 1:
            raise LimitReached("turns" if episode.turns == limits.turns else "tokens")
        turn = await self._generate(context, min(room, max_tokens or room), stop_ids)
        episode.add_turn(turn)
        if turn.truncated and len(turn.reply_ids) == room:
            episode.limit = "tokens"
        return turn

    def keep_only(self, given: Mapping[str, Any]) -> None:
        """Trains on a loop's own ids and mask, once each target has proved to be as sampled."""
        try:
            prompt, reply = (np.array(given[key], np.int32) for key in _ID_KEYS)
            mask = next((given[key] for key in _MASK_KEYS if given.get(key) is not None), None)
            theirs = Episode(prompt, reply, np.full(len(reply), np.nan), mask)
            tokens = theirs.token_ids
        except (KeyError, ValueError, TypeError, OverflowError) as error:
            raise EnvError(
                f"the loop must return lists {' and '.join(_ID_KEYS)}: {error}"
            ) from None
        logprobs = np.full(len(tokens), np.nan, np.float32)
        for sequence in self.episode.sequences:
            places = len(sequence.prompt_ids) + np.flatnonzero(sequence.trained)
            same = places < common_prefix(tokens, sequence.token_ids)
            logprobs[places[same]] = sequence.logprobs[sequence.trained][same]
        logprobs = logprobs[len(prompt) :]
        if len(forged := np.flatnonzero(theirs.trained & np.isnan(logprobs))):
            raise EnvError(
                f"completion_ids[{forged[0]}] has mask 1, but was not sampled after the tokens "
                "before it. Mask what the environment wrote, and never re-encode sampled text"
            )
        end = len(np.trim_zeros(theirs.trained, "b"))  # What follows the last target is unused.
        episode = self.episode
        episode.prompt_ids, episode.reply_ids, episode.forks = prompt, reply[:end], []
        episode.logprobs, episode.tool_mask = np.nan_to_num(logprobs[:end]), theirs.trained[:end]
