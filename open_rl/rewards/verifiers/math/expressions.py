"""Compares two LaTeX formulas by evaluating them at a few fixed points, with SymPy.

Sets, tuples, intervals and relations are taken apart first, and compared part by part. Throughout,
`given` is the reply's answer and `wanted` is the reference.
"""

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

# Each range gives one point, at which every variable takes its own value from that range.
_RANGES = [(0.1, 0.9), (1, 4), (-9, -1), (-3, 3), (20, 90), (200, 900)]
# These substitutions, in order, rewrite LaTeX that the parser would refuse or misread.
_REPAIRS: dict[str, Any] = {
    # A set such as \{x \mid x > 1\} becomes its condition, x > 1.
    r"^\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\\mid|\||:)(.*)\\\}$": r"\1",
    # Degree and percent signs are dropped, and so is a harmless remark such as ", for all x".
    r"[°%]|,? (?:for (?:all|any|every)|\\forall|where)(?!.*(?:[\d<>=]|\\[lgn]e|not|except)).*": "",
    # 2e5 becomes 2 \cdot 10^{5}.
    r"^(-?[\d.]+)[eE]([-+]?\d+)$": r"\1 \\cdot 10^{\2}",
    # One chain of equalities, a = b = c, becomes a = c.
    r"^(?!.*(?:[,;]| or | and ))([^=]*)=.*=": r"\1=",
    # f(x) = 1 becomes f = 1.
    r"(?:^|(?<=[, <]))([a-z])\([a-z]\)(?= ?(?:[=<>]|\\[lg]e))": r"\1",
    # One \pm is written out, so 1 \pm x becomes the list 1 + x, 1 - x.
    r"^(?!\\\{|.*(?:,|\\pm.*\\[pm]{2}))(.*)\\pm(.*)": r"\1+\2, \1-\2",
    # The real line becomes an interval.
    r"\\mathbb\{R\}": r"(-\\infty, \\infty)",
    # gcd and lcm become the unknown functions g and l, since the parser takes gcd(m, n) to be 1.
    r"\\?(?:operatorname\{)?(?:(g)cd|(l)cm)\b\}?": r" \1\2",
    # 2pi becomes 2\pi.
    r"(?<![\\a-z])pi\b": r"\\pi ",
    # x_{\max} and x_max both become x_{ax}, a plain subscript.
    r"_\{? ?\\?m(ax|in)\b(?: ?\})?": r"_{\1}",
    # The mixed number 2\frac{1}{2} becomes (2+\frac{1}{2}).
    r"(?<![\d_^.])(\d+) ?(\\frac\{\d+\}\{\d+\})": r"(\1+\2)",
    # A constant of integration may have either case, so x + C becomes x + c.
    r"(?<![A-Z])C(?![A-Z])": "c",
    # Primes become a subscript, so y'' becomes y_{2p}.
    r"'+": lambda primes: f"_{{{len(primes[0])}p}}",
}


@lru_cache(4096)
def parse(latex: str) -> Any:
    """Return the SymPy object that `latex` stands for, or None if it cannot be parsed."""
    for pattern, repair in _REPAIRS.items():
        latex = re.sub(pattern, repair, latex)
    spelling = parser.NormalizationConfig(malformed_operators=True, nits=True)
    reading = parser.ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
    # The parser raises a bare Exception for a syntax error.
    with suppress(Exception):
        return parser.latex2sympy(latex, normalization_config=spelling, conversion_config=reading)


def equal(given: Any, wanted: Any, tolerance: Any) -> bool:
    """Return whether two parsed answers are equal, to within an absolute `tolerance`.

    The reply's answer is never simplified. That could hang, and would make the false equations 0 =
    1 and 2 = 5 the same.
    """
    # SymPy raises these for an expression that has no value, such as a set plus a number.
    with suppress(TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError):
        # If only one answer is an equation, such as x = 3, its right side is the value.
        if isinstance(given, Eq) and not isinstance(wanted, Eq):
            given = given.rhs
        elif isinstance(wanted, Eq) and not isinstance(given, Eq):
            wanted = wanted.rhs if parser.is_expr_of_only_symbols(wanted.lhs) else wanted
        # Printing puts terms and factors in a canonical order.
        if str(given) == str(wanted):
            return given is not None
        if wanted.has(Sum, Integral, sympy.Limit, sympy.Complement) and not wanted.free_symbols:
            wanted = wanted.doit()
        sides = given, wanted = _as_interval(given, wanted), _as_interval(wanted, given, True)
        if all(isinstance(side, Rel) for side in sides):
            return _equal_relations(given, wanted, tolerance)
        ours, theirs = (s.args if isinstance(s, FiniteSet | Union | And) else [s] for s in sides)
        if any(isinstance(side, Tuple | Interval) for side in sides):
            # Order matters here. The parser reads (1, 2) as an interval and a bare list as a set,
            # so any of the three types may be an ordered tuple.
            ours, theirs = (getattr(s, "_unsorted_args", s.args) for s in sides)
            same = (equal(a, b, tolerance) for a, b in zip_longest(ours, theirs, fillvalue=true))
            return all(isinstance(s, Tuple | Interval | FiniteSet) for s in sides) and all(same)
        # For sets, unions and conjunctions, each member must have an equal on the other side.
        if [*ours, *theirs] != [given, wanted]:
            table = [[equal(a, b, tolerance) for b in theirs] for a in ours]
            return all(map(any, table)) and all(map(any, zip(*table, strict=True)))
        return {_close(a, b, tolerance) for a, b in _sample(given, wanted)} == {True}
    return False


def _as_interval(node: Any, other: Any, trusted: bool = False) -> Any:
    """Convert inequalities to the set that they describe, if `other` is an interval or a union.

    Unless `node` is `trusted`, as the reference is, it must be solved already, like -1 < x < 1.
    Otherwise a reply could pass by repeating the question's own inequality, x^2 < 1.
    """
    links = node.atoms(Rel) if isinstance(other, Interval | Union) and not node.has(Eq) else ()
    ends = [side for link in links for side in link.args if not (trusted or side.is_Symbol)]
    solved = links and all(end.is_number and _evaluate(end, (0, 1)).is_number for end in ends)
    return (Or(*node.args) if isinstance(node, FiniteSet) else node).as_set() if solved else node


def _equal_relations(given: Any, wanted: Any, tolerance: Any) -> bool:
    """Return whether two relations have equal sides or are multiples, like 2x = 2y and x = y."""
    given, wanted = (r.reversed if ">" in r.rel_op else r for r in (given, wanted))
    if given.rel_op != wanted.rel_op or str(given.lhs) == str(wanted.lhs):
        return given.rel_op == wanted.rel_op and equal(given.rhs, wanted.rhs, tolerance)
    signed, differences = "<" in wanted.rel_op, [r.lhs - r.rhs for r in (given, wanted)]
    values = _sample(*(d if signed else d.as_numer_denom()[0] for d in differences))
    # If the sides differ by a constant, as in 0 = 1 or an identity, no variable is constrained.
    if all(abs(b - values[0][1]) < 1e-30 for _, b in values):
        return False
    ratios = [(a / b).evalf(60) for a, b in values]
    return all(r and _close(r, ratios[0], tolerance) and (not signed or r > 0) for r in ratios)


def _close(a: Any, b: Any, tolerance: Any) -> bool:
    """Return whether two values agree to 45 digits, or to within `tolerance`.

    Rational values are exact, so 2^{2000} + 1 does not pass for 2^{2000}.
    """
    noise = 0 if (a - b).is_Rational else 1e-45 * (abs(b) if a and b else 1)
    return a == b or bool(b.is_finite and abs(a - b) < max(noise, tolerance))


def _sample(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """Return both expressions' values at each point that does not overflow, as pairs.

    Matrices give one pair for each entry.
    """
    pairs: list[tuple[Any, Any]] = []
    for bounds in _RANGES:
        with suppress(OverflowError):
            a, b = _evaluate(first, bounds), _evaluate(second, bounds)
            pairs += zip(a, b, strict=True) if a.is_Matrix and a.shape == b.shape else [(a, b)]
    return pairs


def _evaluate(node: Any, bounds: tuple[float, float], indices: Any = ()) -> Any:
    """Evaluate an expression to 60 digits, or exactly if it is rational.

    Each variable takes a value within `bounds` that depends only on its name, except that i is the
    imaginary unit. `indices` holds the bound variables of the enclosing sum or integral.
    """
    if isinstance(node, sympy.MatrixBase):
        return node.applyfunc(lambda entry: _evaluate(entry, bounds))
    # A bound variable is identified by its position, so its name does not matter.
    if node.is_Symbol:
        name = indices.index(node) if node in indices else re.sub("[{} ]", "", node.name)
        value = random.Random(f"{name}{bounds}").uniform(*bounds)
        return sympy.I if name == "i" else sympy.Float(value, 60)
    # A sum or integral is not worked out. Two are equal if their terms and their limits are.
    if isinstance(node, Sum | Integral):
        limits = sympy.Symbol(f"{node.func}{[limit[1:] for limit in node.limits]}")
        return _evaluate(limits, bounds) * _evaluate(node.function, bounds, node.variables)
    args = [_evaluate(arg, bounds, indices) for arg in node.args]
    # The parser reads the product a(b + c) as a call, so only f, g and h are made non-linear.
    if isinstance(node, AppliedUndef):
        inside = sum(arg**3 if node.name in "fgh" else arg for arg in args)
        return _evaluate(sympy.Symbol(node.name), bounds) * inside
    # A value that would be too large is refused before it is computed.
    if node.is_Pow or node.is_Function:
        bits = max(abs(args[0].p), args[0].q).bit_length() if args[0].is_Rational else 1
        if bits * (abs(args[-1]) + (0 if args[-1].is_Integer else 100)) > 10**6:
            raise OverflowError
    value = node.func(*args).doit() if args else sympy.nsimplify(node, rational=True)
    return value if value.is_Matrix or value.is_Rational else value.evalf(60)
