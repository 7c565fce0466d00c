import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask

import reference
import tiny
from open_rl import Episode, ModelSource, pack_sequences
from open_rl.errors import ModelError
from open_rl.model.attention import FlexKernel
from open_rl.model.head import TargetHead
from open_rl.model.policy import Policy
from open_rl.model.weights import load_hf_weights
from open_rl.packing import packs as packing
from open_rl.run.sizing.memory import parameter_count
from tiny import edited_copy


def load_policy(folder):
    policy = Policy(ModelSource.open(str(folder)))
    load_hf_weights(policy, torch.device("cpu"))
    return policy


def by_episode(policy, packs, count, temperature=1.0):
    """Each episode's logprobs and entropies."""
    results = [torch.stack(policy(pack, temperature)) for pack in packs]
    owners = np.concatenate([pack.response_masks[pack.targets] for pack in packs])
    return [torch.cat(results, dim=1)[:, owners == i + 1] for i in range(count)]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_packed_and_shared_matches_transformers_one_sample_at_a_time(kind, tiny_model):
    model, policy = reference.load(tiny_model(kind)), load_policy(tiny_model(kind))
    episodes, weights = reference.random_episodes(model, seed=1, groups=4, samples=5)
    packs = pack_sequences(episodes, 384, pad=True)
    assert len(packs) > 1 and len(packs[0].targets) > 128
    ours = by_episode(policy, packs, len(episodes), temperature=0.7)
    for episode, weight, (logprobs, entropy) in zip(episodes, weights, ours, strict=True):
        trained = reference.trained_tokens(episode.sequences[0])
        expected = reference.logprobs(model, episode.sequences[0], 0.7)[trained]
        torch.testing.assert_close(logprobs.double(), expected, atol=1e-4, rtol=0)
        rows = reference.distributions(model, episode.sequences[0], 0.7)[trained]
        torch.testing.assert_close(
            entropy.double(), -(rows.exp() * rows).sum(-1), atol=1e-4, rtol=0
        )
        (weight * expected.sum()).backward()
    sum(weight * result[0].sum() for weight, result in zip(weights, ours, strict=True)).backward()
    reference.assert_same_gradients(reference.gradients_of(policy), model)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_weights_convert_back_exactly(kind, tiny_model):
    policy, saved = load_policy(tiny_model(kind)), load_file(tiny_model(kind) / "model.safetensors")
    torch.testing.assert_close(reference.weights_of(policy, torch.float32), saved, atol=0, rtol=0)
    assert parameter_count(policy.source) == sum(w.numel() for w in saved.values() if w.dim() == 2)


@torch.no_grad()
def test_changing_one_episode_leaves_all_others_unchanged(tiny_model):
    policy = load_policy(tiny_model("olmo3"))
    episodes, _ = reference.random_episodes(reference.load(tiny_model("olmo3")), seed=2)
    before = by_episode(policy, pack_sequences(episodes, 1024), len(episodes))
    episodes[4].sequences[0].reply_ids[:] = tiny.EOS
    after = by_episode(policy, pack_sequences(episodes, 1024), len(episodes))
    same = [torch.allclose(a, b, atol=1e-5) for a, b in zip(before, after, strict=True)]
    assert same == [i != 4 for i in range(len(episodes))]


def long_episodes(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(tiny.VOCAB, size=rng.integers(1, 400)) for _ in range(3)]
    replies = [(p, rng.integers(tiny.VOCAB, size=rng.integers(1, 400))) for p in prompts * 3]
    return [Episode(prompt, reply, np.zeros(len(reply))) for prompt, reply in replies]


@pytest.mark.parametrize("window", [None, 9, 300])
@pytest.mark.parametrize("seed", range(3))
def test_flex_tiles_agree_with_evaluating_the_mask(seed, window):
    def tiles(counts, indices):
        return {(i, int(j)) for i, n in enumerate(counts[0, 0]) for j in indices[0, 0, i, :n]}

    for pack in pack_sequences(long_episodes(seed), 1536, pad=True):
        length = len(pack.input_ids)
        ours = FlexKernel(pack, window, torch.device("cpu")).mask(length)
        theirs = create_block_mask(ours.mask_mod, None, None, length, length, device="cpu")
        (our_some, our_full), (some, full) = (
            (tiles(m.kv_num_blocks, m.kv_indices), tiles(m.full_kv_num_blocks, m.full_kv_indices))
            for m in (ours, theirs)
        )
        assert our_full == full and not our_some & our_full
        assert our_some == some if window is None else our_some >= some
        by_key = tiles(ours.q_num_blocks, ours.q_indices)
        full_by_key = tiles(ours.full_q_num_blocks, ours.full_q_indices)
        assert ({t[::-1] for t in by_key}, {t[::-1] for t in full_by_key}) == (our_some, our_full)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_blocks_match_sdpa_and_compile_once(tiny_model, monkeypatch):
    """On a CPU, FlexAttention has no backward pass, and compiles for one length only."""
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)
    monkeypatch.setattr(packing, "padded", lambda tokens, pack_length: pack_length)
    monkeypatch.setattr(TargetHead, "fuse_kernels", lambda _: None)
    plain, compiled = load_policy(tiny_model("olmo3")), load_policy(tiny_model("olmo3"))
    torch.compiler.reset()  # What earlier tests compiled need not be on disk.
    compiled.apply_compile()
    first, *rest = pack_sequences(long_episodes(0), 896, pad=True)
    compiled(first, 0.7)
    with torch.compiler.set_stance("fail_on_recompile"):
        for pack in (first, *rest):
            torch.testing.assert_close(compiled(pack, 0.7), plain(pack, 0.7), atol=1e-4, rtol=0)
    torch.compiler.reset()  # What is left is on disk, as for a second start.
    counters.clear()
    compiled(first, 0.7)
    assert counters["inductor"]["fxgraph_cache_hit"] > 0
    assert counters["inductor"]["fxgraph_cache_miss"] == 0


def test_every_declared_stop_token_is_known(tiny_model):
    assert ModelSource.open(str(tiny_model())).stop_ids == (tiny.EOS, tiny.END_OF_TURN)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]},
            "is a Gemma2ForCausalLM",
        ),
        ({"model_type": "qwen3_moe", "architectures": None}, "model_type qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
    ],
)
def test_other_models_are_refused_by_name(settings, message, tiny_model, tmp_path):
    with pytest.raises(ModelError, match=message):
        ModelSource.open(str(edited_copy(tiny_model(), tmp_path / "model", **settings)))


def test_a_missing_weight_is_not_filled_at_random(tiny_model, tmp_path):
    folder = edited_copy(tiny_model(), tmp_path / "model", num_hidden_layers=3)
    with pytest.raises(ModelError, match=r"model.layers.2.input_layernorm.weight is missing"):
        load_policy(folder)


def test_a_model_that_would_not_convert_back_is_refused(tiny_model, tmp_path):
    """Its config says tied, but its head is not its embeddings."""
    folder = edited_copy(tiny_model("olmo2"), tmp_path / "model", tie_word_embeddings=True)
    with pytest.raises(ModelError, match=r"would not convert back(.|\n)*lm_head.weight"):
        load_policy(folder)


def test_a_tied_head_that_is_stored_twice_loads(tiny_model, tmp_path):
    file = edited_copy(tiny_model("qwen3"), tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file)
    assert reference.weights_of(load_policy(file.parent), torch.float32).keys() == weights.keys()
