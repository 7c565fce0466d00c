import copy
import math

import numpy as np
import pytest
import torch

import papers
import reference
import tiny
from objectives import MASK, OBJECTIVES, SEQUENCE, sections
from open_rl import Episode, load_config, make_plan, rank_batches
from open_rl.errors import AdvantageError, ConfigError
from open_rl.objective.loss import Loss, Tokens
from open_rl.training.sizing import TrainerSizing
from trainers import build, copy_weights, run


@pytest.mark.parametrize("name", OBJECTIVES)
def test_loss_and_gradient_are_the_papers_under_any_packing(name, tiny_model):
    folder, settings = tiny_model("olmo3"), sections(name, tiny_model, minibatches=1)
    module = build(folder, TrainerSizing(recomputed_layers=len(name) % 3), **settings)
    model, start, teacher = map(reference.load, (folder, folder, tiny_model("qwen3")))
    # One update first, so that the policy has left the KL reference.
    run(module, *reference.random_episodes(model, seed=9, groups=1))
    module.apply_gradients(lr=1e-3)
    copy_weights(module, model)
    episodes, advantages = reference.random_episodes(model, seed=1, temperature=0.8)
    reference.add_forks(episodes)
    loss = papers.loss(
        model, episodes, advantages, module.config.run_config, start=start, teacher=teacher
    )
    loss.backward()
    for pack_length, splits in [(80, True), (1024, False)]:
        (batch,) = rank_batches(episodes, advantages, pack_length)
        assert batch["minibatches"][0].splits_episodes == splits
        metrics = run(module, episodes, advantages, pack_length)
        reference.assert_same_gradients(reference.gradients_of(module.model), model)
        assert metrics["loss/total"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
        assert metrics["tokens/trained"] == sum(episode.trained_tokens for episode in episodes)
    # So that each bound has been put to the test.
    objective = module.config.objective
    if objective.ratio_to == "sampler":
        assert 0 < metrics.get("loss/clip_fraction", 0.5) < 1 or name == "cispo"
    assert (0 < metrics["loss/capped_fraction"] < 1) == bool(
        objective.max_importance_weight and name not in ("narrow-cispo-k2", "dual-clip-k1")
    )
    assert abs(metrics.get("loss/kl", 1)) > 1e-4
    assert 2 < metrics["loss/entropy"] < math.log(tiny.VOCAB)


@pytest.mark.parametrize("name", ["gspo", "dapo", "cispo", "sequence-mask", "distill"])
def test_several_updates_a_step_equal_a_loop_of_updates(name, tiny_model):
    folder, lr = tiny_model(), 0.02
    settings = sections(name, tiny_model, minibatches=3, epochs=2, kl_coef=0.1)
    module = build(folder, optim={"name": "sgd", "max_grad_norm": None}, **settings)
    model, old, teacher = map(reference.load, (folder, folder, tiny_model("qwen3")))
    episodes, advantages = reference.random_episodes(model, seed=2, noise=0.2, temperature=0.8)
    reference.add_forks(episodes)
    first = run(module, episodes, advantages, 80)
    metrics = module.apply_gradients(lr)

    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for part in [slice(0, 3), slice(3, 6), slice(6, 9)] * 2:
        optimizer.zero_grad()
        models = {"old": old, "start": old, "teacher": teacher}
        losses.append(
            papers.loss(model, episodes[part], advantages[part], module.config.run_config, **models)
        )
        losses[-1].backward()
        optimizer.step()
    ours, before = reference.weights_of(module.model, torch.float64), old.state_dict()
    for key, parameter in model.named_parameters():
        assert (ours[key] - parameter).norm() < 2e-3 * (parameter - before[key]).norm(), key
    assert metrics["loss/total"] == pytest.approx(sum(losses).item() / 6, rel=1e-3, abs=1e-5)
    assert metrics["parity/logprob_gap_max"] == first["parity/logprob_gap_max"]
    if name == "gspo":  # Nothing is clipped until the weights move.
        assert first["loss/clip_fraction"] == 0 < metrics["loss/clip_fraction"]


def test_the_default_clips_no_stale_token_and_runs_each_pack_once(tiny_model):
    module, passes = build(tiny_model()), []
    episodes, advantages = reference.random_episodes(reference.load(tiny_model()), seed=0)
    module.model.register_forward_hook(lambda *_: passes.append(1))
    run(module, episodes, advantages, 80)
    metrics = module.apply_gradients(1e-3)
    assert metrics["parity/logprob_gap_max"] > 0.5 and metrics["loss/clip_fraction"] == 0
    assert len(passes) == len(rank_batches(episodes, advantages, 80)[0]["packs"]) > 1


def test_a_step_with_fewer_samples_than_minibatches_takes_fewer_updates(tiny_model):
    module = build(tiny_model(), objective="gspo")
    episodes, advantages = reference.random_episodes(reference.load(tiny_model()), seed=0)
    run(module, episodes[:2], advantages[:2])
    assert module.apply_gradients(1e-3)["optim/skipped"] == 0
    assert {int(state["step"]) for state in module.optimizer.state().values()} == {2}
    with pytest.raises(ValueError, match="minibatches=4"):
        module.accumulate_gradients(*rank_batches(episodes, advantages, 512))


def test_each_gap_is_found_again_under_its_token(tiny_model):
    module = build(tiny_model(), objective="gspo")
    model = reference.load(tiny_model())
    episodes, advantages = reference.random_episodes(model, seed=0)
    reference.add_forks(episodes)
    run(module, episodes, advantages, 80)
    module.apply_gradients(1e-2)
    expected = reference.gaps(model, episodes)
    np.testing.assert_allclose(module.token_gaps().in_order(), expected, atol=1e-4)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_huge_ratios_stay_finite_and_a_masked_logprob_changes_nothing(name, tiny_model):
    module = build(tiny_model(), **sections(name, tiny_model, minibatches=1))
    model = reference.load(tiny_model())
    episodes, advantages = reference.random_episodes(model, seed=0, groups=2)
    for episode, log_ratio in zip(episodes, [200, -200, 0, 200, -200, 0], strict=True):
        episode.sequences[0].logprobs[:] -= log_ratio
    metrics = run(module, episodes, advantages)
    gradients = copy.deepcopy(reference.gradients_of(module.model))
    assert not all(episode.sequences[0].trained.all() for episode in episodes)
    for episode in episodes:
        episode.sequences[0].logprobs[~episode.sequences[0].trained] = np.nan
    assert run(module, episodes, advantages) == metrics
    torch.testing.assert_close(reference.gradients_of(module.model), gradients, atol=0, rtol=0)
    assert all(map(math.isfinite, module.apply_gradients(1e-6).values()))


def test_the_presets_are_the_published_ones():
    def parts(name):
        o = tiny.config(objective=name).objective
        return o.surrogate, o.clip_low, o.clip_high, o.normaliser, o.advantages

    assert parts("dapo") == ("clip", 0.2, 0.28, "token", "standardised")
    assert parts("grpo") == ("clip", 0.2, 0.2, "sample", "standardised")
    assert parts("dr_grpo") == ("clip", 0.2, 0.2, "constant", "centred")
    assert parts("gspo") == ("gspo", 3e-4, 4e-4, "sample", "standardised")
    caps = [tiny.config(objective={"name": "cispo", **more}) for more in ({}, SEQUENCE, MASK)]
    assert [config.objective.max_importance_weight for config in caps] == [None, 2, 2]


def test_the_kl_to_the_teacher_is_the_policys_own_on_stale_samples(tiny_model):
    """Every token once, as from a uniform sampler, so the weighted mean is exact."""
    module = build(tiny_model(), **sections("distill", tiny_model, max_importance_weight=None))
    uniform = [-math.log(tiny.VOCAB)]
    episodes = [Episode([0, 7, 9], [token], uniform) for token in range(tiny.VOCAB)]
    model, teacher = reference.load(tiny_model()), reference.load(tiny_model("qwen3"))
    ours, theirs = (
        reference.distributions(m, episodes[0].sequences[0], 0.8) for m in (model, teacher)
    )
    kl = (ours.exp() * (ours - theirs)).sum()
    (0.7 * kl).backward()
    assert run(module, episodes, [0] * tiny.VOCAB)["loss/teacher_kl"] == pytest.approx(
        kl.item(), rel=1e-4
    )
    reference.assert_same_gradients(reference.gradients_of(module.model), model)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "weighted_k3"])
def test_the_gradient_of_each_kl_estimator_is_the_one_that_the_manual_names(estimator):
    logits = torch.randn(2, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ours, start = logits.requires_grad_().log_softmax(-1)
    start, now, zeros = start.detach(), ours.detach(), torch.zeros(9)
    loss = Loss(tiny.config(objective={"kl_coef": 1, "kl_estimator": estimator}).objective, 1)
    terms = loss(Tokens(ours, zeros, now, now, zeros, zeros, reference_logprobs=start))
    p, q = (start, ours) if estimator == "k3" else (ours, start)
    both = (terms["total"] @ now.exp(), p.exp() @ (p - q))
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in both))


OWN = """
import torch

def soft(ratio, advantages, clip_high, softness=1.0):
    return -advantages * ratio * softness, {"far": ratio > 1 + clip_high}

def averaged(ratio, advantages):
    return (-ratio * advantages).mean()

def whitened(ratio, advantages):
    return -ratio * (advantages - advantages.mean())

def detached(ratio):
    return ratio.detach()

def rooted(ratio):
    return (ratio - ratio.detach()).sqrt()

def misspelt(ratio, advantage):
    return -ratio * advantage

def clashing(ratio):
    return ratio, {"kl": ratio}

def dropout(ratio, advantages):
    return -ratio * advantages * (torch.rand_like(ratio) < 0.5)

def uncorrected(logprobs, advantages):
    return -advantages * logprobs

def defaulted(ratio, clip_high=0.5):
    return ratio.clamp(max=clip_high)

def short(rewards):
    return rewards[1:]
"""


def test_a_users_surrogate_trains_with_its_options_and_logs(tiny_model, tmp_path):
    (file := tmp_path / "own_surrogates.py").write_text(OWN)
    objective = {"surrogate": f"{file}:soft", "options": {"softness": 0.5}}
    module, model = build(tiny_model(), objective=objective), reference.load(tiny_model())
    episodes, advantages = reference.random_episodes(model, seed=0)
    assert 0.1 < run(module, episodes, advantages, 80)["loss/far"] < 0.5
    plain = tiny.config(objective={"surrogate": "reinforce"})
    (0.5 * papers.loss(model, episodes, advantages, plain)).backward()
    reference.assert_same_gradients(reference.gradients_of(module.model), model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("surrogate=FILE:averaged", "a loss for each token"),
        ("surrogate=FILE:whitened", "would change with the packing"),
        ("surrogate=FILE:detached", "no gradient"),
        ("surrogate=FILE:rooted", "not finite"),
        ("surrogate=FILE:misspelt", "takes 'advantage', which .* did you mean advantages"),
        ("surrogate=FILE:clashing", "logs kl, but that name is taken"),
        ("surrogate=FILE:sof", "has no 'sof'; did you mean soft"),
        ("surrogate=FILE:soft options.softnes=2", "no function takes .* did you mean softness"),
        ("surrogate=FILE:soft options.clip_high=2", "the name clip_high is taken"),
        ("advantages=FILE:short", "a finite number for each reward"),
        ("advantages=centered", "did you mean centred"),
        ("surrogate=cspo", "did you mean cispo"),
        ("name=drgrpo", "did you mean dr_grpo"),
        ("name=sapo clip_high=0.5", "clip_high: the surrogate sapo does not take it"),
        ("dual_clip=3 ratio_to=sampler", "max_importance_weight must be above dual_clip"),
        ("correction_level=sequence ratio_to=sampler", "needs ratio_to: trainer"),
        ("min_importance_weight=0.5", "needs correction: mask"),
        ("kl_estimator=k2", "needs a kl_coef"),
        ("minibatches=33", "only 32 samples"),
        ("name=distill", "needs a `teacher`"),
        ("surrogate=FILE:uncorrected", "nothing would correct it"),
        ("surrogate=FILE:uncorrected ratio_to=trainer", None),
        ("surrogate=FILE:defaulted", "its own default for clip_high, but would get 0.28"),
        ("correction=mask max_importance_weight=null", "mask needs a max_ or min_"),
        ("surrogate=FILE:dropout", None),
    ],
)
def test_an_objective_is_tried_before_any_weights_load(overrides, message, tiny_model, tmp_path):
    (file := tmp_path / "own_surrogates.py").write_text(OWN)
    path = tiny.write_run(tmp_path, tiny_model())
    overrides = [f"objective.{text}" for text in overrides.replace("FILE", str(file)).split()]
    if message is None:
        assert make_plan(load_config(path, overrides)).train
        return
    with pytest.raises((ConfigError, AdvantageError), match=message):
        make_plan(load_config(path, overrides))
