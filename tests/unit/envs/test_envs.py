"""Tools, environments and agent loops, each in its real worker process."""

import json
import re

import psutil
import pytest

import scripted
from open_rl.envs.tools import tool_schema
from open_rl.errors import DataError, EnvError
from open_rl.rollout.metrics import eval_metrics
from open_rl.types import Group
from openenv_game import openenv_server
from paths import ROOT
from scripted import episodes

TOOLS = """
import asyncio, os, sys, time
from pathlib import Path
import open_rl

def add(a: int, b: int = 1) -> int:
    return a + b

async def lookup(key: str) -> dict:
    return {"key": key}

def act(how: str) -> str:
    print("noise")
    if how == "raise": raise KeyError("no such thing")
    if how == "exit": sys.exit(3)
    if how == "odd":
        import collections, dataclasses, numpy as np
        box = dataclasses.make_dataclass("Box", ["reward"])(np.float32(1))
        return [collections.Counter(np.array([1, 1])), {(0, 1): np.True_}, box]
    if how == "crash": os._exit(1)
    if how == "outage": raise open_rl.EnvError("the index is down")
    if how == "sleep": time.sleep(999)
    while how == "spin": pass
    flag = Path(__file__).with_name("flag")
    if how == "signal": flag.touch()
    while how == "wait" and not flag.exists(): time.sleep(0.01)
    return "a" + "x" * 9999 + "z" if how == "flood" else how
"""
LISTED = ["MINE:add", "MINE:lookup", "MINE:act"]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message["content"] for message in episode.text.messages if message["role"] == "tool"]


@pytest.fixture
def plan(chatml_model, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    yield lambda *args, **sections: scripted.plan_for(tmp_path, chatml_model, *args, **sections)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_schema_comes_from_the_signature_as_in_transformers():
    from transformers.utils import get_json_schema

    def search(query: str, tags: list[str], exact: bool, weight: float):
        """Searches the web.

        Args:
            query: What to look for.
            tags: Where.
            exact: Whether to match it whole.
            weight: How much.
        """

    assert tool_schema(search) == get_json_schema(search)


@pytest.mark.slow
def test_what_goes_wrong_in_a_call_goes_back_to_the_model(plan):
    calls = {
        call("add", a="2"): "3",
        call("lookup", key=5): '{"key": "5"}',
        call("lookup", key="</think>"): '{"key": "</think>"}',
        call("act", how="odd"): '[{"1": 2}, {"0,1": true}, {"reward": 1.0}]',
        call("add", a=json.loads("[" * 99 + "]" * 99)): "Error: the tool call is malformed",
        call("add", a="two"): "Error: ValueError: a: Input should be a valid integer",
        call("add", a=1, c=1): "Error: ValueError: c: Unexpected keyword argument",
        call("subtract"): "Error: there is no tool 'subtract'; use add or lookup or act",
        '<tool_call>{"name": add}</tool_call>': "Error: the tool call is malformed",
        call("act", how="raise"): "Error: KeyError: 'no such thing'",
        call("act", how="exit"): "Error: SystemExit: 3",
        call("act", how="flood"): "a" + "x" * 49 + "\n[9,901 characters cut]\n" + "x" * 49 + "z",
    }
    rollout = {"max_tokens": 4000, "max_tool_characters": 100}
    thought = f"<think>{call('add', a=9)}</think>"
    (episode,) = episodes(
        plan(TOOLS, tools=LISTED, rollout=rollout), [thought + "".join(calls), "4"]
    )
    for result, expected in zip(results(episode), calls.values(), strict=True):
        assert result.startswith(expected)
    assert (episode.score.reward, episode.score.error) == (1, None)


@pytest.mark.slow
def test_each_limit_ends_only_its_episode(plan):
    rollout = {"max_turns": 2, "max_tokens": 400, "max_turn_tokens": 150, "max_seconds": 2}
    limited = plan(TOOLS, tools=LISTED, rollout=rollout)
    scripts = [
        [call("add", a=3), "4"],
        [call("add", a=4)] * 2,
        ["x" * 200],
        [call("act", how="flood")],
        ["y" * 120 + call("add", a=4)],
        [call("act", how="sleep")],
        [call("act", how="spin")],
    ]
    ended = episodes(limited, *scripts)
    assert [e.limit for e in ended] == [None, "turns", *["tokens"] * 3, "time", "time"]
    assert [e.truncated for e in ended] == [False, *[True] * 6]
    # Neither a call's arguments nor its result pass for an answer.
    assert [e.score.reward for e in ended] == [1, *[0] * 6]
    assert all(e.length <= 400 and e.sequences[0].trained[-1] for e in ended)
    metrics = eval_metrics([Group(limited.train[0], ended)], 1)
    assert [metrics[f"episode/out_of_{x}"] * 7 for x in ("turns", "tokens", "time")] == [1, 3, 2]
    assert metrics["episode/tool_calls"] == pytest.approx(4 / 7)


@pytest.mark.slow
def test_a_slow_tool_holds_up_no_other_episode_or_call(plan):
    """There is room for one request, and the waiting calls end only after the last episode's."""
    waiting, last = (
        [call("act", how="wait"), "4"],
        [call("act", how="wait") + call("act", how="signal"), "4"],
    )
    ended = episodes(
        plan(TOOLS, tools=LISTED, rollout={"max_seconds": 20}), *[waiting] * 40, last, requests=1
    )
    assert [episode.score.reward for episode in ended] == [1] * 41


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "error"), [("crash", "process died"), ("outage", "index is down"), ("spin", None)]
)
def test_later_episodes_outlive_a_broken_tool(how, error, plan):
    one_by_one = plan(TOOLS, tools=LISTED, env={"max_episodes": 1}, rollout={"max_seconds": 2})
    broken, later = episodes(one_by_one, [call("act", how=how)], [call("add", a=1), "4"])
    assert (
        (broken.score.reward is None and error in broken.score.error) if error else broken.truncated
    )
    assert (results(later), later.score.reward) == (["2"], 1)


CRASHES = """
import asyncio, ctypes, os, random, resource, signal, time
from pathlib import Path
import open_rl

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
struck = Path(__file__).with_name("struck")

async def act(how: str) -> str:
    if how == "wait":  # It is in a call when the worker dies.
        while not struck.exists(): await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
    elif how != "pass":
        await asyncio.sleep(0.1)
        struck.touch()
    if how == "segfault": ctypes.string_at(0)
    if how == "kill": os.kill(os.getpid(), signal.SIGKILL)
    if how == "block": time.sleep(999)
    return how

class Tally(open_rl.Env):
    def reset(self, row):
        self.calls, self.tools, self.row = 0, [self.act], row
    async def act(self, how: str) -> str:
        self.calls += 1
        noise = random.random() if how == "pass" and self.row.get("noisy") else ""
        return f"{await act(how)} {self.calls}{noise}"
    def final_reward(self):
        return self.calls
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "cause"), [("segfault", "signal 11"), ("block", None)])
def test_a_crash_costs_only_the_episode_at_fault(how, cause, plan, monkeypatch):
    monkeypatch.setattr("open_rl.envs.workers.pool._PING_SECONDS", 1)
    shared = plan(CRASHES, tools="MINE:act", rollout={"max_seconds": 20 if cause else 1.5})
    waiting = [call("act", how="wait"), "4"]
    broken, other = episodes(shared, [call("act", how=how)], waiting)
    assert (results(other), other.score.reward, other.limit) == (["wait"], 1, None)
    if cause:
        assert broken.score.reward is None and cause in broken.score.error
    else:
        assert (broken.limit, broken.score.reward) == ("time", 0)


@pytest.mark.slow
def test_an_env_is_replayed_after_a_crash_or_else_begun_again(plan):
    rows = [{"question": "q", "noisy": place == 1} for place in range(5)]
    tally = plan(CRASHES, rows, env="MINE:Tally", reward=[])
    begun = [call("act", how="pass"), call("act", how="wait")]
    broken, noisy, *others = episodes(
        tally, [call("act", how="kill")], [*begun, *begun, "4"], *[[*begun, "4"]] * 3
    )
    assert broken.score.reward is None and "signal 9" in broken.score.error
    assert [(results(e), e.score.reward) for e in others] == [(["pass 1", "wait 2"], 2)] * 3
    assert (len(noisy.turns), noisy.score.reward, noisy.score.error) == (3, 2, None)


FLOODS = """
import open_rl
FLOOD = "a" + "x" * 10**7 + "z"

class Floods(open_rl.Env):
    def reset(self, row):
        return FLOOD if row["opening"] == "flood" else "w" * row["opening"]
    def step(self, reply):
        if reply == "raise": raise ValueError(FLOOD)
        long = {"role": "user", "content": FLOOD}
        return {
            "text": open_rl.Feedback(FLOOD),
            "messages": open_rl.Feedback([long, long | {"content": "Go on."}, long]),
            "field": open_rl.Feedback([long | {"name": FLOOD}]),
            "numeral": open_rl.Feedback(reward="1"),
            "nan": open_rl.Feedback(reward=float("nan")),
            "misplaced": open_rl.Feedback(0.0),
        }.get(reply, open_rl.Feedback(reward=1))
"""


@pytest.mark.slow
def test_an_observation_is_cut_and_a_prompt_is_not(plan):
    failures = {
        "field": "fields other than `content`",
        "raise": "characters cut",
        "numeral": "must be a number, not the str",
        "nan": "must be finite",
        "misplaced": "must be text or a list of messages",
    }
    rows = [{"opening": size} for size in (1500, 1, "flood", *[1] * len(failures))]
    rollout = {"max_tool_characters": 106, "max_tokens": 400}
    floods = plan(FLOODS, rows, env="MINE:Floods", reward=[], rollout=rollout)
    scripts = [["text", "4"], ["messages", "4"], [], *([reply] for reply in failures)]
    text, messages, *failed = episodes(floods, *scripts)
    assert text.text.prompt[0]["content"] == "w" * 1500
    assert re.fullmatch(r"ax{52}\n\[9,999,896 .*\nx{52}z", text.text.messages[1]["content"])
    first, short, last = (message["content"] for message in messages.text.messages[1:4])
    assert re.fullmatch(r"ax{24}\n.*\nx{24}z", first) and (short, last) == ("Go on.", first)
    assert text.score.reward == messages.score.reward == 1
    for episode, cause in zip(failed, ["`reset` adds 10,000,", *failures.values()], strict=True):
        assert episode.score.reward is None and cause in episode.score.error
        assert len(episode.score.error) < 2100


@pytest.mark.slow
def test_the_built_in_tools(plan):
    replies = [call("calculator", expression="6*7") + call("python", code="sum(range(9))"), "4"]
    (episode,) = episodes(plan(tools=["calculator", "python"]), replies)
    assert [result.strip() for result in results(episode)] == ["42", "36"]


def test_a_reward_function_sees_the_whole_conversation(plan):
    source = (
        TOOLS
        + "def f(completions, log_extra):\n log_extra('seen', completions)\n"
        + " return [1] * len(completions)"
    )
    (episode,) = episodes(
        plan(source, tools=LISTED, reward="MINE:f"), ["So" + call("add", a=1), "4"]
    )
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert episode.score.extra["seen"] == [
        {"role": "assistant", "content": "So", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "2"},
        {"role": "assistant", "content": "4"},
    ]


def example(name):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "agents.md").read_text(), re.DOTALL
    )
    return next(block for block in blocks if name in block)


def test_the_env_in_the_manual_sums_its_rewards(plan):
    game = plan(
        example("class Guess"), [{"seed": 1}], env="MINE:Guess", reward=[], rollout={"max_turns": 3}
    )
    won, lost = episodes(game, ["50", "no idea", "18"], ["1", "2", "3"])
    assert [m["content"] for m in won.text.messages[:3]] == ["50", "Lower.", "no idea"]
    assert (won.score.reward, won.truncated) == (pytest.approx(0.8), False)
    assert (lost.score.parts, lost.limit) == ({"env": pytest.approx(-0.3)}, "turns")
    assert game.model.tokenizer.decode(won.prompt_ids).count("from 1 to 100") == 1


@pytest.mark.slow
def test_what_reset_adds_is_part_of_the_prompt_that_a_reward_gets(plan):
    source = example("class Guess") + (
        "def f(prompts, completions, log_extra):\n"
        " log_extra('seen', [[p, c[0]] for p, c in zip(prompts, completions)])\n"
        " return [0] * len(prompts)"
    )
    game = plan(source, [{"seed": 1, "question": "Hi."}], env="MINE:Guess", reward="MINE:f")
    assert episodes(game, ["18"])[0].score.extra["seen"] == [
        [{"role": "user", "content": "Hi.\n\nGuess my number, from 1 to 100."}],
        {"role": "assistant", "content": "18"},
    ]


STATEFUL = """
import sqlite3
from pathlib import Path
import open_rl

class Shop(open_rl.Env):
    def __init__(self, price):
        self.price, self.tools = price, [self.buy, self.pay]
        self.db = sqlite3.connect(":memory:")  # Refuses any thread but this one.
    async def reset(self, row):
        self.row, self.items = row, 0
    def buy(self, count: int):
        self.items += self.db.execute("select ?", [count]).fetchone()[0]
        return self.items
    async def pay(self):
        return open_rl.Feedback("Paid.", reward=self.items * self.price, done=True)
    def step(self, reply):
        return open_rl.Feedback(reward=8 / int(reply))
    def final_reward(self):
        return None if self.items == 13 else 100
    def close(self):
        with open(Path(__file__).with_name("closed"), "a") as file: file.write("x")
"""


@pytest.mark.slow
def test_an_env_with_tools_of_its_own_and_a_final_reward(plan, tmp_path):
    shop = plan(STATEFUL, env={"name": "MINE:Shop", "options": {"price": 2}})
    (tmp_path / "closed").unlink()
    paid, answered, failed, abstained = episodes(
        shop,
        [call("buy", count=1) + call("buy", count=2), call("pay") + call("buy", count=9)],
        ["4"],
        ["0"],
        [call("buy", count=13), "1"],
    )
    assert (results(paid), paid.score.reward, paid.truncated) == (["1", "3", "Paid."], 106, False)
    assert (answered.score.parts, answered.score.reward) == ({"env": 102, "math": 1}, 103)
    assert failed.score.reward is None and re.search(
        r"ZeroDiv.*mine\.py, line 18", failed.score.error
    )
    assert abstained.score.parts["env"] is None and (tmp_path / "closed").read_text() == "xxxx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("", {"tools": "calculater"}, "did you mean calculator?"),
        ("def f(x): ...", {"tools": "MINE:f"}, r"f\(x\): each parameter needs a name and a type"),
        ("class A: ...\ndef f(x: A): ...", {"tools": "MINE:f"}, "a type that JSON cannot hold"),
        ("def f(): ...", {"tools": ["MINE:f"] * 2}, "same name"),
        (
            example("class Guess") + "    def final_reward(s): s.secret",
            {"env": "MINE:Guess"},
            "KeyError",
        ),
        ("class E: ...", {"env": "MINE:E"}, "must be a subclass"),
        (STATEFUL, {"env": "MINE:Shop"}, "rows.jsonl, line 1 failed.*'price'"),
        (
            "import open_rl\nclass E(open_rl.Env):\n def step(s, r): return 1",
            {"env": "MINE:E"},
            "must return",
        ),
        (
            "import open_rl\nclass E(open_rl.Env):\n def reset(s, r): return 'x' * 3000",
            {"env": "MINE:E"},
            "max_prompt_tokens",
        ),
    ],
    ids=range(9),
)
def test_a_broken_tool_or_env_is_an_error_before_training(source, settings, message, plan):
    with pytest.raises(EnvError, match=message):
        plan(source, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["async", "sync", "wrapped"])
def test_the_agent_loop_in_the_manual_trains_its_masked_ids(form, plan):
    source = example("def agent")
    source = source.replace("async ", "").replace("await ", "") if form == "sync" else source
    if form == "wrapped":
        source += "import functools\nagent = functools.wraps(agent)(lambda f=agent, **k: f(**k))"
    loop = plan(source, env="MINE:agent", rollout={"max_tokens": 40})
    (whole, turns), (cut, _) = scripted.run(loop, ["5", "4"], ["5" * 38])
    decode = loop.model.tokenizer.decode
    assert (
        decode(whole.sequences[0].reply_ids[whole.sequences[0].trained]) == "5<|im_end|>4<|im_end|>"
    )
    assert "Are you sure?" in decode(whole.sequences[0].reply_ids[~whole.sequences[0].trained])
    assert whole.sequences[0].logprobs[whole.sequences[0].trained].tolist() == [
        *turns[0].logprobs,
        *turns[1].logprobs,
    ]
    assert (whole.score.reward, cut.limit, cut.trained_tokens) == (1, "tokens", 39)


LOOP = """
def agent(prompt_ids, sample, row):
    first = sample(prompt_ids, max_tokens=3).ids
    second = sample(prompt_ids + first + [7]).ids
    ids, mask = first + [7] + second, [1] * len(first) + [0] + [1] * len(second)
    if row["bug"] == "trains the tool": mask[len(first)] = 1
    if row["bug"] == "other context": ids[len(first)] = 8
    if row["bug"] == "short mask": mask.pop()
    if row["bug"] == "no such token": sample([10**6])
    if row["bug"] == "skips a turn": mask[0:len(first)] = [0] * len(first)
    return dict(prompt_ids=prompt_ids, completion_ids=ids, tool_mask=mask, reward=2, note=5)

def noted(note):
    return note
"""


@pytest.mark.slow
def test_an_agent_loop_cannot_train_a_token_that_was_not_sampled_there(plan):
    bugs = ["", "skips a turn", "trains the tool", "other context", "short mask", "no such token"]
    rows = [{"question": "q", "bug": bug} for bug in bugs]
    ended = episodes(
        plan(LOOP, rows, env="MINE:agent", reward="MINE:noted"), *[["abcdef", "g"]] * 6
    )
    assert [(e.score.reward, e.trained_tokens, e.truncated) for e in ended[:2]] == [
        (7, 5, False),
        (7, 2, False),
    ]
    causes = [
        r"completion_ids\[3\] has mask 1",
        r"completion_ids\[4\]",
        "5 tool_mask for 6",
        "token ids",
    ]
    for episode, cause in zip(ended[2:], causes, strict=True):
        assert episode.score.reward is None and re.search(cause, episode.score.error)


UNRULY = """
import collections, sys, open_rl
class Info: ...
def agent(prompt_ids, sample, row):
    sample(prompt_ids)
    try:
        while row["does"] in ("run on", "catch"): sample(prompt_ids)
    except open_rl.LimitReached:
        if row["does"] == "run on": raise
        return {"reward": -1}
    if row["does"] == "exit": sys.exit(1)
    if row["does"] == "bare": return 0.0
    odd = [Info(), collections.defaultdict(lambda: 0)]
    return {"reward": "n/a" if row["does"] == "text" else 1, "odd": odd}
"""


@pytest.mark.slow
def test_a_loop_that_meets_a_limit_is_scored_and_one_that_fails_harms_no_other(plan):
    rows = [{"question": "q", "does": does} for does in ("", "run on", "catch", "exit", "text")]
    rows.append({"question": "q", "does": "bare"})
    unruly = plan(UNRULY, rows, env="MINE:agent", reward=[], rollout={"max_turns": 2})
    ended = episodes(unruly, *[["a", "b"]] * 6)
    assert [e.score.reward for e in ended] == [1, 0, -1, None, None, None]
    assert "must return a dict" in ended[5].score.error
    assert [e.limit for e in ended[:3]] == [None, "turns", "turns"]
    assert "sys.exit" in ended[3].score.error and "TypeError" in ended[4].score.error


@pytest.mark.slow
def test_a_host_that_fails_to_start_is_replaced(plan):
    once = "mark = Path(__file__).with_name('mark')\nif mark.exists(): mark.unlink(); 1 / 0\n"
    source = TOOLS.replace("os._exit(1)", "mark.touch(); os._exit(1)") + once
    flaky = plan(source, tools=LISTED, env={"max_episodes": 1})
    ended = episodes(flaky, [call("act", how="crash")], ["4"], ["4"])
    assert [episode.score.reward for episode in ended] == [None, None, 1]


def test_a_row_cannot_offer_a_tool_that_nothing_implements(plan):
    rows = [{"question": "q", "answer": 4, "tools": [{"name": "calculater"}]}]
    with pytest.raises(DataError, match=r"line 1: its tool calculater .* did you mean calculator"):
        plan(rows=rows, tools="calculator")


@pytest.mark.slow
def test_reasoning_gym_runs_through_the_config(plan):
    env = {"name": "reasoning_gym", "options": {"task": "chain_sum", "config": {"max_terms": 2}}}
    gym = plan(data={"train": "seeds:0-1"}, env=env, reward=[])
    (first,) = episodes(gym, ["?"])
    a, sign, b = first.text.prompt[0]["content"].split(":")[1].split()[:3]
    right, other = episodes(gym, *[[f"<answer>{int(a) + int(sign + b)}</answer>"]] * 2)
    assert (first.score.reward, right.score.reward) == (0, 1) and other.score.reward < 1


@pytest.mark.slow
@pytest.mark.parametrize("mcp", [False, True])
def test_openenv_runs_through_the_config_even_with_one_session(mcp, plan):
    with openenv_server(mcp=mcp, max_sessions=1) as url:
        env = {
            "name": "openenv",
            "options": {"url": url} | ({} if mcp else {"action_field": "guess"}),
        }
        game = plan(data={"train": "seeds:3-6", "system_prompt": "Guess."}, env=env, reward=[])
        say = (lambda digit: call("guess", digit=digit)) if mcp else str
        ended = episodes(game, *([say(9), say(digit)] for digit in range(3, 7)))
    assert all(len(e.turns) == 2 and not e.truncated and e.score.reward > 0 for e in ended)
