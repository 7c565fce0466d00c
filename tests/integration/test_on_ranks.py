"""FSDP2 and HSDP give the gradients and metrics of one loop, whatever the objective."""

import pickle

import numpy as np
import pytest
import torch

import papers
import reference
import tiny
from objectives import OBJECTIVES, sections
from open_rl import pack_sequences, rank_batches
from open_rl.packing.batches import deal_packs
from open_rl.packing.packs import empty_pack
from open_rl.training.sizing import TrainerSizing
from paths import SUPPORT
from trainers import SIZING, build, run

# The model, the objective, how many packs have tokens (None to spread them), the sizing, and LoRA.
BFLOAT16 = TrainerSizing(precision="bfloat16")
COMPILED = TrainerSizing("cpu", "bfloat16", True, 1)
ON_RANKS = {
    2: [
        *(("llama", name, None, SIZING, False) for name in OBJECTIVES),
        ("llama", "dapo", 1, SIZING, False),
        ("qwen3", "uncapped-k3", 3, SIZING, True),
    ],
    4: [
        ("llama", "dapo", 1, SIZING, False),
        ("olmo3", "gspo-to-sampler", 5, TrainerSizing(recomputed_layers=2), False),
        ("llama", "dual-clip-k1", 5, TrainerSizing(shard_degree=2, offload_optimizer=True), False),
        ("olmo2", "sequence-mask", 9, TrainerSizing(recomputed_layers=1, shard_degree=2), False),
        ("qwen3", "distill", 1, TrainerSizing(shard_degree=1), False),
        ("olmo3", "uncapped-k3", 5, TrainerSizing(recomputed_layers=1, shard_degree=2), True),
        ("qwen2", "uncapped-k3", 5, BFLOAT16, False),
        ("qwen3", "narrow-cispo-k2", 1, BFLOAT16, True),
        ("olmo3", "dapo", 2, COMPILED, False),
        ("llama", "narrow-cispo-k2", 2, COMPILED, True),
    ],
}


def on_ranks(cases, ranks, tmp_path):
    exchange = tmp_path / "exchange.pickle"
    exchange.write_bytes(pickle.dumps(cases))
    tiny.open_rl(SUPPORT / "on_ranks.py", exchange, launcher=tiny.torchrun(ranks))
    return pickle.loads(exchange.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ON_RANKS)
def test_several_ranks_give_the_gradients_and_metrics_of_one_loop(ranks, tiny_model, tmp_path):
    cases, teacher = [], reference.load(tiny_model("qwen3"))
    for kind, name, count, sizing, lora in ON_RANKS[ranks]:
        model = reference.load(tiny_model(kind))
        shape = {"noise": 0.5 * (sizing.precision == "float32"), "temperature": 0.8}
        groups = {9: 9, None: 2}.get(count, 5)
        episodes, advantages = reference.random_episodes(model, 3, groups=groups, **shape)
        if sizing.precision == "float32" and count != 1:
            reference.add_forks(episodes)
        batches = rank_batches(episodes, advantages, 80, ranks=ranks)
        if count:
            lengths = range(128, 1024, 128) if sizing.compile else range(80, 1024)
            options = (pack_sequences(episodes, n, pad=sizing.compile) for n in lengths)
            packs = next(packs for packs in options if len(packs) == count)
            filler = empty_pack(len(packs[0].input_ids) if sizing.compile else 1)
            batches = deal_packs([packs], advantages, ranks, filler)
        assert batches[0]["minibatches"][0].splits_episodes or count in (1, 2, 3, 5)
        settings = sections(name, tiny_model, minibatches=1) | {
            "lora": {"rank": 3} if lora else None
        }
        config = tiny.config(tiny_model(kind), **settings)
        cases.append(((config, sizing, batches), (settings, episodes, advantages)))
    # Several updates, in which the first minibatch has too few packs for the ranks.
    stepped = sections("gspo", tiny_model) | {"optim": {"name": "sgd"}}
    batches = rank_batches(episodes[:9], advantages[:9], 80, ranks=ranks, minibatches=4)
    given = [*(case for case, _ in cases), (tiny.config(config.model, **stepped), SIZING, batches)]
    *results, last = on_ranks(given, ranks, tmp_path)

    run(alone := build(config.model, **stepped), episodes[:9], advantages[:9])
    assert last["after"] == pytest.approx(alone.apply_gradients(1e-3), rel=1e-3, abs=1e-5)
    np.testing.assert_allclose(last["gaps"], alone.token_gaps().in_order(), atol=1e-4)
    for (given, (settings, episodes, advantages)), result in zip(cases, results, strict=True):
        (config, sizing, _), metrics = given, result["metrics"]
        exact, model = sizing.precision == "float32", reference.load(config.model)
        start = reference.load(config.model)
        if config.lora:
            model = reference.with_adapters(model, config.lora, result["adapters"])
        papers.loss(model, episodes, advantages, config, start=start, teacher=teacher).backward()
        reference.assert_same_gradients(result["gradients"], model, 1e-4 if exact else 0.1)
        gradients = [p.grad for p in reference.trained_parameters(model).values()]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        assert result["after"]["optim/grad_norm"] == pytest.approx(
            norm, rel=1e-4 if exact else 0.05
        )
        if (
            exact and not config.lora
        ):  # Ranks hold unequal numbers of tokens, so means would differ.
            alone = run(build(config.model, **settings), episodes, advantages)
            assert metrics == pytest.approx(alone, rel=1e-4, abs=1e-5)
        if exact:
            gaps = reference.gaps(model, episodes, 0.8)
            np.testing.assert_allclose(result["gaps"], gaps, atol=1e-4)
            assert metrics["parity/logprob_gap_mean"] == pytest.approx(abs(gaps).mean(), abs=1e-4)
            assert metrics["parity/logprob_gap_max"] == pytest.approx(abs(gaps).max(), abs=1e-4)
        if config.lora:
            merged = dict(model.merge_and_unload().named_parameters())
            torch.testing.assert_close(
                result["sent"], merged, atol=1e-6 if exact else 1e-2, rtol=0, check_dtype=False
            )
