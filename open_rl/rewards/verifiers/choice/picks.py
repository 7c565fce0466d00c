"""Finds the options that a reply picks, by letter or by text. Picking several is a hedge.

Nothing here sees the right answer, so a reply can never count as more than one guess. In the
examples below, the patterns see a sentinel in place of each option's text, such as Paris or Rome.
"""

import re

from open_rl.rewards.verifiers.choice import letters
from open_rl.rewards.verifiers.choice.options import SENTINEL, OptionMasker, letters_of, plain

# This captures the contents of \boxed{...}, which may hold braces three deep.
_BOX = r"\\boxed ?\{(" + r"(?:[^{}]|\{" * 3 + r"[^{}]*+" + r"\})*+" * 3 + r")\}"
# This matches \boxed{B} or <answer>B</answer>.
_ENCLOSED = re.compile(rf"{_BOX}|<answer>([^<]*+)</answer>")
# This matches what shows that an answer is complete: a box, a closing tag, "B)", "**B**", or the
# end of a line, sentence or clause. A final stop after a digit is not one: "1." may become "1.5".
_CLOSURE = re.compile(
    rf"{_BOX}|</answer>|\n|[.!?](?=\s)|(?<!\d)[.!]\Z|。|\b[A-Za-z]\)|\*\*[^*\n]{{1,200}}\*\*"
    r"|(?<=\w)(?=,? (?:because|since|which) )"
)
# This matches the start of a hedge, such as " or", "/" or ", C".
_GOES_ON_TO_HEDGE = re.compile(
    r"[\s$*(,]*+(?:/|(?i:or|maybe|perhaps|possibly)\b)|(?:,| and) \(?[A-Z]\b"
)

# This captures an option's text with any article, brackets or quotes, as in "option (Paris)".
_NAMED = rf"(?i:(?:the|an?|option|choice) )?[(\['\u2018\u201c]?({SENTINEL})[)\]'\u2019\u201d]?"
# This matches the end of a clause, such as "." or " because". An option's text is an answer only if
# its clause ends there, since "Paris Hilton" is not Paris.
_ENDS = (
    r"(?=$|[.!;](?!\S)|(?:[,:]| [-\u2013\u2014]) (?!\d)|[,:]$| \("
    r"| (?:or|because|since|as|which|and (?:I|it|that|not))\b)"
)
# This matches "The answer is Paris".
_STATED = re.compile(letters.STATES + _NAMED)
# This matches the option's text in "Paris is correct", where that text begins a clause.
_ENDORSED = re.compile(rf"(?:^|(?<=[.!;,:] )|(?<=think )){_NAMED}(?={letters.ENDORSES})", re.M)
# This matches an option that prose asserts, as in "It is Paris." or "Paris is the capital".
_ASSERTED = re.compile(
    rf"(?:^(?:#### )?|[.!,:=] |'s |\b(?:is|are|was|were|be|say|equals|[Ss]o) |(?<={SENTINEL}) but )"
    rf"{letters.ADVERB}{_NAMED}{_ENDS}"
    rf"|^{_NAMED}(?= (?:is|are|was|were) the\b)",
    re.M,
)
# This matches a stated one-word answer that is not an option, as in "The answer is Lyon."
_STATED_OTHER = re.compile(rf"{letters.STATES}(?:(?!{SENTINEL})\S){{1,200}}(?:$|(?<=[.!]) )", re.M)
_DIGIT = re.compile(r"\d")
_CLAUSE_END = re.compile(_ENDS, re.M)
# This captures a text's last clause: "it is Paris" in "It is not Rome, so it is Paris".
_LAST_CLAUSE = re.compile(r"(?s:.*(?:[.!?;,\n]| so | but ))?(.*)")
# Before a pick, one of these words denies or doubts it, as in "I don't think it is Paris".
_DENIAL = re.compile(
    r"\b(?:not|never|cannot|if|whether|unless|suppose|assume|(?<!no )doubt|false|wrong|incorrect)\b"
    r"|n['\u2019]t\b",
    re.I,
)
# After a pick, this takes it back, as in "Paris, which is wrong".
_DENIED_AFTER = re.compile(
    r"[,.]? (?:which |(?:but )?(?:that|this|it) )?(?:is|was) (?:the )?(?:wrong|incorrect|not "
    r"(?:correct|right|the answer))",
    re.I,
)
# After a pick, this begins a hedge, as in "Paris or Lyon". "Paris, or I am wrong" is no hedge.
_OR = re.compile(r"[,.]? \(?(?:or|maybe|perhaps|possibly) (?!you|I\b)", re.I)
# This matches an option's text right after a pick, as in "B. Rome" or "Paris. Wait, it's Rome". On
# a later line the text must end that line, because "1. Add them" begins an explanation.
_TEXT_BESIDE = re.compile(
    r"[)\]]?[.:,;]?(?: -)?(?:(?P<same_line> )|\n\n?(?:- )?)\(?"
    r"(?i:(?:or|and|but|maybe|perhaps|possibly|as well as|no|wait|actually|it's|it is),? ){0,4}"
    rf"{_NAMED}(?(same_line)(?:[.!]?$|[.!] | or | because )|[.,]?$)",
    re.M,
)
# A denial or a hedge is looked for within this many characters on each side of a pick.
_CONTEXT = 200
# This stands for a hedge that names no option. It sorts before every letter, so it is never dropped
# for coming after the last option.
_SOMETHING_ELSE = "?"


def picked_options(answer: str, cut_off: bool, options: dict[str, str], last: str) -> set[str]:
    """Return the letters of the options that an answer picks, by the strongest way that it uses.

    :param cut_off: Whether the reply met a limit on tokens. `answer` is then its `closed_part`.
    :param options: The text of each option, by its letter. It is empty if the row lists none.
    :param last: The last letter that can be an option's. Later letters are ignored.
    """
    if not cut_off and len(answer.strip()) > 1 and (exact := letters_of(answer, options)):
        return exact
    finder = _PickFinder(answer, options)
    picked = finder.stated() or finder.endorsed()
    if cut_off:
        # Only a complete line counts here. Any other letter may begin a discussion of the options.
        picked = picked or _PickFinder(answer.rpartition("\n")[0], options).alone()
    else:
        picked = picked or finder.alone() or finder.leading() or finder.mentioned()
        if all(letter > last for letter in picked):
            picked = finder.asserted()
    return {letter for letter in picked if letter <= last}


def closed_part(answer: str) -> str:
    """Return the part of a cut-off reply that more tokens could not have changed.

    "The answer is A" is not closed, because it may have gone on as "Athens".
    """
    end = max((found.end() for found in _CLOSURE.finditer(answer)), default=0)
    return "" if _GOES_ON_TO_HEDGE.match(answer, end) else answer[:end]


def _as_letter(enclosed: re.Match[str], options: dict[str, str]) -> str:
    """Rewrite a box or an answer tag that holds an option's text as a box with its letter."""
    text = re.sub(r"\\text[a-z]*\{([^{}]*)\}", r"\1", enclosed[1] or enclosed[2] or "")
    text = text.strip("$* \n")
    bare = {letter: option.strip("$ ") for letter, option in options.items()}
    named = set() if text.upper() in options else letters_of(text, bare)
    return rf"\boxed{{{' or '.join(sorted(named))}}}" if named else enclosed[0]


class _PickFinder:
    """Finds an answer's picks. Each public method reads one way to pick, strongest first."""

    def __init__(self, answer: str, options: dict[str, str]) -> None:
        text = _ENCLOSED.sub(lambda found: _as_letter(found, options), answer)
        text = plain(re.sub(r"\\boxed|<answer>", " Answer: ", text))
        self._options, self._masker = options, OptionMasker(options)
        self._longest_option = max(map(len, options.values()), default=0)
        # Picks by letter are read from `_lettered`, and picks by an option's text from `_masked`.
        self._lettered = letters.without_false_picks(self._masker.mask_lettered(text))
        self._masked = self._masker.mask_all(text)

    def stated(self) -> set[str]:
        """Return the picks of "The answer is B" and "The answer is Paris"."""
        statements = self._undenied(_STATED)
        # "The answer is 2 more than x" does not pick the option 2 by itself, but it counts as a
        # rival if another statement is complete.
        complete = any(_CLAUSE_END.match(self._masked, found.end()) for found in statements)
        by_text = self._by_text(statements) if complete else set()
        return by_text | self._by_letter(letters.stated(self._lettered))

    def endorsed(self) -> set[str]:
        """Return the picks of "B is correct" and "Paris is correct".

        An endorsement by text also picks the other options that its sentence leaves open.
        """
        endorsements = self._undenied(_ENDORSED)
        by_text = self._by_text(endorsements)
        for found in endorsements:
            before, after = self._around(found)
            head = re.split(r"[.!?\n]", before)[-1]
            tail = re.split(r"[.!?\n]| because | since ", after)[0]
            by_text |= self._not_ruled_out(head + tail)
        return by_text | self._by_letter(letters.endorsed(self._lettered))

    def alone(self) -> set[str]:
        return self._by_letter(letters.alone(self._lettered))

    def leading(self) -> set[str]:
        return self._by_letter(letters.leading(self._lettered))

    def mentioned(self) -> set[str]:
        """Return each letter that is not ruled out, and any other option named beside it."""
        mentions = letters.mentioned(self._lettered)
        return {found[1] for found in mentions}.union(*map(self._text_beside, mentions))

    def asserted(self) -> set[str]:
        """Return the picks of prose such as "It is Paris": every option named and not ruled out.

        Return none if the reply states an answer that is not an option, or asserts a number and
        then goes on to another number.
        """
        assertions = self._undenied(_ASSERTED)
        if not assertions or self._undenied(_STATED_OTHER):
            return set()
        picked = self._by_text(assertions)
        is_number = any(_DIGIT.search(self._options.get(letter, "")) for letter in picked)
        if is_number and _DIGIT.search(self._masked, max(found.end() for found in assertions)):
            return set()
        return picked | self._not_ruled_out(self._masked)

    def _not_ruled_out(self, masked: str) -> set[str]:
        return {found[1] for found in letters.mentioned(self._with_letters(masked))}

    def _around(self, found: re.Match[str]) -> tuple[str, str]:
        """Return the masked text before and after the end of a match."""
        end = found.end()
        return self._masked[max(end - _CONTEXT, 0) : end], self._masked[end : end + _CONTEXT]

    def _by_letter(self, picks: list[re.Match[str]]) -> set[str]:
        """Return the letters that these matches pick, with any hedge that follows each."""
        picked = set()
        for pick in picks:
            picked |= {pick[1], *letters.alternative(self._lettered, pick.end(1))}
            picked |= self._text_beside(pick)
        return picked

    def _text_beside(self, pick: re.Match[str]) -> set[str]:
        """Return the option whose text follows a letter and contradicts it, as in "A. Paris"."""
        after = self._lettered[pick.end(1) : pick.end(1) + self._longest_option + _CONTEXT]
        named = self._named_at_start(self._masker.mask_all(after))
        return set() if pick[1] in named else named

    def _named_at_start(self, masked: str) -> set[str]:
        found = _TEXT_BESIDE.match(masked)
        return self._masker.letters[found[2]] if found else set()

    def _by_text(self, picks: list[re.Match[str]]) -> set[str]:
        """Return the options whose texts these matches pick, with any hedge that follows each."""
        picked = set()
        for pick in picks:
            _, after = self._around(pick)
            others = letters.alternative(self._with_letters(")" + after), 0)
            others |= self._named_at_start(after)
            picked |= self._masker.letters[pick[pick.lastindex or 0]] | others
            if not others and _OR.match(after):
                picked.add(_SOMETHING_ELSE)
        return picked

    def _undenied(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """Return the pattern's matches in the masked text, less those that the reply denies."""
        # A reply that loops repeats the same context many times, so each context is read only once.
        in_context = {self._around(found): found for found in pattern.finditer(self._masked)}
        return [
            found
            for (before, after), found in in_context.items()
            if not _DENIAL.search(_LAST_CLAUSE.sub(r"\1", before, count=1))
            and not _DENIED_AFTER.match(after)
        ]

    def _with_letters(self, masked: str) -> str:
        """Spell each sentinel as "option B" or the like, so that the patterns for letters apply."""
        pattern = rf"(?i:\b(?:the|an?|option) )?({SENTINEL})"
        text = re.sub(
            pattern, lambda found: f"option {min(self._masker.letters[found[1]])}", masked
        )
        return letters.without_false_picks(text.replace("(option ", "("))
