import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_rl.envs.builtin.calculator import calculator


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("0.1 + 0.2 - 0.3", "0"),
        ("6/3", "2"),
        ("1/3 * 3", "1"),
        ("2/3", "0.666666666666667"),
        ("12345678901234567890.12 + 0.01", "12345678901234567890.13"),
        ("3^200", str(3**200)),
        ("1e30 + 1", str(10**30 + 1)),
        ("2 * 3^2", "18"),
        ("-2^2", "-4"),
        ("(-1)^(10^20 + 1)", "-1"),
        ("2^-2", "0.25"),
        ("7 // 2 + 7 % 2 + 7%4", "7"),
        (" 6 × 7 ÷ 2\n− 1", "20"),  # noqa: RUF001
        ("1,234,567.5 * 2", "2469135"),
        ("sqrt(1,000,000)", "1000"),
        ("max(1, 234) + gcd(12,18)", "240"),
        ("math.sqrt(2)^2", "2"),
        ("16^0.5", "4"),
        ("cos(π) + ln(e) + log(8, 2)", "3"),
        ("round(2.675, 2) + round(1000000.4)", "1000002.68"),
        ("factorial(1000)", str(math.factorial(1000))),
        ("comb(10^6, 4/2)", "499999500000"),
        ("round(1000 * (1 + 0.05/365)^(365*30), 2)", "4481.23"),
        (12, "12"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_results(expression, result):
    assert calculator(expression) == result


@given(st.integers(), st.integers(), st.integers(1, 10**30))
def test_whole_numbers_stay_exact(a, b, c):
    assert calculator(f"({a} * {b} + {a}) / {c} * {c}") == str(a * b + a)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("9**9**9", "too large"),
        ("10^3000 * 10^3000", "too large"),
        ("1e999999999", "too large"),
        ("1e-999999999", "too large"),
        ("exp(700) * exp(700)", "too large"),
        ("factorial(10^9)", "too large"),
        ("comb(10^9, 10^8)", "too large"),
        ("perm(10^9)", "too large"),
        ("round(1/3, 10^9)", "too large"),
        ("round(0, -10^9)", "too large"),
        ("(" * 400 + "1" + ")" * 400, "nested"),
        ("1+" * 600 + "1", "at most"),
        ("1/0", "zero"),
        ("(-8)^0.5", "real"),
        ("sqrt(-1)", "nonnegative"),
        ("factorial(2.5)", "arguments"),
        ("sqrt(1, 2)", "arguments"),
        ("max(1,000, 5)", "separators"),
        ("3,25 + 1", "Cannot read"),
        ("0,125", "Cannot read"),
        ("100 + 15% - 3", "percentage"),
        ("", "one expression"),
        ("x + 1", "Cannot read x"),
        ("True + 1", "Cannot read"),
        ("'a' * 9", "Cannot read"),
        ("1 << 9", "Cannot read"),
        ("pi.real", "Cannot read"),
        ("print(1)", "sqrt"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_say_what_to_change(expression, message):
    with pytest.raises(ValueError, match=message):
        calculator(expression)


def test_a_chain_deeper_than_the_stack_is_refused():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)  # As in a worker. Compiling with torch raises it here.
    try:
        with pytest.raises(ValueError, match="nested"):
            calculator("-" * 999 + "1")
    finally:
        sys.setrecursionlimit(limit)


NUMBERS = st.sampled_from(["0", "1", "-3", "0.5", "pi", "999", "10^300", "1e-300"])
FORMS = ["({})^({})", "({})/({})", "({}) % ({})", "({})*({})", "comb({}, {})", "round({}, {})"]


@given(
    st.recursive(
        NUMBERS,
        lambda part: st.builds(str.format, st.sampled_from(FORMS), part, part),
        max_leaves=6,
    )
)
def test_the_result_is_a_number_or_a_value_error(expression):
    try:
        result = calculator(expression)
    except ValueError:
        return
    assert result.lstrip("-")[0].isdigit()
