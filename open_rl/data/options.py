"""Reads the options of a multiple-choice row, in the layouts that datasets have."""

import re
import string
from collections.abc import Mapping
from typing import Any

from open_rl.data.cells import column, decoded
from open_rl.errors import DataError


def options_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each option by its letter, or nothing if the row has no options."""
    value = decoded(column(row, "choices", "options"))
    if value is None:
        return {}
    labels = string.ascii_uppercase
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):  # As in ARC.
            keys = numeral_labels(row).values() or value.get("label") or labels
            value = dict(zip(keys, value["text"], strict=False))
        value = {str(key).upper(): text for key, text in value.items() if text is not None}
        if "".join(sorted(value)) != labels[: len(value)]:
            raise DataError("the options must be labelled A, B, C and so on")
        value = [value[label] for label in sorted(value)]
    if not (isinstance(value, list | tuple) and 2 <= len(value) <= len(labels)):
        raise DataError(f"the options must be a list of 2 to {len(labels)} entries")
    options = dict(zip(labels, map(str, value), strict=False))
    bare = {key: re.sub(rf"^\(?{key}[.):]", "", text) for key, text in options.items()}
    return bare if all(bare[key] != options[key] for key in options) else options


def numeral_labels(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the letter for each label, in those rows of ARC that are labelled "1", "2", "3"."""
    value = decoded(column(row, "choices", "options"))
    labels = value.get("label") if isinstance(value, dict) else None
    if isinstance(labels, list) and labels == list("123456789")[: len(labels)]:
        return dict(zip(labels, string.ascii_uppercase, strict=False))
    return {}
