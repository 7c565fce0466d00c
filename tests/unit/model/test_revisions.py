"""A model's Hub revision and its fingerprint. The Hub is a cache folder that is read offline."""

import json
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import reference
import tiny
from open_rl import GRPOTrainModule, ModelSource
from open_rl.config import DataConfig, LoraConfig
from open_rl.config.file import load_config
from open_rl.errors import ModelError
from open_rl.model.lora import ADAPTER_CONFIG, save_adapter_config
from open_rl.run.plan import make_plan
from open_rl.run.rollout_parts import server_settings
from open_rl.run.sizing.fit import size_run
from open_rl.run.train import check_run
from open_rl.samplers.embedded.sampler import EmbeddedSampler
from open_rl.samplers.vllm.server import start_server
from open_rl.storage.run_dir import RunDir
from open_rl.system.atomic import write_atomically

OLD, NEW = "a" * 40, "b" * 40


def change_one_value(folder):
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][-1, -1] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """The cached repository org/tiny, whose tag v1 is the commit before its main branch."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit in {"v1": OLD, "main": NEW}.items():
        shutil.copytree(tiny_model(), repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit)
    change_one_value(repository / "snapshots" / NEW)
    return repository


def test_a_name_resolves_to_a_commit_unless_it_is_a_folder(hub, tiny_model, tmp_path, monkeypatch):
    names = ["org/tiny", "org/tiny@v1", f"org/tiny@{OLD}"]
    main, tag, commit = map(ModelSource.open, names)
    assert (main.revision, tag.revision, commit.revision) == (NEW, OLD, OLD)
    assert main.fingerprint() != tag.fingerprint() == commit.fingerprint()
    assert ModelSource.open("org/tiny@main", revision=OLD).revision == OLD
    for wrong in ("org/tiny@v2", "org/tiny@"):
        with pytest.raises(ModelError, match=f"model: {wrong} "):
            ModelSource.open(wrong)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), "org/tiny@v1")
    local = ModelSource.open("org/tiny@v1")
    assert (local.revision, local.repository) == (None, "org/tiny@v1")


def test_a_run_keeps_its_commit_when_the_branch_moves(hub, tiny_model, tmp_path):
    (hub / "refs" / "main").write_text(OLD)
    settings = {"teacher": "org/tiny", "actor": {"backend": "vllm"}}
    plan = make_plan(load_config(tiny.write_run(tmp_path, "org/tiny", **settings)))
    (hub / "refs" / "main").write_text(NEW)
    sizing, expected = size_run(plan), load_file(tiny_model() / "model.safetensors")

    module = GRPOTrainModule(plan.config, plan.model, sizing.trainer, plan.teacher)
    for policy in (module.model, module._frozen["teacher_logprobs"]):
        torch.testing.assert_close(reference.weights_of(policy, torch.float32), expected)
    torch.testing.assert_close(
        dict(EmbeddedSampler(plan.model)._model.named_parameters()), expected
    )
    start_server(server_settings(plan, sizing), [node := Mock(private="unused")], tmp_path, 0)
    assert {"--model=org/tiny", f"--revision={OLD}"} <= set(node.start.call_args.args[0].arguments)
    save_adapter_config(LoraConfig(), plan.model, tmp_path)
    adapter = json.loads((tmp_path / ADAPTER_CONFIG).read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/tiny", OLD)


def test_a_folders_fingerprint_follows_its_contents_alone(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model(), tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    (copy / "README.md").write_text("Notes")
    source = ModelSource.open(str(copy))
    seen = [source.fingerprint()]
    assert seen == [ModelSource.open(str(tiny_model())).fingerprint()]
    change_one_value(copy)
    seen.append(source.fingerprint())
    settings = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    assert len({*seen, source.fingerprint()}) == 3


def test_a_resume_returns_to_the_commits_of_the_model_and_the_data(hub, tmp_path):
    def launch():
        return check_run(config, run)

    config = load_config(tiny.write_run(tmp_path, "org/tiny"), ["objective.kl_coef=0.1"])
    run, branch = RunDir(tmp_path / "run"), tmp_path / "datasets--org--sums/refs/main"
    config = config.model_copy(update={"data": DataConfig(train="hf://datasets/org/sums/a.csv")})
    for commit in (OLD, NEW):
        write_atomically(branch.parents[1] / f"snapshots/{commit}/a.csv", f"question\n{commit}\n")
    write_atomically(branch, OLD), write_atomically(hub / "refs/main", OLD)
    with run.claim(config, (first := launch()).plan.prompts_digest):
        first.record()
    write_atomically(branch, NEW), write_atomically(hub / "refs/main", NEW)
    assert launch().plan.model.revision == NEW  # With no checkpoint, nothing binds the run.
    for name in (".metadata.json", "model_and_optim/.metadata"):
        write_atomically(run.checkpoints / "step2" / name, "")
    plan = launch().plan
    assert plan.model.revision == OLD and plan.train[0].prompt[0]["content"] == OLD
