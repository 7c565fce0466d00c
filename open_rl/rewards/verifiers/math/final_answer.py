"""Finds a reply's final answer, along with any alternatives that the reply offers beside it.

The reply, already normalised by `spelling`, is split into *mentions*: its boxes, formulas and
numbers. The prose between the mentions then shows which of them is stated as the answer, which is
denied, and which are alternatives. Nothing here sees the value of the reference.
"""

import re
from dataclasses import dataclass

from open_rl.rewards.verifiers.math.numbers import BOUND, CHANGES_VALUE, DOUBT, SCALE, measures
from open_rl.rewards.verifiers.math.spelling import BRACES, TEXT, balanced, unwrapped

# This captures a formula written as $$x$$, \[x\], \(x\) or $x$.
_FORMULA = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:[^\\]|\\[^\[\]])*+)\\\]|\\\(((?:[^\\]|\\[^()])*+)\\\)"
    # "$5 and $6" is two prices, not a formula. A word after the first number shows that, as does a
    # second $ that follows a space or precedes a digit.
    r"|\$(?! |[\d,.]++ [a-z]{3})([^$\n]++)(?<! )\$(?!\d)|\$ ([^$\n]++)(?<= )\$(?!\d)"
)
# This matches brackets that hold mathematics and no word, such as (2 + x) or [0, 1).
_BRACKETS = balanced(r"[(\[]", r"\\[a-zA-Z]++|(?![a-zA-Z]{2})[^()\[\]\n]", r"[)\]]", depth=3)
# This matches one piece of a value: a number (1 000, 2 1/2, 1e5), a suffix (.5, %, million), a
# formula, a LaTeX command, a group in braces or brackets, or a single letter.
_OPERAND = (
    r"(?:\d{1,3}+(?: \d{3}(?!\d))++|\d++(?: \d++/\d++|[eE][-+]?\d++)?|[.,:]\d++|[!_°]"
    rf"| ?%| (?:{SCALE})\b|⟦[^⟧]*+⟧| ?\\(?!boxed|text)[a-zA-Z]++(?: (?=[\d\\]))?"
    rf"|(?<!boxed)(?<!text){BRACES}|{_BRACKETS}|(?:pi|[a-zA-Z])(?![a-zA-Z']))"
)
# This matches an operator such as + or \times, or the x of "3 x 4".
_OPERATOR = r"(?: ?(?:[-+*/^=<>]|\\(?:times|cdot|div|approx|pm|[lgn]e)\b)| x(?= \d))"
# This matches a box, a word to skip, or a "run" of operands and operators such as 9 * 2 = 18.
_TOKEN = re.compile(
    rf"\\boxed ?(?P<box>{BRACES})"
    # A word is skipped together with a unit's power ("cm^2") or a label's number ("Case 2:").
    r"|(?:\\text ?\{[a-zA-Z /]*+\}|\\text|(?!pi\b)[a-zA-Z]{2,}+|(?<=\d )m(?:/s)?(?=\^))"
    r"(?:\^?\d++(?![\d.,]\d)|\^\{\d\}|-(?=\w)| \d(?=: \\boxed))?|(?m:^)\d[.)](?= \\boxed)"
    # A dash that begins a line and is followed by a space is a bullet, not a minus sign.
    rf"|(?P<run>(?:-|(?<=\w )- |[=<>] ?-?|(?<=[a-z] )[+*/] )?(?![ ,:!_%°]|(?<=\w)\.){_OPERAND}"
    rf"(?:(?:{_OPERATOR}{{1,2}} ?)?{_OPERAND})*+)"
)
# This matches a last remark in parentheses that is no hedge, as in "18 dollars (9 eggs at 2)."
_CLOSING_ASIDE = re.compile(rf"(?i)(\d[^\d.\n()]{{0,30}}) \((?!{DOUBT})[^()]{{0,200}}\)[.\s]*+\Z")
# This matches the words that announce an answer, at the end of the prose before a mention. "The
# answer is" and "Final answer:" are firm statements, but a bare "Answer:" or "####" is not.
_STATEMENT = re.compile(
    r"(?:answer(?P<firm> is| (?:must|should|would) be|(?<=final answer)):?|answer ?[:=]|####)"
    rf"\s*+(?:(?:about|\w+ly|either|therefore|just|{BOUND}) )?\Z"
)
# This matches a statement that is only supposed, as in "if the answer is 5".
_SUPPOSITION = re.compile(r"(?i)\b(?:if|whether|suppose) the answer|, the answer would be")
# This matches the number of a step in a list, as in "1. Add the eggs".
_STEP_NUMBER = r"\d[.):]\s+\w|\d+[.):] \w"
# This matches prose that denies the next mention, as in "not 17" or "more than 17".
_DENIAL = re.compile(r"(?:not|Not|NOT|n't|more than|less than)(?: be| equal(?: to)?)? \Z")
# This matches a word that admits a mistake, as in "Wait, I slipped".
_CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no[,:]|oops|sorry|slip|mistake|wrong|correction)")
# These words may come between a word of doubt and an alternative, as in "or maybe it is".
_FILLER = "it|is|s|the|answer|else|even|rather|also|just|possib\\w+|option"
# This matches the words that introduce an alternative, such as "or " or "maybe the answer is ".
_OR_ELSE = rf"(?i:\b(?:{DOUBT}|actually|another)\b(?:\W++(?:{DOUBT}|{_FILLER})\b)*+\W*+)"
# This matches all the prose between two alternatives: up to three words, and then `_OR_ELSE`.
_HEDGE = re.compile(rf"(?:\W*+(?!so\b)\w++){{0,3}}?\W*+{_OR_ELSE}")
# This captures the noun after a number, such as "hour" in "2 hours", or "" if there is none.
_NOUN = re.compile(rf"[\d}}] (?!(?:{DOUBT}|but|if|when)\b)([a-z]+?)s?\b|$")
# This matches the plural noun and verb that show a number to be a sentence's subject, not its
# answer. It matches between the numbers of "2 friends pay 18", but not "18 dollars for 9 eggs".
_SUBJECT = r" [a-z]+s (?!(?:\w\w|for|from|per|with|and|after|since|because|each|every) )[a-z]+ "


@dataclass(slots=True)
class _Mention:
    """A number, formula or box, with up to 80 characters of the prose on each side of it."""

    text: str
    boxed: bool
    before: str
    after: str = ""


def final_answers(text: str, numeric: bool, cut_off: bool = False) -> list[str]:
    """Return the reply's final answer and its alternatives, each with its unit.

    The answer is the last box and any statement that follows it, or else the last mention that is
    not denied. The list is empty if the reply has no answer, or gives only a bound.

    :param numeric: Whether the reference is a plain number.
    :param cut_off: Whether the reply met a limit on tokens. Its answer must then be boxed or
        stated.
    """
    found = _mentions(text, numeric)
    marked = [i for i, mention in enumerate(found) if mention.boxed][-1:]
    for i in range(marked[0] + 1 if marked else 0, len(found)):
        if _is_stated(*found[i : i + 2], cut_off=cut_off):
            # A statement in prose replaces an earlier answer only if it admits to a mistake.
            if marked and any(_CORRECTION.search(m.before) for m in found[marked[-1] + 1 : i + 1]):
                marked.clear()
            marked.append(i)
    undenied = (i for i, mention in enumerate(found) if not _DENIAL.search(mention.before))
    offered = set(marked if marked or cut_off else [*undenied][-1:])
    # An answer's neighbours may be alternatives to it, and so may theirs, in both directions.
    for i in [*range(1, len(found)), *reversed(range(1, len(found)))]:
        one_is_offered = len(offered & {i - 1, i}) == 1
        if one_is_offered and _are_alternatives(found[i - 1], found[i], [i] == marked):
            offered |= {i - 1, i}
    answers = [found[i] for i in sorted(offered)]
    if any(_is_left_open(m, cut_off and m is found[-1]) for m in answers):
        return []
    # A unit that follows in the prose is appended as it would be written inside a box.
    return [*{m.text + "".join(rf" \text{{{u}}}" for u in measures(m.after)): 0 for m in answers}]


def final_words(text: str, cut_off: bool) -> list[str]:
    """Return the final answer where the reference is a word, or [] if the reply hedges.

    The answer is the last box. Without one, it is the end of the last sentence that states an
    answer, or else of the last sentence: " silent" in "The word is silent".
    """
    sentences = re.split(r"[.!] |\n", text)
    stated = [s for s in sentences[: -1 if cut_off else None] if re.search("[Aa]nswer( is|:)", s)]
    last = [s for s in sentences if "\\boxed" in s] or stated or sentences * (not cut_off)
    sentence = re.sub(r"\\[()\[\]]|\$", "", "".join([s for s in last if s.strip()][-1:]))[-300:]
    if re.search(rf"(?!actually){_OR_ELSE}boxed|(?i:\b(?:{DOUBT})\b)(?!.*\\boxed)", sentence):
        return []
    ending = re.split(r"\b(?:is|are|was|were|be)\b:?|:|####", sentence)[-1:]
    return final_answers(text, True, cut_off) if boxes(text) else ending


def boxes(text: str) -> list[str]:
    """Return the distinct contents of a text's boxes, in order."""
    return [*{m.text: 0 for m in _mentions(text, True) if m.boxed}] if "\\boxed" in text else []


def last_sides(answer: str) -> list[str]:
    """Return the value that each alternative ends with, such as 3 and 4 for "x = 3 or x = 4"."""
    # Alternatives are separated by "or", or by a comma or "and" before a new equation (", y = 4").
    parts = re.split(r"(?:\\text\{ ?)?(?:\bor\b|(?:[,;]|and)(?=[ }]*[a-z]\S{,4} ?=)) ?\}?", answer)
    results = [part for part in parts[:-1] if "or" in answer or not _is_step(part)]
    sides = [part.rpartition("=")[2].strip() for part in [*results, parts[-1]]]
    # This matches words before a value, as in "Total: 18". They are dropped unless they change it.
    caption = r"^(?:\\text\{)?(?:[^\W\d_]{2,}+[:.]?[ }]++)++(?=-?\d|\\frac)"
    return [re.sub(caption, lambda c: c[0] * bool(CHANGES_VALUE.search(c[0])), s) for s in sides]


def _mentions(text: str, numeric: bool) -> list[_Mention]:
    """Split a text into its mentions. If `numeric`, a mention must be a box or have a digit."""
    # The brackets ⟦ and ⟧ keep a formula in one token, unless the formula holds a box.
    text = _FORMULA.sub(lambda f: f"⟦{f[f.lastindex or 0].strip().rstrip('.')}⟧", text)
    text = re.sub(r"⟦([^⟧]*?\\boxed[^⟧]*+)⟧|\$", r"\1", text)
    text = _CLOSING_ASIDE.sub(r"\1", text) if numeric and "\\boxed" not in text else text
    found, end = [_Mention("", False, "")], 0
    for token in _TOKEN.finditer(text):
        content = (token["box"] or "")[1:-1].replace("\\boxed", "").strip().removesuffix(".")
        if token["run"] and re.search(r"\d" if numeric else r"[\d\\^+=]|⟦[^⟧]{2}", token["run"]):
            content = token["run"].removesuffix("!") if numeric else token["run"]
        if content and (content := re.sub("[⟦⟧]", "", content).strip()):
            gap, end = TEXT.sub(r"\1", text[end : token.start()]), token.end()
            found[-1].after = gap[:80]
            found.append(_Mention(content, bool(token["box"]), gap[-80:]))
    found[-1].after = TEXT.sub(r"\1", text[end:])[:80]
    return found[1:]


def _is_step(text: str) -> bool:
    """Return whether this is a step such as 2x = 6 or 1 + 2 = 3, not a result such as x = 3."""
    return "=" in text and not re.fullmatch(r" ?[a-zA-Z](?:_\S+)? ?=[^=]*", text)


def _is_stated(mention: _Mention, following: _Mention | None = None, *, cut_off: bool) -> bool:
    """Return whether the prose announces this mention as the answer."""
    statement, after = _STATEMENT.search(mention.before.lower()), mention.after
    step = mention.before.endswith(("\n", "# ")) and re.match(_STEP_NUMBER, mention.text + after)
    if not statement or step or _SUPPOSITION.search(mention.before):
        return False
    if not following:
        return not cut_off or bool(re.search(r"[.,;!] |\n|^ (?:because|since) ", after))
    # The mention may only begin a calculation, as in "the answer is 15 gallons * 8 = 120".
    if re.match(r"[-+*/=]|\\(?:times|cdot)", following.text) and re.fullmatch("[a-z /]*", after):
        return False
    if statement["firm"] is not None:
        return not ("answer:" in statement[0] and re.fullmatch(_SUBJECT, after))
    # A bare "Answer:" may also head a whole solution, so its sentence must end soon after.
    return bool(re.match(r"[^.\n]{0,20}[.\n]", after)) and not _is_step(mention.text)


def _are_alternatives(first: _Mention, second: _Mention, second_is_marked: bool) -> bool:
    """Return whether two neighbouring mentions are rival answers, in a hedge or in a list."""
    gap, corrects = second.before, second_is_marked and _CORRECTION.search(second.before)
    if len(gap) == 80 or _DENIAL.search(first.before) or (corrects and " or " not in gap.lower()):
        return False
    both_boxed = first.boxed and second.boxed
    if _HEDGE.fullmatch(gap) or (both_boxed and re.search(rf"^ or|{_OR_ELSE}\Z", gap)):
        # "1.5 hours, or 90 minutes" restates one answer, and so does "2x = 6, or x = 3".
        a, b = (_NOUN.findall(unwrapped(m.text + m.after))[0] for m in (first, second))
        differ = (measures(a) or a) != (measures(b) or b)
        restated = differ and (measures(a) or (a and b and not first.boxed))
        solved = _is_step(first.text) and re.search(r"(?<![\\a-z])[a-z]\b", first.text)
        return not (restated or solved)
    # Two boxes form a list if the words between them also occur before or after the pair.
    if both_boxed:
        around = {*re.findall(r"\w+", f"{first.before} {second.after} and also vs".lower())}
        return {*re.findall(r"[a-z]{2,}|^ ?=", gap.lower())} <= around - {"so", "then", "step"}
    # In "after day 3, 42 remain", the comma ends a clause and does not make a list.
    clause = "," in gap and re.match("[a-z]  [a-z]", first.before[-2:] + second.after)
    if clause or any(m.boxed or _is_step(m.text) for m in (first, second)):
        return False
    # A list may also give each candidate a line or a sentence of its own.
    lines = re.search(r"(?:\A|[\n.:])[-*#• ]*+\Z", first.before) and "=" not in first.text
    separator = r"[-*#•.,?\s]*" if lines else " to " if first.before.endswith("is ") else ""
    return bool(re.fullmatch(rf" ?(?:[,;|/&]|,? and|vs\.?)? ?|{separator}", gap))


def _is_left_open(mention: _Mention, at_cut: bool) -> bool:
    """Return whether a mention is only a bound, or the reply was cut off while hedging on it.

    "The answer is at least 18" and "18 or more" are bounds.
    """
    lead = "answer.{1,9}" if mention.boxed else r"(?:answer.{1,9}|\bis |# |^)"
    bound = re.search(rf"(?i){lead}(?:not|{BOUND})(?: or equal to)? \Z", mention.before)
    more = re.match(r" (?:\w+ )?\(?(?:or (?:more|less|\w+er)|at \w+st)\b(?! \w)", mention.after)
    return bool(bound or more or (at_cut and _HEDGE.fullmatch(mention.after)))
