"""Finds the texts of a question's options in a reply, and masks each with a sentinel.

A sentinel is one character that stands for an option's text. With sentinels, a fixed pattern such
as "the answer is <sentinel>" works for the options of every question.
"""

import re
import unicodedata
from collections import defaultdict

# Sentinels come from Unicode's private use area, so no pattern takes one for a word or a letter.
_FIRST_SENTINEL = 0xE000
SENTINEL = "[\ue000-\ue0ff]"
# This matches markup such as \text, \( and **, and any sentinel that the reply itself wrote.
_MARKUP = re.compile(rf"\\(?:text|math)[a-z]*|\\[()\[\]]|</answer>|[*_`$\"{{}}]|{SENTINEL}")
_ARTICLE = re.compile(r"^(?:the|an?) ", re.I)


def plain(text: str) -> str:
    """Return the text without Markdown, LaTeX markup or extra white space."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines).strip())


def letters_of(text: str, options: dict[str, str]) -> set[str]:
    """Return the letters of the options that have this text.

    Case is ignored unless an option matches exactly, which tells the genotypes Aa and AA apart.
    """
    text = text.strip().removesuffix(".")
    texts = {letter: option.strip().removesuffix(".") for letter, option in options.items()}
    same = {letter for letter in texts if texts[letter] == text}
    return same or {letter for letter in texts if texts[letter].casefold() == text.casefold()}


class OptionMasker:
    """Replaces options' texts by sentinels. Where one text is inside another, the longer wins."""

    def __init__(self, options: dict[str, str]) -> None:
        self._full = {letter: plain(text).removesuffix(".") for letter, text in options.items()}
        self._short = {letter: _ARTICLE.sub("", text) for letter, text in self._full.items()}
        # An option whose text is "B" is never masked, because "B" is also an option's letter.
        texts = {*self._full.values(), *self._short.values()}
        self._texts = [text for text in texts if text and text.upper() not in options]
        self._texts.sort(key=len, reverse=True)
        # This maps each sentinel to its options' letters. Options that share a text share a
        # sentinel.
        self.letters: dict[str, set[str]] = defaultdict(set)

    def mask_all(self, reply: str) -> str:
        return self._mask(reply, self._texts)

    def mask_lettered(self, reply: str) -> str:
        """Mask only the texts that hold a capital that could pass for a pick, like "Vitamin C"."""
        texts = [text for text in self._texts if len(text) > 1 and re.search(r"\b[A-Z]\b", text)]
        return self._mask(reply, texts)

    def _mask(self, reply: str, texts: list[str]) -> str:
        lowered = reply.lower()
        if not (present := "|".join(re.escape(t) for t in texts if t.lower() in lowered)):
            return reply
        # The text must not be part of a longer word or number, as 3 is in -3, 1.3 and 3,000.
        pattern = rf"(?<![\w-])(?<!\d[.,])(?:{present})(?!\w|['\u2019-]\w|[.,]\d)"
        return re.sub(pattern, self._sentinel_for, reply, flags=re.I)

    def _sentinel_for(self, found: re.Match[str]) -> str:
        letters = letters_of(found[0], self._full) or letters_of(found[0], self._short)
        if not letters:
            return found[0]
        # Each letter has two sentinels: one for its own text, and one for a text that it shares.
        sentinel = chr(_FIRST_SENTINEL + 2 * ord(min(letters)) + (len(letters) > 1))
        self.letters[sentinel] |= letters
        return sentinel
