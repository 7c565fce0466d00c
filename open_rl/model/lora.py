"""Low-rank adapters (LoRA): adds peft's layers to a policy, and merges their weights for export.

An adapted layer computes with `W + scale * B @ A`, where the base weight `W` is frozen, `A` has
shape [rank, inputs] and `B` has shape [outputs, rank].
"""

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
    """Return whether the weight with this name belongs to an adapter."""
    return ".lora_" in name


def _peft_config(config: LoraConfig, **settings: Any) -> Any:
    import peft  # Importing peft takes seconds, and most runs do not need it.

    settings = {"target_modules": config.targets} | settings
    return peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, **settings)


def save_adapter_config(config: LoraConfig, base: ModelSource, folder: Path) -> None:
    """Write the adapter_config.json with which peft loads the adapters onto their base model."""
    name = base.repository if base.revision else str(base.folder.resolve())
    origin = {"base_model_name_or_path": name, "revision": base.revision}
    _peft_config(config, task_type="CAUSAL_LM", **origin).save_pretrained(folder)


def add_adapters(model: nn.Module, config: LoraConfig, targets: list[str]) -> None:
    """Add adapters to the `targets` modules of a frozen model that is still on the meta device.

    The adapters are float32, whatever the precision of the base weights.
    """
    import peft

    peft_config = _peft_config(config, target_modules=targets)
    peft.inject_adapter_in_model(peft_config, model, low_cpu_mem_usage=True)
    for layer in _layers(model):
        layer.lora_A.float()
        layer.lora_B.float()
        # peft would cast the input to float32, only for autocast to cast it back.
        layer.cast_input_dtype_enabled = False


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Make the model compute as its base model, by setting the scale of every adapter to 0.

    peft's own switch also freezes the adapters, and under FSDP they would stay frozen.
    """
    layers = _layers(model)
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def initial_adapters(weights: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Return initial values for the adapters among `weights`, which have Hugging Face names.

    `A` is drawn as peft draws it, but from `seed`, so that every rank gets the same values. `B` is
    0, so the adapted model starts out equal to the base model.
    """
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
    """Raise `ModelError` unless the base model has the fingerprint that a checkpoint saved.

    Adapters are meaningless on other base weights, but they would load there without any error.
    """
    if not saved.equal(found):
        raise ModelError(
            f"model: {name} has changed. These are not the weights that the adapters were trained "
            "on; restore those"
        )


def merged(weights: dict[str, Tensor], scale: float, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the base weights in `dtype`, with any adapters added in.

    The sum is taken in float32, so it is rounded only once. To save memory, this empties `weights`.
    """

    def take(name: str) -> Tensor:
        weight, module = weights.pop(name), name.removesuffix(".weight")
        if module + _A not in weights:
            return weight
        return weight.float().addmm(weights.pop(module + _B), weights.pop(module + _A), alpha=scale)

    return {name: take(name).to(dtype) for name in list(weights) if not is_adapter(name)}


def _layers(model: nn.Module) -> list[Any]:
    from peft.tuners.lora import LoraLayer

    return [module for module in model.modules() if isinstance(module, LoraLayer)]
