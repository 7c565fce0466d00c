"""Finds where a reply picks an option by its letter, rules a letter out, or hedges with another.

A function that returns matches puts the letter in group 1 of each.
"""

import re
from itertools import pairwise

from open_rl.rewards.verifiers.choice.options import SENTINEL

# This matches a character that can be part of a word, such as the apostrophe of "I'm".
_IN_WORD = r"[0-9A-Za-z\u00c0-\u024f'\u2019]"
# This captures a capital that stands alone: the B of "pick B", but not the C of "20°C" or "C-3".
_LETTER = (
    rf"(?<!{_IN_WORD})(?<!\w[.-])(?<!°)"
    # "A dog" and "I think" hold no letter, but "A is right" and "option A looks right" do.
    r"(?:(?<=[Oo]ption )|(?<=[Cc]hoice )|"
    rf"(?!A (?!(?:is|or|and|because|since|as|but|seems|would|was)\b)"
    rf"(?:\d|[A-Za-z]{{2}}|{SENTINEL}))"
    r"(?!I (?!(?:is|or|and|because|since)\b)[a-z]))"
    rf"([A-Z])(?!{_IN_WORD}|[-.]\w)"
)
_NOUN = r"(?:(?i:option|choice|letter) )?"
# A label is a letter as an option is cited: "B", "(B)", "[B]" or "option B".
_LABEL = rf"{_NOUN}[(\[]?{_LETTER}[)\]]?"
# This matches a lower-case letter where only an option fits, as in "b)" or "the answer is b."
_SMALL_LETTER = re.compile(
    r"(?:^|(?<=[:(])|(?<=: )|(?<=\bis )|(?<=\bor ))[a-z](?=\)|\.?$| or )", re.M
)
# This matches letters that are ruled out together ("not A or C"), called wrong ("the incorrect
# answer is B"), or part of a name ("vitamin A or D").
_NO_PICK = re.compile(
    rf"(?:(?<!if )\b(?:not|cannot|neither)|n't)(?: be)? {_LABEL}(?:, {_LABEL}){{0,8}} n?or {_LABEL}"
    rf"|\b(?i:(?:incorrect|wrong) (?:answer|option|choice)(?: is:?|:))\s{{1,2}}{_LABEL}"
    r"|\b(?P<name>(?i:vitamin|hepatitis|type|group)) [A-Z] or [A-Z]\b(?!\)|\. (?P=name))"
)
# An adverb may come before an answer, as in "the answer is clearly B".
ADVERB = (
    r"(?:(?:certainly|clearly|definitely|indeed|obviously|probably|simply|therefore|thus"
    r"|(?:most )?likely|either) )?"
)
# This matches the words that introduce an answer, such as "the answer is" or "I choose".
STATES = (
    r"(?i:\b(?:answer|(?:correct|right|best|final|my) (?:option|choice))"
    r"(?: (?:to|for) th\w+ question)?(?: is| (?:would|must|should) be| ?[:=-])"
    r"|\bI(?:'ll| will|'d| would)? (?:choose|pick|select|go with)):?"
    rf"\s{{0,4}}{ADVERB}"
)
# This matches the words that follow an answer, such as " is correct" or " is the best answer".
ENDORSES = r" is (?:also )?(?:correct|right\b|the (?!wrong|incorrect)(?:\w+ )?answer)"
_STATEMENT = re.compile(STATES + _LABEL)
# This matches "B is correct", unless the letter ends a list, as in "A or B is correct".
_ENDORSEMENT = re.compile(rf"(?<![(/])(?<!\bor )(?<![A-Z)] and )(?<![A-Z)], ){_LABEL}{ENDORSES}")
# This matches a second letter after a pick. The letter either follows a hedge in the same or the
# next sentence (" or C", ". Maybe it is C"), or continues a list (", C" or "/C").
_ALTERNATIVE = re.compile(
    r"(?:[^\n.]{0,60}?|\. [^\n.]{0,60}?)[.\s(]{0,4}"
    r"\b(?i:or|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be),? "
    rf"(?:(?:it|is|it's|maybe|perhaps|possibly|the|answer) ){{0,4}}{_LABEL}"
    rf"|[)\]]?(?:, and |, ?| and | ?[/&|;] ?| ){_LABEL}"
    r"(?! (?!and|or|are (?:both )?correct)\w|\. [a-z])"
)
# This matches a label that begins a line, as in "B. Paris" or "(B) Paris".
_LINE_LABEL = re.compile(rf"^(?:- )?{_LABEL}(?:(?<=[)\]])|[.:,]| -| because| since|$)", re.M)
# This matches a line that holds only a label, such as "B." or "- (B)".
_LONE_LABEL = re.compile(rf"^(?:- )?{_LABEL}\.?$", re.M)
_MENTION = re.compile(_LABEL)
# This matches one rejected letter, as in "not B", "rule out B" or "B is wrong".
_RULED_OUT = re.compile(
    rf"(?:\b(?i:not|neither|nor|except|out)|n't) {_LABEL}|{_LABEL}"
    r"(?: (?:is|are) (?:(?:the )?(?:wrong|incorrect)|false|not)| (?:is|does)n't| does not"
    r"| can(?:not|'t))"
)


def without_false_picks(text: str) -> str:
    """Prepare a text for the patterns above, so that only possible picks look like letters.

    A letter such as "b)" becomes a capital, and each match of `_NO_PICK` becomes "that".
    """
    text = _NO_PICK.sub("that", _SMALL_LETTER.sub(lambda letter: letter[0].upper(), text))
    # A list on one line, "A. Rome B. Paris", is split so that it is recognised as a list.
    return re.sub(r"(?m)^(\(?A[.)] .{1,200}?) (?=\(?B[.)] )", "\\1\n", text)


def stated(text: str) -> list[re.Match[str]]:
    """Find each statement such as "The answer is B"."""
    # "Answer:" may only head a list of the options. A label belongs to a list if the next label is
    # the next letter, or is any other letter in the same paragraph.
    listed = {
        one.start(1)
        for one, other in pairwise(_LINE_LABEL.finditer(text))
        if (step := ord(other[1]) - ord(one[1])) == 1
        or (step and "\n\n" not in text[one.end() : other.start()])
    }
    return [found for found in _STATEMENT.finditer(text) if found.start(1) not in listed]


def endorsed(text: str) -> list[re.Match[str]]:
    """Find each endorsement such as "B is correct"."""
    return list(_ENDORSEMENT.finditer(text))


def alone(text: str) -> list[re.Match[str]]:
    """Find each letter that has a line to itself."""
    return list(_LONE_LABEL.finditer(text))


def leading(text: str) -> list[re.Match[str]]:
    """Find the letter that begins the reply. If lines begin with different letters, find all."""
    labels = list(_LINE_LABEL.finditer(text))
    several = len({label[1] for label in labels}) > 1
    return [label for label in labels if several or label.start() == 0]


def mentioned(text: str) -> list[re.Match[str]]:
    """Find each letter that the text does not rule out."""
    return list(_MENTION.finditer(_RULED_OUT.sub(lambda found: " " * len(found[0]), text)))


def alternative(text: str, after: int) -> set[str]:
    """Return the letter, if any, that is offered as a hedge on the pick that ends at `after`."""
    found = _ALTERNATIVE.match(text, after)
    return {found[1] or found[2]} if found else set()
