"""Reads the manual's fenced blocks and links."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks" / "README.md"]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    # What follows the language on the opening fence. Readers do not see it.
    flags: list[str]
    text: str
    # As which file the reader is told to save it.
    file: str | None

    @property
    def commands(self):
        """Of a shell block, each on one line and without its comment."""
        lines = self.text.replace("\\\n", "").splitlines()
        return [_without_comment(line) for line in lines if shlex.split(line, comments=True)]


def _without_comment(line):
    words = shlex.split(line, comments=True)
    kept = re.sub(r"\s+#.*", "", line).strip()
    return kept if shlex.split(kept) == words else line


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    found, prose = [], ""
    for token in _tokens(page):
        if token.type == "inline":
            prose = token.content
        elif token.type in ("fence", "code_block"):
            language, *flags = token.info.split() or [""]
            language = "sh" if language == "bash" else language
            name = rf"([\w./-]+\.{language.replace('python', 'py')})"
            named = re.match(rf"# {name}\n", token.content) or re.search(rf"`{name}`:$", prose)
            place = page.name, token.map[0] + 1
            found.append(Block(*place, language, flags, token.content, named and named[1]))
            prose = ""
    return found


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [url for child in inline if (url := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub names them."""
    found = []
    for token, title in pairwise(_tokens(page)):
        if token.type == "heading_open":
            text = "".join(child.content for child in title.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    repeats = (found[:i].count(name) for i, name in enumerate(found))
    return [f"{name}-{n}" if n else name for name, n in zip(found, repeats, strict=True)]


def installable(requirement):
    """Our repository, or what an extra requires. A registry's `open-rl` is someone else's."""
    ours = rf"open-rl(\[(({'|'.join(EXTRAS)}),?)+\])? @ git\+\$REPO"
    return bool(re.fullmatch(ours, requirement)) or [requirement] in EXTRAS.values()
