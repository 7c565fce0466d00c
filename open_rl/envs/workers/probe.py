"""Records how an episode begins, so that preflight can compare the episodes of one row."""

import pickle
import random
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from open_rl.envs.workers.agent_loop import LoopSession
from open_rl.envs.workers.rewardless import why_env_never_rewards, why_loop_never_rewards
from open_rl.envs.workers.session import EnvSession

# Every probe sends these replies, so that the env's responses can be compared.
_REPLIES = ("5", "42", "a")
# This matches ids, times, floats and paths, such as 3f2a9c1e, 12:30 and /tmp/x. They may differ
# between episodes of the same problem.
_INCIDENTAL = re.compile(r"[0-9a-f][0-9a-f-]{7,}|\d+[.:]\d[\d.:]*|(?<!\w)/[\w./-]+")


@dataclass
class Probe:
    """The evidence from one probed episode, which `run.preflight.envs` compares."""

    # This is the repr of the env's opening messages and tools, or of an agent loop's first request.
    opening: str
    # If the source code shows that no reward can ever be given, this is the reason.
    why_no_reward: str | None
    # These are hashes of the env's plain attributes after `reset`, by name.
    state: dict[str, int] = field(default_factory=dict)
    # This is a hash of the global random generators after `reset`, or None if they were not used.
    random_state: int | None = None
    # This is a hash of the env's responses to `_REPLIES`.
    answers: int = 0


async def probe(session: EnvSession | LoopSession, *arguments: Any) -> Probe:
    """Open a session with these arguments, and record how it begins.

    This runs in an env worker that holds no other episode, so any use of the global random
    generators is this session's.
    """
    before = _random_state()
    opening = repr(await session.open(*arguments))
    if isinstance(session, LoopSession):
        return Probe(opening, why_loop_never_rewards(session.function.func))
    after, answers = _random_state(), []
    plain_repr = _PlainRepr().repr
    state = {name: _stable_hash(plain_repr(value)) for name, value in vars(session.env).items()}
    why_no_reward = why_env_never_rewards(session.env, session.tools.values())
    with suppress(Exception):  # An env need not accept these replies.
        for reply in _REPLIES:
            feedback = await session.step(reply)
            answers.append((_stable_hash(repr(feedback.observation)), feedback.reward))
            if feedback.done:
                break
    random_state = None if after == before else after
    return Probe(opening, why_no_reward, state, random_state, hash(tuple(answers)))


class _PlainRepr(reprlib.Repr):
    """Shows a bounded part of integers, text, arrays and containers, and hides other objects."""

    def __init__(self) -> None:
        super().__init__(maxlevel=3, maxstring=2000)
        self.maxtuple = self.maxlist = self.maxdict = self.maxset = self.maxdeque = 40

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, np.ndarray | np.generic):
            return self.repr1(value.flat[:1000].tolist(), level)
        return repr(value) if isinstance(value, bool) else ""


def _stable_hash(text: str) -> int:
    """Hash a text without its ids, times, floats and paths."""
    return hash(_INCIDENTAL.sub("", text))


def _random_state() -> int:
    return hash((random.getstate(), pickle.dumps(np.random.get_state(legacy=False))))
