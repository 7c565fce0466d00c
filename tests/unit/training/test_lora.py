"""Adapters, against peft on transformers in float64."""

import pytest
import torch

import papers
import reference
import tiny
from open_rl.config.file import load_config
from open_rl.errors import ConfigError
from open_rl.run.plan import make_plan
from open_rl.run.sizing.memory import state_bytes, trained_count
from open_rl.training import models
from open_rl.training.sizing import TrainerSizing
from trainers import build, move_adapters, run

KL = {"kl_coef": 0.3}


@pytest.mark.parametrize(
    ("kind", "lora", "sizing"),
    [
        ("llama-scaled", {"rank": 4, "alpha": 6}, TrainerSizing()),
        ("qwen2", {"rank": 2, "targets": ["q_proj", "o_proj", "up_proj"]}, TrainerSizing()),
        ("qwen3", {"rank": 8, "alpha": 8}, TrainerSizing(precision="bfloat16")),
        ("olmo3", {"targets": "down_proj"}, TrainerSizing(recomputed_layers=2)),
        pytest.param(
            "olmo3", {}, TrainerSizing("cuda", "bfloat16", True, 1), marks=pytest.mark.gpu
        ),
    ],
)
def test_gradients_kl_and_the_weights_sent_are_pefts(kind, lora, sizing, tiny_model):
    folder, exact = tiny_model(kind), sizing.precision == "float32"
    module, start = build(folder, sizing, lora=lora, objective=KL), reference.load(folder)
    episodes, advantages = reference.random_episodes(start, seed=0, noise=0.5 * exact)
    assert run(module, episodes, advantages)["loss/kl"] == pytest.approx(0, abs=1e-4)

    adapters = move_adapters(module)
    model = reference.with_adapters(reference.load(folder), module.config.lora, adapters)
    episodes, advantages = reference.random_episodes(model, seed=1, noise=0.5 * exact)
    assert run(module, episodes, advantages, 128)["loss/kl"] > 1e-3
    papers.loss(model, episodes, advantages, module.config.run_config, start=start).backward()
    gradients = reference.gradients_of(module.model)
    reference.assert_same_gradients(gradients, model, 1e-4 if exact else 0.1)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    torch.testing.assert_close(
        reference.weights_of(module.model, torch.float64),
        dict(model.merge_and_unload().named_parameters()),
        atol=1e-6 if exact else 1e-2,
        rtol=0,
        check_device=False,
    )


def test_only_adapters_are_trained_and_saved_and_the_reference_is_no_second_model(
    tiny_model, tmp_path, monkeypatch
):
    built, real = [], models.Policy
    monkeypatch.setattr(models, "Policy", lambda *a: built.append(a) or real(*a))
    lora = {"rank": 4, "targets": ["k_proj", "gate_proj"]}
    module = build(tiny_model(), lora=lora, objective=KL, optim={"weight_decay": 0.5})
    assert len(built) == 1
    before = reference.weights_of(module.model, torch.float64)
    run(module, *reference.random_episodes(reference.load(tiny_model()), seed=0))
    module.apply_gradients(1e-2)
    after = reference.weights_of(module.model, torch.float64)
    changed = {name.split(".")[-2] for name in before if not before[name].equal(after[name])}
    assert changed == set(lora["targets"])

    state = module.state_dict()
    plan = make_plan(load_config(tiny.write_run(tmp_path, tiny_model(), lora=lora, objective=KL)))
    assert sum(weight.numel() for weight in state["model"].values()) == trained_count(plan)
    assert state["optim"].keys() == state["model"].keys()
    held = sum(p.nbytes * (4 if p.requires_grad else 1) for p in module.model.parameters())
    assert state_bytes(plan, "float32") == pytest.approx(held, rel=0.01)


def test_the_seed_draws_the_adapters(tiny_model):
    first, again, other = (build(tiny_model(), lora={}, seed=n).state_dict() for n in (1, 1, 2))
    torch.testing.assert_close(first["model"], again["model"], atol=0, rtol=0)
    for name, weight in first["model"].items():
        assert weight.equal(other["model"][name]) == ("lora_B" in name)


def test_adapters_have_a_higher_default_rate_and_known_targets(tiny_model, tmp_path):
    assert [tiny.config(lora=lora).optim.lr for lora in (None, {})] == [1e-6, 1e-5]
    assert tiny.config(lora={}, optim={"lr": 1e-6}).optim.lr == 1e-6
    with pytest.raises(ConfigError, match=r"lora\.targets\.0: .*'q_proj'.* not 'all-linear'"):
        load_config(tiny.write_run(tmp_path, tiny_model()), ["lora.targets=all-linear"])
