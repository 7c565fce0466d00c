"""Finds what a reply gives as its answer, and any alternatives that it offers."""

import re
from dataclasses import dataclass

from open_rl.rewards.math.spelling import BRACES, DOUBT, HEDGE, SCALE, TEXT, balanced, box_content

_DELIMITED = re.compile(
    r"\$\$([^$]++)\$\$|\\\[((?:[^\\]|\\[^\[\]])*+)\\\]|\\\(((?:[^\\]|\\[^()])*+)\\\)"
    # Between two prices there are words, or the second $ follows a space or precedes a digit.
    r"|\$(?! |[\d,.]++ [a-z]{3})([^$\n]++)(?<! )\$(?!\d)|\$ ([^$\n]++)(?<= )\$(?!\d)"
)
_BRACKETS = balanced(r"[(\[]", r"\\[a-zA-Z]++|(?![a-zA-Z]{2})[^()\[\]\n]", r"[)\]]", depth=3)
_OPERAND = (
    r"(?:\d{1,3}+(?: \d{3}(?!\d))++|\d++(?: \d++/\d++|[eE][-+]?\d++)?|[.,:]\d++|[!_]"
    rf"| ?%| (?:{SCALE})\b|⟦[^⟧]*+⟧| ?\\(?!boxed|text)[a-zA-Z]++(?: (?=[\d\\]))?"
    rf"|(?<!boxed)(?<!text){BRACES}|{_BRACKETS}|(?:pi|[a-zA-Z])(?![a-zA-Z']))"
)
_OPERATOR = r"(?: ?(?:[-+*/^=<>]|\\(?:times|cdot|div|approx|pm|[lgn]eq?)\b)| x(?= \d))"
_TOKEN = re.compile(
    rf"\\boxed ?(?P<box>{BRACES})"
    # A word, with the power that a unit may have.
    r"|(?:\\text ?\{[a-zA-Z /]*+\}|\\text|(?!pi\b)[a-zA-Z]{2,}+|(?<=\d )m(?:/s)?(?=\^))"
    r"(?:\^?\d++(?![\d.,]\d)|\^\{\d\}|-(?=\w))?"
    # A dash that begins a line and is followed by a space is a bullet.
    rf"|(?P<run>(?:-|(?<=\w )- |[=<>] ?-?|(?<=[a-z] )[+*/] )?(?![ ,:!_%]|(?<=\w)\.){_OPERAND}"
    rf"(?:(?:{_OPERATOR}{{1,2}} ?)?{_OPERAND})*+)",
    re.DOTALL,
)
_STATES = re.compile(
    r"(?<!if the )(?<!whether the )(?<!suppose the )"
    r"(?:(?P<firm>answer (?:is|would be|must be|should be):?|final answer:?)|answer ?[:=])"
    r"\s*(?:(?:about|approximately|exactly|either|therefore|just|simply) )?\Z",
    re.IGNORECASE,
)
_DENIES = re.compile(r"(?:\bnot|n't|\bnever|\b(?:more|less) than)(?: be| equal(?: to)?)? \Z", re.I)
_HEDGES = re.compile(rf"(?:\W*+(?!so\b)\w++){{0,3}}?\W*+{HEDGE}", re.IGNORECASE)
_CONTINUES = re.compile(r"[-+*/=]|\\(?:times|cdot|div)")
# A noun and its verb, as in "2 friends pay 18" but not "18 dollars for 9 eggs".
_SUBJECT = re.compile(
    r" [a-z]+s (?!(?:[a-z]{2}|for|from|per|with|and|after|over|since|because|when|each|every"
    r"|across|during|using|within|given|among|into|before|until) )[a-z]+ "
)
_LISTS = re.compile(r" ?(?:[,;|/&]|,? and|vs\.?)? ?")
_TRAILING_ASIDE = re.compile(
    rf"(\d[^\d.\n()]{{0,30}}) \((?!{DOUBT})[^()]{{0,200}}\)[.\s]*+\Z", re.IGNORECASE
)


@dataclass(slots=True)
class _Mention:
    """A number, formula or box, and the prose that parts it from its neighbours."""

    text: str
    boxed: bool
    before: str
    after: str = ""


def final_answers(text: str, numeric: bool) -> list[str]:
    """What the reply gives as its answer, along with any alternatives that it offers."""
    mentions = _mentions(text, numeric)
    boxed = [i for i, mention in enumerate(mentions) if mention.boxed]
    later = range(boxed[-1] + 1 if boxed else 0, len(mentions))
    chosen = boxed + [i for i in later if _is_stated(mentions, i)]
    last = [i for i in later if not _DENIES.search(mentions[i].before[-30:])][-1:]
    if not chosen or (last and mentions[last[0]].before.rstrip(" ").endswith("####")):
        closing = not chosen or not mentions[-1].after.strip()
        chosen += last if closing else []
    linked = set(chosen)
    for i in range(1, len(mentions)):
        if i - 1 in linked and _are_alternatives(mentions[i - 1], mentions[i]):
            linked.add(i)
    for i in reversed(range(1, len(mentions))):
        if i in linked and _are_alternatives(mentions[i - 1], mentions[i]):
            linked.add(i - 1)
    return list(dict.fromkeys(mentions[i].text for i in sorted(linked)))


def _mentions(text: str, numeric: bool) -> list[_Mention]:
    def bracket(formula: re.Match[str]) -> str:
        content = formula[formula.lastindex or 0].strip().rstrip(".")
        return content if "\\boxed" in content else f"⟦{content}⟧"

    text = _DELIMITED.sub(bracket, text).replace("$", "")
    if numeric and "\\boxed" not in text:
        text = _TRAILING_ASIDE.sub(r"\1", text)
    mentions: list[_Mention] = []
    end = 0
    for token in _TOKEN.finditer(text):
        if token["box"]:
            content = box_content(token["box"])
        elif token["run"] and re.search(r"\d" if numeric else r"[\d\\^+=]|⟦[^⟧]{2}", token["run"]):
            content = token["run"].removesuffix("!") if numeric else token["run"]
        else:
            continue
        if content := re.sub("[⟦⟧]", "", content).strip():
            before = TEXT.sub(r"\1", text[end : token.start()])
            if mentions:
                mentions[-1].after = before
            mentions.append(_Mention(content, bool(token["box"]), before))
            end = token.end()
    if mentions:
        mentions[-1].after = text[end:]
    return mentions


def _is_stated(mentions: list[_Mention], i: int) -> bool:
    mention = mentions[i]
    states = _STATES.search(mention.before[-60:])
    if not states or (mention.before.endswith("\n") and re.match(r"[.)] \w", mention.after)):
        return False  # The second is the number of a step.
    following = mentions[i + 1].text if i + 1 < len(mentions) else ""
    if _CONTINUES.match(following) and re.fullmatch("[a-z /]{0,30}", mention.after):
        return False  # As in "the answer is 15 gallons * 8 = 120".
    if following and "answer:" in states[0].lower() and _SUBJECT.fullmatch(mention.after):
        return False
    # A mere "Answer:" also heads whole solutions.
    alone = i == len(mentions) - 1 or re.match(r"[^.\n]{0,20}[.\n]", mention.after)
    return bool(states["firm"] or (alone and not _is_working(mention.text)))


def _is_working(text: str) -> bool:
    """Whether this is a step such as 2x = 6 or 1 + 2 = 3, and not a result such as x = 3."""
    return "=" in text and not re.fullmatch(r" ?[a-zA-Z](?:_\S+)? ?=[^=]*", text)


def _are_alternatives(first: _Mention, second: _Mention) -> bool:
    gap = second.before
    if len(gap) > 80 or _DENIES.search(first.before[-30:]):
        return False
    if _HEDGES.fullmatch(gap):
        return not (_is_working(first.text) and re.search(r"(?<![\\a-z])[a-z]\b", first.text))
    if first.boxed or second.boxed or _is_working(first.text) or _is_working(second.text):
        return False
    if _LISTS.fullmatch(gap) or (gap == " to " and first.before.endswith("is ")):
        # In "after day 3, 42 remain" the comma ends a clause.
        in_prose = re.search(r"[a-z] \Z", first.before[-2:]) and re.match(" [a-z]", second.after)
        return not ("," in gap and in_prose)
    # A list may also have a line or a sentence for each candidate.
    stands_alone = re.search(r"(?:\A|[\n.:])[-*#• ]*+\Z", first.before[-20:])
    return bool(stands_alone and re.fullmatch(r"[-*#•.,?\s]*", gap) and "=" not in first.text)


def alternatives(answer: str) -> list[str]:
    """The last side of each alternative in an answer, such as 3 and 4 in "x = 3 or x = 4"."""
    parts, depth, start = [], 0, 0
    answer = re.sub(r"\\text ?\{ ?(or|and) ?\}", r" \1 ", answer)
    for mark in re.finditer(r"[(\[{}\])]|,(?!\d{3}(?!\d))|;|\b(?:or|and)\b", answer):
        depth += (mark[0] in "([{") - (mark[0] in "}])")
        if depth == 0 and mark[0] not in "}])":
            part, start = answer[start : mark.start()], mark.end()
            if part.strip() and (mark[0] == "or" or not _is_working(part)):
                parts.append(part)
    return [part.rpartition("=")[2].strip() for part in [*parts, answer[start:]]]
