"""A tool for arithmetic. It walks the syntax tree, so nothing that the model writes is run."""

import ast
import math
import operator as op
import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any

MAX_LENGTH = 1000
MAX_BITS = 13_000  # Python prints integers of up to 4,300 digits.
SYMBOLS = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi"})  # noqa: RUF001
THOUSANDS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(,\d{3})+(?!,?\d)")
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
    text = str(expression).translate(SYMBOLS).replace("math.", "")  # Models also send numbers.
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
        return f"{Context(prec=50, traps=[Inexact]).divide(*value.as_integer_ratio()):g}"
    except Inexact:
        return f"{Context(prec=15).divide(*value.as_integer_ratio()):g}"


def _evaluate(node: ast.expr, text: str) -> Fraction | float:
    match node:
        case ast.Constant(value=number) if type(number) is int:
            return Fraction(number)
        case ast.Constant(value=float()):  # From its digits, since 0.1 is not a float.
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
    grows = function in (op.pow, math.factorial, math.comb, math.perm)
    # For these, the last argument times the size of the first bounds the work.
    if (grows or (function is round and args[1:])) and abs(args[-1]) * _bits(args[0]) > 100_000:
        if function is not op.pow:
            raise OverflowError
        if abs(args[0]) != 1:  # 1.0001^100000 is long only as a fraction.
            function = math.pow
    if function not in OPERATORS.values():  # factorial and its like refuse a whole Fraction.
        args = tuple(int(x) if isinstance(x, Fraction) and x % 1 == 0 else x for x in args)
    value = function(*args)
    if isinstance(value, complex):
        raise ValueError("The result is not a real number.")
    # _bits raises OverflowError for infinity, and float for a whole number this long.
    return float(value) if _bits(value) > MAX_BITS or isinstance(value, float) else Fraction(value)


def _bits(value: Fraction | float) -> int:
    return max(part.bit_length() for part in value.as_integer_ratio())
