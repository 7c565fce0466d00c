"""`check` refuses an env that never rewards, or that gives a group different problems."""

import asyncio
import functools
import itertools
import random
import tempfile
import time
import uuid

import numpy as np
import pytest

import scripted
import tiny
from open_rl import Env, Feedback
from open_rl.envs.builtin.calculator import calculator
from open_rl.envs.builtin.openenv import OpenEnv
from open_rl.envs.workers.probe import probe
from open_rl.envs.workers.rewardless import why_loop_never_rewards
from open_rl.envs.workers.session import EnvSession
from open_rl.errors import EnvError
from open_rl.objective.advantages import select
from open_rl.run.preflight.envs import _difference
from open_rl.types import Group
from openenv_game import openenv_server
from scripted import episodes


def probes(build, times=1):
    async def once():
        session = EnvSession(build, [calculator], 4000)
        try:
            return await probe(session, {"seed": 3}, 1000)
        finally:
            await session.close(failed=True)

    return [asyncio.run(once()) for _ in range(times)]


def with_bonus(step):
    @functools.wraps(step)
    def wrapper(self, reply):
        return Feedback(step(self, reply).observation, 1.0)

    return wrapper


def submit(answer: str) -> Feedback:
    return Feedback(reward=float(answer == "x"))


class Misspelt(Env):
    def act(self, reply):
        return Feedback(reward=1.0)


class Chatty(Env):
    async def step(self, reply):
        return Feedback("More.", 0) if reply else Feedback(done=True, reward=0.0)


class Toolbox(Env):
    def reset(self, row):
        self.room, self.tools = "hall", [self.look, self.go, self.add]

    def add(self, a: int, b: int):
        return a + b

    def look(self) -> str:
        return self.room

    def go(self, room: str):
        return Feedback(f"You are in the {room}.")


class Forgetful(Env):
    def step(self, reply):
        return Feedback(reward=1.0)

    def final_reward(self):
        self.total = 1.0


class Rare(Chatty):
    def step(self, reply):
        if reply == "open sesame":
            return Feedback(None, 1)
        return Feedback("No.")


class AtTheEnd(Chatty):
    won = False

    def final_reward(self):
        return 1 if self.won else None


class Delegating(Env):
    def step(self, reply):
        return submit(reply)


class Decorated(Env):
    @with_bonus
    def step(self, reply):
        return Feedback("More.")


class ByTool(Env):
    tools = (submit,)


class ByToolOfSomeRows(Env):
    def reset(self, row):
        self.tools = [submit] if row["seed"] == 77 else []


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (Env, "it has no `step`, it has no `final_reward`"),
        (Misspelt, "it has no `step`"),
        (Chatty, "its `step` returns no Feedback with a reward"),
        (Toolbox, "no tool returns"),
        (Forgetful, "always returns None"),
        *((e, None) for e in (Rare, AtTheEnd, Delegating, Decorated, ByTool, ByToolOfSomeRows)),
    ],
)
def test_only_an_env_that_cannot_reward_is_said_not_to(env, cause):
    (found,) = probes(env)
    assert cause in found.why_no_reward if cause else found.why_no_reward is None


def test_only_a_loop_that_cannot_reward_is_said_not_to():
    def silent(sample, prompt_ids):
        sample(prompt_ids)

    def misspelt(row):
        return {"rewards": 1} if row else dict(row=row)  # noqa: C408

    def rare(row):
        return {"reward": 1} if row else None

    def unknown(row):
        return {**row}

    causes = map(why_loop_never_rewards, (silent, misspelt, rare, unknown))
    assert [bool(cause) for cause in causes] == [True, True, False, False]


def game(draw, shows=False, hints=False, noise=False):
    class Game(Env):
        def reset(self, row):
            self.secret = draw(row)
            self.folder, self.id, self.began = tempfile.mktemp(), str(uuid.uuid4()), time.time()
            return f"Find {self.secret}." if shows else "Find it."

        def step(self, reply):
            hint = f"Off by {self.secret - len(reply)}." if hints else f"Not in {self.folder}."
            return Feedback(hint, random.random() * noise)

    return Game


def reseeding(row):
    random.seed(row["seed"])
    return random.randrange(1000)


@pytest.mark.parametrize(
    ("env", "evidence"),
    [
        (game(lambda row: random.randrange(1000), shows=True), "one begins with"),
        (game(lambda row: random.randrange(1000)), "`self.secret` differs"),
        (game(lambda row: np.random.permutation(9)), "`self.secret` differs"),
        (game(lambda row: random.Random().randrange(1000), hints=True), "`self.secret` differs"),
        (game(lambda row: row["seed"], shows=True, hints=True), None),
        (game(lambda row: row["seed"], noise=True), None),
        (game(reseeding, shows=True), None),
        (game(lambda row, counter=itertools.count(): next(counter)), None),  # noqa: B008
    ],
)
def test_a_random_problem_is_told_from_a_fixed_one(env, evidence):
    found = _difference(probes(env, 6), is_remote=False)
    assert evidence in found if evidence else found is None


@pytest.mark.slow
@pytest.mark.parametrize(("shown", "evidence"), [("hint", "one begins"), ("guesses", "hidden")])
def test_a_server_that_ignores_the_seed_is_found(shown, evidence):
    with openenv_server(ignores_seed=True) as url:
        found = probes(functools.partial(OpenEnv, url, "guess", [shown]), 4)
    assert evidence in _difference(found, is_remote=True)


@pytest.mark.slow
def test_check_refuses_a_server_that_ignores_the_seed(chatml_model, tmp_path):
    with openenv_server(ignores_seed=True) as url, pytest.raises(EnvError, match="the `seed` of"):
        env = {"name": "openenv", "options": {"url": url, "action_field": "guess"}}
        scripted.plan_for(tmp_path, chatml_model, data={"train": "seeds:0-0"}, env=env, reward=[])


MOODY = """
import itertools, open_rl
counter = itertools.count()
class Moody(open_rl.Env):
    def reset(self, row):
        return f"Say {next(counter) % 4 // 3 if row['varies'] else 0}."
"""


def test_check_refuses_both_faults(chatml_model, tmp_path):
    rows = [{"varies": place == 2, "answer": 4} for place in range(4)]
    plan = functools.partial(scripted.plan_for, tmp_path, chatml_model, MOODY, rows)
    with pytest.raises(EnvError, match="Moody can never give a reward: it has no `step`"):
        plan(env="MINE:Moody", reward=[])
    with pytest.raises(EnvError, match=r"line 3 begin from different problems.*Say 0.*Say 1"):
        plan(env="MINE:Moody")


@pytest.mark.slow
@pytest.mark.parametrize("checked", [True, False])
def test_episodes_that_began_differently_are_not_compared(checked, chatml_model, tmp_path):
    env = {"name": "MINE:Moody", "check_same_problem": checked}
    rows = [{"varies": not checked, "answer": 4}]
    plan = scripted.plan_for(tmp_path, chatml_model, MOODY, rows, env=env)
    plan.train[0].columns["varies"] = True  # This stands for a row that `check` did not try.
    group = episodes(plan, ["4"], ["5"], ["4"], ["5"])
    assert select(Group(plan.train[0], group), tiny.config().objective, True)
    for episode in group:
        odd = checked and episode.text.prompt[0]["content"] == "Say 1."
        assert episode.status == ("abstained" if odd else "trained")
        assert ("different problems" in (episode.score.error or "")) == odd
    assert len({episode.text.prompt[0]["content"] for episode in group}) == 2


def test_a_passage_is_left_for_the_env_to_show(chatml_model, tmp_path):
    rows = [{"question": "Which?", "context": "It is 4.", "answer": 4, "varies": False}]
    (task,) = scripted.plan_for(tmp_path, chatml_model, MOODY, rows, env="MINE:Moody").train
    assert task.prompt == [{"role": "user", "content": "Which?"}]
    assert task.columns["context"] == "It is 4."
