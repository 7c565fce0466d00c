"""The plain data that flows from a dataset row to a gradient.

Task -> Turn, Turn, ... -> Episode -> Group of episodes -> packs
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Message = dict[str, Any]
# A prompt is plain text, or a list of chat messages.
Prompt = str | list[Message]
# Signals are named arrays of shape [tokens, ...] that travel with tokens from the sampler into the
# packs. "logprobs", the sampler's float32 logprob of each token, is always one of them.
Signals = dict[str, np.ndarray]


@dataclass(slots=True)
class Conversation:
    """Everything that a chat template reads: messages, tool schemas and the template's options."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.options)


@dataclass(slots=True)
class Task:
    """One problem. `origin` names its file and row, and `columns` go to the rewards and the env."""

    origin: str
    prompt: Prompt
    columns: dict[str, Any]
    prompt_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    # The prompt ends in <think>, as R1's template makes it, so a reply starts inside that block.
    opens_reasoning: bool = False
    # The metrics report the task under this dataset name.
    dataset: str = ""
    # In supervised training, this is the episode to imitate.
    demonstration: "Episode | None" = None


@dataclass(slots=True)
class Score:
    """The verdict on one episode. An episode whose `reward` is None is said to abstain."""

    reward: float | None = None
    # The unweighted value of each reward, by its name.
    parts: dict[str, float | None] = field(default_factory=dict)
    timed_out: bool = False
    error: str | None = None
    # A built-in verifier read the answer within its time limit, and gave it 0.
    wrong: bool = False
    extra: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        """Whether a fault, rather than a reward's own choice, left the episode with no reward."""
        return self.reward is None and bool(self.timed_out or self.error)


@dataclass(slots=True)
class Turn:
    """One output of a sampler. `reply_ids` has shape [tokens], and includes any stop token."""

    reply_ids: np.ndarray
    signals: Signals
    # The oldest and the newest version of the weights that sampled it or cached its context.
    policy_versions: tuple[int, int] = (0, 0)
    # The turn ended at a limit on tokens, and not at a stop token.
    truncated: bool = False
    # What the environment or the tools gave for this turn.
    reward: float = 0.0

    @classmethod
    def of(cls, ids: ArrayLike, logprobs: ArrayLike, versions: tuple[int, int] = (0, 0)) -> "Turn":
        """Return a turn whose only signal is its logprobs."""
        signals = {"logprobs": np.asarray(logprobs, np.float32)}
        return cls(np.asarray(ids, np.int32), signals, versions)


@dataclass(slots=True)
class TokenSequence:
    """One unbroken run of tokens to train on: a prompt, then turns and what came between them.

    `reply_ids`, each signal and `tool_mask` have one entry for each token after the prompt.
    `tool_mask` is true on the model's own tokens. It is None if the model wrote them all.
    """

    prompt_ids: np.ndarray
    reply_ids: np.ndarray
    signals: Signals
    tool_mask: np.ndarray | None = None

    @property
    def logprobs(self) -> np.ndarray:
        return self.signals["logprobs"]

    @property
    def token_ids(self) -> np.ndarray:
        return np.concatenate([self.prompt_ids, self.reply_ids])

    @property
    def trained(self) -> np.ndarray:
        """A boolean array of shape [reply tokens] that says which of them the loss covers."""
        return np.ones(len(self.reply_ids), bool) if self.tool_mask is None else self.tool_mask

    def extend(self, observation_ids: np.ndarray, turn: Turn) -> None:
        """Append tokens that the model did not write, and then the turn that followed them."""
        count = len(observation_ids)
        trained = [self.trained, np.zeros(count, bool), np.ones(len(turn.reply_ids), bool)]
        self.tool_mask = np.concatenate(trained)
        self.reply_ids = np.concatenate([self.reply_ids, observation_ids, turn.reply_ids])
        self.signals = {
            name: np.concatenate(
                [self.signals[name], np.zeros_like(new, shape=(count, *new.shape[1:])), new]
            )
            for name, new in turn.signals.items()
        }


@dataclass(slots=True)
class EpisodeText:
    """What rewards and people read of an episode. Training never encodes any of it again."""

    # The text of the last turn, without its tool calls.
    completion: str = ""
    # With tools or an environment, these are all the messages that follow the prompt.
    messages: list[Message] = field(default_factory=list)
    # If an environment added to the task's prompt, this is the prompt that the model saw.
    prompt: list[Message] | None = None
    # A hash of how the environment began the episode. Only episodes that agree on it are compared.
    opening: int | None = None
    # Whether the last turn began inside a reasoning block. None leaves that to the task.
    opens_reasoning: bool | None = None


class Episode:
    """One attempt at a task: a list of turns, and the score that they earned.

    `sequences` lays the turns out as tokens. There is one sequence unless a turn's context did not
    extend the tokens so far, as when a template drops old reasoning. Each later one is a *fork*.

    :param prompt_ids: The prompt, of shape [prompt tokens].
    :param reply_ids: Tokens that already follow the prompt, of shape [tokens]. They count as one
        turn, even if they include tool output.
    :param logprobs: The sampler's logprob of each of `reply_ids`.
    :param tool_mask: 1 for each of `reply_ids` that the model wrote, and 0 for the others.
    """

    def __init__(
        self,
        prompt_ids: ArrayLike,
        reply_ids: ArrayLike = (),
        logprobs: ArrayLike = (),
        tool_mask: ArrayLike | None = None,
    ) -> None:
        prompt, turn = np.asarray(prompt_ids, np.int32), Turn.of(reply_ids, logprobs)
        mask = None if tool_mask is None else np.asarray(tool_mask, bool)
        if len(turn.reply_ids) and not len(prompt):
            raise ValueError("an episode needs a prompt to predict its first token from")
        for name, values in (turn.signals | {"tool_mask": mask}).items():
            if values is not None and values.shape != turn.reply_ids.shape:
                raise ValueError(f"{len(values)} {name} for {len(turn.reply_ids)} reply tokens")
        self.turns = [turn] if len(turn.reply_ids) else []
        self.sequences = [TokenSequence(prompt, turn.reply_ids, turn.signals, mask)]
        self.text, self.score = EpisodeText(), Score()
        # The limit that ended the episode early, if any: "tokens", "turns" or "time".
        self.limit: str | None = None
        # The objective sets these two. The status is "trained", or the reason why it is not.
        self.status: str | None = None
        self.advantage: float | None = None

    def add_turn(self, context_ids: np.ndarray, turn: Turn) -> None:
        """Record a turn with exactly the context in which it was sampled."""
        so_far = self.sequences[-1].token_ids
        if not self.turns:
            self.sequences = [TokenSequence(context_ids, turn.reply_ids, turn.signals)]
        elif common_prefix(so_far, context_ids) == len(so_far):
            self.sequences[-1].extend(context_ids[len(so_far) :], turn)
        else:
            self.sequences.append(TokenSequence(context_ids, turn.reply_ids, turn.signals))
        self.turns.append(turn)

    @property
    def prompt_ids(self) -> np.ndarray:
        return self.sequences[0].prompt_ids

    @property
    def completion(self) -> str:
        return self.text.completion

    @property
    def truncated(self) -> bool:
        """Whether any limit, on tokens, turns or time, ended the episode."""
        return self.limit is not None

    @property
    def interactive(self) -> bool:
        return bool(self.text.messages) or len(self.turns) != 1

    @property
    def policy_versions(self) -> tuple[int, int]:
        """The oldest and the newest version of the weights that sampled any turn."""
        if not self.turns:
            return 0, 0
        return self.turns[0].policy_versions[0], self.turns[-1].policy_versions[1]

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that the loss covers if the episode is trained."""
        return sum(int(sequence.trained.sum()) for sequence in self.sequences)

    @property
    def length(self) -> int:
        """The number of tokens after the prompt, whoever wrote them. `max_tokens` limits it."""
        last = self.sequences[-1]
        written = len(last.prompt_ids) + len(last.reply_ids) - len(self.prompt_ids)
        return max(written, self.trained_tokens)


@dataclass(slots=True)
class Group:
    """The episodes of one task, whose rewards are compared with each other."""

    task: Task
    episodes: list[Episode]

    @property
    def rewards(self) -> list[float | None]:
        return [episode.score.reward for episode in self.episodes]

    def passes(self, goal: float) -> int:
        """Count the rewards that reach `goal`. A margin lets 0.7 + 0.2 + 0.1 count as 1."""
        return sum(reward is not None and reward >= goal - 1e-9 for reward in self.rewards)

    @property
    def trained(self) -> bool:
        return any(episode.status == "trained" for episode in self.episodes)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """Return the number of tokens with which both arrays begin."""
    length = min(len(a), len(b))
    first = (a[:length] != b[:length]).tobytes().find(1)
    return length if first < 0 else first
