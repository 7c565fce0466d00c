"""Finds the answer that a reply ends with, and any others that it offers alongside."""

import re
from dataclasses import dataclass

from open_rl.rewards.verifiers.math.numbers import BOUND, CHANGES_VALUE, DOUBT, SCALE, measures
from open_rl.rewards.verifiers.math.spelling import BRACES, TEXT, balanced, unwrapped

_FORMULA = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:[^\\]|\\[^\[\]])*+)\\\]|\\\(((?:[^\\]|\\[^()])*+)\\\)"
    # Between two prices there are words, or the second $ follows a space or precedes a digit.
    r"|\$(?! |[\d,.]++ [a-z]{3})([^$\n]++)(?<! )\$(?!\d)|\$ ([^$\n]++)(?<= )\$(?!\d)"
)
# In prose, a run of operands and operators is one piece of mathematics, and a word ends it.
_BRACKETS = balanced(r"[(\[]", r"\\[a-zA-Z]++|(?![a-zA-Z]{2})[^()\[\]\n]", r"[)\]]", depth=3)
_OPERAND = (
    r"(?:\d{1,3}+(?: \d{3}(?!\d))++|\d++(?: \d++/\d++|[eE][-+]?\d++)?|[.,:]\d++|[!_°]"
    rf"| ?%| (?:{SCALE})\b|⟦[^⟧]*+⟧| ?\\(?!boxed|text)[a-zA-Z]++(?: (?=[\d\\]))?"
    rf"|(?<!boxed)(?<!text){BRACES}|{_BRACKETS}|(?:pi|[a-zA-Z])(?![a-zA-Z']))"
)
_OPERATOR = r"(?: ?(?:[-+*/^=<>]|\\(?:times|cdot|div|approx|pm|[lgn]e)\b)| x(?= \d))"
_TOKEN = re.compile(
    rf"\\boxed ?(?P<box>{BRACES})"
    # Words are passed over, with the power of a unit or the number of a label such as "Case 2:".
    r"|(?:\\text ?\{[a-zA-Z /]*+\}|\\text|(?!pi\b)[a-zA-Z]{2,}+|(?<=\d )m(?:/s)?(?=\^))"
    r"(?:\^?\d++(?![\d.,]\d)|\^\{\d\}|-(?=\w)| \d(?=: \\boxed))?|(?m:^)\d[.)](?= \\boxed)"
    # A dash that begins a line and is followed by a space is a bullet, not a sign.
    rf"|(?P<run>(?:-|(?<=\w )- |[=<>] ?-?|(?<=[a-z] )[+*/] )?(?![ ,:!_%°]|(?<=\w)\.){_OPERAND}"
    rf"(?:(?:{_OPERATOR}{{1,2}} ?)?{_OPERAND})*+)"
)
_CLOSING_ASIDE = re.compile(rf"(?i)(\d[^\d.\n()]{{0,30}}) \((?!{DOUBT})[^()]{{0,200}}\)[.\s]*+\Z")
# These words announce the answer that follows them.
_STATEMENT = re.compile(
    r"(?:answer(?P<firm> is| (?:must|should|would) be|(?<=final answer)):?|answer ?[:=]|####)"
    rf"\s*+(?:(?:about|\w+ly|either|therefore|just|{BOUND}) )?\Z"
)
_SUPPOSITION = re.compile(r"(?i)\b(?:if|whether|suppose) the answer|, the answer would be")
_STEP_NUMBER = r"\d[.):]\s+\w|\d+[.):] \w"
_DENIAL = re.compile(r"(?:not|Not|NOT|n't|more than|less than)(?: be| equal(?: to)?)? \Z")
_CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no[,:]|oops|sorry|slip|mistake|wrong|correction)")
# These words lead up to an alternative, as "or maybe it is" does.
_FILLER = "it|is|s|the|answer|else|even|rather|also|just|possib\\w+|option"
_OR_ELSE = rf"(?i:\b(?:{DOUBT}|actually|another)\b(?:\W++(?:{DOUBT}|{_FILLER})\b)*+\W*+)"
_HEDGE = re.compile(rf"(?:\W*+(?!so\b)\w++){{0,3}}?\W*+{_OR_ELSE}")
_NOUN = re.compile(rf"[\d}}] (?!(?:{DOUBT}|but|if|when)\b)([a-z]+?)s?\b|$")
# A noun and its verb follow the number in "2 friends pay 18", but not in "18 dollars for 9 eggs".
_SUBJECT = r" [a-z]+s (?!(?:\w\w|for|from|per|with|and|after|since|because|each|every) )[a-z]+ "


@dataclass(slots=True)
class _Mention:
    """A number, formula or box, with the nearest 80 characters of prose on either side."""

    text: str
    boxed: bool
    before: str
    after: str = ""


def final_answers(text: str, numeric: bool, cut_off: bool = False) -> list[str]:
    """The last marked answer, or else the last mention, with its alternatives and their units."""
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
    # The offer spreads to neighbours, first forwards and then backwards.
    for i in [*range(1, len(found)), *reversed(range(1, len(found)))]:
        if len(offered & {i - 1, i}) == 1 and _are_alternatives(
            found[i - 1], found[i], [i] == marked
        ):
            offered |= {i - 1, i}
    answers = [found[i] for i in sorted(offered)]
    if any(_is_left_open(m, cut_off and m is found[-1]) for m in answers):
        return []
    # A unit that follows in the prose is spelled as it would be inside a box.
    return [*{m.text + "".join(rf" \text{{{u}}}" for u in measures(m.after)): 0 for m in answers}]


def final_words(text: str, cut_off: bool) -> list[str]:
    """The same for an answer in words: the last box, or the end of the deciding sentence."""
    sentences = re.split(r"[.!] |\n", text)
    stated = [s for s in sentences[: -1 if cut_off else None] if re.search("[Aa]nswer( is|:)", s)]
    last = [s for s in sentences if "\\boxed" in s] or stated or sentences * (not cut_off)
    sentence = re.sub(r"\\[()\[\]]|\$", "", "".join([s for s in last if s.strip()][-1:]))[-300:]
    if re.search(rf"(?!actually){_OR_ELSE}boxed|(?i:\b(?:{DOUBT})\b)(?!.*\\boxed)", sentence):
        return []
    ending = re.split(r"\b(?:is|are|was|were|be)\b:?|:|####", sentence)[-1:]
    return final_answers(text, True, cut_off) if boxes(text) else ending


def boxes(text: str) -> list[str]:
    return [*{m.text: 0 for m in _mentions(text, True) if m.boxed}] if "\\boxed" in text else []


def last_sides(answer: str) -> list[str]:
    """The values 3 and 4 of "x = 3 or x = 4", less any caption."""
    parts = re.split(r"(?:\\text\{ ?)?(?:\bor\b|(?:[,;]|and)(?=[ }]*[a-z]\S{,4} ?=)) ?\}?", answer)
    results = [part for part in parts[:-1] if "or" in answer or not _is_step(part)]
    sides = [part.rpartition("=")[2].strip() for part in [*results, parts[-1]]]
    caption = r"^(?:\\text\{)?(?:[^\W\d_]{2,}+[:.]?[ }]++)++(?=-?\d|\\frac)"
    return [re.sub(caption, lambda c: c[0] * bool(CHANGES_VALUE.search(c[0])), s) for s in sides]


def _mentions(text: str, numeric: bool) -> list[_Mention]:
    """If `numeric`, only boxes and what has a digit count. ⟦ and ⟧ keep a formula in one piece."""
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
    """Whether this is a step such as 2x = 6 or 1 + 2 = 3, and not a result such as x = 3."""
    return "=" in text and not re.fullmatch(r" ?[a-zA-Z](?:_\S+)? ?=[^=]*", text)


def _is_stated(mention: _Mention, following: _Mention | None = None, *, cut_off: bool) -> bool:
    """Whether the prose announces this mention as the answer."""
    statement, after = _STATEMENT.search(mention.before.lower()), mention.after
    step = mention.before.endswith(("\n", "# ")) and re.match(_STEP_NUMBER, mention.text + after)
    if not statement or step or _SUPPOSITION.search(mention.before):
        return False
    if not following:
        return not cut_off or bool(re.search(r"[.,;!] |\n|^ (?:because|since) ", after))
    if re.match(r"[-+*/=]|\\(?:times|cdot)", following.text) and re.fullmatch("[a-z /]*", after):
        return False  # It begins a calculation, as in "the answer is 15 gallons * 8 = 120".
    if statement["firm"] is not None:
        return not ("answer:" in statement[0] and re.fullmatch(_SUBJECT, after))
    # A mere "Answer:" also heads whole solutions, so what it states must stand alone.
    return bool(re.match(r"[^.\n]{0,20}[.\n]", after)) and not _is_step(mention.text)


def _are_alternatives(first: _Mention, second: _Mention, second_is_marked: bool) -> bool:
    """Whether two neighbours are offered as alternatives, by a hedge or as a list."""
    gap, corrects = second.before, second_is_marked and _CORRECTION.search(second.before)
    if len(gap) == 80 or _DENIAL.search(first.before) or (corrects and " or " not in gap.lower()):
        return False
    if _HEDGE.fullmatch(gap) or (
        first.boxed and second.boxed and re.search(rf"^ or|{_OR_ELSE}\Z", gap)
    ):
        # "1.5 hours, or 90 minutes" says one thing twice, and so does "2x = 6, or x = 3".
        a, b = (_NOUN.findall(unwrapped(m.text + m.after))[0] for m in (first, second))
        differ = (measures(a) or a) != (measures(b) or b)
        restated = differ and (measures(a) or (a and b and not first.boxed))
        solved = _is_step(first.text) and re.search(r"(?<![\\a-z])[a-z]\b", first.text)
        return not (restated or solved)
    if first.boxed and second.boxed:  # The words between the members of a list are repeated.
        around = {*re.findall(r"\w+", f"{first.before} {second.after} and also vs".lower())}
        return {*re.findall(r"[a-z]{2,}|^ ?=", gap.lower())} <= around - {"so", "then", "step"}
    # In "after day 3, 42 remain" the comma ends a clause.
    clause = "," in gap and re.match("[a-z]  [a-z]", first.before[-2:] + second.after)
    if clause or any(m.boxed or _is_step(m.text) for m in (first, second)):
        return False
    # A list may also have a line or a sentence for each candidate.
    lines = re.search(r"(?:\A|[\n.:])[-*#• ]*+\Z", first.before) and "=" not in first.text
    separator = r"[-*#•.,?\s]*" if lines else " to " if first.before.endswith("is ") else ""
    return bool(re.fullmatch(rf" ?(?:[,;|/&]|,? and|vs\.?)? ?|{separator}", gap))


def _is_left_open(mention: _Mention, at_cut: bool) -> bool:
    """Whether it is a mere bound, or the reply was cut off on its way to an alternative."""
    lead = "answer.{1,9}" if mention.boxed else r"(?:answer.{1,9}|\bis |# |^)"
    bound = re.search(rf"(?i){lead}(?:not|{BOUND})(?: or equal to)? \Z", mention.before)
    more = re.match(r" (?:\w+ )?\(?(?:or (?:more|less|\w+er)|at \w+st)\b(?! \w)", mention.after)
    return bool(bound or more or (at_cut and _HEDGE.fullmatch(mention.after)))
