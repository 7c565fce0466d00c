"""What a user's reward returns is read as one number for each reply, or is refused."""

from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

from open_rl.rewards.values import finite, one_for_each
from open_rl.types import Score


@pytest.mark.parametrize(
    "given",
    [
        [1, 0.0],
        (True, False),
        deque([Decimal(1), Fraction(0)]),
        [np.True_, np.float32(0)],
        [torch.tensor(1.0, requires_grad=True), np.array(0)],
        np.array([1, 0]),
        torch.tensor([1, 0], dtype=torch.bfloat16),
        pd.Series([1, 0]),
        {"a": 1, "b": 0}.values(),
    ],
    ids=lambda given: type(given).__name__,
)
def test_numbers_in_order_are_read(given):
    rewards = one_for_each(given, 2)
    assert rewards == [1, 0] and {type(reward) for reward in rewards} == {float}


@pytest.mark.parametrize(
    "given",
    [
        {0: 1.0, 1: 0.0},
        {"reward": 1.0, "format": 0.0},
        {0: 1.0, 1: 0.0}.keys(),
        Counter([3, 4]),
        {0.0, 1.0},
        "10",
        b"10",
        bytearray(2),
        (reward for reward in (1, 0)),
        None,
        1.0,
        np.array(1.0),
        np.ones((2, 1)),
        torch.ones(2, 2),
        pd.DataFrame([[5, 6], [7, 8]]),
        pd.Series([1, 0]).sort_values(),
        [1, 0, 1],
    ],
    ids=lambda given: type(given).__name__,
)
def test_anything_else_is_refused(given):
    with pytest.raises(TypeError, match=r"a list of 2 rewards|order of the replies"):
        one_for_each(given, 2)


@pytest.mark.parametrize(
    "value",
    ["1", np.str_("1"), b"1", {"reward": 1}, [1], np.ones(1), np.complex64(1), 1j, Score("1")],
    ids=lambda value: type(value).__name__,
)
def test_a_reward_is_a_real_number(value):
    for read in (finite, lambda value: one_for_each([value, 0], 2)):
        with pytest.raises(TypeError, match=f"must be a number, not the {type(value).__name__}"):
            read(value)
