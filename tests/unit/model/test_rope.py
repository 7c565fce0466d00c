"""Each spelling of RoPE settings, against transformers on the spelling that it reads in full."""

import asyncio
import math

import numpy as np
import pytest
import torch
from olmo_core.distributed.checkpoint import save_state_dict

import reference
import tiny
from open_rl import Episode, ModelSource, pack_sequences
from open_rl.errors import ModelError
from open_rl.model.export import export_checkpoint, save_description
from open_rl.model.policy import Policy
from open_rl.model.weights import load_hf_weights
from open_rl.samplers.base import Sampling
from open_rl.samplers.embedded.sampler import EmbeddedSampler

THETA = {"rope_theta": 1000.0}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
PLAIN = {"rope_type": "default", **THETA}
YARN = {"rope_type": "yarn", **STRETCH, **THETA}
OLD_YARN = {"type": "yarn", **STRETCH}
OLMO3 = {"full_attention": YARN, "sliding_attention": PLAIN}
UNSCALED_OLMO3 = {"full_attention": PLAIN, "sliding_attention": PLAIN}

# The kind of model, the keys in its config.json, and the `rope_parameters` that they mean.
SPELLINGS = {
    "olmo3, flat, as transformers 5.3 saves it": ("olmo3", {"rope_parameters": YARN}, OLMO3),
    "olmo3, flat, saved again": ("olmo3", {"rope_parameters": YARN | UNSCALED_OLMO3}, OLMO3),
    "olmo3, flat and unscaled": ("olmo3", {"rope_parameters": PLAIN}, UNSCALED_OLMO3),
    "olmo3, with a theta of its own": ("olmo3", THETA, UNSCALED_OLMO3),
    "olmo3, with `type`": ("olmo3", {"rope_scaling": OLD_YARN, **THETA}, OLMO3),
    "olmo3, in both sections": ("olmo3", {"rope_scaling": YARN, "rope_parameters": YARN}, OLMO3),
    "olmo3, by layer in the old section": ("olmo3", {"rope_scaling": OLMO3}, OLMO3),
    "scaling added later": ("qwen3", {"rope_parameters": PLAIN, "rope_scaling": OLD_YARN}, YARN),
    "by layer": ("llama", {"rope_parameters": {"full_attention": YARN}}, YARN),
    "no factor": ("olmo2", {"rope_parameters": YARN | {"factor": None}}, YARN),
    "another name for theta": ("llama", {"rotary_emb_base": 1000}, PLAIN),
    "attn_factor": (
        "qwen3",
        {"rope_scaling": YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4))}},
        YARN | {"attention_factor": 1.0},
    ),
}


def with_rope(folder, target, **keys):
    return tiny.edited_copy(folder, target, **{"rope_theta": None, "rope_scaling": None} | keys)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_trainer_sampler_and_export_keep_every_setting(spelling, tiny_model, tmp_path):
    kind, keys, meaning = SPELLINGS[spelling]
    model = reference.load(with_rope(tiny_model(kind), tmp_path / "right", rope_parameters=meaning))
    source = ModelSource.open(str(with_rope(tiny_model(kind), tmp_path / "given", **keys)))

    prompt = np.random.default_rng(0).integers(tiny.VOCAB, size=80)
    episode = asyncio.run(reference.sample(EmbeddedSampler(source), prompt, Sampling(8, ()), 0))
    assert reference.gap(model, episode) < 1e-4

    load_hf_weights(policy := Policy(source), torch.device("cpu"))
    logprobs, _ = policy(*pack_sequences([episode], 128))
    assert (
        reference.gap(model, Episode(prompt, episode.sequences[0].reply_ids, logprobs.detach()))
        < 1e-4
    )

    save_state_dict(tmp_path / "step1" / "model_and_optim", {"model": policy.state_dict()})
    (tmp_path / "step1" / ".metadata.json").write_text("{}")  # The trainer writes this file last.
    save_description(source, tmp_path / "description")
    export_checkpoint(tmp_path / "step1", tmp_path / "description", tmp_path / "hf", "float32")
    assert reference.gap(reference.load(tmp_path / "hf"), episode) < 1e-4


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_published_spelling_is_passed_on_as_it_is(kind, tiny_model, tmp_path):
    unused = {"rope_interleaved": False, "use_mrope": False}
    folder = tiny.edited_copy(tiny_model(kind), tmp_path / "model", **unused)
    assert ModelSource.open(str(folder)).corrected_config is None


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("llama", {"rope_theta": 5.0, "rope_parameters": PLAIN}, "rope_theta is 5.0, but rope_p"),
        ("llama", {"rope_scaling": YARN | {"type": "linear"}}, "'yarn', but rope_scaling.type"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "factor is not supported with the RoPE type"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "Missing required keys.*factor"),
        ("llama", {"rope_scaling": YARN | {"factor": "4"}}, "factor must be a number"),
        ("llama", {"rope_scaling": YARN | {"beta": 3}}, "beta is not supported"),
        ("llama", {"rope_scaling": YARN | {"mscale": 0.7}}, "mscale and mscale_all_dim"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling must be a mapping"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is not supported"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers is not supported"),
        ("llama", {"rotary_pct": 0.5}, "partial_rotary_factor is not supported"),
        ("olmo3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ("olmo3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("olmo3", {"rope_parameters": YARN | {"truncate": False}}, "truncate is not supported"),
        ("qwen2-windowed", {"rope_parameters": OLMO3}, "differ by type of layer"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(kind, keys, message, tiny_model, tmp_path):
    with pytest.raises(ModelError, match=f"config.json.*{message}"):
        ModelSource.open(str(with_rope(tiny_model(kind), tmp_path / "model", **keys)))
