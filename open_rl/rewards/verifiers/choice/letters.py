"""The patterns by which a reply puts a letter forward, rules it out, or offers another."""

import re
from itertools import pairwise

from open_rl.rewards.verifiers.choice.options import SENTINEL

_IN_WORD = r"[0-9A-Za-z\u00c0-\u024f'\u2019]"
_LETTER = (
    rf"(?<!{_IN_WORD})(?<!\w[.-])(?<!°)"
    # Before a word, these two are the article and the pronoun, unless they are called options.
    r"(?:(?<=[Oo]ption )|(?<=[Cc]hoice )|"
    rf"(?!A (?!(?:is|or|and|because|since|as|but|seems|would|was)\b)"
    rf"(?:\d|[A-Za-z]{{2}}|{SENTINEL}))"
    r"(?!I (?!(?:is|or|and|because|since)\b)[a-z]))"
    rf"([A-Z])(?!{_IN_WORD}|[-.]\w)"
)
_NOUN = r"(?:(?i:option|choice|letter) )?"
_LABEL = rf"{_NOUN}[(\[]?{_LETTER}[)\]]?"
_SMALL_LETTER = re.compile(
    r"(?:^|(?<=[:(])|(?<=: )|(?<=\bis )|(?<=\bor ))[a-z](?=\)|\.?$| or )", re.M
)
# Letters that are ruled out together, called wrong, or part of a name.
_NO_PICK = re.compile(
    rf"(?:(?<!if )\b(?:not|cannot|neither)|n't)(?: be)? {_LABEL}(?:, {_LABEL}){{0,8}} n?or {_LABEL}"
    rf"|\b(?i:(?:incorrect|wrong) (?:answer|option|choice)(?: is:?|:))\s{{1,2}}{_LABEL}"
    r"|\b(?P<name>(?i:vitamin|hepatitis|type|group)) [A-Z] or [A-Z]\b(?!\)|\. (?P=name))"
)
ADVERB = (
    r"(?:(?:certainly|clearly|definitely|indeed|obviously|probably|simply|therefore|thus"
    r"|(?:most )?likely|either) )?"
)
# The words that come before an answer, and those that come after one.
STATES = (
    r"(?i:\b(?:answer|(?:correct|right|best|final|my) (?:option|choice))"
    r"(?: (?:to|for) th\w+ question)?(?: is| (?:would|must|should) be| ?[:=-])"
    r"|\bI(?:'ll| will|'d| would)? (?:choose|pick|select|go with)):?"
    rf"\s{{0,4}}{ADVERB}"
)
ENDORSES = r" is (?:also )?(?:correct|right\b|the (?!wrong|incorrect)(?:\w+ )?answer)"
_STATEMENT = re.compile(STATES + _LABEL)
_ENDORSEMENT = re.compile(rf"(?<![(/])(?<!\bor )(?<![A-Z)] and )(?<![A-Z)], ){_LABEL}{ENDORSES}")
_ALTERNATIVE = re.compile(
    r"(?:[^\n.]{0,60}?|\. [^\n.]{0,60}?)[.\s(]{0,4}"
    r"\b(?i:or|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be),? "
    rf"(?:(?:it|is|it's|maybe|perhaps|possibly|the|answer) ){{0,4}}{_LABEL}"
    rf"|[)\]]?(?:, and |, ?| and | ?[/&|;] ?| ){_LABEL}"
    r"(?! (?!and|or|are (?:both )?correct)\w|\. [a-z])"
)
_LINE_LABEL = re.compile(rf"^(?:- )?{_LABEL}(?:(?<=[)\]])|[.:,]| -| because| since|$)", re.M)
_LONE_LABEL = re.compile(rf"^(?:- )?{_LABEL}\.?$", re.M)
_MENTION = re.compile(_LABEL)
_RULED_OUT = re.compile(
    rf"(?:\b(?i:not|neither|nor|except|out)|n't) {_LABEL}|{_LABEL}"
    r"(?: (?:is|are) (?:(?:the )?(?:wrong|incorrect)|false|not)| (?:is|does)n't| does not"
    r"| can(?:not|'t))"
)


def without_false_picks(text: str) -> str:
    """The text with `b` as `B`, and without letters that are ruled out together or in a name."""
    text = _NO_PICK.sub("that", _SMALL_LETTER.sub(lambda letter: letter[0].upper(), text))
    return re.sub(r"(?m)^(\(?A[.)] .{1,200}?) (?=\(?B[.)] )", "\\1\n", text)  # Options in a row.


def stated(text: str) -> list[re.Match[str]]:
    """Each "The answer is B". In these matches and those below, group 1 is the letter."""
    # "Answer:" may head a list of options, which goes on in its paragraph or with the next letter.
    listed = {
        one.start(1)
        for one, other in pairwise(_LINE_LABEL.finditer(text))
        if (step := ord(other[1]) - ord(one[1])) == 1
        or (step and "\n\n" not in text[one.end() : other.start()])
    }
    return [found for found in _STATEMENT.finditer(text) if found.start(1) not in listed]


def endorsed(text: str) -> list[re.Match[str]]:
    """Each "B is correct"."""
    return list(_ENDORSEMENT.finditer(text))


def alone(text: str) -> list[re.Match[str]]:
    """Each letter that is a line of its own."""
    return list(_LONE_LABEL.finditer(text))


def leading(text: str) -> list[re.Match[str]]:
    """The letter that begins the reply, or all that begin a line if they differ."""
    labels = list(_LINE_LABEL.finditer(text))
    several = len({label[1] for label in labels}) > 1
    return [label for label in labels if several or label.start() == 0]


def mentioned(text: str) -> list[re.Match[str]]:
    """Each letter that is not ruled out."""
    return list(_MENTION.finditer(_RULED_OUT.sub(lambda found: " " * len(found[0]), text)))


def alternative(text: str, after: int) -> set[str]:
    """The other letter, if one is offered beside the pick that ends at this position."""
    found = _ALTERNATIVE.match(text, after)
    return {found[1] or found[2]} if found else set()
