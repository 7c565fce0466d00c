"""Loads a model's tokenizer as its tokenizer.json defines it, and checks that it preserves text."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from open_rl.errors import ModelError

# Two tokenizers are compared on this text. It has what they most often split differently:
# whitespace, digits, contractions and scripts other than Latin.
_PROBE_TEXT = (
    "It's 1234567, or  8.50%: DON'T camelCase (x_1) a/b!\n\n1. def f():\r\n\t    return [-2]  \n"
    " café cafe\u0301 \ufb01n жук 中文 हिंदी 🙂 "
)
# No normaliser changes these words, since they have no capitals, accents or ligatures.
_PLAIN_WORDS = ("the", "quick", "fox", "a", "b", "7", "42", "жук", "π")


def load_tokenizer(name: str, folder: Path, config: Any = None) -> tuple[Any, dict[str, str]]:
    """Return the tokenizer, and the keys that tokenizer_config.json needs to describe it correctly.

    transformers takes only the vocabulary from tokenizer.json. It takes the rules for splitting
    text from the class that the folder names. If that class encodes or decodes differently from
    tokenizer.json, then tokenizer.json wins, and the returned keys make other programs follow it
    too.
    """
    file, corrections = folder / "tokenizer.json", {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        if file.exists() and type(tokenizer) is not PreTrainedTokenizerFast:
            defined = Tokenizer.from_file(str(file))
            if not tokenizer.is_fast or _probe(tokenizer.backend_tokenizer) != _probe(defined):
                # The class has default special tokens. Keep only those in the vocabulary.
                named = tokenizer.special_tokens_map.items()
                known = {role: t for role, t in named if defined.token_to_id(t) is not None}
                tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **known)
                corrections = known | {"tokenizer_class": "PreTrainedTokenizerFast"}
    except Exception as error:  # `tokenizers` raises no narrower type.
        raise ModelError(f"model: {name} has no tokenizer that loads: {error}") from None
    if not (tokenizer.is_fast and tokenizer("a", add_special_tokens=False)["input_ids"]):
        raise ModelError(f"model: {name} has no tokenizer files, or none for `tokenizers`")
    _require_round_trip(name, tokenizer)
    return tokenizer, corrections


def require_embeddings(name: str, tokenizer: Any, vocab_size: int, stop_ids: list[int]) -> None:
    """Refuse a tokenizer that would give the model an id for which it has no embedding.

    Some published checkpoints have added tokens, such as one for padding, that never got an
    embedding. Such a token is allowed unless it starts every text, appears in the chat template, or
    is one of `stop_ids`.
    """
    backend, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder
    template = str(tokenizer.chat_template)
    roles = {text for role, text in tokenizer.special_tokens_map.items() if role in template}
    needed = {*stop_ids, *tokenizer.encode("a")}
    needed |= {i for i, t in added.items() if t.content in template or t.content in roles}
    needed |= set(backend.get_vocab(with_added_tokens=False).values()) - added.keys()
    if first := min((i for i in needed if i >= vocab_size), default=None):
        raise ModelError(
            f"model: {name} has embeddings for {vocab_size:,} tokens (vocab_size), but its "
            f"tokenizer or stop tokens use id {first:,}, {backend.id_to_token(first)!r}. "
            "Use the model's own tokenizer, or call resize_token_embeddings and save the model"
        )


def _probe(backend: Tokenizer) -> tuple[list[int], str]:
    """Return the ids of `_PROBE_TEXT`, and the text that those ids decode to."""
    backend.no_truncation()
    backend.no_padding()
    ids = backend.encode(_PROBE_TEXT, add_special_tokens=False).ids
    return ids, backend.decode(ids)


def _require_round_trip(name: str, tokenizer: Any) -> None:
    """Refuse a tokenizer if encoding and decoding changes plain words or joins them together.

    A tokenizer with a small vocabulary is tested only on the words that it can spell.
    """
    backend = tokenizer.backend_tokenizer
    unknown = {tokenizer.unk_token, getattr(backend.model, "unk_token", None)}

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def is_known(text: str) -> bool:
        return unknown.isdisjoint(map(backend.id_to_token, encode(text)))

    def can_spell(text: str) -> bool:
        """Also test each letter, since a tokenizer with no unknown token drops what it lacks."""
        return is_known(text) and all(encode(f"a{letter}") != encode("a") for letter in text)

    words = list(filter(can_spell, _PLAIN_WORDS))
    text = (" " if is_known(" ") else "").join(words)
    text += "\n" + text if can_spell("\n") else ""
    if (returned := tokenizer.decode(encode(text))).split() != text.split():
        raise ModelError(
            f"model: the tokenizer of {name} does not keep text: {text!r} comes back as "
            f"{returned!r}. Restore the tokenizer files that the model was trained with"
        )
