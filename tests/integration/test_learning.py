"""Seeded runs in this process, with the real sampler and reward workers, that must improve."""

import asyncio

import pytest
import torch

import fake_actors
import tiny
from open_rl import GRPOTrainModule, load_config, make_plan, size_run
from open_rl.config.objective import PRESETS
from open_rl.errors import ConfigError, DataError, ModelError
from open_rl.model.weights import hf_buckets
from open_rl.rollout.stream import StreamState
from open_rl.run.rollout_parts import build_service
from open_rl.samplers.transfer import base as transfer


def learn(folder, model, **sections):
    """The held-out reward before and after, and the metrics of each step."""
    rollout = {"max_staleness": 0} | sections.pop("rollout", {})
    config = load_config(tiny.write_run(folder, model, steps=8, rollout=rollout, **sections))
    plan = make_plan(config)
    sizing = size_run(plan)
    module = GRPOTrainModule(config, plan.model, sizing.trainer)

    async def loop():
        service, state, steps = build_service(plan, sizing, [], folder, None), StreamState(), []
        await service.connect()
        try:
            before = await service.evaluate()
            while state.step < config.steps:
                (step,) = await service.next_step(state, 1)
                module.accumulate_gradients(step.batch)
                steps.append(step.metrics | module.apply_gradients(config.optim.lr))
                module.zero_grads()
                state, buckets = step.state, hf_buckets(module.model, torch.float32)
                remote = fake_actors.remote(service)
                await asyncio.to_thread(
                    transfer.by_file, remote, buckets, state.step, folder=folder
                )
            after = await service.evaluate()
        finally:
            await service.stream.group_runner.scorer.__aexit__()
            await service.close()
        return before[1]["eval/test/reward"], after[1]["eval/test/reward"], steps

    before, after, steps = asyncio.run(loop())
    assert max(step["parity/logprob_gap_max"] for step in steps) < 1e-3
    assert not tiny.undocumented({name for step in steps for name in step})
    return before, after, steps


@pytest.fixture(scope="module")
def teacher(tiny_model, tmp_path_factory):
    return tiny.save_teacher(tiny_model("qwen3"), tmp_path_factory.mktemp("teacher"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "distill"}))
def test_each_preset_learns(name, tiny_model, tmp_path):
    before, after, _ = learn(tmp_path, tiny_model(), objective=name)
    assert before < 0.4 and after > 0.8


@pytest.mark.slow
def test_adapters_learn(tiny_model, tmp_path):
    before, after, _ = learn(tmp_path, tiny_model(), lora={"rank": 4}, optim={"lr": 5e-3})
    assert before < 0.4 and after > 0.8


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_and_not_from_the_reward(teacher, tiny_model, tmp_path):
    reward = {"name": f"{tmp_path}/rewards.py:digits", "weight": -1}
    rollout = {"prompts_per_step": 30, "samples_per_prompt": 1}
    settings = {"objective": "distill", "teacher": str(teacher), "rollout": rollout}
    before, after, steps = learn(tmp_path, tiny_model(), reward=reward, **settings)
    assert -before < 0.4 and -after > 0.8
    assert steps[-1]["loss/teacher_kl"] < steps[0]["loss/teacher_kl"] / 2
    assert {step["samples/trained"] for step in steps} == {30}


def test_distillation_needs_answers_only_to_evaluate(teacher, tiny_model, tmp_path):
    path = tiny.write_run(tmp_path, tiny_model(), objective="distill", teacher=str(teacher))
    assert not make_plan(load_config(path, ["reward=[]", "data.eval=null"])).rewards
    with pytest.raises(DataError, match=r"test\.jsonl") as error:
        make_plan(load_config(path, ["reward=[]"]))
    assert "train.jsonl" not in str(error.value)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "tokenizer.json",
            '"z": 28',
            '"Z": 28',
            "1 tokens differ. The first, 'z', is 28 .* unknown",
        ),
        ("config.json", '"vocab_size": 48', '"vocab_size": 40', "has embeddings for 40 tokens"),
        ("config.json", 'embeddings": 256', 'embeddings": 32', "one episode can have"),
        ("config.json", '"llama"', '"gpt2"', "not supported"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(file, old, new, message, tiny_model, tmp_path):
    (folder := tmp_path / "teacher").mkdir()
    path = tiny.save_model("llama", folder) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises((ModelError, ConfigError), match=rf"^teacher\.model: .*{message}"):
        make_plan(load_config(tiny.write_run(tmp_path, tiny_model(), teacher=str(folder))))


def test_a_teacher_with_fewer_spare_embeddings_is_refused(tiny_model, tmp_path):
    path = tiny.save_model("llama", tmp_path) / "config.json"
    path.write_text(path.read_text().replace('"vocab_size": 48', '"vocab_size": 64'))
    with pytest.raises(ModelError, match="scores 48 ids"):
        make_plan(load_config(tiny.write_run(tmp_path, tmp_path, teacher=str(tiny_model()))))
