"""Tokenises rendered text, so that only the chat template can produce a control token.

A message may contain the spelling of a control token, such as `<|im_end|>`. Before rendering,
`Escaper` inserts an escape string into each such spelling. `Codec` removes the escapes only after
the tokenizer has matched its control tokens, so the spelling is encoded as ordinary text.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from open_rl.errors import DataError

MAX_NESTING = 64
# Every sentinel and escape that we insert into a text begins with this prefix. It is plain ASCII,
# so that Jinja's `tojson` and `string` filters leave it unchanged.
SENTINEL_PREFIX = "qz7K"
# Inside the spelling of a control token, this string keeps the tokenizer from matching the token.
_ESCAPE = f"{SENTINEL_PREFIX}breakXv"


class Escaper:
    """Escapes each spelling of `tokens` in a string, or in nested lists and dicts of strings.

    The sentinel prefix is always escaped too, so that a message cannot forge a sentinel.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = sorted({SENTINEL_PREFIX, *tokens})
        spellings = [re.escape(token) for token in tokens if len(token) > 1]
        # The pattern consumes only one character, so overlapping spellings are all escaped.
        self._start = re.compile(f"(?=(?:{'|'.join(spellings)})).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start.sub(lambda start: start[0] + _ESCAPE, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


class Codec:
    """Encodes rendered text with a Hugging Face tokenizer, and never adds BOS or EOS tokens.

    A tokenizer may have added tokens with ids of `vocab_size` or more. The model has no embedding
    for those tokens, so their spellings are encoded as ordinary text.
    """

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
        """Return `text`, or raise a DataError if it spells a token that has no embedding.

        This check is for datasets, whose authors meant the token and not its characters.
        """
        for number, token in self._unembedded.items():
            if token in text:
                raise DataError(
                    f"it has the token {token!r} (id {number:,}), for which the model has no "
                    "embedding: its tokenizer is larger than its vocab_size"
                )
        return text

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Return int32 ids of shape [tokens] for each text, encoded as the start of a sequence."""
        escaped = any(_ESCAPE in text for text in texts)
        tokenizer = self._unescaping if escaped else self._plain
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_segments(self, segments: list[str], *, first: bool = True) -> list[np.ndarray]:
        """Return ids of shape [tokens] for each segment, encoded as if other tokens preceded it.

        With `first`, the first segment is encoded as the start of a sequence instead.
        """
        anchor, length = self._anchor
        ids = self.encode([*segments[:first], *(anchor + segment for segment in segments[first:])])
        return [*ids[:first], *(segment[length:] for segment in ids[first:])]

    def spell(self, ids: list[int]) -> str:
        """Return the text of `ids`, with every special token written out."""
        return self._plain.decode(ids, skip_special_tokens=False)

    @cached_property
    def _anchor(self) -> tuple[str, int]:
        """The text to put before a segment that continues a sequence, and its length in tokens.

        SentencePiece tokenizers add a space to the start of a text. A leading newline takes that
        space and merges with nothing, so its tokens can be cut off again. Other tokenizers need no
        anchor.
        """
        (newline,) = self.encode(["\n"])
        return ("\n", len(newline)) if len(newline) > 1 else ("", 0)

    @cached_property
    def _unescaping(self) -> Tokenizer:
        """A copy of the tokenizer that removes escapes after it has matched control tokens."""
        spec = json.loads(self._plain.to_str())
        unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [step for step in (unescape, spec["normalizer"]) if step]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            token["normalized"] = False
        return Tokenizer.from_str(json.dumps(spec))


def require_shallow(value: Any, where: str) -> Any:
    """Return `value`, or raise a DataError if its lists and dicts are nested too deeply.

    Escaping, templates and pickle all recurse into a value, and would exceed the recursion limit.
    """
    level = [value]
    for _ in range(MAX_NESTING):
        nests = (v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list))
        if not (level := [item for nest in nests for item in nest]):
            return value
    raise DataError(f"{where} is nested deeper than {MAX_NESTING} levels")


def require_unicode(text: str) -> str:
    """Return `text`, or raise a DataError if UTF-8 cannot encode it, as with a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text is not valid Unicode: {error.reason}") from None
    return text
