"""Opens everything of a Hugging Face model but its weights: config, tokenizer and stop tokens."""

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

# These files describe a model, apart from its weights. An export copies them.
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
# These files decide what a model computes. transformers reads weights in either of the formats.
_FINGERPRINTED_FILES = ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class ModelSource:
    """A Hugging Face model without its weights. Create one with `ModelSource.open`.

    :param name: The model's folder, or its Hub name as the user wrote it.
    :param folder: The local folder that holds the model's config and tokenizer files.
    :param config: transformers' config object for the model.
    :param chat: The tokenizer together with its chat template.
    :param declared_stop_ids: The end-of-sequence ids that the model's own files declare.
    :param given_template: The text of `chat.template`, if it replaces the model's own template.
    :param revision: The Hub commit that every process of a run loads, or None for a local folder.
    :param corrected_config: The config.json to give to vLLM and to exports, if they would misread
        the RoPE settings in the model's own.
    :param tokenizer_corrections: The keys that tokenizer_config.json needs, so that other programs
        load the same tokenizer.
    """

    name: str
    folder: Path
    config: Any
    chat: Chat
    declared_stop_ids: tuple[int, ...]
    given_template: str | None
    revision: str | None = None
    corrected_config: dict[str, Any] | None = None
    tokenizer_corrections: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, name: str, chat: ChatConfig | None = None, revision: str | None = None) -> Self:
        """Open a model, and raise `ModelError` if the trainer could not compute it exactly.

        No weights are downloaded or read.

        :param name: A local folder, or a Hub name of the form `ORG/NAME[@REVISION]`.
        :param chat: The `chat` section of a config, which may replace the model's chat template.
        :param revision: A commit that overrides the revision in a Hub name. A resumed run uses this
            to return to the commit that it started from.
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
        # Each declaration is one id, a list of ids, or None.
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
        """Return a digest that changes if any weight, the config or the vocabulary changes.

        A Hub commit is already a hash of its files, so no weights are downloaded. A local folder is
        read in full, and neither its path nor the times of its files affect the digest.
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
        """The ids that end a reply: the declared ones, and the template's end-of-turn token.

        A base model often does not declare the token with which its chat template ends a turn.
        """
        end = self.chat.end_of_turn
        return tuple(sorted({*self.declared_stop_ids, *([] if end is None else [end])}))

    @property
    def head_dim(self) -> int:
        default = self.config.hidden_size // self.config.num_attention_heads
        return getattr(self.config, "head_dim", None) or default

    @property
    def layer_types(self) -> list[str]:
        """The type of each layer, which is "full_attention" or "sliding_attention"."""
        default = ["full_attention"] * self.config.num_hidden_layers
        return getattr(self.config, "layer_types", None) or default

    def window(self, layer_type: str) -> int | None:
        """Return the sliding window of a type of layer in tokens, or None for full attention."""
        return self.config.sliding_window if layer_type == "sliding_attention" else None

    def rope(self, layer_type: str) -> dict[str, Any]:
        """Return the RoPE settings of a type of layer. Only in OLMo 3 do they differ by type."""
        return self.config.rope_parameters.get(layer_type, self.config.rope_parameters)

    @property
    def context_length(self) -> int:
        """The most tokens that one sequence may have, including what YaRN scaling adds."""
        rope = self.rope("full_attention")
        stretched = 0
        # Qwen's YaRN configs leave `max_position_embeddings` at its value from before scaling.
        if rope["rope_type"] == "yarn":
            stretched = int((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
        return max(self.config.max_position_embeddings, stretched)


def open_chat(name: str, config: ChatConfig) -> Chat:
    """Open only a model's tokenizer and chat template. The model may have any architecture."""
    name, folder, _ = _find(name)
    tokenizer, _ = load_tokenizer(name, folder)
    return _make_chat(tokenizer, config)


def _make_chat(tokenizer: Any, config: ChatConfig, vocab_size: int | None = None) -> Chat:
    """Apply the `chat` section of a config to a tokenizer, and refuse an unknown option."""
    if config.template:
        try:
            text = Path(config.template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"chat.template: {config.template}: {cause}") from None
        # Blank lines at the end of the file would otherwise become tokens to train on.
        tokenizer.chat_template = text.rstrip()
    for option in config.options:
        if option not in str(tokenizer.chat_template):
            raise ConfigError(f"chat.options: the chat template has no option {option!r}")
    return Chat(tokenizer, config.options, vocab_size)


def _find(name: str, revision: str | None = None) -> tuple[str, Path, str | None]:
    """Return the model's name, the folder of its `DESCRIPTION_FILES`, and any Hub commit."""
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
            # Without this, it would ask the Hub for a commit's list of files even when offline.
            local_files_only=is_offline_mode(),
        )
    except Exception as error:  # The errors come from three HTTP and validation libraries.
        raise ModelError(f"model: {name} is not a folder, and the Hub says: {error}") from None
    # The Hub's cache names the folder of a snapshot after its commit.
    return name, Path(snapshot), Path(snapshot).name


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


def description_files(folder: Path) -> list[Path]:
    """Return the config and tokenizer files in a model's folder, always in the same order."""
    found = (file for pattern in DESCRIPTION_FILES for file in sorted(folder.glob(pattern)))
    return [file for file in found if file.is_file()]
