"""Low-rank adapters: peft's layers on a Policy, and their weights under Hugging Face names."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from open_rl.config import LoraConfig
from open_rl.errors import ModelError
from open_rl.model.source import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
_A, _B = ".lora_A.weight", ".lora_B.weight"


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _peft_config(config: LoraConfig, **settings: Any) -> Any:
    import peft  # It takes seconds, and most runs do without.

    settings = {"target_modules": config.targets} | settings
    return peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, **settings)


def save_adapter_config(config: LoraConfig, base: ModelSource, folder: Path) -> None:
    name = base.repository if base.revision else str(base.folder.resolve())
    _peft_config(
        config, task_type="CAUSAL_LM", base_model_name_or_path=name, revision=base.revision
    ).save_pretrained(folder)


def add_adapters(model: nn.Module, config: LoraConfig, targets: list[str]) -> None:
    """To a frozen model on the meta device. They are float32, whatever the model is."""
    import peft

    peft.inject_adapter_in_model(
        _peft_config(config, target_modules=targets), model, low_cpu_mem_usage=True
    )
    for layer in _layers(model):
        layer.lora_A.float()
        layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # Autocast would only cast it back.


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """By their scale. peft's own switch also freezes them, which FSDP would not undo."""
    layers = _layers(model)
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def initial_adapters(weights: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """As peft draws them, but the same on every rank. B is 0, so the model starts unchanged."""
    generator = torch.Generator().manual_seed(seed)
    adapters = {name: torch.zeros(w.shape) for name, w in weights.items() if is_adapter(name)}
    for name, adapter in adapters.items():
        if name.endswith(_A):
            nn.init.kaiming_uniform_(adapter, 5**0.5, generator=generator)
    return adapters


def fingerprint(base: Mapping[str, Tensor]) -> Tensor:
    """Hash a strided sample of each base weight. Any training would change most of the values.

    Every checkpoint of adapters stores this, so its definition is part of their format.
    """
    digest = hashlib.sha256()
    for name in sorted(base):
        values = base[name].detach().flatten()
        digest.update(values[:: len(values) // 4096 | 1].float().numpy().tobytes())
    return torch.tensor(list(digest.digest()))


def require_same_base(name: str, saved: Tensor, found: Tensor) -> None:
    """A checkpoint of adapters means nothing on other weights, and nothing else would show it."""
    if not saved.equal(found):
        raise ModelError(
            f"model: {name} has changed. These are not the weights that the adapters were trained "
            "on; restore those"
        )


def merged(weights: dict[str, Tensor], scale: float, dtype: torch.dtype) -> dict[str, Tensor]:
    """Adds in any adapters before the one rounding. To save memory, it empties `weights`."""

    def take(name: str) -> Tensor:
        weight, module = weights.pop(name), name.removesuffix(".weight")
        if module + _A not in weights:
            return weight
        return weight.float().addmm(weights.pop(module + _B), weights.pop(module + _A), alpha=scale)

    return {name: take(name).to(dtype) for name in list(weights) if not is_adapter(name)}


def _layers(model: nn.Module) -> list[Any]:
    from peft.tuners.lora import LoraLayer

    return [module for module in model.modules() if isinstance(module, LoraLayer)]
