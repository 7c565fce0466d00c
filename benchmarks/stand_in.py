"""Builds a model of Qwen3's shape, with random weights and geometric reply lengths."""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

# Layers, attention heads, hidden size and MLP size.
SHAPES = {"0.6B": (28, 16, 1024, 3072), "1.7B": (28, 16, 2048, 6144), "4B": (36, 32, 2560, 9728)}
_CONTROL = ("<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>")
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def stand_in_config(shape: str, miniature: bool = False) -> Qwen3Config:
    """In a miniature, attention, the MLP and the head keep their shares of the weights."""
    layers, heads, hidden, mlp = SHAPES[shape]
    narrower, shallower, fewer_heads = (8, 14, 4) if miniature else (1, 1, 1)
    return Qwen3Config(
        vocab_size=151_936 // (narrower * shallower),
        num_hidden_layers=round(layers / shallower),
        hidden_size=hidden // narrower,
        intermediate_size=mlp // narrower,
        num_attention_heads=heads // fewer_heads,
        num_key_value_heads=8 // fewer_heads,
        head_dim=128 * fewer_heads // narrower,
        max_position_embeddings=40_960,
        tie_word_embeddings=True,
        eos_token_id=0,
        pad_token_id=1,
        architectures=[Qwen3ForCausalLM.__name__],
        dtype="bfloat16",
    )


def build_stand_in(folder: Path, shape: str, mean_reply: float, miniature: bool = False) -> Path:
    """At temperature 1, each token ends the turn with a chance of 1 in `mean_reply`."""
    config = stand_in_config(shape, miniature)
    config.save_pretrained(folder)
    save_file(_weights(config, mean_reply), folder / "model.safetensors", {"format": "pt"})
    words = [*_CONTROL, *(f"w{token}" for token in range(len(_CONTROL), config.vocab_size))]
    backend = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[-1]))
    backend.pre_tokenizer = WhitespaceSplit()
    backend.add_special_tokens(list(_CONTROL))
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=words[0], pad_token=words[1], chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder


def _weights(config: Qwen3Config, mean_reply: float) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        parameters = Qwen3ForCausalLM(config).named_parameters()
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, parameter in parameters:
        # Layers write little to the residual stream, so the embedding still rules it at the end.
        std = 1e-4 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.02
        mean, std = (1.0, 0.0) if parameter.dim() == 1 else (0.0, std)
        weights[name] = torch.normal(mean, std, parameter.shape, generator=generator).bfloat16()
    # One channel holds nearly all of each embedding's norm, so the last norm makes it a constant
    # whatever the context. Through the tied head it is then a bias: 1, and more for the end token.
    level, odds = 64.0, (config.vocab_size - 1) / (mean_reply - 1)
    channel = weights["model.embed_tokens.weight"][:, 0]
    channel.fill_(level)
    channel[config.eos_token_id] = level * (1 + math.log(odds))
    weights["model.norm.weight"][0] = 1 / (level * math.sqrt(config.hidden_size))
    return weights
