"""The independent answer: transformers in float64, one sample at a time, one token at a time."""

import asyncio
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import fake_actors
import tiny
from open_rl import Episode
from open_rl.model.weights import hf_buckets, hf_name
from open_rl.samplers.transfer import base as transfer
from open_rl.samplers.transfer.ipc import by_cuda_ipc


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    )


def distributions(model, sequence, temperature=1.0):
    """The log-distribution from which each reply token was drawn."""
    ids = torch.tensor([[*sequence.prompt_ids, *sequence.reply_ids]], dtype=torch.int64)
    logits = model(ids).logits[0, len(sequence.prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, sequence, temperature=1.0):
    rows = distributions(model, sequence, temperature)
    return rows[range(len(rows)), sequence.reply_ids.tolist()]


def trained_tokens(sequence):
    mask = sequence.tool_mask
    return [t for t in range(len(sequence.reply_ids)) if mask is None or mask[t]]


async def sample(sampler, prompt, *args):
    """One turn from a sampler, as an episode."""
    episode = Episode(prompt)
    episode.add_turn(prompt, await sampler.generate(prompt, *args))
    return episode


def random_episodes(model, seed, *, groups=3, samples=3, noise=0.5, temperature=1.0):
    """Groups with a common opening, tool masks on some replies, and off-policy logprobs."""
    rng, episodes = np.random.default_rng(seed), []
    opening = rng.integers(tiny.VOCAB, size=5)
    for _ in range(groups):
        prompt = np.append(opening, rng.integers(tiny.VOCAB, size=rng.integers(1, 30)))
        for _ in range(samples):
            length = rng.integers(1, 40)
            mask = rng.integers(2, size=length) if rng.random() < 0.4 else None
            episode = Episode(prompt, rng.integers(tiny.VOCAB, size=length), [0] * length, mask)
            exact = logprobs(model, episode.sequences[0], temperature).detach().numpy()
            episode.sequences[0].logprobs[:] = exact + noise * rng.normal(size=length)
            episodes.append(episode)
    return episodes, rng.normal(size=len(episodes)).tolist()


def add_forks(episodes):
    for episode in episodes[::2]:
        for cut in (3, len(episode.sequences[0].token_ids) - 1):
            reply = [4, 5, 6][: cut % 3 + 1]
            episode.sequences += (
                Episode([*episode.sequences[0].token_ids[:cut], 9, 9], reply, [-4] * len(reply))
            ).sequences


def gradients_of(policy):
    """Under their Hugging Face names, gathered from all ranks."""
    gradients = {}
    for name, parameter in policy.named_parameters():
        if not parameter.requires_grad:
            continue
        name = hf_name(
            name.replace("._checkpoint_wrapped_module", ""), policy.source.config.model_type
        )
        whole = (
            parameter.grad.full_tensor()
            if hasattr(parameter.grad, "full_tensor")
            else parameter.grad
        )
        gradients[name] = whole.cpu()
    return gradients


def trained_parameters(model):
    """Of a model in transformers, or of peft's adapters on one."""
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def with_adapters(model, lora, adapters):
    import peft

    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
    model = peft.get_peft_model(model, config)
    assert trained_parameters(model).keys() == adapters.keys()
    for name, parameter in trained_parameters(model).items():
        parameter.data.copy_(adapters[name])
    return model


def assert_same_gradients(gradients, model, tolerance=1e-4):
    expected = {name: p.grad for name, p in trained_parameters(model).items()}
    assert gradients.keys() == expected.keys()
    scale = max(gradient.norm() for gradient in expected.values())
    assert scale > 0
    for name, gradient in expected.items():
        error = (gradients[name] - gradient).norm()
        assert error <= tolerance * max(gradient.norm(), 1e-2 * scale), name


def gaps(model, episodes, temperature=1.0):
    """Our logprob less the sampler's, for each trained token."""
    return np.concatenate(
        [
            (logprobs(model, s, temperature).detach().numpy() - s.logprobs)[trained_tokens(s)]
            for episode in episodes
            for s in episode.sequences
        ]
    )


def gap(model, episode, temperature=1.0):
    return np.abs(gaps(model, [episode], temperature)).max()


def worst_gap(folder, records, temperature=0.7):
    """The same, for saved rollouts and the model in `folder`."""
    prompts = {record["group"]: record["prompt_ids"] for record in records if not record["sample"]}
    episodes = [Episode(prompts[r["group"]], r["reply_ids"], r["logprobs"]) for r in records]
    model = load(folder)
    return max(gap(model, episode, temperature) for episode in episodes)


def weights_of(policy, dtype):
    """As they go to a sampler, here a layer at a time."""
    return {name: w for bucket in hf_buckets(policy, dtype, 1) for name, w in bucket.items()}


async def update(sampler, model, version, folder, device="cpu"):
    """Gives a sampler in this process the model's weights, as the trainer would."""
    weights = [(n, p.detach().float().to(device)) for n, p in model.named_parameters()]
    buckets = [dict(weights[:1]), dict(weights[1:])]
    send = by_cuda_ipc if device == "cuda" else partial(transfer.by_file, folder=folder)
    await asyncio.to_thread(send, fake_actors.remote(sampler), buckets, version)
