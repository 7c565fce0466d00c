"""Rewrites the many spellings of one thing, in Unicode, Markdown and LaTeX, into one."""

import re
import unicodedata
from string import ascii_lowercase
from typing import Any


def balanced(opening: str, inside: str, closing: str, depth: int) -> str:
    """A pattern for balanced brackets. It never backtracks, so junk costs linear time."""
    inner = f"|{balanced(opening, inside, closing, depth - 1)}" if depth else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


BRACES = balanced(r"\{", r"\\.|[^{}\\]", r"\}", depth=8)
TEXT = re.compile(r"\\text ?\{([^{}]*+)\}")
_SYMBOL = r"\\[a-zA-Z]++(?![{\[])|[a-zA-Z\d]"
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("€£¥₹₩₽¢⟦⟧", "")
    | dict.fromkeys("\u00d7·⋅", r" \times ")
    | {"÷": r" \div ", "π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "±": r"\pm ", "。": ". "}
    | {"≈": r"\approx ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup "}
)


def _as_fraction(repeating: re.Match[str]) -> str:
    """The fraction is never in lowest terms, so a copy from the prompt is not a result."""
    whole, fixed, period = repeating.groups()
    top = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{top * 10}}}{{{'9' * len(period)}{'0' * len(fixed)}0}}"


# A pattern that begins with a plain character is searched for several times faster.
_SPELLINGS: dict[str, Any] = {
    # Calculator notes, thousands separators and markup say nothing about the value.
    r"<<[^<>\n]*+>>|,\\! ?(?=\d{3}\b)|\{,\}(?=\d{3}\b)|:00(?= ?[ap]\.?m\b)": "",
    r"<answer>": "Answer: ",
    r"</answer>": "\n",
    r'</?[a-z_|]{2,20}>|\{(?=\s?\s?")|\.\.\.|__|US[$D]|Rs\b(?<!\wRs)\.?': " ",
    r"[-=]>": " so ",
    r"\*\*(?<=[\d)]..)(?=[\d(])": "^",
    r"\*\*|`|\\\$|\\!|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])": "",
    rf"\\(?:begin|end)\{{(?:align|equation|gather)[a-z*]*+\}}|&(?= ?=)|\\phantom{BRACES}": "",
    rf"\\(?:boldsymbol|bm\b|(?:text)?color\{{\w++\}}) ?(?:\{{((?:[^{{}}]|{BRACES})*+)\}})?": r"\1",
    r"\\(?:text(?:bf|it|rm|normal)|math(?:rm|bf|it)|mbox)\b": r"\\text",
    r"\\text\{([ei])\}": r" \1",
    r"\\(?<!\\\\)(?:[,;: ]|q?quad)|~|\t|\r": " ",
    r"  +": " ",
    # A box may hold a blank to fill in, or begin with the letter of an option.
    r"\\fbox": r"\\boxed",
    r"\\boxed (-?[\d.]*\d)": r"\\boxed{\1}",
    r"(?<=\\boxed\{) ?(?:\?++|\\text\{\?++\}|\\square|\\[lc]?dots) ?(?=\})": "",
    r"\\text(?:(?<=^.{5})|(?<=\\boxed\{.{5}))\{ ?\([A-E]\) ?\} ?(?=[-\d]|\\(?!text))": "",
    r"-(?<![^\s$]-)\\boxed\{": r"\\boxed{-",
    # Each of these has one spelling from here on.
    r"\\[dtc]frac": r"\\frac",
    r"\\frac\{\\text\{([a-z ]++)\}\}\{\\text\{([a-z ]++)\}\}": r"\\text{\1/\2}",
    r"\^ ?\\circ|\^\{\\circ\}|\\degree": "°",
    r"\\%|\\text\{ ?percent\}|per ?cent\b": "%",
    r"(?:Negative|negative|minus(?<=is minus)) (?=\$?\d)": "-",
    r"(?<!\d)(\d{0,20}+)\.(\d{0,20}+)\\(?:overline|bar)\{(\d{1,50}+)\}": _as_fraction,
    r"\\sqrt ?(\d++(?:\.\d++)?)|\\sqrt ?\(([^()]*+)\)|sqrt ?\(([^()]*+)\)": r"\\sqrt{\1\2\3}",
    rf"(\\frac|\\sqrt(?:\[\d\])?) ?({_SYMBOL})": r"\1{\2}",
    rf"(\\frac ?{BRACES}) ?({_SYMBOL})": r"\1{\2}",
    r"(?:<=|\\leq(?:slant)?) ?": r"\\le ",
    r"(?:>=|\\geq(?:slant)?) ?": r"\\ge ",
    r"(?:!(?<![\dn)]!)=|\\neq) ?": r"\\ne ",
}
_COMPILED = [(re.compile(pattern), spelling) for pattern, spelling in _SPELLINGS.items()]


def normalise(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).replace("\u2044", "/")
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, spelling in _COMPILED:
        text = pattern.sub(spelling, text)
    return text


def unwrapped(text: str) -> str:
    return " ".join(TEXT.sub(r" \1 ", text).split())


def squashed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[_^])\{(\w)\}", r"\1 ", unwrapped(text)))


def as_words(text: str) -> str:
    text = re.sub(r"^\((.)\)$", r"\1", unwrapped(text.rpartition("=")[2]).strip(' .!"$'))
    return text if len(text) == 1 else text.casefold()


def is_word(reference: str) -> bool:
    """Whether it is text, which the parser would read as a product of letters, like ab or xyz."""
    text = as_words(reference) if "=" not in reference else ""
    word = r"\w+" if "\\text" in reference else r"\w{3,}|^(?:no|up|\w)$"
    runs = set(re.findall(r"[^\W\d]{4,}" if re.search(r"\d", text) else word, text)) - {"infinity"}
    words = [run for run in runs if len(run) < 3 or run not in ascii_lowercase]
    return bool(words and re.fullmatch(r"(?:[^\W_]|[ ,'.]|(?<=[a-z]{2})-(?=[a-z]{2}))+", text))
