"""Normalises the many ways to write the same mathematics in Unicode, Markdown and LaTeX."""

import re
import unicodedata
from typing import Any


def balanced(opening: str, inside: str, closing: str, depth: int) -> str:
    """Return a pattern for brackets with up to `depth` levels of brackets inside them.

    The pattern never backtracks, so an attempt to match junk takes linear time.
    """
    inner = f"|{balanced(opening, inside, closing, depth - 1)}" if depth else ""
    return f"{opening}(?:{inside}{inner})*+{closing}"


# This matches a group in braces, such as {\frac{1}{2}}.
BRACES = balanced(r"\{", r"\\[\s\S]|[^{}\\]", r"\}", depth=8)
# This captures the contents of \text{...}.
TEXT = re.compile(r"\\text ?\{([^{}]*+)\}")
# This matches a LaTeX argument that needs no braces, like each of those in \frac\pi4.
_ARGUMENT = r"\\[a-zA-Z]++(?![{\[])|[a-zA-Z\d]"
# This table spells Unicode symbols in ASCII or LaTeX. It drops currency signs, and the brackets
# that `final_answer` reserves for formulas.
_UNICODE = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("€£¥₹₩₽¢⟦⟧", "")
    | dict.fromkeys("\u00d7·⋅", r" \times ")
    | {"÷": r" \div ", "π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "±": r"\pm ", "。": ". "}
    | {"≈": r"\approx ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup "}
)


def _as_fraction(repeating: re.Match[str]) -> str:
    r"""Write a repeating decimal as a fraction, so that 0.\overline{3} becomes \frac{30}{90}.

    The fraction is never in lowest terms, so the verifier still rejects it if it was merely copied
    from the prompt.
    """
    whole, fixed, period = repeating.groups()
    top = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{top * 10}}}{{{'9' * len(period)}{'0' * len(fixed)}0}}"


# These substitutions are applied in order. Some patterns put a lookbehind after their first
# character, because a pattern that begins with a plain character is found several times faster.
_SPELLINGS: dict[str, Any] = {
    # GSM8K's notes, <<9*2=18>>, are dropped, as are the separators in 1,\!000 and 1{,}000.
    r"<<[^<>\n]*+>>|,\\! ?(?=\d{3}\b)|\{,\}(?=\d{3}\b)": "",
    # An answer tag becomes a statement on its own line.
    r"<answer>": "Answer: ",
    r"</answer>": "\n",
    # Other tags, JSON's opening brace, ellipses, underlining and "USD" become spaces.
    r'</?[a-z_|]{2,20}>|\{(?=\s?\s?")|\.\.\.|__|US[$D]': " ",
    # An arrow is prose, not a minus sign or an inequality.
    r"[-=]>": " so ",
    # Python's 2**3 becomes 2^3. Any other ** is Markdown.
    r"\*\*(?<=[\d)]..)(?=[\d(])": "^",
    # Markup for emphasis, size, alignment and colour is dropped, as in **5** or \left(x\right).
    r"\*\*|`|\\\$|\\!|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])": "",
    rf"\\(?:begin|end)\{{(?:align|equation|gather)[a-z*]*+\}}|&(?= ?=)|\\phantom{BRACES}": "",
    rf"\\(?:boldsymbol|bm\b|(?:text)?color\{{\w++\}}) ?(?:\{{((?:[^{{}}]|{BRACES})*+)\}})?": r"\1",
    # A font such as \mathrm{cm} becomes \text{cm}, but the constants e and i stay mathematics.
    r"\\(?:text(?:bf|it|rm|normal)|math(?:rm|bf|it)|mbox)\b": r"\\text",
    r"\\text\{([ei])\}": r" \1",
    # Every kind of space, such as \, or \quad, becomes one plain space.
    r"\\(?<!\\\\)(?:[,;: ]|q?quad)|~|\t|\r": " ",
    r"  +": " ",
    # \fbox{5} and \boxed 5 become \boxed{5}.
    r"\\fbox": r"\\boxed",
    r"\\boxed (-?[\d.]*\d)": r"\\boxed{\1}",
    # A blank to fill in, such as \boxed{?}, becomes an empty box.
    r"(?<=\\boxed\{) ?(?:\?++|\\square|\\.?dots) ?(?=\})": "",
    # An option's letter before a value is dropped, as in \boxed{\text{(C) } 5}.
    r"\\text(?<![^{]\\text)\{ ?\([A-E]\) ?\} ?(?=[-\d]|\\(?!text))": "",
    # -\boxed{5} becomes \boxed{-5}.
    r"-(?<![^\s$]-)\\boxed\{": r"\\boxed{-",
    # \dfrac becomes \frac, and a fraction of two words becomes a unit such as \text{m/s}.
    r"\\[dtc]frac": r"\\frac",
    r"\\frac\{\\text\{([a-z ]++)\}\}\{\\text\{([a-z ]++)\}\}": r"\\text{\1/\2}",
    # 90^\circ becomes 90°, "5 percent" becomes "5 %", and "negative 3" becomes "-3".
    r"\^ ?\\circ|\^\{\\circ\}|\\degree": "°",
    r"\\%|per ?cent\b": "%",
    r"(?:Negative|negative|minus(?<=is minus)) (?=\$?\d)": "-",
    # A repeating decimal such as 0.1\overline{6} becomes a fraction.
    r"(?<!\d)(\d{0,20}+)\.(\d{0,20}+)\\(?:overline|bar)\{(\d{1,50}+)\}": _as_fraction,
    # Arguments get braces, so sqrt(2) becomes \sqrt{2}, and \frac12 becomes \frac{1}{2}.
    r"\\sqrt ?(\d++(?:\.\d++)?)|\\?sqrt ?\(([^()]*+)\)": r"\\sqrt{\1\2}",
    rf"(\\frac|\\sqrt(?:\[\d\])?) ?({_ARGUMENT})": r"\1{\2}",
    rf"(\\frac ?{BRACES}) ?({_ARGUMENT})": r"\1{\2}",
    # <=, >= and != become \le, \ge and \ne. The ! of 5!=120 stays a factorial.
    r"(?:<=|\\leq(?:slant)?) ?": r"\\le ",
    r"(?:>=|\\geq(?:slant)?) ?": r"\\ge ",
    r"(?:!(?<![\dn)]!)=|\\neq) ?": r"\\ne ",
}


def normalise(text: str) -> str:
    """Return the text with one spelling for each piece of notation."""
    if not text.isascii():
        # Superscripts and fractions go first, or NFKC would turn 2³ into 23 and 2½ into 21/2.
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_UNICODE).replace("\u2044", "/")
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return text


def unwrapped(text: str) -> str:
    r"""Replace each \text{...} by its contents, and collapse white space."""
    return " ".join(TEXT.sub(r" \1 ", text).split())


def without_spaces(text: str) -> str:
    """Return a form for comparing as text, with no spaces but those between two digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[_^])\{(\w)\}", r"\1 ", unwrapped(text)))


def as_words(text: str) -> str:
    """Return an answer in words without markup, end punctuation or, unless it is a letter, case."""
    text = re.sub(r"^\((.)\)$", r"\1", unwrapped(text.rpartition("=")[2]).strip(' .!"$'))
    return text if len(text) == 1 else text.casefold()


def is_word(reference: str) -> bool:
    """Return whether a reference is text such as "silent", not a product such as ab or xyz.

    The parser would read a word as a product of its letters, so any anagram would equal it.
    """
    text = as_words(reference) if "=" not in reference else ""
    word = r"[^\W\d]{4,}" if re.search(r"\d", text) else r"\w{3,}|^(?:no|up|\w)$"
    words = set(re.findall(word, text)) - {"abc", "xyz", "infinity"}
    return bool(words and re.fullmatch(r"(?:[^\W_]|[ ,'.]|(?<=[a-z]{2})-(?=[a-z]{2}))+", text))
