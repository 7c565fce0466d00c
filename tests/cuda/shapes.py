"""The shapes of real models, as folders with no weights, for `environment(weightless=True)`."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM

import null_gpu
import tiny
from open_rl import Config, ModelSource
from open_rl.run.spec import make_spec

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
_OLMO3_WINDOW = {
    "sliding_window": 4096,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8,
}


def _shape(model_type, sizes, *, tied, **others):
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        **dict(zip(_SIZES, sizes, strict=True)),
        "tie_word_embeddings": tied,
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "pad_token_id": None,
        "torch_dtype": "bfloat16",
        **others,
    }


# These were written from memory of each model's config.json.
SHAPES = {
    "smol135m": _shape("llama", (30, 576, 1536, 9, 3, 64, 49152, 8192), tied=True),
    "qwen3-0.6b": _shape("qwen3", (28, 1024, 3072, 16, 8, 128, 151936, 40960), tied=True),
    "olmo2-1b": _shape("olmo2", (16, 2048, 8192, 16, 16, 128, 100352, 4096), tied=False),
    "qwen3-1.7b": _shape("qwen3", (28, 2048, 6144, 16, 8, 128, 151936, 40960), tied=True),
    "qwen3-4b": _shape("qwen3", (36, 2560, 9728, 32, 8, 128, 151936, 32768), tied=True),
    "olmo3-7b": _shape(
        "olmo3", (32, 4096, 11008, 32, 32, 128, 100278, 65536), tied=False, **_OLMO3_WINDOW
    ),
    "qwen3-8b": _shape("qwen3", (36, 4096, 12288, 32, 8, 128, 151936, 40960), tied=False),
}


def folder(name):
    """Return a folder with the shape's config.json and the tiny tokenizer.

    Its path is the same in every test, because that path is in the key of vLLM's compile cache.
    """
    path, settings = null_gpu.CACHE / "shapes" / name, json.dumps(SHAPES[name])
    path.mkdir(parents=True, exist_ok=True)
    config = path / "config.json"
    with FileLock(path.with_name(f"{name}.lock")):
        if not config.exists() or config.read_text() != settings:
            tiny.save_tokenizer(path)
            config.write_text(settings)
    return path


def with_zero_weights(name):
    """Return the shape's folder, with weights in a sparse file that takes no room on the disk."""
    path = folder(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for key, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[key] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


def plan(name, prompt=200, longest=None, **sections):
    """Return the plan of a run on 99 prompts of `prompt` tokens and one of `longest`."""
    settings = {"model": str(folder(name)), "data": {"train": "unused.jsonl"}, "reward": "math"}
    config = Config.model_validate(settings | sections)
    lengths = [prompt] * 99 + [longest or prompt]
    tasks = [SimpleNamespace(prompt_ids=np.zeros(n), demonstration=None) for n in lengths]
    return make_spec(config, ModelSource.open(config.model), tasks)
