"""Gives a typed function its schema, and checks a model's arguments against its signature."""

import inspect
import typing
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import docstring_parser
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from open_rl.envs.env import Tool
from open_rl.errors import EnvError

_Description = tuple[dict[str, Any], TypeAdapter[Any]]
# Weak, since a tool may be a closure over a whole Env.
_descriptions: WeakKeyDictionary[Callable[..., Any], _Description] = WeakKeyDictionary()


class _Untitled(GenerateJsonSchema):
    """Titles would only repeat the names, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def tool_schema(tool: Callable[..., Any] | Tool) -> dict[str, Any]:
    return tool.schema if isinstance(tool, Tool) else _described(tool)[0]


def bind(tool: Callable[..., Any] | Tool, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function to call, and its arguments as the types that it declares."""
    if isinstance(tool, Tool):
        return tool.function, given
    try:
        return tool, _described(tool)[1].validate_python(given)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors())
        raise ValueError("; ".join(problems)) from None


def _described(tool: Callable[..., Any]) -> _Description:
    """The methods of an Env are bound anew for each episode, and described once."""
    function = getattr(tool, "__func__", tool)
    if not inspect.isroutine(function):
        raise EnvError(f"tools: {function!r} is not a function")
    if function not in _descriptions:
        _descriptions[function] = _describe(function, inspect.ismethod(tool))
    return _descriptions[function]


def _describe(function: Callable[..., Any], method: bool) -> _Description:
    name = function.__name__
    parameters = list(inspect.signature(function).parameters.values())[method:]
    for p in parameters:
        if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise EnvError(f"tools: {name}({p}): each parameter needs a name and a type")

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
