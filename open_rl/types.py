"""The plain data that flows from a dataset row to a gradient."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]
# Plain text, or chat messages.
Prompt = str | list[Message]


@dataclass(slots=True)
class Conversation:
    """All that a chat template reads: messages, tool schemas and its own options."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.options)


@dataclass(slots=True)
class Task:
    """One problem. `origin` names its file and row; `columns` go to the rewards and the env."""

    origin: str
    prompt: Prompt
    columns: dict[str, Any]
    prompt_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    # The prompt ends in <think>, as R1's template makes it, so a reply starts inside that block.
    opens_reasoning: bool = False
    # Names it in the metrics.
    dataset: str = ""
    # In supervised training, the episode to imitate.
    demonstration: "Episode | None" = None


@dataclass(slots=True)
class Score:
    """The verdict on one reply. A reward of None abstains."""

    reward: float | None = None
    parts: dict[str, float | None] = field(default_factory=dict)
    timed_out: bool = False
    error: str | None = None
    # A built-in verifier read the answer, in time, and gave it 0.
    wrong: bool = False
    extra: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        """Code that runs out of time has a reward of 0, and is no failure of its verifier."""
        return self.reward is None and bool(self.timed_out or self.error)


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
    # The text of the last turn, less its tool calls.
    completion: str = ""
    # Whether that turn ended at a limit on tokens. An episode can also be truncated between turns.
    cut_off: bool = False
    score: Score = field(default_factory=Score)
    # Where a turn's context does not extend the tokens so far, a further sequence begins.
    forks: list["Episode"] = field(default_factory=list)
    # The task's prompt with what an environment has added to it, if anything.
    prompt: list[Message] | None = None
    # A hash of how an environment began it. Only episodes with the same one are compared.
    opening: int | None = None
    # With tools or an environment, all that follows the prompt.
    messages: list[Message] = field(default_factory=list)
    turns: int = 1
    # The limit that truncated it: tokens, turns or time.
    limit: str | None = None
    # Whether the last turn began inside a reasoning block, if it differs from the task's first.
    opens_reasoning: bool | None = None
    # Once its group is scored for training: `trained`, or why not.
    status: str | None = None
    advantage: float | None = None

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, dtype=np.int32)
        self.reply_ids = np.asarray(self.reply_ids, dtype=np.int32)
        self.logprobs = np.asarray(self.logprobs, dtype=np.float32)
        if len(self.reply_ids) and not len(self.prompt_ids):
            raise ValueError("an episode needs a prompt to predict its first token from")
        for name in ("logprobs", "tool_mask"):
            values = getattr(self, name)
            if values is not None and np.shape(values) != self.reply_ids.shape:
                raise ValueError(f"{len(values)} {name} for {len(self.reply_ids)} reply tokens")

    @property
    def sequences(self) -> list["Episode"]:
        return [self, *self.forks]

    @property
    def interactive(self) -> bool:
        return bool(self.messages) or self.turns != 1

    @property
    def token_ids(self) -> np.ndarray:
        return np.concatenate([self.prompt_ids, self.reply_ids])

    @property
    def trained(self) -> np.ndarray:
        """Which of `reply_ids` are targets."""
        if self.tool_mask is None:
            return np.ones(len(self.reply_ids), bool)
        return np.asarray(self.tool_mask, bool)

    @property
    def trained_tokens(self) -> int:
        return sum(int(sequence.trained.sum()) for sequence in self.sequences)

    @property
    def length(self) -> int:
        """The tokens after the prompt, whoever wrote them, as `rollout.max_tokens` counts."""
        last = self.sequences[-1]
        written = len(last.prompt_ids) + len(last.reply_ids) - len(self.prompt_ids)
        return max(written, self.trained_tokens)

    def add_turn(self, turn: "Episode") -> None:
        """Records a turn with exactly the context that it was sampled in."""
        last = self.sequences[-1]
        so_far = last.token_ids
        if common_prefix(so_far, turn.prompt_ids) == len(so_far):
            between = turn.prompt_ids[len(so_far) :]
            masked = np.zeros(len(between), bool)
            last.tool_mask = np.concatenate([last.trained, masked, turn.trained])
            last.logprobs = np.concatenate([last.logprobs, masked, turn.logprobs])
            last.reply_ids = np.concatenate([last.reply_ids, between, turn.reply_ids])
        else:
            self.forks.append(Episode(turn.prompt_ids, turn.reply_ids, turn.logprobs))
        oldest = (self if self.turns else turn).policy_versions[0]
        self.policy_versions = (oldest, turn.policy_versions[1])
        self.cut_off = turn.truncated
        self.turns += 1


@dataclass(slots=True)
class Group:
    """The episodes of one task, whose rewards are compared with each other."""

    task: Task
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float | None]:
        return [episode.score.reward for episode in self.episodes]

    def passes(self, goal: float) -> int:
        """How many episodes reach it. The margin lets weights of 0.7, 0.2 and 0.1 add up to 1."""
        return sum(reward is not None and reward >= goal - 1e-9 for reward in self.rewards)

    @property
    def trained(self) -> bool:
        return any(episode.status == "trained" for episode in self.episodes)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    first = (a[:length] != b[:length]).tobytes().find(1)
    return length if first < 0 else first
