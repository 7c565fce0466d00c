"""The stream and the group_runner, driven through their edge cases by a scripted sampler."""

import asyncio
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from open_rl.config import RolloutConfig
from open_rl.data.order import Order
from open_rl.errors import ActorError, RewardError
from open_rl.rollout import retries
from open_rl.rollout.metrics import step_metrics
from open_rl.rollout.stream import StreamState
from open_rl.run.rollout_parts import build_stream
from open_rl.samplers.base import Sampling
from open_rl.types import Score, Task, Turn

SAMPLING = Sampling(max_tokens=40, stop_ids=(0,))
TASKS = [Task(f"row {i}", "", {}, np.full(10, i)) for i in range(7)]


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


class Scripted:
    """A sampler whose replies take a tick per token, and a scorer that ties on some groups."""

    def __init__(self, seed=0, tie_rate=0.0, version=0):
        self.version, self.tie_rate, self.rng = version, tie_rate, np.random.default_rng(seed)
        self.started = self.running = self.most_running = 0
        self.notices = []

    async def generate(self, prompt_ids, sampling, seed, affinity):
        first, length = self.version, min(self.rng.geometric(0.1), sampling.max_tokens)
        self.started, self.running = self.started + 1, self.running + 1
        self.most_running = max(self.most_running, self.running)
        await ticks(length)
        self.running -= 1
        return Turn.of([1] * length, [0] * length, versions=(first, self.version))

    async def score(self, task, episodes, max_tokens):
        tie = self.rng.random() < self.tie_rate
        return [Score(None if i == 2 else 0 if tie else i) for i in range(len(episodes))]

    def stream(self, config, steps, curriculum=None, **budget):
        group_runner = tiny.group_runner(self, self, SAMPLING, config.samples_per_prompt, **budget)
        order = Order([len(TASKS)], None, 0)
        config = tiny.config(rollout=config, steps=steps, curriculum=curriculum)
        return build_stream(config, group_runner, TASKS, order, self.notices.append)


def metrics_of(step):
    return step_metrics(list(step.by_draw.values()), step.state.step)


def train(sampler, config, steps, *, train_ticks=0, stop=None, state=None, **options):
    async def loop():
        stream, taken = sampler.stream(config, steps, **options), []
        while sampler.version < (stop or steps):
            taken.append(await asyncio.wait_for(stream.next_step(state or StreamState()), 10))
            await ticks(train_ticks)
            sampler.version += 1
            stream.wake()
        return taken

    return asyncio.run(loop())


configs = st.builds(
    RolloutConfig,
    prompts_per_step=st.integers(1, 4),
    samples_per_prompt=st.integers(2, 3),
    max_staleness=st.integers(0, 4),
    refill=st.integers(0, 3),
    drop_equal_rewards=st.booleans(),
)
tie_rates = st.sampled_from([0, 0.3, 0.8, 1])


@given(configs, st.integers(0, 99), tie_rates, st.integers(0, 60), st.integers(1, 40))
def test_staleness_is_bounded_and_every_sample_is_accounted_for(
    config, seed, ties, delay, requests
):
    sampler = Scripted(seed, ties)
    steps = train(sampler, config, 8, train_ticks=delay, requests=requests)
    reported = []
    for number, step in enumerate(steps, 1):
        metrics = metrics_of(step)
        for group in step.kept.values():
            assert all(
                number - 1 - e.policy_versions[0] <= config.max_staleness for e in group.episodes
            )
        assert metrics.get("staleness/max", 0) <= config.max_staleness
        # A step is short only once the refill bound is spent.
        short = config.prompts_per_step - len(step.kept)
        assert (
            short == 0 or 0 < short <= len(step.dropped) - config.refill * config.prompts_per_step
        )
        assert (
            len(step.dropped)
            <= (config.refill + config.max_staleness + 1) * config.prompts_per_step
        )
        reported += [*step.kept, *step.dropped]
        assert sorted(reported + step.state.pending) == list(range(step.state.next_draw))
        fates = sum(value for name, value in metrics.items() if name.startswith("samples/"))
        assert fates == (len(step.kept) + len(step.dropped)) * config.samples_per_prompt
    assert steps[-1].state.pending == []
    assert sampler.started == len(reported) * config.samples_per_prompt
    assert sampler.most_running <= max(requests, config.samples_per_prompt)


@given(configs, st.integers(0, 99), tie_rates, st.integers(1, 7))
def test_a_resumed_stream_loses_and_repeats_no_prompt(config, seed, ties, stop):
    before = train(Scripted(seed, ties), config, 8, stop=stop)
    after = train(Scripted(seed + 1, ties, version=stop), config, 8, state=before[-1].state)
    groups = [pair for step in before + after for pair in (step.kept | step.dropped).items()]
    assert len({draw for draw, _ in groups}) == len(groups)
    assert sorted([draw for draw, _ in groups] + after[-1].state.pending) == list(
        range(after[-1].state.next_draw)
    )
    per_epoch = Counter((draw // len(TASKS), group.task.origin) for draw, group in groups)
    assert set(per_epoch.values()) == {1}


@given(configs, st.integers(0, 99), tie_rates, st.integers(0, 300), st.integers(1, 40))
def test_steps_go_on_within_the_bound_while_weights_are_held_back(
    config, seed, ties, held, requests
):
    sampler, taken = Scripted(seed, ties), []

    async def loop():
        stream = sampler.stream(config, 8, requests=requests)

        async def publish_now_and_then():
            while True:
                await ticks(held + 1)
                sampler.version = len(taken)
                stream.wake()

        publishing = asyncio.create_task(publish_now_and_then())
        while len(taken) < 8:
            taken.append(await stream.next_step(StreamState()))
        publishing.cancel()

    asyncio.run(asyncio.wait_for(loop(), 10))
    assert all(metrics_of(step).get("staleness/max", 0) <= config.max_staleness for step in taken)
    reported = [draw for step in taken for draw in step.kept | step.dropped]
    assert sorted(reported) == list(range(taken[-1].state.next_draw))


def test_staleness_keeps_the_sampler_fuller_than_one_step():
    def most_running(staleness):
        sampler = Scripted()
        train(
            sampler,
            RolloutConfig(prompts_per_step=2, samples_per_prompt=2, max_staleness=staleness),
            9,
        )
        return sampler.most_running

    assert (most_running(0), most_running(3)) == (4, 16)


def test_concurrency_fits_the_cache_and_grows_when_replies_prove_short():
    config = RolloutConfig(prompts_per_step=8, samples_per_prompt=2)
    room = 2 * (10 + 2 * SAMPLING.max_tokens)  # For two groups of the longest replies.
    cold, warm = Scripted(), Scripted()

    async def first_tick():
        step = asyncio.create_task(cold.stream(config, 9, tokens=room).next_step(StreamState()))
        await ticks(4)
        step.cancel()

    asyncio.run(first_tick())
    train(warm, config, 9, tokens=room)
    assert cold.started == 4
    assert 8 <= warm.most_running <= 20


def test_the_reward_mean_covers_dropped_groups():
    config = RolloutConfig(prompts_per_step=4, samples_per_prompt=2, max_staleness=0)
    (step,) = train(Scripted(tie_rate=0.6), config, 1)
    assert step.dropped
    assert metrics_of(step)["reward/mean"] == pytest.approx(0.5 * 4 / (4 + len(step.dropped)))


def test_a_failing_sampler_ends_the_stream_with_its_error():
    class Dying(Scripted):
        async def generate(self, *args):
            if self.started == 20:
                raise ActorError("gone")
            return await super().generate(*args)

    with pytest.raises(ActorError, match="gone"):
        train(Dying(), RolloutConfig(prompts_per_step=2, samples_per_prompt=2), 20)


class Solving(Scripted):
    """Always solves the tasks listed, and the last one on every other try."""

    def __init__(self, solved, **options):
        super().__init__(**options)
        self.solved, self.tries = solved, 0

    async def score(self, task, episodes, max_tokens):
        number = int(task.prompt_ids[0])
        self.tries += number == 6
        solved = number in self.solved or (number == 6 and self.tries % 2)
        return [Score(1 if solved else [1, None, 0][i]) for i in range(len(episodes))]


def tries_of(steps):
    return Counter(int(g.task.prompt_ids[0]) for step in steps for g in step.by_draw.values())


@given(st.integers(0, 3), st.integers(1, 19), st.integers(1, 3))
def test_prompts_that_are_always_solved_retire_and_stay_so_after_a_resume(staleness, stop, after):
    config = RolloutConfig(prompts_per_step=1, samples_per_prompt=3, max_staleness=staleness)
    curriculum = {"retire_after": after + 1}
    first = Solving({0, 1})
    steps = train(first, config, 60, stop=stop, curriculum=curriculum)
    second = Solving({0, 1}, version=stop)
    second.tries = tries_of(steps)[6]
    steps += train(second, config, 60, state=steps[-1].state, curriculum=curriculum)
    tries = tries_of(steps)
    # With staleness, one more try may have started before the last was counted.
    assert {tries[0], tries[1]} <= {after + 1, after + 1 + bool(staleness)}
    assert min(tries[task] for task in range(2, 6)) >= 12
    assert staleness or tries[6] >= 12
    assert len({draw for step in steps for draw in step.by_draw}) == tries.total()


def test_a_stream_whose_prompts_have_all_retired_still_fills_its_step():
    config = RolloutConfig(prompts_per_step=2, samples_per_prompt=3, drop_equal_rewards=False)
    *_, last = train(Solving(range(7)), config, 50, curriculum={})
    assert len(last.kept) == 2 and len(last.state.streaks) == 7


class Failing(Scripted):
    """Its reward fails whenever `fails` says so of the task and the number of the call."""

    def __init__(self, fails, error="it is down"):
        super().__init__()
        self.fails, self.calls, self.error = fails, 0, error

    async def score(self, task, episodes, max_tokens):
        self.calls += 1
        if self.fails(int(task.prompt_ids[0]), self.calls):
            return [Score(error=self.error) for _ in episodes]
        return [Score(i) for i in range(len(episodes))]


@pytest.fixture
def no_delays(monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_DELAY", 0.001)


@pytest.mark.parametrize("staleness", [0, 4])
@pytest.mark.parametrize("outage", [range(1, 60), range(9, 10), range(9, 60)], ids=str)
def test_an_outage_of_the_reward_costs_no_step_and_no_prompt(outage, staleness, no_delays):
    sampler = Failing(lambda _, call: call in outage)
    config = RolloutConfig(prompts_per_step=3, samples_per_prompt=2, max_staleness=staleness)
    steps = train(sampler, config, 8)
    assert sorted(draw for step in steps for draw in step.kept) == list(range(24))
    assert max(metrics_of(step)["staleness/max"] for step in steps) <= staleness
    assert ["it is down" in notice for notice in sampler.notices] == [True] * (len(outage) > 1)


def test_a_reward_that_starts_returning_none_is_waited_for(no_delays):
    config = RolloutConfig(prompts_per_step=3, samples_per_prompt=2)
    steps = train(Failing(lambda _, call: 9 <= call < 60, error=None), config, 8)
    assert sorted(draw for step in steps for draw in step.kept) == list(range(24))


def test_a_reward_that_fails_on_some_replies_is_no_outage(no_delays):
    class Picky(Scripted):
        async def generate(self, prompt_ids, sampling, seed, affinity):
            return Turn.of([seed % 6], [0], versions=(self.version,) * 2)

        async def score(self, task, episodes, max_tokens):
            fails = any(episode.sequences[0].reply_ids[0] == 1 for episode in episodes)
            return [Score(error="unparsed") if fails else Score(i) for i in range(len(episodes))]

    config = RolloutConfig(prompts_per_step=1, samples_per_prompt=2, max_staleness=0)
    assert all(step.kept for step in train(Picky(), config, 60))


@pytest.mark.parametrize("prompts", [1, 3])
def test_rows_on_which_the_reward_always_fails_are_dropped(prompts, no_delays):
    config = RolloutConfig(prompts_per_step=prompts, samples_per_prompt=2, max_staleness=0)
    bad = {Order([len(TASKS)], None, 0)[draw] for draw in (0, 1)}
    steps = train(Failing(lambda task, _: task in bad), config, 8)
    assert all(len(step.kept) == prompts for step in steps)
    assert {g.task.prompt_ids[0] for step in steps for g in step.dropped.values()} == bad


def test_one_dataset_whose_reward_stays_down_stops_the_stream(no_delays, monkeypatch):
    for task in TASKS[:2]:
        monkeypatch.setattr(task, "dataset", "judged")
    config = RolloutConfig(prompts_per_step=2, samples_per_prompt=2, retry_seconds=0.05)
    with pytest.raises(RewardError, match=r"no reply of judged .* it is down"):
        train(Failing(lambda task, call: task < 2 and call > 14), config, 50)


@pytest.mark.parametrize(
    "reward", [["exact", "format"], "mine.py:score", {"name": "f1", "weight": 9}]
)
def test_a_curriculum_does_not_guess_the_scale_of_a_reward(reward):
    with pytest.raises(ValueError, match=r"curriculum\.solved_reward"):
        tiny.config(reward=reward, curriculum={})
    assert tiny.config(reward=reward, curriculum={"solved_reward": 2}).curriculum
