"""The plain data that flows from a dataset row to a gradient."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Plain text, or chat messages.
Prompt = str | list[dict[str, Any]]


@dataclass(slots=True)
class Task:
    """One problem. `origin` names its file and row; `columns` go to the reward functions."""

    origin: str
    prompt: Prompt
    columns: dict[str, Any]
    prompt_ids: np.ndarray
    # The prompt ends in <think>, as R1's template makes it, so a reply starts inside that block.
    opens_reasoning: bool = False


@dataclass(slots=True)
class Score:
    """The verdict on one reply. A reward of None abstains."""

    reward: float | None = None
    parts: dict[str, float | None] = field(default_factory=dict)
    timed_out: bool = False
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Episode:
    """One play of a task. `logprobs` and `tool_mask` have one entry per reply token.

    `tool_mask` is 1 for the model's own tokens and 0 for those that something else put there.
    `policy_versions` are the oldest and newest weights that sampled it.
    """

    prompt_ids: np.ndarray
    reply_ids: np.ndarray
    logprobs: np.ndarray
    tool_mask: np.ndarray | None = None
    truncated: bool = False
    policy_versions: tuple[int, int] = (0, 0)
    completion: str = ""
    score: Score = field(default_factory=Score)

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, dtype=np.int32)
        self.reply_ids = np.asarray(self.reply_ids, dtype=np.int32)
        self.logprobs = np.asarray(self.logprobs, dtype=np.float32)
        if not len(self.prompt_ids):
            raise ValueError("an episode needs a prompt to predict its first token from")
        for name in ("logprobs", "tool_mask"):
            values = getattr(self, name)
            if values is not None and np.shape(values) != self.reply_ids.shape:
                raise ValueError(f"{len(values)} {name} for {len(self.reply_ids)} reply tokens")


@dataclass(slots=True)
class Group:
    """The episodes of one task, whose rewards are compared with each other."""

    task: Task
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float | None]:
        return [episode.score.reward for episode in self.episodes]
