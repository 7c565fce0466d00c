"""The parts that keep a run from losing data or going wrong in silence."""

import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import tiny
from open_rl import MetricsFileCallback, ParityCallback, load_config, make_plan
from open_rl.errors import ParityError, RunDirError
from open_rl.rollout.metrics import eval_metrics
from open_rl.storage.run_dir import RunDir
from open_rl.system.terminal import printable
from open_rl.training.step_runner import TokenGaps
from open_rl.types import Group, Score, Task
from paths import ROOT, SUPPORT

POSITIONS = np.arange(1000) % 100
NOISE = np.random.default_rng(0).normal(size=1000)


def check_parity(gaps, precision, max_gap=None, step=1, **sections):
    callback = ParityCallback(max_gap)
    module = SimpleNamespace(
        token_gaps=lambda: TokenGaps(gaps, None, None, POSITIONS),
        sizing=SimpleNamespace(precision=precision),
        config=tiny.config(**sections),
    )
    callback.trainer = SimpleNamespace(train_module=module, global_step=step)
    callback.pre_optim_step()


@pytest.mark.parametrize(
    ("gaps", "cause"),
    [
        (NOISE * np.where(POSITIONS < 64, 1e-5, 1), "agree before position 64"),
        (-np.abs(NOISE), "top-p or top-k"),
        (NOISE, "other weights"),
        (NOISE * np.nan, "not finite"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_parity_failure_is_diagnosed(gaps, cause, precision):
    with pytest.raises(ParityError, match=cause):
        check_parity(gaps, precision)


def test_one_stray_token_fails_in_float32_but_is_rounding_in_bfloat16():
    stray = np.arange(1000) == 5
    check_parity(0.05 * NOISE + stray, "bfloat16")
    with pytest.raises(ParityError, match=re.escape("0.1% of 1,000")):
        check_parity(1e-5 * NOISE + stray, "float32")


@pytest.fixture(scope="module")
def real_logits():
    """A real model's logits on a page of the manual, as two samplers would round them."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (ROOT / "docs" / "first-run.md").read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :300]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits[0]
    torch.manual_seed(0)
    return logits, (logits + 0.04 * torch.randn_like(logits)).bfloat16().float()


def sampled_gaps(real_logits, warper=None, draws=16):
    trainer, sampler = real_logits
    trainer, sampler = (
        trainer.log_softmax(1),
        (warper(None, sampler) if warper else sampler).log_softmax(1),
    )
    tokens = sampler.exp().multinomial(draws, True, generator=torch.Generator().manual_seed(draws))
    return (trainer - sampler).gather(1, tokens).flatten().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "warper", [TopPLogitsWarper(0.8), TopKLogitsWarper(20), TemperatureLogitsWarper(0.9)], ids=type
)
def test_a_reshaped_sampler_is_caught_by_its_mean_gap(warper, real_logits):
    # Only the tokens with small gaps are kept, so that the limit on single tokens cannot object.
    gaps = sampled_gaps(real_logits, warper)
    gaps = gaps[abs(gaps) < 0.5]
    with pytest.raises(ParityError, match=r"is -0\.\d+ on average.*top-p, top-k"):
        check_parity(gaps, "bfloat16")
    with pytest.raises(ParityError, match="on average"):
        check_parity(gaps, "bfloat16", max_gap=0.5)
    check_parity(gaps, "bfloat16", max_gap=1)


def test_a_resume_allows_for_the_rounding_of_merged_adapters():
    gaps = 0.02 * NOISE - 0.01
    check_parity(gaps, "bfloat16", step=50, lora={})
    for settings in ({"step": 1, "lora": {}}, {"step": 50}):
        with pytest.raises(ParityError, match="on average"):
            check_parity(gaps, "bfloat16", **settings)


def test_rounding_passes_the_mean_test_however_few_the_tokens(real_logits):
    gaps = np.random.default_rng(0).permutation(sampled_gaps(real_logits, draws=100))
    assert abs(gaps).mean() > 0.02
    for size in (1, 2, 5, 16, 100, 3000, len(gaps)):
        for start in range(0, len(gaps), size)[:50]:
            check_parity(gaps[start : start + size], "bfloat16")


def test_metrics_resume_with_one_valid_line_per_step(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1, "a": 1}\n{"step": 2, "a": 2}\n{"step": 3, "a": 3}\n{"step": 4, "a')
    callback = MetricsFileCallback(path)
    callback.trainer = SimpleNamespace(global_step=2)
    callback.pre_train()
    callback.log_metrics(2, {"b": 0.5})
    callback.log_metrics(3, {"a": math.nan})
    assert tiny.read_jsonl(path) == [
        {"step": 1, "a": 1},
        {"step": 2, "a": 2, "b": 0.5},
        {"step": 3, "a": None},
    ]


def test_an_abstention_is_no_pass_and_no_zero():
    episodes = [tiny.episode([1], [2], [0], score=Score(reward)) for reward in (1, 0, 0, None)]
    metrics = eval_metrics([Group(Task("", "", {}, []), episodes)], pass_reward=1)
    assert (metrics["pass@1"], metrics["pass@4"]) == (0.25, 1)
    assert (metrics["reward"], metrics["abstained_fraction"]) == (pytest.approx(1 / 3), 0.25)


def test_a_folder_with_the_users_own_files_is_not_overwritten(tmp_path):
    (tmp_path / "slurm-1.out").touch()
    RunDir(tmp_path).require_fit_for(tiny.config())
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(RunDirError, match=r"would overwrite its config\.yaml"):
        RunDir(tmp_path).require_fit_for(tiny.config())


def test_which_runs_a_folder_takes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = RunDir(tmp_path)
    with run.claim(tiny.config(), "digest"):
        run.require_fit_for(tiny.config(seed=1))  # With no checkpoint, nothing is lost.
    run.hf.mkdir()
    with pytest.raises(RunDirError, match="finished model but no checkpoint"):
        run.require_fit_for(tiny.config())
    (run.checkpoints / "step20").mkdir(parents=True)
    (run.checkpoints / "step20" / ".metadata.json").touch()
    run.require_fit_for(
        tiny.config(steps=900, eval={"every": 1}, reward={"name": "exact", "timeout": 1})
    )
    hidden = {"path": "unused.jsonl", "columns": {"choices": None}}
    run.require_fit_for(tiny.config(data={"train": hidden, "skip_bad_rows": True}))
    for changes, message in [
        ({"model": "other"}, "model was 'unused' and is now 'other'"),
        ({"data": {"train": "b.csv"}}, "data.train.0.path was"),
        ({"checkpoint": {"copy_to": str(run.hf)}}, "a place outside run_dir"),
        ({"checkpoint": {"copy_to": "~/hf"}}, "a place outside run_dir"),
        ({"steps": 10}, "the run is at step 20"),
    ]:
        with pytest.raises(RunDirError, match=message):
            run.require_fit_for(tiny.config(**changes))
    run.require_same_prompts("digest")
    with pytest.raises(RunDirError, match="prompts have changed"):
        run.require_same_prompts("another")
    run.format.write_text(json.dumps({"version": 99}))
    with pytest.raises(RunDirError, match="format 99"):
        run.require_fit_for(tiny.config())


def test_a_folder_from_the_first_release_takes_its_config_and_prompts(
    tiny_model, tmp_path, monkeypatch
):
    """format1/ is what 0.1.0 wrote for this config, less the large files."""
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny_model())
    run = RunDir(shutil.copytree(SUPPORT / "format1", "run"))
    (run.checkpoints / "step2").mkdir(parents=True)
    (run.checkpoints / "step2" / ".metadata.json").touch()
    config = load_config(tiny.write_run(Path(), "model"))
    run.require_fit_for(config)
    run.require_same_prompts(make_plan(config).prompts_digest)


def test_text_cannot_drive_the_terminal():
    assert printable("é \x1b[2J\r\n") == "é \\x1b[2J\\r\n"
