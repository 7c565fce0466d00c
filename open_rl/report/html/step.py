"""Encodes the rollouts of one step as columns to filter by, and a block that holds their tokens."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from open_rl.report.html.blocks import ABSENT, as_json, encode_block, quantize
from open_rl.report.html.token_text import TokenTexts
from open_rl.types import Episode, Group, common_prefix

# For each (group, sample), this holds the trainer's logprobs minus the sampler's, with shape
# [trained tokens].
Gaps = Mapping[tuple[int, int], np.ndarray]


def step_columns(groups: Mapping[int, Group], gaps: Gaps) -> dict[str, list[Any]]:
    """Return the columns of the page's table, each with one entry for each episode."""
    rows = [
        {
            "group": number,
            "sample": sample,
            "dataset": group.task.dataset,
            "status": episode.status,
            "reward": episode.score.reward,
            "advantage": episode.advantage and round(episode.advantage, 4),
            "length": episode.length,
            "gap": _worst(gaps.get((number, sample))),
            "truncated": int(episode.truncated),
            "failed": int(bool(episode.score.error or episode.score.timed_out)),
        }
        for number, group in groups.items()
        for sample, episode in enumerate(group.episodes)
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _worst(gaps: np.ndarray | None) -> float | None:
    """Return the largest absolute gap, or infinity if any gap is NaN."""
    if gaps is None or not len(gaps):
        return None
    return np.inf if np.isnan(worst := np.abs(gaps).max()) else float(f"{worst:.3g}")


def step_block(groups: Mapping[int, Group], gaps: Gaps, token_texts: TokenTexts) -> bytes:
    """Encode a line of JSON that describes the groups, followed by the planes of their tokens."""
    tokens, described = _TokenBuffer(), {}
    for number, group in groups.items():
        described[number] = {
            "origin": group.task.origin,
            "answer": group.task.columns.get("answer"),
            "prompt": tokens.add(group.task.prompt_ids),
            "samples": [
                _describe(episode, with_text=not token_texts.tokenizer)
                | tokens.add_episode(episode, group.task.prompt_ids, gaps.get((number, sample)))
                for sample, episode in enumerate(group.episodes)
            ],
        }
    return encode_block(as_json(described) + b"\n", *tokens.planes(token_texts))


def _describe(episode: Episode, *, with_text: bool) -> dict[str, Any]:
    score = episode.score
    # Messages after the last turn were never a turn's context, so they are not among the tokens.
    unread = takewhile(lambda message: message["role"] != "assistant", episode.text.messages[::-1])
    return {
        "parts": score.parts,
        "extra": score.extra | score.metrics,
        "error": score.error,
        "timedOut": score.timed_out,
        "versions": episode.policy_versions,
        "turns": len(episode.turns),
        "limit": episode.limit,
        "unread": list(unread)[::-1],
        "completion": episode.completion if with_text else None,
    }


class _TokenBuffer:
    """The tokens of one step, laid end to end. The JSON refers to them by [start, stop] spans."""

    def __init__(self) -> None:
        self._ids: list[np.ndarray] = []
        self._sampled: list[np.ndarray] = []
        self._logprobs = [np.empty(0, np.float32)]
        self._gaps: list[tuple[int, int, np.ndarray]] = []
        self._borders = [0]

    def add(self, ids: np.ndarray, sampled: np.ndarray | None = None) -> list[int]:
        """Append `ids` and return their span. `sampled` is true where the model wrote the token."""
        self._ids.append(ids)
        self._sampled.append(np.zeros(len(ids), bool) if sampled is None else sampled)
        self._borders.append(self._borders[-1] + len(ids))
        return self._borders[-2:]

    def add_episode(
        self, episode: Episode, prompt_ids: np.ndarray, gaps: np.ndarray | None
    ) -> dict[str, Any]:
        """Append an episode's sequences, and return their spans.

        A sequence's context is stored without the prefix that it shares with the previous sequence
        or, for the first sequence, with the group's prompt.
        """
        before, start, sequences = prompt_ids, self._borders[-1], []
        for sequence in episode.sequences:
            shared = common_prefix(before, sequence.prompt_ids)
            context = self.add(sequence.prompt_ids[shared:])
            reply = self.add(sequence.reply_ids, trained := sequence.trained)
            self._logprobs.append(sequence.logprobs[trained])
            sequences.append({"shared": shared, "context": context, "reply": reply})
            before = sequence.token_ids
        if gaps is not None:
            self._gaps.append((start, self._borders[-1], gaps))
        return {"sequences": sequences}

    def planes(self, token_texts: TokenTexts) -> list[bytes]:
        """Return five planes, each of which has one byte for each token.

        The first three are the low, middle and high byte of the number of the token's text. The
        fourth is the token's logprob, and the fifth is its gap.
        """
        ids, sampled = np.concatenate(self._ids), np.concatenate(self._sampled)
        borders = np.diff(sampled, prepend=False, append=False)
        borders[self._borders] = True
        numbers = token_texts.number(ids, borders[:-1]).view(np.uint8).reshape(-1, 4)
        logprobs, gaps = np.full((2, len(ids)), ABSENT, np.int8)
        logprobs[sampled] = quantize(np.concatenate(self._logprobs))
        measured = np.zeros(len(ids), bool)
        for start, stop, _ in self._gaps:
            measured[start:stop] = sampled[start:stop]
        gaps[measured] = quantize(np.concatenate([[], *(values for *_, values in self._gaps)]))
        return [plane.tobytes() for plane in (*numbers.T[:3], logprobs, gaps)]
