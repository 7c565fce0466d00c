"""The `calculator` tool. It walks the syntax tree, so nothing that the model writes is run.

Arithmetic uses exact fractions where it can. The tool's docstring and errors are shown to the
model.
"""

import ast
import math
import operator as op
import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any

MAX_LENGTH = 1000
# Python refuses to print an integer of over 4,300 digits, and this many bits stay below that.
MAX_BITS = 13_000
SYMBOLS = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi"})  # noqa: RUF001
# This matches a number with thousands separators, such as 1,234,567.
THOUSANDS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(,\d{3})+(?!,?\d)")
# These functions can take several arguments, so a comma in `max(1,234)` is ambiguous.
TAKES_COMMAS = re.compile(r"\b(log|comb|perm|gcd|lcm|min|max|round)\b")
CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil factorial"
FUNCTIONS = {name: getattr(math, name) for name in f"{MATH} comb perm gcd lcm".split()}
FUNCTIONS |= {"ln": math.log, "abs": abs, "min": min, "max": max, "round": round}
OPERATORS: dict[type, Any] = {ast.Add: op.add, ast.Sub: op.sub, ast.UAdd: op.pos, ast.USub: op.neg}
OPERATORS |= {ast.Mult: op.mul, ast.Div: op.truediv, ast.FloorDiv: op.floordiv, ast.Mod: op.mod}
OPERATORS |= {ast.Pow: op.pow}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: For example (2 + 3.5) * sqrt(16) / 2^3
    """
    # Models sometimes send a number instead of a string.
    text = str(expression).translate(SYMBOLS).replace("math.", "")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"Write at most {MAX_LENGTH} characters.")
    if THOUSANDS.search(text) and TAKES_COMMAS.search(text):
        raise ValueError("Leave out thousands separators, and put a space between arguments.")
    if re.search(r"\d%(?!\s*[\w(])", text):
        raise ValueError("% is the remainder. Write a percentage as a decimal, like 0.15.")
    text = " ".join(THOUSANDS.sub(lambda number: number[0].replace(",", ""), text).split())
    try:
        value = _evaluate(ast.parse(text, mode="eval").body, text)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("Write one expression, not deeply nested, like 2 * (3 + 4).") from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None
    except ArithmeticError:
        raise ValueError("A number is too large. Work with logarithms instead.") from None
    except TypeError as error:
        raise ValueError(f"Wrong arguments: {error}") from None
    if isinstance(value, float):
        return f"{value:.15g}"
    if value.denominator == 1:
        return str(value)
    try:
        # A fraction is printed exactly if 50 digits are enough, and otherwise to 15 digits.
        return f"{Context(prec=50, traps=[Inexact]).divide(*value.as_integer_ratio()):g}"
    except Inexact:
        return f"{Context(prec=15).divide(*value.as_integer_ratio()):g}"


def _evaluate(node: ast.expr, text: str) -> Fraction | float:
    """Return the value of a node of `text`'s syntax tree. Refuse anything but arithmetic."""
    match node:
        case ast.Constant(value=number) if type(number) is int:
            return Fraction(number)
        # A decimal is read from its digits, because no float is exactly 0.1.
        case ast.Constant(value=float()):
            digits = Decimal(ast.get_source_segment(text, node) or "")
            if abs(digits.adjusted()) > MAX_BITS:
                raise OverflowError
            return _apply(op.pos, Fraction(digits))
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in OPERATORS:
            return _apply(OPERATORS[type(sign)], _evaluate(operand, text))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
            return _apply(OPERATORS[type(sign)], _evaluate(left, text), _evaluate(right, text))
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in FUNCTIONS:
            return _apply(FUNCTIONS[name], *(_evaluate(argument, text) for argument in node.args))
    known = ", ".join([*CONSTANTS, *FUNCTIONS])
    raise ValueError(f"Cannot read {ast.unparse(node)}. Use numbers, + - * / // % ^ and {known}.")


def _apply(function: Any, *args: Any) -> Fraction | float:
    """Call an operator or a function, unless the result would take too long to compute."""
    grows = function in (op.pow, math.factorial, math.comb, math.perm)
    # For these functions, the work is about the last argument times the bits of the first.
    if (grows or (function is round and args[1:])) and abs(args[-1]) * _bits(args[0]) > 100_000:
        if function is not op.pow:
            raise OverflowError
        # A power such as 1.0001^100000 is huge only as an exact fraction, so floats can do it.
        if abs(args[0]) != 1:
            function = math.pow
    # Functions such as factorial need an int, and refuse a Fraction of the same value.
    if function not in OPERATORS.values():
        args = tuple(int(x) if isinstance(x, Fraction) and x % 1 == 0 else x for x in args)
    value = function(*args)
    if isinstance(value, complex):
        raise ValueError("The result is not a real number.")
    # Both `_bits` (for infinity) and `float` (for a huge integer) raise OverflowError as wanted.
    return float(value) if _bits(value) > MAX_BITS or isinstance(value, float) else Fraction(value)


def _bits(value: Fraction | float) -> int:
    return max(part.bit_length() for part in value.as_integer_ratio())
