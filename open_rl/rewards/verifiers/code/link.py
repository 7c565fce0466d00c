"""Lets tests in one sandbox use a solution in another. Runs in the sandbox, at both ends.

Plain values are copied. Any other object stays at home, and the far side gets a `Proxy`.
"""

import copy
import io
import json
import operator
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

from open_rl.rewards.verifiers.code.values import Copier, plain_value

_CHANNEL = 3
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_BINARY = {n: getattr(operator, f"__{n}__") for n in _COMPARISONS + _ARITHMETIC + _BITWISE}
_FORWARDED: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (abs, bool, float, format, hash, int, iter, len, next, repr)},
    **{f.__name__: f for f in (reversed, round, str, getattr, setattr, delattr, copy.copy)},
    **{n: getattr(operator, n) for n in ("call", "getitem", "setitem", "delitem", "neg", "index")},
    "instancecheck": lambda kind, thing: isinstance(thing, kind),
    "enter": lambda thing: thing.__enter__(),
    "exit": lambda thing, *details: thing.__exit__(*details),
}
_OPERATIONS = {**_BINARY, **_FORWARDED, "value": plain_value, "deepcopy": copy.deepcopy}


class LinkBroken(BaseException):
    """The other side has ended, or has sent nonsense."""


class Proxy:
    __slots__ = ("_handle_", "_link_")
    _handle_: int
    _link_: "Link"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes a named tuple for a tuple."""
        value = self._link_.ask("value", self)
        return Proxy if value is None else type(value)

    def __getattr__(self, name: str) -> Any:
        # NumPy would trust these hooks with a memory address, or with the result of a comparison.
        if name.startswith("__array_") and name != "__array__":
            raise AttributeError(name)
        return self._link_.ask("getattr", self, name)

    def __deepcopy__(self, memo: object) -> Any:
        return self._link_.ask("deepcopy", self)


def local_value(thing: Any) -> Any:
    """The thing itself, or for a `Proxy`, the plain value that it amounts to."""
    if type(thing) is not Proxy:
        return thing
    value = thing._link_.ask("value", thing)
    if value is None or type(value) is Proxy:
        raise TypeError("not a plain value")
    return value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self._link_.ask(name, self, *args, **kwargs)


def _binary(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Proxy, other: Any) -> Any:
        ask = self._link_.ask
        if type(other) is Proxy and name in ("eq", "ne"):
            return _equal(self, other) == (name == "eq")
        # An object that was shown the expected value could claim to equal it, or to lie next to
        # it. So it has to show its own value, and is only ever scaled by one from this side.
        if type(other) is Proxy or name == "mul":
            return ask(name, other, self) if reflected else ask(name, self, other)
        value = ask("value", self)
        if value is None or type(value) is Proxy:
            return NotImplemented
        return _BINARY[name](other, value) if reflected else _BINARY[name](value, other)

    return apply


def _equal(one: Proxy, other: Proxy) -> bool:
    with suppress(Exception):
        if one._link_.ask("eq", one, object()) or one._link_.ask("eq", other, object()):
            return False  # Equal to anything, which tells nothing.
    return bool(one._link_.ask("eq", one, other))


for _name in _FORWARDED.keys() - {"getattr"}:
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in _BINARY:
    setattr(Proxy, f"__{_name}__", _binary(_name))
for _name in _ARITHMETIC + _BITWISE:
    setattr(Proxy, f"__r{_name}__", _binary(_name, reflected=True))


class Link:
    """One end. Both start with the solution's module as its object 0."""

    def __init__(self, solution: object | None = None) -> None:
        self.used = self.broken = False
        self._holds_tests = solution is None
        self._reader = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(_CHANNEL, "wb", closefd=False)  # noqa: SIM115
        self._own: list[Any] = []
        self._handles: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self._error_handles: dict[type, int] = {}
        if solution is not None:
            self._refer(solution)

    def proxy(self, handle: int) -> Any:
        if handle not in self._theirs:
            self._theirs[handle] = proxy = object.__new__(Proxy)
            object.__setattr__(proxy, "_link_", self)
            object.__setattr__(proxy, "_handle_", handle)
        return self._theirs[handle]

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        self.used = True
        copier = Copier(self._refer, self._resolve)
        wants_output = self._holds_tests and sys.stdout is not sys.__stdout__
        request = ["ask", operation, copier.write((args, tuple(kwargs.items()))), wants_output]
        given = list(copier.containers)
        try:
            self._send(request)
            while (message := self._receive())[0] == "ask":
                self._answer(*message[1:])
            outcome, changed, written, printed = message
            for container, contents in zip(given, changed, strict=True):
                copier.refill(container, contents)
            value = copier.read(written)
            if wants_output:
                sys.stdout.write(printed)
            if outcome == "returned":
                return value
            error = _rebuilt(*value)
        except Exception as failure:
            self.broken = True
            raise LinkBroken from failure
        # It would end a loop over test cases early, and so skip them.
        if isinstance(error, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration outside an iterator")
        raise error

    def serve(self) -> None:
        """Answers until the other side hangs up."""
        with suppress(EOFError, ConnectionError):
            while True:
                self._answer(*self._receive()[1:])

    def _answer(self, operation: str, written: Any, wants_output: bool) -> None:
        copier = Copier(self._refer, self._resolve)
        args, kwargs = copier.read(written)
        given = list(copier.containers)
        printed = io.StringIO()
        try:
            if self._holds_tests:
                self._check_access(operation, *args)
            with redirect_stdout(printed) if wants_output else nullcontext():
                outcome, value = "returned", _OPERATIONS[operation](*args, **dict(kwargs))
        except Exception as error:
            outcome, value = "raised", (type(error), error.args, dict(vars(error)))
            if self._holds_tests:
                value = (type(error), (str(error),), {})
        changed = [copier.contents(container) for container in given]
        self._send([outcome, changed, copier.write(value), printed.getvalue()])

    def _check_access(self, operation: str, *args: Any) -> None:
        """A solution may use what the tests gave it, but not follow it to their frames."""
        if not any(id(thing) in self._handles for thing in args[: 1 + (operation in _BINARY)]):
            raise TypeError("not an object of the tests")
        if operation in ("getattr", "setattr", "delattr"):
            thing, name = args[:2]
            inspectable = type(thing).__module__ == "__main__" or isinstance(thing, io.IOBase)
            if type(name) is not str or name.startswith("_") or not inspectable:
                raise AttributeError(name)

    def _refer(self, thing: Any) -> list[Any]:
        if type(thing) is Proxy:
            return ["yours", thing._handle_]
        is_error_type = isinstance(thing, type) and issubclass(thing, Exception)
        if is_error_type and thing in self._error_handles:
            return ["yours", self._error_handles[thing]]
        if id(thing) not in self._handles:
            self._handles[id(thing)] = len(self._own)
            self._own.append(thing)
        if not is_error_type:
            return ["mine", self._handles[id(thing)]]
        bases = [self._refer(base) for base in thing.__bases__ if issubclass(base, Exception)]
        return ["error", self._handles[id(thing)], thing.__module__, thing.__name__, bases]

    def _resolve(self, reference: list[Any]) -> Any:
        owner, handle, *description = reference
        if owner == "yours":
            return self._own[handle]
        if owner == "error" and handle not in self._theirs:
            # `except` needs a real class: the same one if this side has it, or else a likeness.
            module, name, bases = description
            kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                kind = type(name, tuple(map(self._resolve, bases)), {})
            self._theirs[handle], self._error_handles[kind] = kind, handle
        return self.proxy(handle)

    def _send(self, message: list[Any]) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        self._writer.flush()

    def _receive(self) -> Any:
        if not (line := self._reader.readline()):
            raise EOFError
        return json.loads(line)


def _rebuilt(kind: Any, args: Any, attributes: Any) -> Exception:
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise TypeError("not an exception")
    error = kind.__new__(kind)
    error.args = args
    with suppress(Exception):
        error.__init__(*args)  # type: ignore[misc]
    vars(error).update(attributes)
    return error
