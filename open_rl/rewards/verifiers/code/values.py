"""Encodes values as JSON for the other sandbox, and decodes them. Both sandboxes run this module.

Pickle would let a solution run code in the tests' process. Decoding this format gives only plain
data, and references to objects that stay on the other side.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from numbers import Complex, Integral, Number, Rational, Real
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})
_MUTABLE = (Counter, OrderedDict, defaultdict, dict, list, set, deque, bytearray)
# For each immutable type, these two functions take a value apart and put it together again.
_PARTS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    tuple: (list, lambda *items: items),
    frozenset: (list, lambda *items: frozenset(items)),
    bytes: (lambda v: [v.hex()], bytes.fromhex),
    complex: (lambda v: [v.real, v.imag], complex),
    range: (lambda v: [v.start, v.stop, v.step], range),
    slice: (lambda v: [v.start, v.stop, v.step], slice),
    Decimal: (lambda v: [str(v)], Decimal),
    Fraction: (lambda v: [v.numerator, v.denominator], Fraction),
    datetime: (lambda v: [v.isoformat()], datetime.fromisoformat),
    date: (lambda v: [v.isoformat()], date.fromisoformat),
    time: (lambda v: [v.isoformat()], time.fromisoformat),
    timedelta: (lambda v: [v.days, v.seconds, v.microseconds], timedelta),
}
PLAIN_TYPES = {kind.__name__: kind for kind in (*_MUTABLE, *_PARTS, *_SCALARS)}


class Copier:
    """Encodes and decodes the values of one call and its response.

    Both sides number the call's mutable containers in the same order. That lets a change in place
    reach the caller's own object, and lets an argument that is returned keep its identity. `refer`
    and `resolve` encode and decode the objects that cannot be copied.
    """

    def __init__(self, refer: Callable[[Any], Any], resolve: Callable[[Any], Any]) -> None:
        self._refer, self._resolve = refer, resolve
        self.containers: list[Any] = []
        self._numbers: dict[int, int] = {}

    def write(self, value: Any) -> Any:
        """Encode a value. A scalar stands for itself, and anything else becomes [tag, body]."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if kind in _MUTABLE:
            self._remember(value)
            return [kind.__name__, self.contents(value)]
        if kind in _PARTS:
            return [kind.__name__, [self.write(part) for part in _PARTS[kind][0](value)]]
        if kind is type and PLAIN_TYPES.get(name := value.__name__) is value:
            return ["type", name]
        if _is_array(value):
            self._remember(value)
            return ["array", [value.dtype.str, value.shape, self.contents(value)]]
        if _is_numpy_scalar(value):
            return ["scalar", [value.dtype.str, self.write(value.item())]]
        return ["other", self._refer(value)]

    def read(self, written: Any) -> Any:
        """Decode what the other side's `write` returned."""
        if not isinstance(written, list):
            return written
        tag, body = written
        if tag == "again":
            return self.containers[body]
        if tag == "type":
            return PLAIN_TYPES[body]
        if tag == "other":
            return self._resolve(body)
        if tag == "array":
            dtype, shape, contents = body
            self._remember(array := __import__("numpy").zeros(shape, dtype))
            self.refill(array, contents)
            return array
        if tag == "scalar":
            return __import__("numpy").array(self.read(body[1]), body[0])[()]
        if (kind := PLAIN_TYPES[tag]) in _PARTS:
            return _PARTS[kind][1](*map(self.read, body))
        self._remember(container := kind())
        self.refill(container, body)
        return container

    def contents(self, container: Any) -> list[Any]:
        """Encode a mutable container's items as a flat list. A dict alternates keys and values."""
        items = container.ravel().tolist() if _is_array(container) else container
        if isinstance(container, dict):
            items = [part for pair in container.items() for part in pair]
        if isinstance(container, defaultdict):
            items.append(container.default_factory)
        return [item if type(item) in _SCALARS else self.write(item) for item in items]

    def refill(self, container: Any, contents: list[Any]) -> None:
        """Replace a container's items, in place, with what the other side's `contents` returned."""
        items = [self.read(item) if type(item) is list else item for item in contents]
        if _is_array(container):
            if container.flags.writeable:
                container.flat = __import__("numpy").fromiter(items, container.dtype, len(items))
            return
        container.clear()
        if isinstance(container, defaultdict):
            container.default_factory = items.pop()
        if isinstance(container, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    def _remember(self, container: Any) -> None:
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return type(value) is getattr(numpy, "ndarray", None) and _has_plain_items(value)


def _is_numpy_scalar(value: Any) -> bool:
    generic = getattr(sys.modules.get("numpy"), "generic", ())
    return issubclass(type(value), generic) and _has_plain_items(value)


def _has_plain_items(array: Any) -> bool:
    """Return False for records, long doubles and variable-width strings, which are not copied."""
    return array.dtype.char not in "VTgG"


def plain_value(thing: Any) -> Any:
    """Return the builtin value that an object amounts to, or None if there is none.

    Named tuples, IntEnums, SymPy numbers and a dict's keys all have such a value.
    """
    if isinstance(thing, type({}.keys()) | type({}.items())):
        return set(thing)
    if isinstance(thing, str):
        return str.__str__(thing)
    if isinstance(thing, dict):
        return dict(thing)
    bases: tuple[Any, ...] = (int, float, bytes, tuple, list, set, frozenset, deque)
    if base := next((base for base in bases if isinstance(thing, base)), None):
        return base(thing)
    return _plain_number(thing) if isinstance(thing, Number) else None


def _plain_number(number: Any) -> Any:
    if isinstance(number, Integral):
        return int(number)
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    is_complex = isinstance(number, Complex) and not isinstance(number, Real)
    return complex(number) if is_complex else float(number)
