import copy
import math

import numpy as np
import pytest
import torch

import papers
import reference
import tiny
from open_rl.config import OptimConfig
from open_rl.training import offload
from open_rl.training.config import StepScheduler
from open_rl.training.sizing import TrainerSizing
from trainers import build, run


@pytest.fixture
def setting(tiny_model):
    model = reference.load(tiny_model())
    return tiny_model(), model, *reference.random_episodes(model, seed=0)


def assert_mixed_precision_is_close(folder, sizing):
    module, model = build(folder, sizing, objective={"kl_coef": 0.1}), reference.load(folder)
    episodes, advantages = reference.random_episodes(model, seed=0, noise=0)
    metrics = run(module, episodes, advantages)
    papers.loss(model, episodes, advantages, module.config.run_config, start=model).backward()
    reference.assert_same_gradients(reference.gradients_of(module.model), model, tolerance=0.1)
    assert 1e-4 < metrics["parity/logprob_gap_mean"] < 0.05
    assert {parameter.dtype for parameter in module.model.parameters()} == {torch.float32}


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
    before = run(module, episodes, advantages), reference.gradients_of(module.model)
    masked = [episode for episode in episodes if episode.sequences[0].tool_mask is not None]
    assert masked
    for episode in masked:
        episode.sequences[0].logprobs[episode.sequences[0].tool_mask == 0] = np.nan
    assert run(module, episodes, advantages) == before[0]
    torch.testing.assert_close(reference.gradients_of(module.model), before[1], atol=0, rtol=0)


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
    before = copy.deepcopy(module.model.state_dict())
    run(module, episodes, advantages)
    module.apply_gradients(1e-6)
    for name, weight in module.model.state_dict().items():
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
        papers.loss(model, episodes, advantages, module.config.run_config).backward()
        assert (
            0.5
            < norm
            == pytest.approx(
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), rel=1e-3
            )
        )
        optimizer.step()
    ours = reference.weights_of(module.model, torch.float64)
    torch.testing.assert_close(ours, dict(model.named_parameters()), atol=2e-6, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_optimizer_takes_the_same_steps_and_has_the_same_state(
    device, setting, monkeypatch
):
    monkeypatch.setattr(offload, "SLICE", 5000)  # Most weights then have a whole slice and a part.
    folder, _, episodes, advantages = setting
    optim = {"weight_decay": 0.1, "max_grad_norm": 0.5, "eps": 1e-5}
    resident, offloaded, resumed = (
        build(folder, TrainerSizing(device, offload_optimizer=on_host), optim=optim)
        for on_host in (False, True, True)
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
    scheduler = StepScheduler(shape=config.schedule, warmup=config.warmup_steps)
    assert [scheduler.get_lr(config.lr, step, 5) for step in range(1, 6)] == pytest.approx(
        [0.5, 1, *rates]
    )
