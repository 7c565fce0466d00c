"""Picks the solution out of a reply, which may also hold drafts, examples and output."""

import re
import textwrap

from open_rl.rewards.code.rows import Asserts

_FENCE = re.compile(r"( *)(?:```+|~~~+) *([\w+#.-]*)[^`]*")
_PYTHON_TAGS = ("", "py", "py3", "python", "python3")
_STARTS_AS_CODE = re.compile(r"\n*(?:[ \t]+\S|(?:def|class|import|from) )")
_DEFINITION = re.compile(r"^(?:(?:async def|def|class) +(\w+)|(\w+) *= *lambda\b)", re.M)
_READS = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0")
_WRITES = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(")


def script_in(answer: str) -> str:
    """The last block that both reads and prints, or else the longest."""
    blocks = [textwrap.dedent(block) for block in _blocks(answer)]
    whole = [block for block in blocks if _READS.search(block) and _WRITES.search(block)]
    return whole[-1] if whole else max(blocks, key=len)


def solution_in(answer: str, asserts: Asserts) -> list[str]:
    """The pieces of source to run, in order, before the tests."""
    tested = asserts.entry_point or "\n".join([asserts.setup, *asserts.tests])
    names = set(re.findall(r"\w+", tested))

    def defined(block: str) -> int:
        found = _DEFINITION.findall(textwrap.dedent(block))
        return len(names & {function or assigned for function, assigned in found})

    blocks = _blocks(answer)
    best = max(reversed(blocks), key=defined)
    if defined(best):
        return [asserts.preamble, textwrap.dedent(best)]
    if not asserts.preamble:
        return [textwrap.dedent(blocks[0])]
    body = next((block for block in reversed(blocks) if re.search(r"\breturn\b", block)), blocks[0])
    if not re.match(r"\n*[ \t]", body):
        body = textwrap.indent(body, "    ")
    return [asserts.preamble + body]


def _blocks(answer: str) -> list[str]:
    """The fenced blocks that may be Python, or else the bare text. The last need not be closed."""
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    indent = None
    for line in answer.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.fullmatch(line.rstrip())
        if fence and indent is None:
            indent = fence[1]
            blocks.append((fence[2].lower(), []))
        elif fence and len(fence[1]) < len(indent or "") + 4:  # A deeper one is in a docstring.
            indent = None
        elif indent is not None:
            blocks[-1][1].append(line.removeprefix(indent))
        elif not blocks:
            before.append(line)
    bare = "\n".join(before)
    code = ["\n".join(lines) for tag, lines in blocks if tag in _PYTHON_TAGS]
    # Where the prompt opened the fence, the code comes before the reply's first one.
    return [bare, *code] if not code or _STARTS_AS_CODE.match(bare) else code
