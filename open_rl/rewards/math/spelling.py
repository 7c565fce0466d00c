"""Makes the many ways to write one thing into one."""

import re
import unicodedata
from functools import lru_cache


def balanced(opening: str, inside: str, closing: str, depth: int) -> str:
    """A pattern for balanced brackets. It never backtracks, so junk costs linear time."""
    inner = f"|{balanced(opening, inside, closing, depth - 1)}" if depth else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


BRACES = balanced(r"\{", r"\\.|[^{}\\]", r"\}", depth=8)
BOX = re.compile(rf"\\boxed ?({BRACES})", re.DOTALL)
TEXT = re.compile(r"\\text ?\{([^{}]*+)\}")
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("€£¥₹₩₽¢⟦⟧", "")
    | dict.fromkeys("\u00d7·⋅", r" \times ")
    | {"÷": r" \div ", "π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "±": r"\pm ", "。": ". "}
    | {"≈": r"\approx ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup "}
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]*+>>", ""),  # GSM8K's calculator notes.
        (r"<answer>", "Answer: "),
        (r"</?[a-z_|]{2,20}>", " "),
        (r'\{(?=\s?\s?")|\.\.\.|__|\b(?:US\$|USD|Rs\b\.?)', " "),
        (r"[-=]>", " so "),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"\*\*|`|\\\$|\\!|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])", ""),
        (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*+\}|&(?= ?=)", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\fbox", r"\\boxed"),
        (
            rf"\\(?:boldsymbol|bm\b|(?:text)?color\{{\w++\}}) ?(?:\{{((?:[^{{}}]|{BRACES})*+)\}})?",
            r"\1",
        ),
        (rf"\\phantom{BRACES}", ""),
        (r"\\(?:text(?:bf|it|rm|normal)|math(?:rm|bf|it)|mbox)\b", r"\\text"),
        (r"\\text\{([ei])\}", r" \1"),
        (r"\\frac\{\\text\{([a-z ]++)\}\}\{\\text\{([a-z ]++)\}\}", r"\\text{\1/\2}"),
        (r"\\(?<!\\\\)(?:[,;: ]|q?quad)|~|[\t\r]", " "),
        (r"  +", " "),
        (r"(?<=\\boxed\{) ?(?:\?++|\\text\{\?++\}|\\square|\\[lc]?dots) ?(?=\})", ""),  # A blank.
        (r"(?:^|(?<=\\boxed\{))\\text\{ ?\([A-E]\) ?\} ?(?=[-\d]|\\(?!text))", ""),  # AMC's label.
        (r"\{,\}", ","),
        (r"(?<=\d):00(?= ?[ap]\.?m\b)", ""),
        (r"(?:\^ ?\\circ|\^\{\\circ\}|°|\\degree)(?: ?[CF]\b)?", ""),
        (r"\\%| ?(?:\\text\{ ?percent\}|percent\b|per cent\b)", "%"),
        (r"(?:[Nn]egative|(?<=is )minus) (?=\$?\d)", "-"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(\\frac\{\d++\})(\d)", r"\1{\2}"),
        (r"\\sqrt ?(\d++(?:\.\d++)?)", r"\\sqrt{\1}"),
        (r"\\?sqrt ?\(([^()]*+)\)", r"\\sqrt{\1}"),
        (r"\\boxed (-?[\d.]*\d)", r"\\boxed{\1}"),
        (r"<= ?", r"\\le "),
        (r">= ?", r"\\ge "),
        (r"(?<!\d)!= ?", r"\\ne "),
        (r"(?<![^\s$])-\\boxed\{", r"\\boxed{-"),
    ]
]
_REPEATING = re.compile(r"(?<!\d)(\d{0,20}+)\.(\d{0,20}+)\\(?:overline|bar)\{(\d{1,50}+)\}")


def normalise(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).replace("\u2044", "/")
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return _REPEATING.sub(_as_fraction, text)


def _as_fraction(decimal: re.Match[str]) -> str:
    """Never in lowest terms, so that a copy from the prompt does not count as a result."""
    whole, fixed, period = decimal.groups()
    top = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{top * 10}}}{{{'9' * len(period)}{'0' * len(fixed)}0}}"


@lru_cache(maxsize=4096)
def read_reference(answer: str) -> str:
    text = normalise(answer)
    text = ", ".join(dict.fromkeys(find_boxes(text))) or text.rpartition("answer is ")[2]
    return re.sub(r"\$|(?<!\\)\\[()\[\]]", "", text).strip().removesuffix(".")


def find_boxes(text: str) -> list[str]:
    # An empty box only repeats the instruction to use one.
    return [content for box in BOX.findall(text) if (content := box_content(box))]


def box_content(box: str) -> str:
    return box[1:-1].replace("\\boxed", "").replace("$", "").strip().removesuffix(".")


def unwrapped(text: str) -> str:
    return " ".join(TEXT.sub(r" \1 ", text).split())


def squashed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", unwrapped(text))


SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES["trillion"] = 10**12
SCALE = "|".join(SCALES)
DOUBT = r"or|maybe|perhaps|possibly|alternatively|actually|(?:could|might) (?:also )?be"
# What leads up to an alternative, such as "or maybe it is".
HEDGE = rf"\b(?:{DOUBT})\b(?:\W++(?:{DOUBT}|it|is|s|the|answer|else|even|rather|also|just)\b)*+\W*+"
