"""Rewrites the many spellings of one thing, in Unicode, Markdown and LaTeX, into one."""

import re
import unicodedata
from typing import Any


def balanced(opening: str, inside: str, closing: str, depth: int) -> str:
    """A pattern for balanced brackets. It never backtracks, so junk costs linear time."""
    inner = f"|{balanced(opening, inside, closing, depth - 1)}" if depth else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


BRACES = balanced(r"\{", r"\\[\s\S]|[^{}\\]", r"\}", depth=8)
TEXT = re.compile(r"\\text ?\{([^{}]*+)\}")
_ARGUMENT = r"\\[a-zA-Z]++(?![{\[])|[a-zA-Z\d]"  # It needs no braces, as in \frac\pi4.
_UNICODE = str.maketrans(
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
    r"<<[^<>\n]*+>>|,\\! ?(?=\d{3}\b)|\{,\}(?=\d{3}\b)": "",
    r"<answer>": "Answer: ",
    r"</answer>": "\n",
    r'</?[a-z_|]{2,20}>|\{(?=\s?\s?")|\.\.\.|__|US[$D]': " ",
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
    r"(?<=\\boxed\{) ?(?:\?++|\\square|\\.?dots) ?(?=\})": "",
    r"\\text(?<![^{]\\text)\{ ?\([A-E]\) ?\} ?(?=[-\d]|\\(?!text))": "",
    r"-(?<![^\s$]-)\\boxed\{": r"\\boxed{-",
    # Each of these has one spelling from here on.
    r"\\[dtc]frac": r"\\frac",
    r"\\frac\{\\text\{([a-z ]++)\}\}\{\\text\{([a-z ]++)\}\}": r"\\text{\1/\2}",
    r"\^ ?\\circ|\^\{\\circ\}|\\degree": "°",
    r"\\%|per ?cent\b": "%",
    r"(?:Negative|negative|minus(?<=is minus)) (?=\$?\d)": "-",
    r"(?<!\d)(\d{0,20}+)\.(\d{0,20}+)\\(?:overline|bar)\{(\d{1,50}+)\}": _as_fraction,
    r"\\sqrt ?(\d++(?:\.\d++)?)|\\?sqrt ?\(([^()]*+)\)": r"\\sqrt{\1\2}",
    rf"(\\frac|\\sqrt(?:\[\d\])?) ?({_ARGUMENT})": r"\1{\2}",
    rf"(\\frac ?{BRACES}) ?({_ARGUMENT})": r"\1{\2}",
    r"(?:<=|\\leq(?:slant)?) ?": r"\\le ",
    r"(?:>=|\\geq(?:slant)?) ?": r"\\ge ",
    r"(?:!(?<![\dn)]!)=|\\neq) ?": r"\\ne ",
}


def normalise(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_UNICODE).replace("\u2044", "/")
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text


def unwrapped(text: str) -> str:
    return " ".join(TEXT.sub(r" \1 ", text).split())


def without_spaces(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[_^])\{(\w)\}", r"\1 ", unwrapped(text)))


def as_words(text: str) -> str:
    text = re.sub(r"^\((.)\)$", r"\1", unwrapped(text.rpartition("=")[2]).strip(' .!"$'))
    return text if len(text) == 1 else text.casefold()


def is_word(reference: str) -> bool:
    """Whether it is text, which the parser would read as a product of letters, like ab or xyz."""
    text = as_words(reference) if "=" not in reference else ""
    word = r"[^\W\d]{4,}" if re.search(r"\d", text) else r"\w{3,}|^(?:no|up|\w)$"
    words = set(re.findall(word, text)) - {"abc", "xyz", "infinity"}
    return bool(words and re.fullmatch(r"(?:[^\W_]|[ ,'.]|(?<=[a-z]{2})-(?=[a-z]{2}))+", text))
