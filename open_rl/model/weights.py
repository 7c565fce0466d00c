"""Loads Hugging Face weights into a policy, and reads them back out under Hugging Face's names.

The two layouts differ only in their names, so no tensor is reshaped.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch
from olmo_core.distributed.utils import get_full_tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from open_rl.errors import ModelError, listing
from open_rl.model.constants import BUCKET_BYTES
from open_rl.model.hf_model import load_hf_model
from open_rl.model.lora import fingerprint, initial_adapters, is_adapter, merged
from open_rl.model.policy import Policy

# This maps the name of each module in OLMo-core to its name in transformers.
_MODULES = {
    "embeddings": "model.embed_tokens",
    "lm_head.norm": "model.norm",
    "lm_head.w_out": "lm_head",
    "attention.w_q": "self_attn.q_proj",
    "attention.w_k": "self_attn.k_proj",
    "attention.w_v": "self_attn.v_proj",
    "attention.w_out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
}
# OLMo normalises the output of each sublayer, not its input, so its norms have other names.
_OLMO_MODULES = _MODULES | {
    "attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "post_feedforward_layernorm",
}
# The groups are the layer's number, the module, the LoRA matrix if any, and "weight" or "bias".
_NAME = re.compile(
    r"(?:blocks\.(\d+)\.)?(.+?)(?:\.base_layer|(\.lora_[AB])\.default)?\.(weight|bias)"
)


def hf_name(name: str, model_type: str) -> str:
    """Return the Hugging Face name of one of the policy's parameters."""
    ((layer, module, adapter, kind),) = _NAME.findall(name)
    modules = _OLMO_MODULES if model_type.startswith("olmo") else _MODULES
    return (f"model.layers.{layer}." if layer else "") + f"{modules[module]}{adapter}.{kind}"


def module_names(projections: Sequence[str]) -> list[str]:
    """Return OLMo-core's names for Hugging Face projections, such as attention.w_q for q_proj."""
    return [ours for ours, theirs in _MODULES.items() if theirs.split(".")[-1] in projections]


def hf_buckets(
    policy: Policy, dtype: torch.dtype, limit: int = BUCKET_BYTES
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the policy's weights in `dtype`, unsharded and with adapters merged, in buckets.

    A bucket maps Hugging Face names to tensors. It holds at most `limit` bytes, unless one layer is
    larger than that. A layer is never split, because vLLM keeps references to a layer's tensors
    until all of them have arrived. To free memory, a bucket is emptied when the next is requested.

    Gathering a sharded weight is a collective, so every rank must iterate to the end.
    """
    bucket: dict[str, torch.Tensor] = {}
    # The first three parts of a name, such as model.layers.7, identify its layer.
    for _, pairs in groupby(_by_hf_name(policy).items(), lambda pair: pair[0].split(".")[:3]):
        layer = dict(pairs)
        size = sum(weight.numel() for weight in (*bucket.values(), *layer.values()))
        if bucket and size * dtype.itemsize > limit:
            yield bucket
            bucket.clear()
        full = {n: get_full_tensor(w if is_adapter(n) else w.to(dtype)) for n, w in layer.items()}
        bucket |= merged(full, policy.adapter_scale, dtype)
    yield bucket


@torch.no_grad()
def load_hf_weights(policy: Policy, device: torch.device, seed: int = 0) -> None:
    """Move the policy from the meta device to `device`, and fill it with its source's weights.

    The names and shapes must match transformers' exactly, which proves before training that an
    export will load. Any adapters are initialised from `seed`.
    """
    original = dict(load_hf_model(policy.source).named_parameters())
    policy.to_empty(device=device)
    ours = _by_hf_name(policy)
    if adapters := initial_adapters(ours, seed):
        policy.base_fingerprint = fingerprint(original)
        original |= adapters
    _require_same_shapes(policy.source.name, ours, original)
    for name, weight in ours.items():
        value = original[name].detach()
        if isinstance(weight, DTensor):
            # Every rank has loaded the full weight, so each takes its shard without communication.
            value = distribute_tensor(
                value, weight.device_mesh, weight.placements, src_data_rank=None
            )
        weight.copy_(value)


def _by_hf_name(policy: Policy) -> dict[str, torch.Tensor]:
    model_type = policy.source.config.model_type
    return {hf_name(name, model_type): weight for name, weight in policy.state_dict().items()}


def _require_same_shapes(
    model: str, ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]
) -> None:
    def shape(weights: Mapping[str, torch.Tensor], name: str) -> object:
        return tuple(weights[name].shape) if name in weights else "absent"

    problems = [
        f"{name} is {shape(theirs, name)} in transformers and {shape(ours, name)} here"
        for name in sorted(ours.keys() | theirs.keys())
        if shape(ours, name) != shape(theirs, name)
    ]
    if problems:
        raise ModelError(f"model: {model} would not convert back for export:{listing(problems)}")
