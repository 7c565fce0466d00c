import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from open_rl.envs.builtin import reasoning_gym as gym_module
from open_rl.envs.builtin.openenv import OpenEnv
from open_rl.envs.builtin.reasoning_gym import ReasoningGym
from open_rl.envs.env import Feedback
from open_rl.errors import ConfigError, DataError, EnvError, OpenRLError
from openenv_game import openenv_server


def started(task, seed=0, **options):
    env = ReasoningGym(task, **options)
    env.reset({"seed": seed})
    return env


def reward(env, answer):
    return env.step(f"<answer>{answer}</answer>").reward


def fresh_question(task, seed):
    gym_module._problem.cache_clear()
    return ReasoningGym(task).reset({"seed": seed})


def test_the_last_tagged_answer_is_scored():
    env = ReasoningGym("chain_sum", {"min_terms": 2, "max_terms": 2})
    question = env.reset({"seed": 3})
    a, sign, b = question.split(":")[1].split()[:3]
    total = int(a) + int(sign + b)
    assert "<answer>" in question
    reply = f"<answer>0</answer> No. In <answer> tags:\n<answer>\n{total}\n</answer>"
    assert env.step(reply) == Feedback(reward=1.0, done=True)
    for reply in [f"{total}", f"<answer>{total}", f"{total}</answer>", "<answer></answer>"]:
        assert env.step(reply) == Feedback(reward=0.0, done=True)


def test_every_task_rewards_its_reference_and_runs_no_answer(tmp_path, monkeypatch):
    from reasoning_gym.factory import DATASETS

    monkeypatch.setenv("PYTHONHASHSEED", "0")
    trace = tmp_path / "ran"
    code = f"open({str(trace)!r}, 'w').close()"
    for task in sorted(DATASETS.keys() - gym_module.REFUSED.keys()):
        env = started(task, seed=123_456)
        if env.entry["answer"] is not None:
            assert reward(env, env.entry["answer"]) == 1, task
        for junk in [code, "nan", "[]", "{}", "banana split"]:
            assert reward(env, junk) < 1, (task, junk)
        assert not trace.exists(), task
    unguarded = started("countdown")
    unguarded.dataset.score_answer(code, unguarded.entry)
    assert trace.exists()


@pytest.mark.parametrize("answer", ["2**3", "2* *3", "7//2", "abs(1)"])
def test_countdown_passes_only_the_four_operations_to_its_scorer(answer):
    env = started("countdown")
    assert reward(env, "2*3") > 0
    assert reward(env, answer) == 0


def test_a_list_of_nan_is_not_sorted():
    env = started("number_sorting")
    assert reward(env, f"[{', '.join(['NaN'] * (env.entry['answer'].count(',') + 1))}]") == 0


def test_partial_credit_can_be_turned_off():
    env, strict = started("chain_sum"), started("chain_sum", partial_credit=False)
    answer = env.entry["answer"]
    assert 0 < reward(env, f"about {answer}") < 1
    assert (reward(strict, f"about {answer}"), reward(strict, answer)) == (0, 1)


@pytest.mark.parametrize("task", ["chain_sum", "acre", "gsm_symbolic", "list_functions"])
def test_a_problem_depends_on_its_seed_alone(task):
    seeds = range(5000, 5040)
    questions = [fresh_question(task, seed) for seed in seeds]
    assert len(set(questions)) == len(seeds)
    random.random()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda s: fresh_question(task, s), seeds[::-1])) == questions[::-1]


def test_generating_leaves_the_global_random_state():
    def draw(between):
        random.seed(1)
        np.random.seed(1)
        between()
        return random.random(), np.random.random()

    assert draw(lambda: fresh_question("pool_matrix", 7)) == draw(lambda: None)


def test_episodes_share_a_dataset():
    assert started("chain_sum", 1).dataset is started("chain_sum", 2).dataset


def test_a_row_chooses_its_task_and_config():
    env = ReasoningGym("chain_sum", {"min_terms": 9, "max_terms": 9})
    assert env.reset({"seed": "4", "task": "gcd"}) == fresh_question("gcd", 4)
    env.reset({"seed": 4, "task": None})
    assert env.entry["metadata"]["num_terms"] == 9
    env.reset({"seed": 4, "config": {"min_terms": 7, "max_terms": 7}})
    assert env.entry["metadata"]["num_terms"] == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "choose from"),
        ({"task": "chainsum"}, "did you mean chain_sum"),
        ({"task": "simple_integration"}, "as Python"),
        ({"task": "composite"}, "task column"),
        ({"task": "ransom_note"}, "PYTHONHASHSEED"),
        ({"task": "chain_sum", "config": {"terms": 3}}, "It takes .*max_terms"),
        ({"task": "chain_sum", "config": {"min_terms": 0}}, "min_terms must be"),
        ({"config": {"min_terms": 3}}, "needs the task"),
    ],
)
def test_bad_reasoning_gym_options(options, message, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    gym_module._dataset.cache_clear()
    with pytest.raises(ConfigError, match=message):
        ReasoningGym(**options).reset({"seed": 77})


@pytest.mark.parametrize("row", [{}, {"seed": -1}, {"seed": 1.5}, {"seed": 2**32}])
def test_a_row_needs_a_seed(row):
    with pytest.raises(DataError, match="seed"):
        ReasoningGym("gcd").reset(row)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(OpenRLError, match='pip install "reasoning-gym=='):
        ReasoningGym("gcd")


@pytest.fixture(scope="module")
def url():
    with openenv_server() as address:
        yield address


def run_episode(url, *replies, row=None, **options):
    async def episode():
        env = OpenEnv(url, **options)
        try:
            first = await env.reset(row or {"seed": 13})
            return [first] + [await env.step(reply) for reply in replies]
        finally:
            await env.close()

    return asyncio.run(episode())


def test_the_reply_fills_a_field(url):
    assert run_episode(url, "5", " 3\n", action_field="guess") == [
        "hint: Guess digit 13.\nguesses: 0",
        Feedback("hint: Wrong.\nguesses: 1", -0.25),
        Feedback("hint: Right.\nguesses: 2", 1.0, done=True),
    ]


def test_the_reply_is_a_json_action(url):
    first, last = run_episode(url, 'So:\n```json\n{"guess": "3"}\n```', observation_fields=["hint"])
    assert first.startswith("Guess digit 13.\n\nReply with one JSON")
    assert '"guess"' in first and "metadata" not in first
    assert last == Feedback("Right.", 1.0, done=True)


@pytest.mark.parametrize(
    "reply",
    [
        "3",
        "{3}",
        "{}",
        '{"gess": "3"}',
        '{"guess": "illegal"}',
        '{"guess": "\\ud800"}',
        "{\ud800}",
        '{"guess":' * 2000 + "1" + "}" * 2000,
    ],
    ids=lambda reply: ascii(reply[:20]),
)
def test_a_bad_action_gets_an_error_and_another_try(url, reply):
    _, bad, good = run_episode(url, reply, '{"guess": "3"}')
    assert "error" in bad.observation.lower() and '"guess"' in bad.observation
    assert (bad.reward, bad.done, good.reward) == (0, False, 1)


def test_an_action_that_costs_the_session_ends_the_episode(url):
    _, last = run_episode(url, "rude", action_field="guess")
    assert (last.reward, last.done) == (0, True)


def test_a_row_without_a_seed_still_fixes_the_problem(url):
    a, again, b = (run_episode(url, row={"prompt": prompt}) for prompt in "aab")
    assert a == again != b


@pytest.mark.parametrize(
    ("options", "message"),
    [({"action_field": "gess"}, "guess"), ({"observation_fields": ["hnt"]}, "did you mean hint")],
)
def test_field_names_are_checked_at_reset(url, options, message):
    with pytest.raises(ConfigError, match=message):
        run_episode(url, **options)


@pytest.mark.parametrize(
    "address",
    ["http://me:hush@127.0.0.1", "http://127.0.0.1/?key=hush", "me:hush@127.0.0.1", "", None],
)
def test_a_url_with_credentials_is_refused_and_not_repeated(address):
    with pytest.raises(ConfigError, match="credentials") as refusal:
        OpenEnv(address)
    assert "hush" not in str(refusal.value)


def test_a_url_that_is_no_openenv_server(url):
    with pytest.raises(OpenRLError, match="no OpenEnv server"):
        run_episode(f"{url}/elsewhere")


def test_episodes_wait_for_a_full_server():
    async def episode(url, seed):
        env = OpenEnv(url, "guess")
        try:
            await env.reset({"seed": seed})
            await asyncio.sleep(0.02)
            return (await env.step(str(seed % 10))).reward
        finally:
            await env.close()

    async def crowd(url):
        return await asyncio.gather(*(episode(url, seed) for seed in range(12)))

    with openenv_server(max_sessions=2) as url:
        assert asyncio.run(crowd(url)) == [1] * 12


def test_a_session_outlasts_a_long_turn():
    async def episode(url):
        env = OpenEnv(url, "guess", timeout=1)
        await env.reset({"seed": 3})
        await asyncio.sleep(1.5)
        feedback = await env.step("3")
        await env.close()
        return feedback.reward

    with openenv_server(ws_ping_interval=0.1, ws_ping_timeout=0.8) as url:
        assert asyncio.run(episode(url)) == 1


def test_mcp_tools_give_text_rewards_and_done():
    async def episode(url):
        env = OpenEnv(url, observation_fields=["hint"])
        assert await env.reset({"seed": 13}) == "Guess digit 13."
        [tool] = env.tools
        function = tool.schema["function"]
        assert (function["name"], function["description"]) == ("guess", "Guess the digit.")
        assert function["parameters"]["required"] == ["digit"]
        bad = await tool.function(name="three")
        assert bad.observation.startswith("Error") and "digit" in bad.observation and not bad.done
        assert await tool.function(digit=5) == Feedback("Wrong.")
        assert await tool.function(digit=3) == Feedback("Right.", 1.0, done=True)
        assert await env.step("I am done.") == Feedback(done=True)
        await env.close()

    with openenv_server(mcp=True) as url:
        asyncio.run(episode(url))


@pytest.mark.parametrize("mcp", [False, True])
def test_a_restarted_server_fails_the_episode(mcp):
    async def episode():
        with openenv_server(mcp) as url:
            env = OpenEnv(url)
            await env.reset({"seed": 13})
        with openenv_server(mcp, port=int(url.rpartition(":")[2])):
            await asyncio.sleep(0.05)  # The client learns that its socket is closed.
            with pytest.raises(EnvError, match="did not answer"):
                await (env.tools[0].function(digit=3) if mcp else env.step('{"guess": "3"}'))
            await env.close()

    asyncio.run(episode())
