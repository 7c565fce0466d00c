"""Records how an episode begins, so that `check` can compare episodes of one row."""

import pickle
import random
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from open_rl.envs.workers.agent_loop import LoopSession
from open_rl.envs.workers.session import EnvSession
from open_rl.run.preflight.rewardless import why_env_never_rewards, why_loop_never_rewards

_REPLIES = ("5", "42", "a")
# Ids, times and paths differ between episodes of the same problem.
_INCIDENTAL = re.compile(r"[0-9a-f][0-9a-f-]{7,}|\d+[.:]\d[\d.:]*|(?<!\w)/[\w./-]+")


@dataclass
class Probe:
    # What `reset` returned with the env's tools, or the first request of an agent loop.
    opening: str
    why_no_reward: str | None
    # Hashes of the env's plain attributes after `reset`, by name.
    state: dict[str, int] = field(default_factory=dict)
    # A hash of the global random generators after `reset`, or None if it did not use them.
    random_state: int | None = None
    # A hash of the env's answers to the same few replies.
    answers: int = 0


async def probe(session: EnvSession | LoopSession, *arguments: Any) -> Probe:
    """Open a session with these arguments. This runs in the host, with no other episode."""
    before = _random_state()
    opening = repr(await session.open(*arguments))
    if isinstance(session, LoopSession):
        return Probe(opening, why_loop_never_rewards(session.function.func))
    after, answers = _random_state(), []
    state = {
        name: _stable_hash(_PlainRepr().repr(value)) for name, value in vars(session.env).items()
    }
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
    """Shows a bounded part of whole numbers, text and containers, and no other object."""

    def __init__(self) -> None:
        super().__init__(maxlevel=3, maxstring=2000)
        self.maxtuple = self.maxlist = self.maxdict = self.maxset = self.maxdeque = 40

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, np.ndarray | np.generic):
            return self.repr1(value.flat[:1000].tolist(), level)
        return repr(value) if isinstance(value, bool) else ""


def _stable_hash(text: str) -> int:
    return hash(_INCIDENTAL.sub("", text))


def _random_state() -> int:
    return hash((random.getstate(), pickle.dumps(np.random.get_state(legacy=False))))
