"""Small random models of every supported architecture, and a task that they can learn."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import forks
from open_rl import Config, Episode
from open_rl.rollout.cache_budget import CacheBudget
from open_rl.rollout.episode_runner import EpisodeRunner
from open_rl.rollout.group_runner import GroupRunner
from open_rl.rollout.turns import EpisodeLimits
from paths import ROOT

BOS, EOS, END_OF_TURN = 0, 1, 2
VOCAB = 48
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_PARAMS = {"type": "object", "properties": {"q": {"type": "string", "description": "d"}}}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "d", "parameters": _PARAMS}}
]
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# In the form that published config.json files have.
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "llama-scaled": {"rope_scaling": _LLAMA3, "attention_bias": True, "mlp_bias": True},
    "smollm3": {"tie_word_embeddings": True, "no_rope_layers": [1, 0]},
    "qwen2": {"use_sliding_window": False, "sliding_window": 9},
    "qwen2-windowed": {"use_sliding_window": True, **_WINDOW},
    "qwen3": {"head_dim": 64, "tie_word_embeddings": True, "rope_scaling": _YARN},
    "olmo2": {"num_key_value_heads": 4},
    "olmo3": {"rope_scaling": {**_YARN, "attention_factor": 1.2}, "rope_theta": 5e5, **_WINDOW},
}


def save_tokenizer(folder):
    symbols = ["<bos>", "<eos>", "<end>", *"abcdefghijklmnopqrstuvwxyz0123456789 :\n?+-.#_"]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces = [s if len(s) > 1 else to_bytes.pre_tokenize_str(s)[0][0] for s in symbols]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        unk_token="<eos>",
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def bytewise_tokenizer(template):
    """A byte for a token, and a control token for each that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+>", template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )


def save_model(kind, folder):
    model_type = kind.split("-")[0]
    settings = {
        "model_type": model_type,
        "vocab_size": VOCAB,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rope_theta": 1000.0,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        "torch_dtype": "float32",
        **KINDS[kind],
    }
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    with torch.no_grad():  # Norms of 1 and biases of 0 would hide a mix-up among them.
        for name, parameter in model.named_parameters():
            parameter.normal_(*((1.0, 0.2) if "norm" in name else (0.0, 0.08)))
    model.save_pretrained(folder)
    settings["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(settings))
    # A second stop token, and sampling defaults that no sampler may pick up.
    generation = {"eos_token_id": [EOS, END_OF_TURN], "do_sample": True, "top_k": 3}
    generation |= {"top_p": 0.5, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    save_tokenizer(folder)
    return folder


def edited_copy(folder, target, file="config.json", **settings):
    """Copy a model with some keys of a JSON file changed. A key that is set to None is removed."""
    shutil.copytree(folder, target)
    edited = json.loads((target / file).read_text()) | settings
    kept = {key: value for key, value in edited.items() if not (value is None and key in settings)}
    (target / file).write_text(json.dumps(kept))
    return target


def save_teacher(start, folder):
    """A model that has been taught to follow anything with digits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(start)
    optimizer, digits = torch.optim.Adam(model.parameters(), 3e-3), slice(29, 39)
    for _ in range(15):
        logprobs = model(torch.randint(VOCAB, (4, 64))).logits.log_softmax(-1)
        optimizer.zero_grad()
        (-logprobs[..., digits].mean()).backward()
        optimizer.step()
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def config(model="unused", **sections):
    settings = {"model": str(model), "data": {"train": "unused.jsonl"}, "reward": "exact"}
    return Config.model_validate(settings | sections)


def group_runner(sampler, scorer, sampling, samples, *, tokens=10**6, requests=10**6, chat=None):
    """Of single turns."""
    chat = chat or SimpleNamespace(decode=str)
    model = SimpleNamespace(chat=chat, config=SimpleNamespace(vocab_size=VOCAB))
    budget, limits = CacheBudget(tokens, requests), EpisodeLimits(sampling.max_tokens, 999)
    return GroupRunner(
        sampler, budget, EpisodeRunner(model, None), scorer, sampling, limits, samples
    )


def episode(prompt, reply, logprobs, *, truncated=False, policy_versions=(0, 0), **fields):
    """An episode of one turn. Each of `fields` is an attribute of it, or of its `text`."""
    made = Episode(prompt, reply, logprobs)
    made.limit = "tokens" if truncated else None
    for turn in made.turns:
        turn.policy_versions = policy_versions
    for name, value in fields.items():
        setattr(made.text if hasattr(made.text, name) else made, name, value)
    return made


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def undocumented(names):
    """Those metrics, or fields of a saved rollout, that the manual does not list."""
    listed = re.findall(r"`([^`]+)`", (ROOT / "docs" / "metrics.md").read_text())
    listed += [f"eval/<set>/{name}" for name in listed if name.startswith(("episode/", "dataset/"))]
    patterns = [re.sub(r"<\w+>", "[^/]+", re.escape(name)) for name in listed]
    return [name for name in names if not any(re.fullmatch(p, name) for p in patterns)]


DIGITS_REWARD = """
def digits(completions, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / 8 for text in texts]
"""


def write_run(folder, model, **sections):
    """A config that rewards replies made of digits. Its prompts span more than a cache block."""
    rows = [{"question": f"please write down some digits for me {i}?"} for i in range(40)]
    (folder / "rewards.py").write_text(DIGITS_REWARD)
    settings = {
        "model": str(model),
        "run_dir": str(folder / "run"),
        "steps": 4,
        "data": {
            "train": write_jsonl(folder / "train.jsonl", rows[:30]),
            "eval": write_jsonl(folder / "test.jsonl", rows[30:]),
        },
        "reward": f"{folder / 'rewards.py'}:digits",
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_tokens": 8},
        "optim": {"lr": 2e-3},
        "eval": {"samples_per_prompt": 4},
    }
    for name, value in sections.items():
        merge = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings[name] = settings[name] | value if merge else value
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


OPEN_RL = [sys.executable, "-m", "open_rl"]


def open_rl(*args, status=0, launcher=None):
    if launcher:
        result = subprocess.run([*launcher, *map(str, args)], capture_output=True, text=True)
    else:
        result = forks.open_rl(*args)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun(ranks):
    module = [sys.executable, "-m", "torch.distributed.run"]
    return [*module, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
