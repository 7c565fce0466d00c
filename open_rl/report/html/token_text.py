"""Turns token ids into the text that the page shows for each token."""

from functools import cache
from itertools import filterfalse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from open_rl.errors import RunDirError

# This is the number of the empty text. A token gets it if an earlier token shows its character.
CONTINUES = 0
_INCOMPLETE = "\ufffd"
# Invalid UTF-8 never completes a character, so at most this many tokens are decoded together.
_LONGEST_CLUSTER = 12


class TokenTexts:
    """Gives each distinct token text a number, so that the page stores the text only once.

    If the tokenizer's file is missing, the text of a token is its id.
    """

    def __init__(self, file: Path) -> None:
        try:
            self.tokenizer = Tokenizer.from_buffer(file.read_bytes()) if file.exists() else None
        except (OSError, ValueError) as error:
            raise RunDirError(f"{file}: {error}") from None
        self._numbers = {"": CONTINUES}
        # This maps a token id to the number of its text when it is decoded alone.
        self._alone: dict[int, int] = {}
        # These tokens hold only some of the bytes of a character.
        self._partial: list[int] = []
        self._spell = cache(self._decode)
        if self.tokenizer:
            self.tokenizer.no_padding()
            # SentencePiece drops a leading space, so each text is decoded after this anchor.
            self._anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
            self._anchor_length = len(self.tokenizer.decode(self._anchor, False))

    @property
    def texts(self) -> list[str]:
        return list(self._numbers)

    def number(self, ids: np.ndarray, borders: np.ndarray) -> np.ndarray:
        """Return the number of each token's text. All three arrays have shape [tokens].

        If a character spans several tokens, the first of them shows it. Where `borders` is true, a
        token is never joined to the token before it.
        """
        distinct, places = np.unique(ids, return_inverse=True)
        for token in filterfalse(self._alone.__contains__, distinct.tolist()):
            self._alone[token] = self._number(text := self._decode((token,)))
            if _INCOMPLETE in text:
                self._partial.append(token)
        numbers = np.fromiter(map(self._alone.get, distinct.tolist()), "<u4")[places]
        partial = np.isin(distinct, self._partial)[places]
        joins, stop = np.append(partial & ~borders, False), 0
        for start in np.flatnonzero(partial).tolist():
            if start >= stop:
                for stop in range(start + 1, start + _LONGEST_CLUSTER + 1):
                    text = self._spell(tuple(ids[start:stop].tolist()))
                    if not (text.endswith(_INCOMPLETE) and joins[stop]):
                        break
                numbers[start], numbers[start + 1 : stop] = self._number(text), CONTINUES
        return numbers

    def _number(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def _decode(self, ids: tuple[int, ...]) -> str:
        # A model's embedding table is often larger than its vocabulary.
        if not self.tokenizer or self.tokenizer.id_to_token(ids[0]) is None:
            return f"<id {ids[0]}>"
        return self.tokenizer.decode([*self._anchor, *ids], False)[self._anchor_length :]
