"""Long sequences on a CPU: the same numbers as transformers, in memory that grows linearly."""

import asyncio

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import reference
import tiny
from open_rl import Episode, ModelSource, pack_sequences
from open_rl.model import attention, head
from open_rl.samplers.base import Sampling
from open_rl.samplers.embedded import grouped_attention
from open_rl.samplers.embedded.sampler import EmbeddedSampler
from open_rl.training.sizing import TrainerSizing
from trainers import build


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """A few hundred tokens now take the paths of many thousands."""
    monkeypatch.setattr(attention, "_CPU_KEPT_KEYS", 200)
    monkeypatch.setattr(head, "_CPU_ROWS", 100)
    monkeypatch.setattr(grouped_attention, "_MASKED_QUERIES", 32)


def group(prompt_length, reply_lengths):
    rng = np.random.default_rng(0)
    prompt = rng.integers(tiny.VOCAB, size=prompt_length)
    return [Episode(prompt, rng.integers(tiny.VOCAB, size=n), np.zeros(n)) for n in reply_lengths]


@pytest.mark.parametrize(("kind", "recomputed_layers"), [("llama", 0), ("olmo3", 1)])
def test_recomputed_tiles_give_transformers_gradients(kind, recomputed_layers, tiny_model):
    model, episodes = reference.load(tiny_model(kind)), group(150, [200, 3, 90])
    policy = build(tiny_model(kind), TrainerSizing(recomputed_layers=recomputed_layers)).model
    (pack,) = pack_sequences(episodes, 512)
    logprobs, _ = policy(pack)
    for number, episode in enumerate(episodes, 1):
        ours = logprobs[pack.response_masks[pack.targets] == number]
        expected = reference.logprobs(model, *episode.sequences)
        torch.testing.assert_close(ours.double(), expected, atol=1e-4, rtol=0)
        expected.sum().backward()
    logprobs.sum().backward()
    reference.assert_same_gradients(reference.gradients_of(policy), model)


def test_recomputed_tiles_agree_with_kept_ones_in_bfloat16(tiny_model, monkeypatch):
    module = build(tiny_model("olmo3"), TrainerSizing(precision="bfloat16"))
    (pack,), gradients = pack_sequences(group(150, [200, 90]), 512), []
    for room in (0, 10**6):
        monkeypatch.setattr(attention, "_CPU_KEPT_KEYS", room)
        module.zero_grads()
        module.model(pack)[0].sum().backward()
        gradients.append(module.model.embeddings.weight.grad.clone())
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


@pytest.mark.parametrize(("prompt", "reply"), [(500, 6), (6, 250)])
def test_what_the_backward_pass_keeps_grows_linearly(prompt, reply, tiny_model):
    policy = build(tiny_model("olmo3")).model

    def kept_bytes(scale):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        (pack,) = pack_sequences(group(prompt * scale, [reply * scale] * 2), 2048)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(pack)
        return sum(sizes.values())

    one, two, three = map(kept_bytes, (1, 2, 3))
    assert three - two <= 1.01 * (two - one)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("window", [None, 9, 600])
@pytest.mark.parametrize("known", [0, 5])
def test_a_prefill_makes_no_square_tensor(window, known):
    length, past = 1000, torch.zeros(1, 2, 1, known, 8) if known else None
    cache = grouped_attention.GroupCache(known + length, 1, 1, past)
    with LargestTensor() as largest:
        cache.attend(0, torch.zeros(2, length, 8), torch.zeros(2, 1, length, 8), window)
    assert largest.elements < 40 * length


@pytest.mark.parametrize("kind", ["llama", "olmo3"])
def test_a_prefill_in_parts_agrees_with_transformers(kind, tiny_model):
    sampler = EmbeddedSampler(ModelSource.open(str(tiny_model(kind))), remembered_tokens=999)
    model, prompt = reference.load(tiny_model(kind)), group(170, [1])[0].prompt_ids
    for length in (70, 170):  # The second begins with the tokens that the first has left.
        episode = asyncio.run(reference.sample(sampler, prompt[:length], Sampling(4, ()), 0))
        assert reference.gap(model, episode) < 1e-4
