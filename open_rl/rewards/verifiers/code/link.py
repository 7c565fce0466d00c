"""Remote calls that let the tests in one sandbox use a solution in another. Both run this module.

Plain values are copied across as JSON. Any other object stays in its own process, and the other
side gets a `Proxy` for it. The tests' side treats everything that it receives as untrusted.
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

# The sandbox gives each side its end of the socket as this file descriptor.
_CHANNEL = 3
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_BINARY = {n: getattr(operator, f"__{n}__") for n in _COMPARISONS + _ARITHMETIC + _BITWISE}
# A Proxy forwards each of these operations to its object, through the matching special method.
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
    """The other side has exited or sent a bad message. A test's `except Exception` misses this."""


class Proxy:
    """Stands for an object on the other side. Most of its special methods are attached below."""

    __slots__ = ("_handle_", "_link_")
    _handle_: int
    _link_: "Link"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type of the object's plain value, so `isinstance` takes a named tuple for a tuple."""
        value = self._link_.ask("value", self)
        return Proxy if value is None else type(value)

    def __getattr__(self, name: str) -> Any:
        # NumPy would trust these hooks to give a memory address or the result of a comparison.
        if name.startswith("__array_") and name != "__array__":
            raise AttributeError(name)
        return self._link_.ask("getattr", self, name)

    def __deepcopy__(self, memo: object) -> Any:
        return self._link_.ask("deepcopy", self)


def local_value(thing: Any) -> Any:
    """Return the plain value of a Proxy, or raise TypeError. Return any other object as it is."""
    if type(thing) is not Proxy:
        return thing
    value = thing._link_.ask("value", thing)
    if value is None or type(value) is Proxy:
        raise TypeError("not a plain value")
    return value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self._link_.ask(name, self, *args, **kwargs)


def _binary(name: str, reflected: bool = False) -> Callable[..., Any]:
    """Return the Proxy's special method for a binary operator."""

    def apply(self: Proxy, other: Any) -> Any:
        ask = self._link_.ask
        if type(other) is Proxy and name in ("eq", "ne"):
            return _equal(self, other) == (name == "eq")
        # An object that was shown the expected value could claim to equal it or to be close to it.
        # So the object must give its own value, and the operator is applied on this side. The one
        # exception is multiplication, as in `2 * vector`.
        if type(other) is Proxy or name == "mul":
            return ask(name, other, self) if reflected else ask(name, self, other)
        value = ask("value", self)
        if value is None or type(value) is Proxy:
            return NotImplemented
        return _BINARY[name](other, value) if reflected else _BINARY[name](value, other)

    return apply


def _equal(one: Proxy, other: Proxy) -> bool:
    """Compare two objects on the other side. One that claims to equal anything equals nothing."""
    with suppress(Exception):
        if one._link_.ask("eq", one, object()) or one._link_.ask("eq", other, object()):
            return False
    return bool(one._link_.ask("eq", one, other))


for _name in _FORWARDED.keys() - {"getattr"}:
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in _BINARY:
    setattr(Proxy, f"__{_name}__", _binary(_name))
for _name in _ARITHMETIC + _BITWISE:
    setattr(Proxy, f"__r{_name}__", _binary(_name, reflected=True))


class Link:
    """One end of the connection. The solution's end is given its module, which is object 0."""

    def __init__(self, solution: object | None = None) -> None:
        self.used = self.broken = False
        self._holds_tests = solution is None
        self._reader = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(_CHANNEL, "wb", closefd=False)  # noqa: SIM115
        # `_own` lists the local objects that were shared, and a handle is an index into it.
        # `_handles` finds a handle by an object's id, and `_theirs` holds the other side's objects.
        self._own: list[Any] = []
        self._handles: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self._error_handles: dict[type, int] = {}
        if solution is not None:
            self._refer(solution)

    def proxy(self, handle: int) -> Any:
        """Return the one local stand-in for the other side's object with this handle."""
        if handle not in self._theirs:
            self._theirs[handle] = proxy = object.__new__(Proxy)
            object.__setattr__(proxy, "_link_", self)
            object.__setattr__(proxy, "_handle_", handle)
        return self._theirs[handle]

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run an operation on the other side, and return its result or raise its exception.

        Changes to mutable arguments are copied back. The other side may call back in the meantime.
        """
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
        # A stray StopIteration would end a loop over test cases early, and so skip the rest.
        if isinstance(error, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration outside an iterator")
        raise error

    def serve(self) -> None:
        """Answer requests until the other side closes the connection."""
        with suppress(EOFError, ConnectionError):
            while True:
                self._answer(*self._receive()[1:])

    def _answer(self, operation: str, written: Any, wants_output: bool) -> None:
        """Run one request, and send back its outcome, its changed arguments and its output."""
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
        """Let the solution use what the tests gave it, but not reach their frames through it."""
        if not any(id(thing) in self._handles for thing in args[: 1 + (operation in _BINARY)]):
            raise TypeError("not an object of the tests")
        if operation in ("getattr", "setattr", "delattr"):
            thing, name = args[:2]
            inspectable = type(thing).__module__ == "__main__" or isinstance(thing, io.IOBase)
            if type(name) is not str or name.startswith("_") or not inspectable:
                raise AttributeError(name)

    def _refer(self, thing: Any) -> list[Any]:
        """Return the reference that is sent in place of an object that cannot be copied."""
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
        """Return the local object, Proxy or exception class that a received reference names."""
        owner, handle, *description = reference
        if owner == "yours":
            return self._own[handle]
        if owner == "error" and handle not in self._theirs:
            # `except` needs a real class. Use the same class if this side has it, or else make one
            # with the same name and bases.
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
    """Rebuild an exception from the other side, even if its constructor refuses its `args`."""
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise TypeError("not an exception")
    error = kind.__new__(kind)
    error.args = args
    with suppress(Exception):
        error.__init__(*args)  # type: ignore[misc]
    vars(error).update(attributes)
    return error
