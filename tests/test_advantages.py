import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_rl.objective.advantages import group_advantages, rewards_differ
from open_rl.rollout.metrics import pass_at_k


@given(st.floats(-1e6, 1e6), st.integers(1, 16), st.sampled_from(["centred", "standardised"]))
def test_equal_rewards_give_exactly_zero(reward, count, kind):
    assert group_advantages([reward] * count, kind) == [0.0] * count


def test_rewards_that_differ_only_by_rounding_are_equal():
    assert not rewards_differ([0.1 + 0.2, 0.3])
    assert rewards_differ([0.3, 0.3000001])


def test_one_outlier_stays_bounded():
    advantages = group_advantages([0.35] * 7 + [0.95], "standardised")
    assert advantages == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-4)


def test_an_abstention_sways_no_other_advantage():
    assert group_advantages([1, 0, None], "centred") == [0.5, -0.5, None]
    assert group_advantages([1, None], "standardised") == [0.0, None]
    assert not rewards_differ([None, None])


@pytest.mark.parametrize(
    ("passed", "k", "expected"), [(1, 4, 1), (1, 1, 0.25), (1, 2, 0.5), (2, 2, 5 / 6), (0, 4, 0)]
)
def test_pass_at_k_of_four_samples(passed, k, expected):
    assert pass_at_k(4, passed, k) == pytest.approx(expected)
