import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import reference
import tiny
from open_rl import Episode, GRPOTrainModule, ModelSource, pack_sequences, rank_batches
from open_rl.batch import deal_packs
from open_rl.config import OptimConfig
from open_rl.packing import empty_pack
from open_rl.sizing.memory import TrainerSizing
from open_rl.train.optimizer import learning_rate

OBJECTIVES = {
    "dapo": {"name": "dapo"},
    "grpo": {"name": "grpo"},
    "dapo-kl-uncapped": {"name": "dapo", "kl_coef": 0.3, "max_importance_weight": None},
    "grpo-kl": {"name": "grpo", "kl_coef": 0.3},
}
SIZING = TrainerSizing()


def build(folder, sizing=SIZING, **sections):
    config = tiny.config(folder, **sections)
    return GRPOTrainModule(config, ModelSource.open(str(folder)), sizing)


def run(module, episodes, advantages, pack_length=512):
    (batch,) = rank_batches(episodes, advantages, pack_length, pad=module.sizing.compile)
    module.zero_grads()
    return module.accumulate_gradients(batch)


def copy_weights(module, model):
    weights = reference.weights_of(module.policy, torch.float64)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])


@pytest.fixture
def setting(tiny_model):
    model = reference.load(tiny_model())
    return tiny_model(), model, *reference.random_episodes(model, seed=0)


@pytest.mark.parametrize("pack_length", [130, 1024])
def test_the_forks_of_an_episode_are_one_sample(pack_length, setting):
    folder, model, episodes, advantages = setting
    for episode in episodes[::2]:
        for cut in (3, len(episode.token_ids) - 1):
            fork = Episode(
                [*episode.token_ids[:cut], 9, 9], [4, 5, 6][: cut % 3 + 1], [-4] * (cut % 3 + 1)
            )
            episode.forks.append(fork)
    module = build(folder, objective="grpo")
    run(module, episodes, advantages, pack_length)
    reference.loss(model, episodes, advantages, module.config.objective).backward()
    reference.assert_same_gradients(reference.gradients_of(module.policy), model)


@pytest.mark.parametrize(("pack_length", "recompute"), [(80, 0), (200, 2), (1024, 1)], ids=str)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_gradients_equal_a_float64_loop(objective, pack_length, recompute, tiny_model):
    folder = tiny_model("olmo3")
    module = build(
        folder,
        TrainerSizing(recomputed_layers=recompute),
        objective=OBJECTIVES[objective],
        rollout={"temperature": 0.8},
    )
    model, start = reference.load(folder), reference.load(folder)
    # One update first, so that the policy has left the KL reference.
    run(module, *reference.random_episodes(model, seed=9))
    module.apply_gradients(lr=1e-3)
    copy_weights(module, model)
    episodes, advantages = reference.random_episodes(model, seed=pack_length, temperature=0.8)
    metrics = run(module, episodes, advantages, pack_length)
    loss = reference.loss(model, episodes, advantages, module.config.objective, 0.8, start)
    loss.backward()
    reference.assert_same_gradients(reference.gradients_of(module.policy), model)
    assert metrics["loss/total"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["tokens/trained"] == sum(len(reference.trained_tokens(e)) for e in episodes)
    assert metrics["loss/clip_fraction"] > 0.1
    assert (metrics["loss/capped_fraction"] > 0) == ("uncapped" not in objective)
    assert metrics.get("loss/kl", 1) > 1e-3


def test_the_presets_are_the_published_ones():
    dapo, grpo = (tiny.config(objective=name).objective for name in ("dapo", "grpo"))
    assert (dapo.clip_low, dapo.clip_high, dapo.normaliser) == (0.2, 0.28, "token")
    assert (grpo.clip_low, grpo.clip_high, grpo.normaliser) == (0.2, 0.2, "sample")


def assert_mixed_precision_is_close(folder, sizing):
    module, model = build(folder, sizing, objective={"kl_coef": 0.1}), reference.load(folder)
    episodes, advantages = reference.random_episodes(model, seed=0, noise=0)
    metrics = run(module, episodes, advantages)
    reference.loss(model, episodes, advantages, module.config.objective, start=model).backward()
    reference.assert_same_gradients(reference.gradients_of(module.policy), model, tolerance=0.1)
    assert 1e-4 < metrics["parity/logprob_gap_mean"] < 0.05
    assert {parameter.dtype for parameter in module.policy.parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_bfloat16_compute_keeps_float32_weights(kind, tiny_model):
    assert_mixed_precision_is_close(tiny_model(kind), TrainerSizing(precision="bfloat16"))


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [0, 1, 2])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_compiled_flex_gradients_on_a_gpu(kind, recompute, tiny_model):
    torch.compiler.reset()
    sizing = TrainerSizing("cuda", "bfloat16", True, recompute)
    assert_mixed_precision_is_close(tiny_model(kind), sizing)


def test_a_masked_logprob_changes_nothing_even_as_nan(setting):
    folder, _, episodes, advantages = setting
    module = build(folder, objective={"kl_coef": 0.1})
    before = run(module, episodes, advantages), reference.gradients_of(module.policy)
    masked = [episode for episode in episodes if episode.tool_mask is not None]
    assert masked
    for episode in masked:
        episode.logprobs[episode.tool_mask == 0] = np.nan
    assert run(module, episodes, advantages) == before[0]
    torch.testing.assert_close(reference.gradients_of(module.policy), before[1], atol=0, rtol=0)


@pytest.mark.parametrize("log_ratio", [200, -200])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_huge_log_ratio_gives_finite_gradients(objective, log_ratio, setting):
    folder, _, episodes, advantages = setting
    for episode in episodes:
        episode.logprobs -= log_ratio
    module = build(folder, objective=OBJECTIVES[objective])
    assert math.isfinite(run(module, episodes, advantages)["loss/total"])
    assert math.isfinite(module.apply_gradients(1e-6)["optim/grad_norm"])


@pytest.mark.parametrize("fault", ["empty", "nan"])
def test_a_step_that_cannot_be_taken_leaves_weights_and_optimizer_untouched(fault, setting):
    folder, _, episodes, advantages = setting
    module = build(folder, optim={"weight_decay": 0.1})
    run(module, episodes, advantages)
    assert module.apply_gradients(1e-3)["optim/skipped"] == 0
    before = copy.deepcopy(module.state_dict())
    run(module, *(([], []) if fault == "empty" else (episodes, [math.nan] * len(episodes))))
    assert module.apply_gradients(1e-3)["optim/skipped"] == 1
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_update_of_one_millionth_is_not_lost_to_rounding(precision, setting):
    folder, _, episodes, advantages = setting
    module = build(folder, TrainerSizing(precision=precision))
    before = copy.deepcopy(module.policy.state_dict())
    run(module, episodes, advantages)
    module.apply_gradients(1e-6)
    for name, weight in module.policy.state_dict().items():
        assert (weight - before[name]).abs().median() == pytest.approx(1e-6, rel=0.1), name


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_updates_equal_torchs_own_even_when_state_was_read_first(name, setting):
    folder, model, episodes, advantages = setting
    module = build(folder, optim={"name": name, "max_grad_norm": 0.5, "eps": 1e-5})
    module.state_dict()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0)
    optimizer = optimizer if name == "adamw" else torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        run(module, episodes, advantages)
        norm = module.apply_gradients(1e-3)["optim/grad_norm"]
        optimizer.zero_grad()
        reference.loss(model, episodes, advantages, module.config.objective).backward()
        assert (
            0.5
            < norm
            == pytest.approx(
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), rel=1e-3
            )
        )
        optimizer.step()
    ours = reference.weights_of(module.policy, torch.float64)
    torch.testing.assert_close(ours, dict(model.named_parameters()), atol=2e-6, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_optimizer_takes_the_same_steps_and_has_the_same_state(device, setting):
    folder, _, episodes, advantages = setting
    optim = {"weight_decay": 0.1, "max_grad_norm": 0.5, "eps": 1e-5}
    resident, offloaded, resumed = (
        build(folder, TrainerSizing(device, offload_optimizer=offload), optim=optim)
        for offload in (False, True, True)
    )
    for step in range(3):
        for module in (resident, offloaded, resumed)[: 2 + bool(step)]:
            run(module, episodes, advantages)
            module.apply_gradients(1e-3)
        if not step:
            resumed.load_state_dict(resident.state_dict())
    for module in (offloaded, resumed):
        torch.testing.assert_close(module.state_dict(), resident.state_dict(), check_device=False)
        assert all(t.is_cpu for state in module.optimizer.state().values() for t in state.values())


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules(schedule, rates):
    config = OptimConfig(lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx(
        [0.5, 1, *rates]
    )


# The model, the objective, how many packs have tokens (None to spread them), and the sizing.
ON_RANKS = {
    2: [("llama", "dapo", 1, SIZING), ("qwen3", "grpo-kl", 3, SIZING)],
    4: [
        ("llama", "dapo", 1, SIZING),
        ("olmo3", "grpo-kl", 5, TrainerSizing(recomputed_layers=2)),
        ("llama", "grpo-kl", 5, TrainerSizing(shard_degree=2, offload_optimizer=True)),
        ("olmo2", "dapo", 9, TrainerSizing(recomputed_layers=1, shard_degree=2)),
        ("qwen3", "dapo", None, TrainerSizing(shard_degree=1)),
        ("qwen2", "dapo-kl-uncapped", 5, TrainerSizing(precision="bfloat16")),
        ("qwen3", "grpo", 1, TrainerSizing(precision="bfloat16")),
        ("olmo3", "dapo", 2, TrainerSizing("cpu", "bfloat16", True, 1)),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ON_RANKS)
def test_several_ranks_give_the_gradients_and_metrics_of_one_loop(ranks, tiny_model, tmp_path):
    cases = []
    for kind, objective, count, sizing in ON_RANKS[ranks]:
        model = reference.load(tiny_model(kind))
        noise = 0.5 if sizing.precision == "float32" else 0
        groups = 9 if count == 9 else 5
        episodes, advantages = reference.random_episodes(model, seed=3, groups=groups, noise=noise)
        batches = rank_batches(episodes, advantages, 512, ranks=ranks)
        if count:
            lengths = range(128, 1024, 128) if sizing.compile else range(80, 1024)
            options = (pack_sequences(episodes, n, pad=sizing.compile) for n in lengths)
            packs = next(packs for packs in options if len(packs) == count)
            filler = empty_pack(len(packs[0].input_ids) if sizing.compile else 1)
            batches = deal_packs([packs], advantages, ranks, filler)
        config = tiny.config(tiny_model(kind), objective=OBJECTIVES[objective])
        cases.append(((config, sizing, batches), (model, episodes, advantages)))
    exchange = tmp_path / "exchange.pickle"
    exchange.write_bytes(pickle.dumps([given for given, _ in cases]))
    tiny.open_rl(Path(__file__).with_name("on_ranks.py"), exchange, launcher=tiny.torchrun(ranks))

    results = pickle.loads(exchange.read_bytes())
    for (given, known), (metrics, gradients, norm) in zip(cases, results, strict=True):
        (config, sizing, batches), (model, episodes, advantages) = given, known
        exact = sizing.precision == "float32"
        reference.loss(model, episodes, advantages, config.objective, start=model).backward()
        reference.assert_same_gradients(gradients, model, 1e-4 if exact else 0.1)
        expected_norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        assert norm == pytest.approx(expected_norm.item(), rel=1e-4 if exact else 0.05)
        if exact:  # Ranks hold unequal numbers of tokens, so a mean of their means would differ.
            alone = run(build(config.model, objective=config.objective), episodes, advantages)
            assert metrics == pytest.approx(alone, abs=1e-5)
            gaps = [
                abs(reference.logprobs(model, e)[t].item() - e.logprobs[t])
                for e in episodes
                for t in reference.trained_tokens(e)
            ]
            assert metrics["parity/logprob_gap_mean"] == pytest.approx(np.mean(gaps), abs=1e-4)
            assert metrics["parity/logprob_gap_max"] == pytest.approx(np.max(gaps), abs=1e-4)
