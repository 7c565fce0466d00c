"""Parses two answers, takes them apart, and compares the parts by their values at a few points."""

import random
import re
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy2 as parser
from sympy import And, Eq, FiniteSet, Integral, Interval, Or, Rel, Sum, Tuple, Union, true
from sympy.core.function import AppliedUndef

# At each point, every variable takes a value of its own from one of these ranges.
_RANGES = [(0.1, 0.9), (1, 4), (-9, -1), (-3, 3), (20, 90), (200, 900)]
# The parser refuses or misreads what these patterns match.
_REPAIRS: dict[str, Any] = {
    r"^\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\\mid|\||:)(.*)\\\}$": r"\1",
    r"[°%]|,? (?:for (?:all|any|every)|\\forall|where)(?!.*(?:[\d<>=]|\\[lgn]e|not|except)).*": "",
    r"^(-?[\d.]+)[eE]([-+]?\d+)$": r"\1 \\cdot 10^{\2}",
    r"^(?!.*(?:[,;]| or | and ))([^=]*)=.*=": r"\1=",  # a = b = c becomes a = c.
    r"(?:^|(?<=[, <]))([a-z])\([a-z]\)(?= ?(?:[=<>]|\\[lg]e))": r"\1",  # f(x) = 1 becomes f = 1.
    r"^(?!\\\{|.*(?:,|\\pm.*\\[pm]{2}))(.*)\\pm(.*)": r"\1+\2, \1-\2",
    r"\\mathbb\{R\}": r"(-\\infty, \\infty)",
    r"\\?(?:operatorname\{)?(?:(g)cd|(l)cm)\b\}?": r" \1\2",  # It takes gcd(m, n) to be 1.
    r"(?<![\\a-z])pi\b": r"\\pi ",
    r"_\{? ?\\?m(ax|in)\b(?: ?\})?": r"_{\1}",
    r"(?<![\d_^.])(\d+) ?(\\frac\{\d+\}\{\d+\})": r"(\1+\2)",
    r"(?<![A-Z])C(?![A-Z])": "c",  # An arbitrary constant has either case.
    r"'+": lambda primes: f"_{{{len(primes[0])}p}}",
}


@lru_cache(4096)
def parse(latex: str) -> Any:
    """The sympy object that `latex` stands for, or None if it cannot be read."""
    for pattern, repair in _REPAIRS.items():
        latex = re.sub(pattern, repair, latex)
    spelling = parser.NormalizationConfig(malformed_operators=True, nits=True)
    reading = parser.ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
    with suppress(Exception):  # The parser raises this very class for a syntax error.
        return parser.latex2sympy(latex, normalization_config=spelling, conversion_config=reading)


def equal(given: Any, wanted: Any, tolerance: Any) -> bool:
    """A reply is never simplified, since that can hang, and makes 0 = 1 the same as 2 = 5."""
    # Sympy raises these for what has no value, such as a set plus a number.
    with suppress(TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError):
        if isinstance(given, Eq) and not isinstance(wanted, Eq):
            given = given.rhs
        elif isinstance(wanted, Eq) and not isinstance(given, Eq):
            wanted = wanted.rhs if parser.is_expr_of_only_symbols(wanted.lhs) else wanted
        if str(given) == str(wanted):  # Printing puts terms and factors in one order.
            return given is not None
        if wanted.has(Sum, Integral, sympy.Limit, sympy.Complement) and not wanted.free_symbols:
            wanted = wanted.doit()
        sides = given, wanted = _as_interval(given, wanted), _as_interval(wanted, given, True)
        if all(isinstance(side, Rel) for side in sides):
            return _equal_relations(given, wanted, tolerance)
        ours, theirs = (s.args if isinstance(s, FiniteSet | Union | And) else [s] for s in sides)
        if any(isinstance(side, Tuple | Interval) for side in sides):
            # The parser reads the pair (1, 2) as an open interval, and a bare list as a set.
            ours, theirs = (getattr(s, "_unsorted_args", s.args) for s in sides)
            same = (equal(a, b, tolerance) for a, b in zip_longest(ours, theirs, fillvalue=true))
            return all(isinstance(s, Tuple | Interval | FiniteSet) for s in sides) and all(same)
        if [*ours, *theirs] != [given, wanted]:
            table = [[equal(a, b, tolerance) for b in theirs] for a in ours]
            return all(map(any, table)) and all(map(any, zip(*table, strict=True)))
        return {_close(a, b, tolerance) for a, b in _sample(given, wanted)} == {True}
    return False


def _as_interval(node: Any, other: Any, trusted: bool = False) -> Any:
    """A reply's inequality is an interval only if it is solved, or the question would pass."""
    links = node.atoms(Rel) if isinstance(other, Interval | Union) and not node.has(Eq) else ()
    ends = [side for link in links for side in link.args if not (trusted or side.is_Symbol)]
    solved = links and all(end.is_number and _evaluate(end, (0, 1)).is_number for end in ends)
    return (Or(*node.args) if isinstance(node, FiniteSet) else node).as_set() if solved else node


def _equal_relations(given: Any, wanted: Any, tolerance: Any) -> bool:
    """They have the same sides, or one is a multiple of the other, as 2x = 2y is of x = y."""
    given, wanted = (r.reversed if ">" in r.rel_op else r for r in (given, wanted))
    if given.rel_op != wanted.rel_op or str(given.lhs) == str(wanted.lhs):
        return given.rel_op == wanted.rel_op and equal(given.rhs, wanted.rhs, tolerance)
    signed, differences = "<" in wanted.rel_op, [r.lhs - r.rhs for r in (given, wanted)]
    values = _sample(*(d if signed else d.as_numer_denom()[0] for d in differences))
    # A constant difference, as in 0 = 1 or in an identity, says nothing about any variable.
    if all(abs(b - values[0][1]) < 1e-30 for _, b in values):
        return False
    ratios = [(a / b).evalf(60) for a, b in values]
    return all(r and _close(r, ratios[0], tolerance) and (not signed or r > 0) for r in ratios)


def _close(a: Any, b: Any, tolerance: Any) -> bool:
    """Values have 60 digits, unless they are rational and so exact, like 2^{2000} + 1."""
    noise = 0 if (a - b).is_Rational else 1e-45 * (abs(b) if a and b else 1)
    return a == b or bool(b.is_finite and abs(a - b) < max(noise, tolerance))


def _sample(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """Pair their values at each point where they have any, and matrices entry by entry."""
    pairs: list[tuple[Any, Any]] = []
    for bounds in _RANGES:
        with suppress(OverflowError):
            a, b = _evaluate(first, bounds), _evaluate(second, bounds)
            pairs += zip(a, b, strict=True) if a.is_Matrix and a.shape == b.shape else [(a, b)]
    return pairs


def _evaluate(node: Any, bounds: tuple[float, float], indices: Any = ()) -> Any:
    if isinstance(node, sympy.MatrixBase):
        return node.applyfunc(lambda entry: _evaluate(entry, bounds))
    if node.is_Symbol:  # The name of a sum's index does not matter.
        name = indices.index(node) if node in indices else re.sub("[{} ]", "", node.name)
        value = random.Random(f"{name}{bounds}").uniform(*bounds)
        return sympy.I if name == "i" else sympy.Float(value, 60)
    if isinstance(node, Sum | Integral):  # Two series are equal if their terms and limits are.
        limits = sympy.Symbol(f"{node.func}{[limit[1:] for limit in node.limits]}")
        return _evaluate(limits, bounds) * _evaluate(node.function, bounds, node.variables)
    args = [_evaluate(arg, bounds, indices) for arg in node.args]
    if isinstance(node, AppliedUndef):  # The parser also reads the product a(b + c) as a call.
        inside = sum(arg**3 if node.name in "fgh" else arg for arg in args)
        return _evaluate(sympy.Symbol(node.name), bounds) * inside
    if node.is_Pow or node.is_Function:  # What is too large is refused before it is computed.
        bits = max(abs(args[0].p), args[0].q).bit_length() if args[0].is_Rational else 1
        if bits * (abs(args[-1]) + (0 if args[-1].is_Integer else 100)) > 10**6:
            raise OverflowError
    value = node.func(*args).doit() if args else sympy.nsimplify(node, rational=True)
    return value if value.is_Matrix or value.is_Rational else value.evalf(60)
