"""Writes a tiny random model and a task that it learns in seconds, so nothing is downloaded."""

import json
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from open_rl.doctor import digits

_SYMBOLS = ["<eos>", " ", *string.digits, *string.ascii_letters]


def write_tiny_task(folder: Path) -> Path:
    """Write a model, data and a config that rewards replies of digits. Return the config's path."""
    _write_model(folder / "model")
    # Each prompt spans several blocks of vLLM's KV cache, so that its replies share cached blocks.
    prompts = [
        f"{name} asks you to write down a few digits and nothing else" for name in _SYMBOLS[12:]
    ]
    for split, texts in {"train": prompts[8:], "test": prompts[:8]}.items():
        rows = (json.dumps({"prompt": text}) + "\n" for text in texts)
        (folder / f"{split}.jsonl").write_text("".join(rows))
    config = {
        "model": str(folder / "model"),
        "run_dir": str(folder / "run"),
        "steps": 20,
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
        "reward": f"{digits.__file__}:digits",
        "rollout": {"samples_per_prompt": 8, "max_tokens": digits.REPLY_TOKENS, "max_staleness": 1},
        "optim": {"lr": 1e-3},
        "actor": {"max_requests": 64, "max_restarts": 0},
        "eval": {"samples_per_prompt": 8},
    }
    (file := folder / "config.yaml").write_text(json.dumps(config))
    return file


def _write_model(folder: Path) -> None:
    config = Qwen3Config(
        vocab_size=len(_SYMBOLS),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=256,
        eos_token_id=0,
        # Weights of this size make every layer matter to the logprobs, so that a fault shows.
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(_SYMBOLS)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
