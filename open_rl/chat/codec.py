"""Turns rendered text into tokens, so that only the template can write a control token."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from open_rl.errors import DataError

MAX_NESTING = 64
# Begins all that we put in a text to find later. ASCII survives `tojson` and `string`.
SENTINEL_PREFIX = "qz7K"
# Put inside a control token's spelling, it hides that from the tokenizer, which then drops it.
_ESCAPE = f"{SENTINEL_PREFIX}breakXv"


class Escaper:
    """Breaks every spelling of the given tokens, in text or in anything made of text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = sorted({SENTINEL_PREFIX, *tokens})
        spellings = [re.escape(token) for token in tokens if len(token) > 1]
        # A lookahead, so that spellings which overlap are all broken.
        self._start = re.compile(f"(?=(?:{'|'.join(spellings)})).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start.sub(lambda start: start[0] + _ESCAPE, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


class Codec:
    """Added tokens with ids from `vocab_size` on have no embedding, so it encodes them as text."""

    def __init__(self, tokenizer: Any, vocab_size: int | None = None) -> None:
        self._plain = tokenizer.backend_tokenizer
        self._plain.no_truncation()
        self._plain.no_padding()
        added = tokenizer.added_tokens_decoder.items()
        self._unembedded = {i: t.content for i, t in added if vocab_size and i >= vocab_size}
        if self._unembedded:
            spec = json.loads(self._plain.to_str())
            spec["added_tokens"] = [t for t in spec["added_tokens"] if t["id"] < vocab_size]
            self._plain = Tokenizer.from_str(json.dumps(spec))

    def require_embedded(self, text: str) -> str:
        """Refuse text from a dataset that spells such a token, since its author meant the token."""
        for number, token in self._unembedded.items():
            if token in text:
                raise DataError(
                    f"it has the token {token!r} (id {number:,}), for which the model has no "
                    "embedding: its tokenizer is larger than its vocab_size"
                )
        return text

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text begins a sequence."""
        escaped = any(_ESCAPE in text for text in texts)
        tokenizer = self._unescaping if escaped else self._plain
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_segments(self, segments: list[str], *, first: bool = True) -> list[np.ndarray]:
        """Each piece follows other tokens, unless it is the `first` of its sequence."""
        anchor, length = self._anchor
        ids = self.encode([*segments[:first], *(anchor + segment for segment in segments[first:])])
        return [*ids[:first], *(segment[length:] for segment in ids[first:])]

    def spell(self, ids: list[int]) -> str:
        return self._plain.decode(ids, skip_special_tokens=False)

    @cached_property
    def _anchor(self) -> tuple[str, int]:
        """SentencePiece starts a text with a space. A newline can take it, and never merges."""
        (newline,) = self.encode(["\n"])
        return ("\n", len(newline)) if len(newline) > 1 else ("", 0)

    @cached_property
    def _unescaping(self) -> Tokenizer:
        """A copy that removes breaks after it has looked for control tokens."""
        spec = json.loads(self._plain.to_str())
        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [step for step in (unescape, spec["normalizer"]) if step]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            token["normalized"] = False
        return Tokenizer.from_str(json.dumps(spec))


def require_shallow(value: Any, where: str) -> Any:
    """Escapers, templates and pickle all recurse."""
    level = [value]
    for _ in range(MAX_NESTING):
        nests = (v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return value
    raise DataError(f"{where} is nested deeper than {MAX_NESTING} levels")


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text is not valid Unicode: {error.reason}") from None
    return text
