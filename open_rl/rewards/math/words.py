"""Answers that are words, which math-verify would read as products of letters."""

import re
import string

from open_rl.rewards.math.numbers import NOT_A_UNIT
from open_rl.rewards.math.spelling import BOX, DOUBT, HEDGE, box_content, find_boxes, unwrapped


def is_word(reference: str) -> bool:
    text = as_words(reference)
    if re.fullmatch(r"[\w ,]+", text) and re.search(r"\d", text):  # Such as March 5.
        words = re.findall(rf"(?<![a-z]){NOT_A_UNIT}[a-z]{{4,}}", text)
        return any(word not in string.ascii_lowercase for word in words)
    if not re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ ,'.]|(?<=\w\w)-(?=\w\w))*", text):
        return False
    if len(text) == 1 or "\\text" in reference or text in ("no", "up"):
        return True
    # Products such as ab and xyz commute.
    runs = re.findall(r"\w{3,}", text)
    return any(run not in string.ascii_lowercase for run in runs) and "infinity" not in runs


def as_words(text: str) -> str:
    text = re.sub(r"^\((.)\)$", r"\1", unwrapped(text.replace("$", "")).strip(' .!"'))
    return text if len(text) == 1 else text.casefold()


def final_words(text: str) -> set[str]:
    last_line = re.sub(r"\\[()\[\]]", "", text).strip().rpartition("\n")[2]
    sentence = last_line.rpartition(". ")[2]
    boxes = find_boxes(text)
    # Before a box, a doubt counts only if it leads up to the box.
    box = next((box for box in BOX.finditer(sentence) if box_content(box[1])), None)
    lead = sentence[: box.start()] if box else ""
    hedged = re.search(rf"(?!actually){HEDGE}\Z", unwrapped(lead)[-80:], re.IGNORECASE)
    if hedged or re.search(rf"\b(?:{DOUBT})\b", BOX.sub("", sentence[len(lead) :]), re.IGNORECASE):
        return set()
    answers = boxes or re.split(r"\b(?:is|are|was|were|be)\b:?|:|####", sentence)[-1:]
    return {as_words(answer.rpartition("=")[2]) for answer in answers}
