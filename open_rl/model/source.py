"""All of a Hugging Face model but its weights: config, tokenizer and stop tokens."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import is_offline_mode, snapshot_download

from open_rl.chat.template import Chat
from open_rl.config import ChatConfig
from open_rl.errors import ConfigError, ModelError
from open_rl.model.rope import build_config, with_explicit_rope
from open_rl.model.tokenizer import load_tokenizer, require_embeddings
from open_rl.system.checksums import digest_files

ARCHITECTURES = ("olmo2", "olmo3", "qwen2", "qwen3", "llama", "smollm3")

# The files that describe a model. An export carries them along.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
# The files that decide what a model computes. transformers reads weights in either format.
_FINGERPRINTED_FILES = ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    config: Any
    chat: Chat
    declared_stop_ids: tuple[int, ...]
    given_template: str | None
    # The Hub commit that every process of a run loads. A local folder has none.
    revision: str | None = None
    # The config.json to give other programs, if they would misread the model's own.
    corrected_config: dict[str, Any] | None = None
    # The keys that tokenizer_config.json needs, for the same reason.
    tokenizer_corrections: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, name: str, chat: ChatConfig | None = None, revision: str | None = None) -> Self:
        """Open a folder or `ORG/NAME[@REVISION]`, and refuse what would not be computed exactly.

        `revision` replaces the one in a Hub name, so that a run can return to its own commit.
        """
        name, folder, revision = _find(name, revision)
        try:
            settings = json.loads((folder / "config.json").read_bytes())
            _refuse_unknown_architecture(name, settings)
            generation = folder / "generation_config.json"
            defaults = json.loads(generation.read_bytes()) if generation.exists() else {}
        except (OSError, ValueError) as error:
            raise ModelError(f"model: {name} is not a Hugging Face model: {error}") from None
        explicit = with_explicit_rope(name, settings)
        config = build_config(explicit)
        if config.hidden_act != "silu":
            raise ModelError(
                f"model: {name} uses hidden_act {config.hidden_act}, which is not supported"
            )
        tokenizer, corrections = load_tokenizer(name, folder, config)
        opened = _make_chat(tokenizer, chat or ChatConfig(), config.vocab_size)
        declared = [tokenizer.eos_token_id, *(f.get("eos_token_id") for f in (settings, defaults))]
        stop_ids = {i for ids in declared for i in (ids if isinstance(ids, list) else [ids])}
        stops = sorted(i for i in stop_ids if i is not None)
        require_embeddings(name, tokenizer, config.vocab_size, stops[:1])
        return cls(
            name,
            folder,
            config,
            opened,
            declared_stop_ids=tuple(i for i in stops if i < config.vocab_size),
            given_template=tokenizer.chat_template if chat and chat.template else None,
            revision=revision,
            corrected_config=None if explicit is settings else explicit,
            tokenizer_corrections=corrections,
        )

    @property
    def repository(self) -> str:
        """The folder, or the Hub name without its revision, as Hugging Face libraries take it."""
        return self.name.partition("@")[0] if self.revision else self.name

    def fingerprint(self) -> str:
        """Return a digest that changes with any weight, the config or the vocabulary.

        A Hub commit is already a hash of its files, so no weights are downloaded. A local folder is
        read in full, and its path and the times of its files play no part.
        """
        if self.revision:
            return hashlib.sha256(self.revision.encode()).hexdigest()
        files = [file for kind in _FINGERPRINTED_FILES for file in sorted(self.folder.glob(kind))]
        return hashlib.sha256("".join(digest_files(files)).encode()).hexdigest()

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """A base model may not declare the token with which its template ends a turn."""
        end = self.chat.end_of_turn
        return tuple(sorted({*self.declared_stop_ids, *([] if end is None else [end])}))

    @property
    def head_dim(self) -> int:
        default = self.config.hidden_size // self.config.num_attention_heads
        return getattr(self.config, "head_dim", None) or default

    @property
    def layer_types(self) -> list[str]:
        default = ["full_attention"] * self.config.num_hidden_layers
        return getattr(self.config, "layer_types", None) or default

    def window(self, layer_type: str) -> int | None:
        return self.config.sliding_window if layer_type == "sliding_attention" else None

    def rope(self, layer_type: str) -> dict[str, Any]:
        """OLMo 3 has RoPE settings for each type of layer; the others, one set for all."""
        return self.config.rope_parameters.get(layer_type, self.config.rope_parameters)

    @property
    def context_length(self) -> int:
        rope = self.rope("full_attention")
        stretched = 0
        if rope["rope_type"] == "yarn":  # Qwen's YaRN configs leave the old length in place.
            stretched = int((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
        return max(self.config.max_position_embeddings, stretched)


def open_chat(name: str, config: ChatConfig) -> Chat:
    """Needs only a tokenizer, so it takes a model of any architecture."""
    name, folder, _ = _find(name)
    tokenizer, _ = load_tokenizer(name, folder)
    return _make_chat(tokenizer, config)


def _make_chat(tokenizer: Any, config: ChatConfig, vocab_size: int | None = None) -> Chat:
    if config.template:
        try:
            text = Path(config.template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"chat.template: {config.template}: {cause}") from None
        tokenizer.chat_template = text.rstrip()  # Or an editor's blank lines would be trained.
    for option in config.options:
        if option not in str(tokenizer.chat_template):
            raise ConfigError(f"chat.options: the chat template has no option {option!r}")
    return Chat(tokenizer, config.options, vocab_size)


def _find(name: str, revision: str | None = None) -> tuple[str, Path, str | None]:
    """Return the model's name, the folder that describes it, and its Hub commit if it has one."""
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder), folder, None
    if name.endswith("@"):
        raise ModelError(f"model: {name} needs a branch, a tag or a commit after the @")
    repository, _, named = name.partition("@")
    try:
        snapshot = snapshot_download(
            repository,
            revision=revision or named or None,
            allow_patterns=list(DESCRIPTION_FILES),
            local_files_only=is_offline_mode(),  # Else it asks the Hub for a commit's file list.
        )
    except Exception as error:  # From three HTTP and validation libraries.
        raise ModelError(f"model: {name} is not a folder, and the Hub says: {error}") from None
    return name, Path(snapshot), Path(snapshot).name  # The cache names a snapshot by its commit.


def _refuse_unknown_architecture(name: str, settings: dict[str, Any]) -> None:
    kind = settings.get("model_type")
    (architecture, *_) = settings.get("architectures") or [f"{kind}ForCausalLM"]
    if kind not in ARCHITECTURES or architecture.lower() != f"{kind}forcausallm":
        raise ModelError(
            f"model: {name} is a {architecture} (model_type {kind}), which is not supported. "
            f"Supported are causal language models of type {', '.join(ARCHITECTURES)}"
        )
    if settings.get("quantization_config"):
        raise ModelError(f"model: {name} is quantised; train its full-precision original")
