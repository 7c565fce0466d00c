"""Finds the solution in a reply, which may also hold drafts, examples and sample output."""

import ast
import builtins
import re
import textwrap
from contextlib import suppress

from open_rl.rewards.verifiers.code.rows import AssertTests, parsed

# This splits a line with a Markdown fence into the text before it, its language, and the rest.
_FENCE = re.compile(r"( *(?=~~~)|.*?(?=```))[`~]+ *([\w+#.-]*)(.*)")
_PYTHON_TAGS = ("", "py", "py3", "python", "python3")
_STARTS_AS_CODE = re.compile(r"\n*(?:[ \t]+\S|(?:def|class|import|from) )")
# This captures the name of a top-level function, class or lambda.
_DEFINITION = re.compile(r"^(?:(?:async def|def|class) +(\w+)|(\w+) *= *lambda\b)", re.M)
_READS = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0")
_WRITES = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(")


def script_in(answer: str, cut_off: bool) -> str:
    """Return the program to run on tests of stdin and stdout.

    Blocks that parse are preferred. Of those, the program is the last that both reads and prints,
    preferring one that is tagged as Python, or else the longest.
    """
    tags, blocks = _blocks(answer, cut_off)

    def rank(i: int) -> tuple[bool, bool, bool, int]:
        block = textwrap.dedent(blocks[i])
        complete = bool(_READS.search(block) and _WRITES.search(block))
        tie_break = i if complete else len(block)
        return bool(parsed(block)), complete, complete and bool(tags[i]), tie_break

    best = max(range(len(blocks)), key=rank)
    script, helpers = textwrap.dedent(blocks[best]), _helpers(blocks[:best])
    # The script is compiled separately, so it may still begin with an import from __future__.
    return f"{helpers}exec({script!r})" if helpers else script


def solution_in(answer: str, cut_off: bool, asserts: AssertTests) -> list[str]:
    """Return the sources to run, in order, before the asserts.

    The solution is the last of the blocks that define the most names that the tests use. If no
    block defines any, the reply may be just the body of the function that the prompt began.
    """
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
    """Return code that runs the imports, definitions and constants of earlier blocks.

    Those blocks may be broken drafts, so a statement that fails is skipped.
    """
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
            # Redefining a builtin, as in a draft's `def input()`, would change the solution.
            if wanted and name not in vars(builtins):
                with suppress(RecursionError):
                    helpers.append(f"try: exec({ast.unparse(node)!r})\nexcept Exception: pass\n")
    return "".join(helpers)


def _blocks(answer: str, cut_off: bool) -> tuple[list[str], list[str]]:
    """Return the language tags and the texts of the blocks that may be Python.

    The last block needs no closing fence, unless the reply was cut off in the middle of it.
    """
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    indent = None
    for line in answer.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.match(line.rstrip().removesuffix("</answer>"))
        head, tag, rest = fence.groups() if fence else ("", "", "")
        # A fence must either begin its line or end it.
        is_fence = fence and "`" not in rest and not (head.strip() and rest)
        if indent is None:
            if not blocks:
                before.append(head if is_fence else line)
            if is_fence:
                indent = " " * (len(head) - len(head.lstrip()))
                blocks.append((tag.lower(), []))
        # A fence that is indented further, or has both text before it and a tag, is in a docstring.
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
    # If the prompt opened the fence, the code comes before the reply's first fence.
    if not code or _STARTS_AS_CODE.match(bare):
        code.insert(0, ("", bare))
    return [tag for tag, _ in code], [text for _, text in code]
