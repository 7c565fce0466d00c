"""Writes a checkpoint as a Hugging Face model folder, or as a PEFT adapter.

A `description` is a folder with a model's config and tokenizer but no weights. A run saves one
when it starts, so that an export needs the starting model only to merge LoRA adapters into it.
"""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from olmo_core.distributed.checkpoint import RemoteFileSystemReader
from safetensors.torch import save_file
from torch.distributed.checkpoint import CheckpointException

from open_rl.errors import RunDirError, reading
from open_rl.model.hf_model import load_hf_model
from open_rl.model.lora import ADAPTER_CONFIG, fingerprint, is_adapter, merged, require_same_base
from open_rl.model.rope import with_explicit_rope
from open_rl.model.source import ModelSource, description_files
from open_rl.model.weights import hf_name
from open_rl.system.atomic import atomic_folder
from open_rl.system.checksums import require_intact

# This file in an export records its checkpoint and its dtype.
_ORIGIN_FILE = "open_rl.json"


def _origin(checkpoint: Path, dtype: str) -> str:
    return json.dumps({"checkpoint": checkpoint.name, "dtype": dtype}) + "\n"


def is_exported(checkpoint: Path, out: Path, dtype: str) -> bool:
    """Return whether `out` holds an export of this checkpoint in this dtype."""
    origin = out / _ORIGIN_FILE
    return origin.is_file() and origin.read_text() == _origin(checkpoint, dtype)


def copy_description(source: Path, target: Path) -> None:
    """Copy the config and tokenizer unchanged, so that any tool that read them reads the copies."""
    for file in description_files(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def save_description(model: ModelSource, target: Path) -> None:
    """Save the model's description, with the run's chat template, stop tokens and tokenizer fixes.

    An export is then served with the same settings as it was trained with.
    """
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
    """Write the checkpoint as a full model, with any LoRA adapters merged into their base weights.

    `out` appears, or replaces an earlier export, only once it is complete.
    """
    settings = json.loads((description / "config.json").read_bytes())
    settings = with_explicit_rope(str(description), settings)
    for key in ("torch_dtype", "dtype"):  # transformers 4.56 renamed the first to the second.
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
    """Write only the checkpoint's LoRA adapters, in the format in which peft saves them."""
    weights = {
        f"base_model.model.{name}": weight.to(getattr(torch, dtype))
        for name, weight in _saved_weights(checkpoint, description).items()
    }
    with _export(checkpoint, description, out, dtype) as new:
        (new / "config.json").unlink()  # With this file, the folder would pass for a full model.
        (new / ADAPTER_CONFIG).write_bytes(_adapter_config(description))
        save_file(weights, new / "adapter_model.safetensors", {"format": "pt"})


def _adapter_config(description: Path) -> bytes:
    with reading(description / ADAPTER_CONFIG):
        return (description / ADAPTER_CONFIG).read_bytes()


def _base_weights(source: ModelSource, checkpoint: Path) -> dict[str, torch.Tensor]:
    """Load the frozen weights, and verify that the adapters were trained on them."""
    base = dict(load_hf_model(source).requires_grad_(False).named_parameters())
    require_same_base(source.name, _load(checkpoint, "base"), fingerprint(base))
    return base


def _saved_weights(checkpoint: Path, description: Path) -> dict[str, torch.Tensor]:
    """Verify the checkpoint, and return its weights under their Hugging Face names."""
    model_type = json.loads((description / "config.json").read_bytes())["model_type"]
    require_intact(checkpoint)
    return {hf_name(name, model_type): w for name, w in _load(checkpoint, "model").items()}


def _load(checkpoint: Path, key: str) -> Any:
    """Return one entry of the saved state. OLMo-core's `load_keys` fails inside a process group."""
    with loading(checkpoint):
        reader = RemoteFileSystemReader(checkpoint / "model_and_optim")
        entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
        state = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in entries.items()
            if name.partition(".")[0] == key
        }
        with warnings.catch_warnings(action="ignore"):  # torch warns that it loads on one process.
            dcp.load(state, storage_reader=reader, no_dist=True)
    return state.get(key, {name.partition(".")[2]: tensor for name, tensor in state.items()})


@contextmanager
def loading(checkpoint: Path, advice: str = "") -> Iterator[None]:
    """Turn a failure to read a checkpoint into a RunDirError that names it and gives `advice`.

    A checkpoint from before 0.7.0 has no checksums, so its damage first shows when it is loaded.
    """
    try:
        yield
    except (CheckpointException, OSError, EOFError, UnpicklingError, RuntimeError) as error:
        failures = error.failures.values() if isinstance(error, CheckpointException) else ()
        cause = next((failure for failure, _ in failures), error)
        raise RunDirError(f"{checkpoint} does not load{advice}: {cause!r:.200}") from error


@contextmanager
def _export(checkpoint: Path, description: Path, out: Path, dtype: str) -> Iterator[Path]:
    """Yield a folder that already holds the description, and then rename it to `out`."""
    with atomic_folder(out, replace=True) as new:
        copy_description(description, new)
        (new / _ORIGIN_FILE).write_text(_origin(checkpoint, dtype))
        yield new
        for shard in new.glob("*.safetensors"):  # safetensors lets only the owner read them.
            shutil.copymode(new / _ORIGIN_FILE, shard)
