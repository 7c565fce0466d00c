"""Reads the tool calls in a reply, in whichever syntax the model's template writes them."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from open_rl.chat.codec import require_shallow
from open_rl.chat.dialect import CALL, FUNCTION, QUESTION
from open_rl.chat.template import Chat
from open_rl.episode import Conversation
from open_rl.errors import DataError, ModelError
from open_rl.reasoning import after_reasoning

_MALFORMED = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, DataError)
_JSON_NAMES = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    # Why it could not be read. The model is told.
    problem: str | None = None


# From a reply to its text without the calls, and the calls.
Parser = Callable[[str], tuple[str, list[Call]]]


@dataclass(frozen=True)
class _Syntax:
    """Each block of calls matches `block`, also one that a limit cut short."""

    block: str
    read: Callable[[str], list[Call]]

    def __call__(self, reply: str) -> tuple[str, list[Call]]:
        calls = []
        for found in re.finditer(self.block, reply, re.DOTALL):
            try:
                calls += self.read(found[1].strip())
            except _MALFORMED as error:
                calls.append(Call(problem=f"the tool call is malformed: {error}"))
        return re.sub(self.block, "", reply, flags=re.DOTALL).rstrip() if calls else reply, calls


def _call(name: Any, arguments: Any) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name, and an object as its arguments")
    return Call(name, require_shallow(arguments, "an argument"))


def _read_json(text: str) -> list[Call]:
    call = json.loads(text, strict=False)  # Models put raw newlines in code.
    if not isinstance(call, dict):
        raise ValueError("it must be a JSON object")
    return [_call(call.get("name"), call.get("arguments", call.get("parameters", {})))]


def _read_fenced(text: str) -> list[Call]:
    found = re.findall(r"tool▁sep.>(\S+)\s*```json(.*?)```<.tool▁call▁end", text, re.DOTALL)
    if not found:
        raise ValueError("it needs a name, and arguments in a json block")
    return [_call(name, arguments) for name, arguments in found]


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _read_python(text: str) -> list[Call]:
    calls = []
    for statement in ast.parse(text).body:
        call = getattr(statement, "value", None)
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("write each call as name(key=value)")
        try:
            values = {k.arg: ast.literal_eval(_JsonNames().visit(k.value)) for k in call.keywords}
        except ValueError:
            raise ValueError("each argument must be a literal value") from None
        calls.append(_call(ast.unparse(call.func), json.dumps(values)))
    return calls or [Call(problem="the tool call is empty")]


_SYNTAXES = (
    _Syntax(r"<tool_call>(.*?)(?:</tool_call>|\Z)", _read_json),  # Qwen, SmolLM3
    _Syntax(r"<function_calls>(.*?)(?:</function_calls>|\Z)", _read_python),  # OLMo 3
    _Syntax(r"<.tool▁calls▁begin.>(.*?)(?:<.tool▁calls▁end.>|\Z)", _read_fenced),  # R1
    _Syntax(  # Llama 3, whose call differs from an answer in JSON only by its keys.
        r'\A\s*(?:<\|python_tag\|>)?(?=.*"(?:parameters|arguments)")(\{\s*"(?:name|type)"\s*:.*)',
        _read_json,
    ),
)


@dataclass(frozen=True)
class _Declared:
    """The parser of transformers, for a tokenizer that has a `response_template`."""

    tokenizer: Any
    tools: list[dict[str, Any]] | None

    def __call__(self, reply: str) -> tuple[str, list[Call]]:
        try:
            message = self.tokenizer.parse_response(reply, prefix="", tools=self.tools)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [_call(function["name"], function["arguments"]) for function in functions]
        except _MALFORMED as error:
            return "", [Call(problem=f"the tool call is malformed: {error}")]
        return (message.get("content") or "") if calls else reply, calls


def find_parser(chat: Chat, conversation: Conversation) -> Parser:
    """The parser that reads back a call as the template has written it."""
    if not chat.dialect(conversation).writes_calls:
        return _SYNTAXES[0]  # SmolLM3's template asks for these, and leaves them in the content.
    _, turn = chat.last_turn(conversation.with_messages([QUESTION, CALL]))
    (ids,) = chat.codec.encode([turn])
    written = after_reasoning(chat.decode(ids))
    parsers: list[Parser] = [*_SYNTAXES]
    if getattr(chat.tokenizer, "response_template", None):
        parsers.append(_Declared(chat.tokenizer, conversation.tools))
    for parser in parsers:
        if parser(written)[1] == [_call(FUNCTION["name"], FUNCTION["arguments"])]:
            return parser
    raise ModelError(
        f"tools: the chat template writes a call as {written.strip()!r}, which no parser reads. "
        "Give the tokenizer a `response_template`, or set chat.template"
    )
