import asyncio
import json
import textwrap

import numpy as np
import psutil
import pytest

import tiny
from open_rl import make_plan
from open_rl.config import RewardConfig
from open_rl.errors import RewardError
from open_rl.rewards.routing import resolve_rewards
from open_rl.rewards.scorer import Scorer
from open_rl.rollout.stream import StreamState
from open_rl.run.rollout_parts import build_stream
from open_rl.samplers.base import Sampling
from open_rl.types import Task, Turn


def score(rewards, *batches, prompt="p", columns=None):
    """The scores of each batch of replies, all in flight at once."""
    columns = columns or {"answer": "3"}
    task = Task("row 1", prompt, columns, np.array([1]))

    async def run():
        configs = [RewardConfig.model_validate(reward) for reward in rewards]
        async with Scorer(resolve_rewards(configs, [task]), [*columns, "other"], steps=9) as scorer:
            groups = ([tiny.episode([1], [7, 8], [0, 0], completion=t) for t in b] for b in batches)
            return await asyncio.gather(*(scorer.score(task, group) for group in groups))

    return [score for scores in asyncio.run(run()) for score in scores]


@pytest.fixture
def function(tmp_path):
    def function(source, name="f"):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        return f"{tmp_path / 'mine.py'}:{name}"

    return function


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("chat", [False, True])
def test_a_trl_function_gets_what_trl_gives_it(prefix, chat, function):
    name = function(f"""
        import json
        {prefix}def f(completions, trainer_state, log_extra, log_metric, **rest):
            log_extra("got", [json.dumps([completions, rest])] * 2)
            log_metric("steps", trainer_state.max_steps)
            return [1, None]
    """)
    prompt = [{"role": "user", "content": "p"}] if chat else "p"
    first, second = score([name], ["a", "b"], prompt=prompt, columns={"tests": [1, 2]})
    assert (first.reward, second.reward, first.metrics) == (1, None, {"steps": 9})
    assert json.loads(first.extra["got"]) == [
        [[{"role": "assistant", "content": text}] if chat else text for text in "ab"],
        {
            "prompts": [prompt] * 2,
            "completion_ids": [[7, 8]] * 2,
            "tests": [[1, 2]] * 2,
            "other": [None] * 2,
        },
    ]


def test_rewards_combine_by_weight_and_none_does_not_apply(function):
    name = function("def f(completions): return [2.0, None, float('nan')]")
    scores = score(["exact", {"name": name, "weight": -0.25}], ["3", "3", "4"])
    assert [s.reward for s in scores] == [0.5, 1.0, 0.0]
    assert scores[1].parts == {"exact": 1.0, "f": None}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "ZeroDivisionError: division by zero ("),
        ("return [1.0]", "expected a list of 2 rewards"),
        ("return [float('inf'), 0]", "must be finite"),
        ("os._exit(0)", "process died"),
    ],
)
def test_a_failure_abstains_on_the_whole_reward_and_is_named(body, message, function):
    name = function(f"""
        import os
        def f(completions, **kwargs):
            if completions[0] == "4":
                return [1, 1]
            {body}
    """)
    bad, _, good, _ = score(["exact", {"name": name, "workers": 1}], ["3", "3"], ["4", "3"])
    assert bad.reward is None and message in bad.error
    assert (good.reward, good.error) == (1, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "hang"),
    [
        ("", "9**9**9**9"),
        ("async ", "await asyncio.sleep(999)"),
        ("async ", "await asyncio.sleep(0.2); time.sleep(999)"),
    ],
)
def test_a_hung_function_is_stopped_and_counted(prefix, hang, function):
    name = function(f"""
        import asyncio, time
        {prefix}def f(completions, **kwargs):
            if completions == ["hang"]:
                {hang}
            return [1]
    """)
    before = set(psutil.Process().children(recursive=True))
    fine, hung = score([{"name": name, "timeout": 1, "workers": 1}], ["fine"], ["hang"])
    assert (fine.reward, fine.timed_out, hung.reward, hung.timed_out) == (1, False, None, True)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_a_reply_that_hangs_a_verifier_costs_no_other_reply():
    backtracks = {"pattern": "(3+)+", "require_reasoning": False}
    reward = {"name": "format", "options": backtracks, "timeout": 2, "workers": 1}
    scores = score([reward], ["3", "3" * 99 + "4", "4"])
    assert [(s.reward, s.timed_out) for s in scores] == [(1, False), (None, True), (0, False)]


def test_a_sync_function_may_run_its_own_loop_and_set_alarms(function):
    name = function("""
        import asyncio, signal
        def f(completions):
            signal.signal(signal.SIGALRM, print)
            return asyncio.run(asyncio.sleep(0, [1]))
    """)
    assert score([name], ["a"])[0].reward == 1


def test_reasoning_that_the_prompt_opened_must_close_before_it_counts(tiny_model, tmp_path):
    rows = [{"prompt": "q <think>\n", "answer": 18}, {"prompt": "use <think> tags", "answer": 18}]
    data = {"train": tiny.write_jsonl(tmp_path / "train.jsonl", rows)}
    plan = make_plan(tiny.config(tiny_model(), data=data, reward="math", rollout={"max_tokens": 8}))
    episodes = [tiny.episode([1], [], [], completion=t) for t in ("Perhaps 18", "Hm.</think>18")]

    async def rewards():
        async with plan.scorer() as scorer:
            return [[s.reward for s in await scorer.score(task, episodes)] for task in plan.train]

    assert asyncio.run(rewards()) == [[0, 1], [1, 1]]


def test_async_calls_run_together(function):
    name = function("""
        import asyncio
        everyone = asyncio.Barrier(20)
        async def f(completions):
            await everyone.wait()
            return [1]
    """)
    assert [s.reward for s in score([{"name": name, "timeout": 20}], *[["a"]] * 20)] == [1] * 20


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (None, "maths", "'maths' is unknown; did you mean math?"),
        (None, "absent.py:f", "absent.py: no such file"),
        ("def length(completions): ...", "lenght", "did you mean length?"),
        ("import absent_module", "f", "failed to import: ModuleNotFoundError"),
        ("def f(completions, level): ...", "f", r"train.jsonl, line 1 failed.*'level'"),
        ("def f(completions): return dict(enumerate(completions))", "f", "not the dict"),
        ("def f(completions): return 1.0, 0.5", "f", "a list of 3 rewards"),
    ],
)
def test_a_broken_reward_is_an_error_before_training(
    source, name, message, function, tiny_model, tmp_path
):
    data = {"train": tiny.write_jsonl(tmp_path / "train.jsonl", [{"question": "q", "answer": 1}])}
    reward = function(source, name) if source else name
    with pytest.raises(RewardError, match=message):
        make_plan(tiny.config(tiny_model(), data=data, reward=reward, rollout={"max_tokens": 8}))


@pytest.mark.parametrize(("reward", "weight"), [("math", None), ("exact", 3)])
def test_always_giving_the_answer_scores_in_full_after_mixing_filtering_and_shuffling(
    reward, weight, tiny_model, tmp_path
):
    def question(i):
        return f"{i} squared?" + " " * 99 * (i % 5 == 0)  # Every fifth is too long.

    first = [{"question": question(i), "answer": f"so\n#### {i * i}"} for i in range(20)]
    second = [{"prompt": question(i), "ground_truth": i * i} for i in range(20, 40)]
    files = [
        tiny.write_jsonl(tmp_path / f"{i}.jsonl", rows) for i, rows in enumerate([first, second])
    ]
    files = [{"path": file, "weight": weight} for file in files]
    data = {"train": files, "max_prompt_tokens": 50, "skip_long_prompts": True}
    plan = make_plan(tiny.config(tiny_model(), data=data, reward=reward, rollout={"max_tokens": 8}))
    tokenizer = plan.model.tokenizer

    class Oracle:
        version = 0

        async def generate(self, prompt_ids, sampling, seed, affinity):
            await asyncio.sleep(seed % 10 / 1000)
            number = int("".join(filter(str.isdigit, tokenizer.decode(prompt_ids))))
            ids = [*tokenizer.encode(str(number**2), add_special_tokens=False), tiny.EOS]
            return Turn.of(ids, [0] * len(ids))

    async def two_epochs():
        rollout = {"prompts_per_step": 64, "samples_per_prompt": 2, "drop_equal_rewards": False}
        config = tiny.config(rollout=rollout, seed=1, steps=1)
        async with plan.scorer() as scorer:
            sampling = Sampling(8, plan.model.stop_ids)
            group_runner = tiny.group_runner(
                Oracle(), scorer, sampling, 2, requests=16, chat=plan.model.chat
            )
            stream = build_stream(config, group_runner, plan.train, plan.order(), print)
            return (await stream.next_step(StreamState())).kept.values()

    groups = asyncio.run(two_epochs())
    assert [group.rewards for group in groups] == [[1, 1]] * 64
    assert len({group.task.origin for group in groups}) == 32
