"""Parses the tool calls in a reply, in whichever syntax the model's chat template writes them."""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from open_rl.chat.codec import require_shallow
from open_rl.chat.reasoning import after_reasoning
from open_rl.chat.template import Chat
from open_rl.chat.template_format import CALL, FUNCTION, QUESTION
from open_rl.errors import DataError, ModelError
from open_rl.types import Conversation

_MALFORMED = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, DataError)
# Reading a malformed call may scan the whole reply, so this limit keeps the time linear.
MAX_MALFORMED = 16
_JSON = json.JSONDecoder(strict=False)  # Models put raw newlines in code.
_JSON_NAMES = {"true": "True", "false": "False", "null": "None"}
_BLANK = r"(?:\s|#[^\n]*)*+"
_BETWEEN_CALLS = r"(?:[\s;]|#[^\n<]*|<\|python_tag\|>)*+"
# This pattern matches one string, comment or word, or any other character. An unclosed string runs
# to the end of the text.
_LITERAL_TOKEN = re.compile(
    r"""(?P<triple>"{3}|'{3})(?:\\.|(?!(?P=triple)).)*+(?P=triple)?"""
    r"""|(?P<quoted>["'])(?:\\.|(?!(?P=quoted)).)*+(?P=quoted)?"""
    r"|#[^\n]*|\w+|.",
    re.DOTALL,
)


@dataclass(frozen=True)
class Call:
    """One tool call from a reply, or a record that a call was malformed."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    # If the call could not be parsed, this is the reason, which is shown to the model.
    problem: str | None = None


# A parser takes a reply, and returns the reply's text without the calls, and the calls.
Parser = Callable[[str], tuple[str, list[Call]]]


@dataclass(frozen=True)
class _Syntax:
    """A parser for calls that lie in a block between an opening and a closing regex.

    The end of the reply also closes a block. The closing pattern is looked for only between calls,
    since an argument may contain it.
    """

    opening: str
    closing: str
    # This function reads the call at a position, and returns the call and the position after it.
    read: Callable[[str, int], tuple[Call, int]]

    def __call__(self, reply: str) -> tuple[str, list[Call]]:
        opening, closing = re.compile(self.opening, re.DOTALL), re.compile(rf"{self.closing}|\Z")
        prose, calls, position, malformed = [], [], 0, 0
        while malformed < MAX_MALFORMED and (opened := opening.search(reply, position)):
            prose.append(reply[position : opened.start()])
            try:
                block, position = self._read_block(reply, opened.end(), closing)
            except _MALFORMED as error:
                # The position in a JSON error counts from the start of the reply, so leave it out.
                cause = getattr(error, "msg", error)
                block = [Call(problem=f"the tool call is malformed: {cause}")]
                position = next(closing.finditer(reply, opened.end())).end()
                malformed += 1
            calls += block
        return ("".join(prose) + reply[position:]).rstrip() if calls else reply, calls

    def _read_block(
        self, reply: str, start: int, closing: re.Pattern[str]
    ) -> tuple[list[Call], int]:
        calls, position = [], _skip(_BETWEEN_CALLS, reply, start)
        while not (closed := closing.match(reply, position)):
            call, position = self.read(reply, position)
            calls.append(call)
            position = _skip(_BETWEEN_CALLS, reply, position)
        if not calls:
            raise ValueError("it is empty")
        return calls, closed.end()


def _expect(pattern: str, text: str, position: int, problem: str = "") -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, position)):
        raise ValueError(problem)
    return found


def _skip(optional: str, text: str, position: int) -> int:
    return _expect(optional, text, position).end()


def _call(name: Any, arguments: Any) -> Call:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name, and an object as its arguments")
    return Call(name, require_shallow(arguments, "an argument"))


def _read_json(text: str, position: int) -> tuple[Call, int]:
    """Read `{"name": ..., "arguments": {...}}`."""
    call, end = _JSON.raw_decode(text, position)
    if not isinstance(call, dict):
        raise ValueError("it must be a JSON object")
    return _call(call.get("name"), call.get("arguments", call.get("parameters", {}))), end


def _read_fenced(text: str, position: int) -> tuple[Call, int]:
    """Read DeepSeek-R1's form: a name, and then the arguments in a Markdown code block."""
    problem = "it needs a name, and arguments in a json block"
    start = r"(?:<.tool▁call▁begin.>)?\w*<.tool▁sep.>([^\s`]+)\s*```json\s*"
    head = _expect(start, text, position, problem)
    arguments, end = _JSON.raw_decode(text, head.end())
    tail = _expect(r"\s*```\s*<.tool▁call▁end.>", text, end, problem)
    return _call(head[1], arguments), tail.end()


def _read_python(text: str, position: int) -> tuple[Call, int]:
    """Read `name(key=value, ...)`. The name and the keys need not be Python identifiers."""
    problem, arguments = "write each call as name(key=value)", {}
    head = _expect(r"([^\s()<>=,\[\"']+)\s*\(", text, position, problem)
    position = _skip(_BLANK, text, head.end())
    while not text.startswith(")", position):
        key = _expect(r"([^=(),\"'\n]+)=", text, position, problem)
        arguments[key[1].strip()], position = _read_literal(text, key.end())
        position = _skip(f",?{_BLANK}", text, position)
    return _call(head[1], arguments), position + 1


def _read_literal(text: str, start: int) -> tuple[Any, int]:
    """Read a JSON or Python literal, up to the comma or parenthesis that ends the argument."""
    depth, python = 0, []
    for token in _LITERAL_TOKEN.finditer(text, start):
        if not depth and token[0] in (",", ")"):
            break
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token["quoted"]:  # Models put raw newlines in strings, which Python refuses.
            python.append(re.sub(r"(?s)(\\.)|\n", lambda found: found[1] or r"\n", token[0]))
        else:
            python.append(_JSON_NAMES.get(token[0], token[0]))
    else:
        raise ValueError("a string or a parenthesis is not closed")
    try:  # JSON goes first, since Python gives other meanings to `\/` and to surrogate pairs.
        return _JSON.decode(text[start : token.start()]), token.start()
    except ValueError:
        pass
    try:
        value = ast.literal_eval(f"({''.join(python).strip() or '?'}\n)")
    except (ValueError, SyntaxError):
        raise ValueError("each argument must be a literal value") from None
    return json.loads(json.dumps(value)), token.start()


_SYNTAXES = (
    _Syntax("<tool_call>", "</tool_call>", _read_json),  # Qwen, SmolLM3
    _Syntax("<function_calls>", "</function_calls>", _read_python),  # OLMo 3
    _Syntax("<.tool▁calls▁begin.>", "<.tool▁calls▁end.>", _read_fenced),  # R1
    _Syntax(  # Llama 3, whose call differs from an answer in JSON only by its keys.
        r'\A\s*+(?:<\|python_tag\|>\s*+)?(?=\{\s*"(?:name|type|parameters|arguments)"\s*:)'
        r'(?=.*"name")(?=.*"(?:parameters|arguments)")',
        r"\Z",
        _read_json,
    ),
)


@dataclass(frozen=True)
class _ResponseTemplateParser:
    """The parser of transformers itself, for a tokenizer that has a `response_template`."""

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
    """Return the parser for this template's tool calls, or raise a ModelError if none fits.

    The template renders a probe call, and the first parser that recovers that call is chosen.
    """
    if not chat.template_format(conversation).writes_calls:
        # SmolLM3's template asks for <tool_call> blocks, but expects them in the content.
        return _SYNTAXES[0]
    _, turn = chat.last_turn(conversation.with_messages([QUESTION, CALL]))
    (ids,) = chat.codec.encode([turn])
    written = after_reasoning(chat.decode(ids))
    parsers: list[Parser] = [*_SYNTAXES]
    if getattr(chat.tokenizer, "response_template", None):
        parsers.append(_ResponseTemplateParser(chat.tokenizer, conversation.tools))
    for parser in parsers:
        if parser(written)[1] == [_call(FUNCTION["name"], FUNCTION["arguments"])]:
            return parser
    raise ModelError(
        f"tools: the chat template writes a call as {written.strip()!r}, which no parser reads. "
        "Give the tokenizer a `response_template`, or set chat.template"
    )
