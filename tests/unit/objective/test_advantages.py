from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from open_rl import Episode
from open_rl.errors import AdvantageError
from open_rl.objective.advantages import Advantages, rewards_differ, select
from open_rl.rollout.metrics import pass_at_k, step_metrics
from open_rl.types import Group, Score, Task

KINDS = ["centred", "standardised", "leave_one_out", "batch_normalised"]


def assign(rewards, kind, truncated=(), drop=False, **objective):
    """The groups of a step, whose replies have 1, 2, ... tokens."""
    objective = {"advantages": kind, **objective}
    config = tiny.config(objective=objective, rollout={"drop_equal_rewards": drop})
    groups = [
        Group(
            Task("row 7", "", {}),
            [
                tiny.episode([1], [2] * n, [0] * n, truncated=n in truncated, score=Score(reward))
                for n, reward in enumerate(group, 1)
            ],
        )
        for group in rewards
    ]
    assert [select(group, config.objective, config.drops_equal_rewards) for group in groups] == [
        group.trained for group in groups
    ]
    trained = Advantages(config.objective).assign(groups)
    assert all(episode.status == "trained" for episode in trained)
    return groups


def advantages(rewards, kind, **settings):
    return [[e.advantage for e in group.episodes] for group in assign(rewards, kind, **settings)]


@given(st.lists(st.lists(st.integers(-9, 9), min_size=2, max_size=6), min_size=1, max_size=4))
def test_each_kind_is_its_formula(step):
    everything = [reward for group in step for reward in group]
    formulas = {
        "centred": lambda r, group: r - fmean(group),
        "standardised": lambda r, group: (r - fmean(group)) / (stdev(group) + 1e-6),
        "leave_one_out": lambda r, group: r - (sum(group) - r) / (len(group) - 1),
        "batch_normalised": lambda r, group: (r - fmean(group)) / (stdev(everything) + 1e-6),
    }
    for kind, formula in formulas.items():
        for ours, group in zip(advantages(step, kind), step, strict=True):
            assert ours == pytest.approx([formula(r, group) for r in group], abs=1e-12)


@given(st.floats(-1e6, 1e6), st.integers(1, 16), st.sampled_from(KINDS))
def test_equal_rewards_give_exactly_zero(reward, count, kind):
    assert advantages([[reward] * count, [0, 1]], kind)[0] == [0.0] * count


def test_rewards_that_differ_only_by_rounding_are_equal():
    assert not rewards_differ([0.1 + 0.2, 0.3])
    assert rewards_differ([0.3, 0.3000001])


def test_one_outlier_stays_bounded():
    (group,) = advantages([[0.35] * 7 + [0.95]], "standardised")
    assert group == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_an_abstention_sways_no_other_advantage(kind):
    (alone,) = advantages([[1, 0]], kind)
    assert advantages([[1, 0, None], [None, None]], kind) == [[*alone, None], [None, None]]
    assert advantages([[1, None]], kind) == [[0.0, None]]


def test_a_masked_reply_counts_in_the_baseline_and_under_its_reason():
    step = [[1, 0, 0, None], [None, 1, 0], [1, 1]]
    groups = assign(step, "centred", truncated={2, 3}, drop=True, mask_truncated=True)
    assert [[episode.status for episode in group.episodes] for group in groups] == [
        ["trained", "truncated", "truncated", "abstained"],
        ["abstained", "truncated", "truncated"],
        ["equal_rewards", "equal_rewards"],
    ]
    assert groups[0].episodes[0].advantage == pytest.approx(2 / 3)
    metrics = step_metrics(groups, 1)
    reasons = ("trained", "dropped_truncated", "dropped_abstained", "dropped_equal_rewards")
    assert [metrics[f"samples/{reason}"] for reason in reasons] == [1, 4, 2, 2]
    assert (metrics["groups/trained"], metrics["groups/dropped"]) == (1, 2)


def test_without_rewards_only_a_broken_episode_is_left_out():
    config = tiny.config(objective="distill", teacher="any")
    episodes = [Episode([1], [2], [0]), Episode([1], [], []), Episode([1], [2], [0])]
    episodes[2].score = Score(error="env: step failed")
    assert select(Group(Task("", "", {}), episodes), config.objective, config.drops_equal_rewards)
    assert [episode.status for episode in episodes] == ["trained", "abstained", "abstained"]
    assert not select(
        Group(Task("", "", {}), episodes[1:]), config.objective, config.drops_equal_rewards
    )


OWN = """
def shorter(rewards, episodes, step_rewards, per_token):
    return rewards - step_rewards.mean() - [per_token * e.length for e in episodes]

def nan(rewards):
    return rewards / 0 * 0

def one(rewards):
    return 1.0

def crash(rewards):
    return {}["missing"]
"""


def test_a_users_function_gets_what_it_names(tmp_path):
    (file := tmp_path / "own_advantages.py").write_text(OWN)
    result = advantages([[1, None, 0], [3, 4]], f"{file}:shorter", options={"per_token": 0.5})
    assert result == [[-1.5, None, -3.5], [0.5, 1.0]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nan", r"finite number for each reward, but for \[1.0, 0.0\] \(row 7\)"),
        ("one", "it gave 1.0"),
        ("crash", r"KeyError: 'missing' \(.*own_advantages.py, line 12\)"),
    ],
)
def test_a_users_function_that_fails_is_named(name, message, tmp_path):
    (file := tmp_path / "own_advantages.py").write_text(OWN)
    with pytest.raises(AdvantageError, match=message):
        assign([[1, 0]], f"{file}:{name}")


@pytest.mark.parametrize(
    ("passed", "k", "expected"), [(1, 4, 1), (1, 1, 0.25), (1, 2, 0.5), (2, 2, 5 / 6), (0, 4, 0)]
)
def test_pass_at_k_of_four_samples(passed, k, expected):
    assert pass_at_k(4, passed, k) == pytest.approx(expected)
