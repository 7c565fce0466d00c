"""Reads the RoPE settings of a config.json in any spelling, so that none is silently dropped.

A config may spread its settings over `rope_theta`, `rope_scaling` and `rope_parameters`, either
flat or by type of layer. transformers, and therefore vLLM, ignores parts of some of those
combinations.
"""

import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from open_rl.errors import ModelError

# transformers raises one of these for a config that it cannot read.
_CONFIG_ERRORS = (ValueError, KeyError, TypeError, AttributeError, StrictDataclassError)

_FULL = "full_attention"
_LAYER_TYPES = (_FULL, "sliding_attention")
# The supported types of scaling, with the keys that each reads. The other types change with the
# length of the input, so under them a token's logprob is not well defined.
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# These keys may appear at the top level of a config as well as inside one of `_SECTIONS`.
_SHARED_KEYS = ("rope_theta", "rope_type", "partial_rotary_factor", _ORIGINAL_LENGTH)
_SECTIONS = ("rope_parameters", "rope_scaling")
_SYNONYMS = {
    "type": "rope_type",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_fraction": "partial_rotary_factor",
}
# A key with its neutral value has no effect, so it cannot contradict another value of that key.
_NEUTRAL = {"rope_type": "default", "partial_rotary_factor": 1, "truncate": True}


def build_config(settings: dict[str, Any]) -> Any:
    """Return transformers' config object for the contents of a config.json.

    The settings are copied first, because transformers edits the dicts that it is given.
    """
    return AutoConfig.for_model(**deepcopy(settings))


def with_explicit_rope(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json from which transformers and vLLM read all RoPE settings in `settings`.

    The result is the `settings` object itself if they already read it in full. A setting that
    cannot be honoured raises `ModelError`, whose message calls the model `name`.
    """
    try:
        explicit = _explicit(settings)
        expected = _as_read(explicit)
    except _CONFIG_ERRORS as error:
        raise ModelError(f"model: in the config.json of {name}: {error}") from None
    with suppress(*_CONFIG_ERRORS):
        if _as_read(settings) == expected:
            return settings
    return explicit


def _explicit(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the config with all RoPE settings in `rope_parameters`, as transformers saves it."""
    stated = {key: value for key, value in settings.items() if _is_about_rope(key, settings)}
    rest = {key: value for key, value in settings.items() if key not in stated}
    defaults = build_config(rest)
    by_type = settings["model_type"] == "olmo3"
    used = _LAYER_TYPES if by_type else getattr(defaults, "layer_types", None) or [_FULL]
    ropes = {kind: _checked(_gather(stated, kind, by_type), defaults) for kind in set(used)}
    first, *others = ropes.values()
    if by_type and any("truncate" in rope for rope in ropes.values()):
        raise ValueError("truncate is not supported for OLMo 3, where transformers ignores it")
    if not by_type and any(rope != first for rope in others):
        raise ValueError("only OLMo 3 supports RoPE settings that differ by type of layer")
    return rest | {"rope_parameters": dict(sorted(ropes.items())) if by_type else first}


def _is_about_rope(key: str, settings: dict[str, Any]) -> bool:
    if key.startswith("no_rope_layer"):  # Only SmolLM3 reads these keys.
        return settings["model_type"] != "smollm3"
    if key == "ignore_keys_at_rope_validation":  # This is transformers' own bookkeeping.
        return False
    return key == _ORIGINAL_LENGTH or not {"rope", "mrope", "rotary"}.isdisjoint(key.split("_"))


def _as_read(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings that transformers reads, without its leftover alias `type`."""
    ropes = build_config(settings).rope_parameters
    for rope in (ropes, *ropes.values()):
        if isinstance(rope, dict):
            rope.pop("type", None)
    return ropes


def _gather(stated: dict[str, Any], layer_type: str, by_type: bool) -> dict[str, Any]:
    """Merge all RoPE settings that apply to one type of layer, and refuse contradictions.

    `by_type` says whether the architecture has separate settings for each type of layer.
    """
    entries = []  # Each entry is a path in the config, a key at that path, and its value.
    for key, value in stated.items():
        if _SYNONYMS.get(key, key) in _SHARED_KEYS:
            entries.append(("", key, value))
        elif value and key not in _SECTIONS:
            raise ValueError(f"{key} is not supported, and transformers would ignore it")
    for name in _SECTIONS:
        section = _mapping(name, stated.get(name))
        # OLMo 3 was trained with scaling only in its full-attention layers, but one theta in all.
        scaled = layer_type == _FULL or not by_type
        flat = [key for key in section if key not in _LAYER_TYPES]
        entries += [(f"{name}.", k, section[k]) for k in flat if scaled or k == "rope_theta"]
        own = _mapping(f"{name}.{layer_type}", section.get(layer_type))
        entries += [(f"{name}.{layer_type}.", key, value) for key, value in own.items()]
    rope: dict[str, Any] = {}
    places: dict[str, str] = {}
    for place, spelling, value in entries:
        key = _SYNONYMS.get(spelling, spelling)
        if value is None or value == _NEUTRAL.get(key):
            continue
        if rope.setdefault(key, value) != value:
            raise ValueError(
                f"{places[key]} is {rope[key]!r}, but {place}{spelling} is {value!r}; "
                "remove the one that the model was not trained with"
            )
        places[key] = place + spelling
    return rope


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"{name} must be a mapping, and not {value!r}")
    return value or {}


def _checked(rope: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """Return complete settings for one type of layer, and refuse any key that would be ignored.

    Values for which transformers and vLLM have different defaults are written out. `defaults` is
    the model's config without its RoPE settings.
    """
    kind = rope.pop("rope_type", "default")
    if kind not in _SCALING_KEYS:
        raise ValueError(f"{kind} RoPE scaling is not supported")
    for key, value in rope.items():
        if not isinstance(value, int | float):
            raise ValueError(f"{key} must be a number, and not {value!r}")
    if kind == "yarn":
        longest = defaults.max_position_embeddings
        if "factor" not in rope and rope.get(_ORIGINAL_LENGTH):
            rope["factor"] = longest / rope[_ORIGINAL_LENGTH]
        # `attn_factor`, the key in YaRN's own code, multiplies the default attention factor.
        if {"attn_factor", "factor"} <= rope.keys() and "attention_factor" not in rope:
            usual = 1 + 0.1 * math.log(max(1, rope["factor"]))
            rope["attention_factor"] = usual * rope.pop("attn_factor")
        pair = (rope.get("mscale", 1), rope.get("mscale_all_dim", 0))
        if pair != (1, 0) and not (rope.get("mscale") and rope.get("mscale_all_dim")):
            raise ValueError("mscale and mscale_all_dim are read only together")
    if unused := sorted(rope.keys() - {"rope_theta", _ORIGINAL_LENGTH, *_SCALING_KEYS[kind]}):
        raise ValueError(f"{unused[0]} is not supported with the RoPE type {kind!r}")
    return {"rope_type": kind, "rope_theta": defaults.default_theta} | rope
