"""Derives a tool's schema, checks a model's arguments against it, and words the tool's result."""

import inspect
import json
import typing
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import docstring_parser
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from open_rl.envs.env import Tool
from open_rl.envs.observations import as_json
from open_rl.errors import EnvError

# A tool's schema, and the adapter that validates its arguments.
_Description = tuple[dict[str, Any], TypeAdapter[Any]]
# The cache has weak keys, because a tool may be a closure that would keep its Env alive.
_descriptions: WeakKeyDictionary[Callable[..., Any], _Description] = WeakKeyDictionary()


class _Untitled(GenerateJsonSchema):
    """Generates JSON schemas with no titles, and with their keys in the order of declaration.

    A title would only repeat the parameter's name, and would cost tokens in every prompt.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def tool_schema(tool: Callable[..., Any] | Tool) -> dict[str, Any]:
    """Return the schema that the model sees for a tool, in OpenAI's form."""
    return tool.schema if isinstance(tool, Tool) else _described(tool)[0]


def bind(tool: Callable[..., Any] | Tool, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the function to call, and the model's arguments converted to its declared types.

    Raise ValueError, with a message meant for the model, if the arguments do not fit.
    """
    if isinstance(tool, Tool):
        return tool.function, given
    try:
        return tool, _described(tool)[1].validate_python(given)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors())
        raise ValueError("; ".join(problems)) from None


def _described(tool: Callable[..., Any]) -> _Description:
    """Return a tool's cached description.

    An Env's methods are bound anew in each episode, so the key is the underlying function.
    """
    function = getattr(tool, "__func__", tool)
    # Since Python 3.14 a `partial` counts as a routine, but it has no name to give the model.
    if not (inspect.isroutine(function) and hasattr(function, "__name__")):
        # The message gives only the type, since the repr of a `partial` shows its arguments.
        raise EnvError(f"tools: expected a function, not a {type(function).__name__} object")
    if function not in _descriptions:
        _descriptions[function] = _describe(function, inspect.ismethod(tool))
    return _descriptions[function]


def _describe(function: Callable[..., Any], method: bool) -> _Description:
    """Build a function's description from its annotations and docstring, leaving out `self`."""
    name = function.__name__
    parameters = list(inspect.signature(function).parameters.values())[method:]
    for p in parameters:
        if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise EnvError(f"tools: {name}({p}): each parameter needs a name and a type")

    # Pydantic validates a function's arguments by calling it. It therefore gets a stand-in that has
    # the tool's signature, but only returns the validated arguments.
    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    stand_in: Any = collect
    stand_in.__signature__ = inspect.Signature(keywords)
    try:
        stand_in.__annotations__ = typing.get_type_hints(function, include_extras=True)
        adapter: TypeAdapter[Any] = TypeAdapter(
            stand_in, config=ConfigDict(coerce_numbers_to_str=True)
        )
        schema = adapter.json_schema(schema_generator=_Untitled)
    except (NameError, PydanticUserError) as error:
        raise EnvError(f"tools: {name} has a type that JSON cannot hold: {error}") from None
    del schema["additionalProperties"]
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    for param in doc.params:
        if param.arg_name in schema["properties"] and param.description:
            schema["properties"][param.arg_name]["description"] = param.description
    described = {"name": name, "description": (doc.description or "").strip(), "parameters": schema}
    return {"type": "function", "function": described}, adapter


def as_text(result: Any) -> str:
    """Return a tool's result as the model will see it: text as it is, and other data as JSON."""
    if result is None or isinstance(result, str | float):
        return "" if result is None else str(result)
    plain = as_json(result)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
