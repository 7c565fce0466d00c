import asyncio

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import reference
import tiny
from open_rl import ModelSource
from open_rl.samplers.base import Sampling
from open_rl.samplers.embedded.sampler import EmbeddedSampler, choose_tokens
from open_rl.types import Score, Task

STOPS = (tiny.EOS, tiny.END_OF_TURN)
PROMPTS = [np.arange(3, 3 + length, dtype=np.int32) for length in (1, 6, 30)]


def sampler_for(folder):
    return EmbeddedSampler(ModelSource.open(str(folder)))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_token_agrees_with_transformers_as_groups_come_and_go(kind, tiny_model):
    sampler, sampling = sampler_for(tiny_model(kind)), Sampling(24, STOPS, temperature=0.7)

    async def group(prompt, delay):
        await asyncio.sleep(delay)
        return await asyncio.gather(
            *(reference.sample(sampler, prompt, sampling, i) for i in range(8))
        )

    async def staggered():
        return await asyncio.gather(*(group(prompt, 0.01 * i) for i, prompt in enumerate(PROMPTS)))

    episodes = [episode for episodes in asyncio.run(staggered()) for episode in episodes]
    model = reference.load(tiny_model(kind))
    assert max(reference.gap(model, episode, 0.7) for episode in episodes) < 1e-4
    assert len({len(episode.sequences[0].reply_ids) for episode in episodes}) > 2


def test_a_group_costs_one_prefill(tiny_model):
    sampler, seen = sampler_for(tiny_model()), []
    sampler._model.register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))

    async def group():
        await asyncio.gather(
            *(reference.sample(sampler, PROMPTS[2], Sampling(3, ()), i) for i in range(8))
        )

    asyncio.run(group())
    assert seen == [30, 8, 8]


@pytest.mark.parametrize("kind", ["llama", "olmo3"])
def test_a_later_turn_computes_only_its_new_tokens_until_the_weights_change(
    kind, tiny_model, tmp_path
):
    sampler = EmbeddedSampler(ModelSource.open(str(tiny_model(kind))), remembered_tokens=999)
    model, seen = reference.load(tiny_model(kind)), []
    sampler._model.register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))

    async def turns():
        context = PROMPTS[2]
        for turn in range(3):
            if turn == 2:
                for parameter in model.parameters():
                    parameter.data *= 1.1
                await reference.update(sampler, model, 1, tmp_path)
            pair = [reference.sample(sampler, context, Sampling(3, ()), seed) for seed in range(2)]
            _, episode = await asyncio.gather(*pair)
            assert reference.gap(model, episode) < 1e-4
            context = np.append(episode.sequences[0].token_ids, [5, 6, 7, 8])

    asyncio.run(turns())
    assert seen == [30, 2, 2, 5, 2, 2, 44, 2, 2]


def test_any_stop_token_finishes_a_reply_and_stays_in_it(tiny_model):
    source = ModelSource.open(str(tiny_model("olmo2")))

    class Unscored:
        async def score(self, task, episodes, max_tokens):
            return [Score() for _ in episodes]

    async def run_group():
        sampler, sampling = EmbeddedSampler(source), Sampling(6, source.stop_ids)
        group_runner = tiny.group_runner(
            sampler, Unscored(), sampling, 400, requests=1, chat=source.chat
        )
        return await (await group_runner.start(Task("", "", {}, PROMPTS[1]), [0]))

    episodes = asyncio.run(run_group()).episodes
    for episode in episodes:
        assert not set(episode.sequences[0].reply_ids[:-1]) & set(STOPS)
        assert episode.truncated == (episode.sequences[0].reply_ids[-1] not in STOPS)
        assert len(episode.sequences[0].reply_ids) == 6 or not episode.truncated
        assert "<eos>" not in episode.completion and "<end>" not in episode.completion
    finished = [episode for episode in episodes if not episode.truncated]
    assert {episode.sequences[0].reply_ids[-1] for episode in finished} == set(STOPS)
    assert any(len(episode.sequences[0].reply_ids) == 6 for episode in finished)


def test_an_update_reaches_every_parameter_and_replies_in_flight(tiny_model, tmp_path):
    sampler, model = sampler_for(tiny_model()), reference.load(tiny_model())

    async def update(version):
        await reference.update(sampler, model, version, tmp_path)

    async def scenario():
        in_flight = asyncio.create_task(reference.sample(sampler, PROMPTS[1], Sampling(200, ()), 0))
        await asyncio.sleep(0)
        await update(1)
        assert (await in_flight).policy_versions == (0, 1)
        for version, parameter in enumerate(model.parameters(), 2):
            stale = await reference.sample(sampler, PROMPTS[2], Sampling(8, ()), 0)
            parameter.data += 0.1 * torch.randn_like(parameter)
            await update(version)
            fresh = await reference.sample(sampler, PROMPTS[2], Sampling(8, ()), 0)
            assert reference.gap(model, fresh) < 1e-4 < reference.gap(model, stale)
            assert fresh.policy_versions == (version, version)

    asyncio.run(scenario())


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.8), (5, 0.8)])
def test_tokens_are_drawn_from_the_distribution_that_transformers_would_use(top_k, top_p):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in (
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k or 12),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(None, expected)
    draws = torch.arange(10_000, dtype=torch.float64) / 10_000
    sampling = Sampling(1, (), 0.7, top_p, top_k)
    tokens, logprobs = choose_tokens(logits.expand(len(draws), -1), sampling, draws)
    shares = tokens.bincount(minlength=12) / len(draws)
    torch.testing.assert_close(shares, expected.softmax(-1)[0], atol=2e-4, rtol=0)
    torch.testing.assert_close(logprobs, expected.log_softmax(-1)[0, tokens])
    assert choose_tokens(logits, Sampling(1, (), 0.0), draws[:1])[0] == logits.argmax()
