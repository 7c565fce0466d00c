"""Picks the solution out of a reply, which may also hold drafts, examples and output."""

import ast
import builtins
import re
import textwrap
from contextlib import suppress

from open_rl.rewards.verifiers.code.rows import AssertTests, parsed

_FENCE = re.compile(r"( *(?=~~~)|.*?(?=```))[`~]+ *([\w+#.-]*)(.*)")
_PYTHON_TAGS = ("", "py", "py3", "python", "python3")
_STARTS_AS_CODE = re.compile(r"\n*(?:[ \t]+\S|(?:def|class|import|from) )")
_DEFINITION = re.compile(r"^(?:(?:async def|def|class) +(\w+)|(\w+) *= *lambda\b)", re.M)
_READS = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0")
_WRITES = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(")


def script_in(answer: str, cut_off: bool) -> str:
    """Of the blocks that parse, the last that both reads and prints, or else the longest."""
    tags, blocks = _blocks(answer, cut_off)

    def rank(i: int) -> tuple[bool, bool, bool, int]:
        block = textwrap.dedent(blocks[i])
        complete = bool(_READS.search(block) and _WRITES.search(block))
        return (
            bool(parsed(block)),
            complete,
            complete and bool(tags[i]),
            i if complete else len(block),
        )

    best = max(range(len(blocks)), key=rank)
    script, helpers = textwrap.dedent(blocks[best]), _helpers(blocks[:best])
    # Compiled apart, it may still begin with an import from __future__.
    return f"{helpers}exec({script!r})" if helpers else script


def solution_in(answer: str, cut_off: bool, asserts: AssertTests) -> list[str]:
    """The sources of source to run, in order, before the tests."""
    tested = asserts.entry_point or "\n".join([asserts.setup, *asserts.tests])
    names = set(re.findall(r"\w+", tested)) | ({"Solution"} if asserts.is_leetcode else set())

    def defined(block: str) -> int:
        found = _DEFINITION.findall(textwrap.dedent(block))
        return len(names & {function or assigned for function, assigned in found})

    _, blocks = _blocks(answer, cut_off)
    best = max(reversed(range(len(blocks))), key=lambda i: defined(blocks[i]))
    if defined(blocks[best]):
        return [asserts.preamble, _helpers(blocks[:best]), textwrap.dedent(blocks[best])]
    if not asserts.preamble:
        return [textwrap.dedent(blocks[0])]
    body = next((block for block in reversed(blocks) if re.search(r"\breturn\b", block)), blocks[0])
    if not re.match(r"\n*[ \t]", body):
        body = textwrap.indent(body, "    ")
    return [asserts.preamble + body]


def _helpers(blocks: list[str]) -> str:
    """The imports, definitions and constants of earlier blocks. A draft's may fail unnoticed."""
    helpers = []
    for block in blocks:
        tree = parsed(textwrap.dedent(block))
        for node in tree.body if tree else []:
            if isinstance(node, ast.Assign):
                name = getattr(node.targets[0], "id", None)
                wanted = bool(name) and not any(isinstance(n, ast.Call) for n in ast.walk(node))
            else:
                name = getattr(node, "name", None)
                wanted = bool(name) or isinstance(node, ast.Import | ast.ImportFrom)
            # A draft's `input = sys.stdin.readline` would change what the solution means.
            if wanted and name not in vars(builtins):
                with suppress(RecursionError):
                    helpers.append(f"try: exec({ast.unparse(node)!r})\nexcept Exception: pass\n")
    return "".join(helpers)


def _blocks(answer: str, cut_off: bool) -> tuple[list[str], list[str]]:
    """The tags and texts of the blocks that may be Python.

    The last need not be closed, unless the reply was cut off and so may have gone on with it.
    """
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    indent = None
    for line in answer.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.match(line.rstrip().removesuffix("</answer>"))
        head, tag, rest = fence.groups() if fence else ("", "", "")
        # A fence begins its line, or ends it.
        is_fence = fence and "`" not in rest and not (head.strip() and rest)
        if indent is None:
            if not blocks:
                before.append(head if is_fence else line)
            if is_fence:
                indent = " " * (len(head) - len(head.lstrip()))
                blocks.append((tag.lower(), []))
        # One that is deeper, or has a tag after text, is in a docstring.
        elif is_fence and (not tag if head.strip() else len(head) < len(indent) + 4):
            blocks[-1][1].append(head.removeprefix(indent))
            indent = None
        else:
            blocks[-1][1].append(line.removeprefix(indent))
    bare = "\n".join(before)
    if inside := f"{bare}\n".rpartition("</answer>\n")[0]:
        bare = inside.rpartition("<answer>")[2]
    elif cut_off and not blocks:
        bare = ""
    if cut_off and indent is not None:
        blocks.pop()
    code = [(tag, "\n".join(lines)) for tag, lines in blocks if tag in _PYTHON_TAGS]
    # Where the prompt opened the fence, the code comes before the reply's first one.
    if not code or _STARTS_AS_CODE.match(bare):
        code.insert(0, ("", bare))
    return [tag for tag, _ in code], [text for _, text in code]
