"""Reads the options of a multiple-choice row in any common layout, and adds them to the prompt."""

import re
import string
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Any

from open_rl.data.cells import column, decoded, is_blank
from open_rl.errors import DataError

_OPTION_COLUMN = re.compile(r"(?i:(?:option|choice)[_ ]?([a-z]))|([A-Z])")
# This matches the last line of a prompt such as "Question: ...\nAnswer:". The options must come
# before that line.
_ANSWER_CUE = re.compile(r"\n(?:A|[\w ]{0,20}[Aa]nswer(?: is)?): ?\Z")


def options_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each option by its letter, or an empty dict if the row has none."""
    if (value := _given_options(row)) is None:
        return {}
    labels = string.ascii_uppercase
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):  # The ARC dataset has this layout.
            keys = numeral_labels(row).values() or value.get("label") or labels
            if not isinstance(keys, Iterable):
                raise DataError("the options' `label` must be a list")
            value = dict(zip(map(str, keys), value["text"], strict=False))
        value = {str(key).upper(): text for key, text in value.items() if text is not None}
        if "".join(sorted(value)) != labels[: len(value)]:
            raise DataError("the options must be labelled A, B, C and so on")
        value = [value[label] for label in sorted(value)]
    if not (isinstance(value, list | tuple) and 2 <= len(value) <= len(labels)):
        raise DataError(f"the options must be a list of 2 to {len(labels)} entries")
    if any(isinstance(option, dict) for option in value):
        raise DataError("each option must be text, or an object with `label` and `text`")
    options = dict(zip(labels, map(str, value), strict=False))
    bare = {key: re.sub(rf"^\(?{key}[.):]", "", text) for key, text in options.items()}
    return bare if all(bare[key] != options[key] for key in options) else options


def numeral_labels(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the letter for each label if the labels are "1", "2", "3", as in some ARC rows."""
    value = _given_options(row)
    labels = value.get("label") if isinstance(value, dict) else None
    if isinstance(labels, list) and labels == list("123456789")[: len(labels)]:
        return dict(zip(labels, string.ascii_uppercase, strict=False))
    return {}


def may_have_options(row: Mapping[str, Any]) -> bool:
    """Return whether the column names suggest options. This is quick enough for every row."""
    return any(_option_columns(tuple(row)))


def options_to_show(row: Mapping[str, Any], prompt: str) -> str:
    """Return a lettered line for each of the row's options, or "" if `prompt` needs none."""
    try:
        options = {letter: text.strip() for letter, text in options_of(row).items()}
    except DataError:
        # The column may have another use. If not, the `choice` verifier reports the error.
        return ""
    # Some datasets list only the letters, and have the options in the question.
    if all(text.strip("()") in ("", letter) for letter, text in options.items()):
        return ""
    numerals = {letter: numeral for numeral, letter in numeral_labels(row).items()}
    prompt = " ".join(prompt.casefold().split())
    if all(_is_shown(text, key + numerals.get(key, ""), prompt) for key, text in options.items()):
        return ""
    return "\n".join(f"{letter}. {text}" for letter, text in options.items())


def insert_options(text: str, lines: str, *, is_continued: bool) -> str:
    """Return `text` with the option `lines` after the question, and before any "Answer:" cue.

    `is_continued` says that the model continues the text directly, so that a newline must follow
    the last option.
    """
    if cue := _ANSWER_CUE.search(text):
        return f"{text[: cue.start()].rstrip()}\n\n{lines}\n{cue[0]}"
    return f"{text.rstrip()}\n\n{lines}" + ("\n" if is_continued else "")


def _is_shown(option: str, labels: str, prompt: str) -> bool:
    """Return whether the option follows one of its labels, as in "B. Paris" or "(b) Paris"."""
    option = " ".join(option.casefold().split()).removesuffix(".").strip("$")
    pattern = rf"(?<!\w)[{labels.lower()}]\W{{1,8}}{re.escape(option)}"
    return option in prompt and bool(re.search(pattern, prompt))


def _given_options(row: Mapping[str, Any]) -> Any:
    """Return the options as a list, a mapping from labels or ARC's layout, or else None."""
    has_list, lettered = _option_columns(tuple(row))
    value = decoded(column(row, "choices", "options")) if has_list else None
    # Columns A, B and C may be the terms of a sum, so they count only if the answer is a letter.
    if value is None and lettered and _answer_is_letter(row):
        value = [row[name] for name in lettered]
    if not isinstance(value, list):
        return value
    # A table pads the rows that have fewer options than others.
    value = list(dropwhile(is_blank, reversed(value)))[::-1]
    for label, text in (("label", "text"), ("key", "value")):
        if value and all(isinstance(option, dict) and text in option for option in value):
            labels = [option[label] for option in value if label in option]
            return {"text": [option[text] for option in value], "label": labels or None}
    return value or None


def _answer_is_letter(row: Mapping[str, Any]) -> bool:
    answer = column(row, "ground_truth", "answer", "answerkey")
    return isinstance(answer, str) and bool(re.fullmatch(r"\(?[A-Za-z][.)]?", answer.strip()))


@lru_cache(maxsize=256)
def _option_columns(names: tuple[str, ...]) -> tuple[bool, tuple[str, ...]]:
    """Return whether one column lists the options, and the columns that hold one option each.

    Columns of the second kind are called A, B, C or option_a, option_b, option_c.
    """
    found = filter(None, map(_OPTION_COLUMN.fullmatch, names))
    by_letter = {(name[1] or name[2]).upper(): name[0] for name in found}
    letters = takewhile(by_letter.__contains__, string.ascii_uppercase)
    lettered = tuple(by_letter[letter] for letter in letters)
    has_list = any(name.strip().lower() in ("choices", "options") for name in names)
    return has_list, lettered if len(lettered) > 1 else ()
