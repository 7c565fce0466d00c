"""Writes a checkpoint as a Hugging Face folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from olmo_core.distributed.checkpoint import load_keys
from safetensors.torch import save_file
from torch.distributed.checkpoint import CheckpointException

from open_rl.errors import RunDirError
from open_rl.model.hf_model import load_hf_model
from open_rl.model.lora import ADAPTER_CONFIG, fingerprint, is_adapter, merged, require_same_base
from open_rl.model.rope import with_explicit_rope
from open_rl.model.source import ModelSource, description_files
from open_rl.model.weights import hf_name
from open_rl.system.atomic import atomic_folder
from open_rl.system.checksums import require_intact

# Says which checkpoint an export came from.
_ORIGIN_FILE = "open_rl.json"


def _origin(checkpoint: Path, dtype: str) -> str:
    return json.dumps({"checkpoint": checkpoint.name, "dtype": dtype}) + "\n"


def is_exported(checkpoint: Path, out: Path, dtype: str) -> bool:
    origin = out / _ORIGIN_FILE
    return origin.is_file() and origin.read_text() == _origin(checkpoint, dtype)


def copy_description(source: Path, target: Path) -> None:
    """Copies config and tokenizer as they are, so that whatever read the original reads these."""
    for file in description_files(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def save_description(model: ModelSource, target: Path) -> None:
    """With the run's template, stop tokens and tokenizer, so the model is served as it learnt."""
    copy_description(model.folder, target)
    if model.given_template:  # transformers prefers this file to a template in the config.
        shutil.rmtree(target / "additional_chat_templates", ignore_errors=True)
        (target / "chat_template.jinja").write_text(model.given_template, encoding="utf-8")
    if model.stop_ids != model.declared_stop_ids:
        _update_json(target / "generation_config.json", {"eos_token_id": model.stop_ids})
    if model.tokenizer_corrections:
        _update_json(target / "tokenizer_config.json", model.tokenizer_corrections)


def _update_json(path: Path, changes: dict[str, Any]) -> None:
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(settings | changes, indent=2) + "\n")


def export_checkpoint(checkpoint: Path, description: Path, out: Path, dtype: str) -> None:
    """`out` appears, or replaces an earlier export, only once it is whole."""
    settings = json.loads((description / "config.json").read_bytes())
    settings = with_explicit_rope(str(description), settings)
    for key in ("torch_dtype", "dtype"):  # Its name before and since transformers 4.56.
        settings[key] = dtype
    weights, scale = _saved_weights(checkpoint, description), 0.0
    if any(map(is_adapter, weights)):
        adapter = json.loads(_adapter_config(description))
        base = ModelSource.open(adapter["base_model_name_or_path"], revision=adapter["revision"])
        weights |= _base_weights(base, checkpoint)
        scale = adapter["lora_alpha"] / adapter["r"]
    with _export(checkpoint, description, out, dtype) as new:
        (new / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        save_torch_state_dict(merged(weights, scale, getattr(torch, dtype)), new)


def export_adapter(checkpoint: Path, description: Path, out: Path, dtype: str) -> None:
    """As peft saves one."""
    weights = {
        f"base_model.model.{name}": weight.to(getattr(torch, dtype))
        for name, weight in _saved_weights(checkpoint, description).items()
    }
    with _export(checkpoint, description, out, dtype) as new:
        (new / "config.json").unlink()  # Or the folder would pass for a whole model.
        (new / ADAPTER_CONFIG).write_bytes(_adapter_config(description))
        save_file(weights, new / "adapter_model.safetensors", {"format": "pt"})


def _adapter_config(description: Path) -> bytes:
    try:
        return (description / ADAPTER_CONFIG).read_bytes()
    except OSError as error:
        raise RunDirError(f"{description / ADAPTER_CONFIG}: {error.strerror}") from None


def _base_weights(source: ModelSource, checkpoint: Path) -> dict[str, torch.Tensor]:
    base = dict(load_hf_model(source).requires_grad_(False).named_parameters())
    require_same_base(source.name, _load(checkpoint, "base"), fingerprint(base))
    return base


def _saved_weights(checkpoint: Path, description: Path) -> dict[str, torch.Tensor]:
    model_type = json.loads((description / "config.json").read_bytes())["model_type"]
    require_intact(checkpoint)
    return {hf_name(name, model_type): w for name, w in _load(checkpoint, "model").items()}


def _load(checkpoint: Path, key: str) -> Any:
    with loading(checkpoint):
        (saved,) = load_keys(checkpoint / "model_and_optim", [key])
    return saved


@contextmanager
def loading(checkpoint: Path, advice: str = "") -> Iterator[None]:
    """Name a checkpoint that cannot be read. An old one has no checksums that would show why."""
    try:
        yield
    except (CheckpointException, OSError, EOFError, UnpicklingError, RuntimeError) as error:
        failures = error.failures.values() if isinstance(error, CheckpointException) else ()
        cause = next((failure for failure, _ in failures), error)
        raise RunDirError(f"{checkpoint} does not load{advice}: {cause!r:.200}") from error


@contextmanager
def _export(checkpoint: Path, description: Path, out: Path, dtype: str) -> Iterator[Path]:
    with atomic_folder(out, replace=True) as new:
        copy_description(description, new)
        (new / _ORIGIN_FILE).write_text(_origin(checkpoint, dtype))
        yield new
        for shard in new.glob("*.safetensors"):  # They are written for their owner alone.
            shutil.copymode(new / _ORIGIN_FILE, shard)
