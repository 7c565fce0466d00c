"""Whole runs of the command line on a tiny model, with the embedded sampler."""

import json
import re
import shutil
import signal
import sys

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import live
import reference
import tiny
from paths import ROOT

pytestmark = pytest.mark.slow
DOCS = ROOT / "docs"
SYNCHRONOUS = {
    "steps": 6,
    "rollout": {"max_staleness": 0, "temperature": 0.7, "drop_equal_rewards": False},
    "objective": {"kl_coef": 0.01},
    "optim": {"lr": 1e-3},
    "eval": {"every": 4},
    "checkpoint": {"every": 2, "keep": 2},
}
FATAL_REWARD = """
import os
def fatal(completions, trainer_state):
    if trainer_state.global_step == 2:
        os.kill(os.getppid(), 9)
    return digits(completions)
"""


def rollouts(run, step, folder=""):
    return tiny.read_jsonl(run / "rollouts" / folder / f"step_{step:06d}.jsonl")


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    config = tiny.write_run(folder, tiny_model("olmo3"), **SYNCHRONOUS, wandb={"mode": "offline"})
    return config, folder / "run", tiny.open_rl("train", config, launcher=tiny.OPEN_RL)


def test_the_quickstart_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    shorter = ["steps=2", "rollout.max_staleness=0", "rollout.refill=1", "data.eval.limit=40"]
    tiny.open_rl("train", "configs/quickstart.yaml", *shorter, f"run_dir={tmp_path}")
    before, *_, after = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert after["eval/test/reward"] >= before["eval/test/reward"] + 0.25


def test_the_run_folder_and_the_terminal(finished):
    _, run, result = finished
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(7))
    assert [line["step"] for line in metrics if "eval/test/reward" in line] == [0, 4, 6]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step4", "step6"]
    assert json.loads((run / "format.json").read_text()) == {"version": 1}
    for line in metrics[1:]:
        saved = rollouts(run, line["step"])
        assert line["reward/mean"] == pytest.approx(np.mean([r["reward"] for r in saved]))
        assert line["tokens/trained"] == sum(len(r["reply_ids"]) for r in saved)
        assert line["parity/logprob_gap_max"] < 1e-3 and line["staleness/max"] == 0
    assert result.stderr == "" and len(result.stdout.splitlines()) == 12
    assert re.search(r"step 3/6  reward \d\.\d+ .* left", result.stdout)


def test_every_metric_is_documented(finished):
    logged = {name for line in tiny.read_jsonl(finished[1] / "metrics.jsonl") for name in line}
    logged |= rollouts(finished[1], 1)[0].keys()
    assert tiny.undocumented(logged) == []


def test_wandb_gets_the_metrics_offline(finished):
    (log,) = finished[1].glob("wandb/offline-run-*/*.wandb")
    assert b"eval/test/pass@4" in log.read_bytes() and b"parity/logprob_gap_max" in log.read_bytes()


def test_an_evaluation_covers_every_prompt_with_the_weights_of_its_step(finished):
    config, run, _ = finished
    saved = rollouts(run, 6, "eval/test")
    assert len(saved) == 40 and len({record["origin"] for record in saved}) == 10
    assert {tuple(record["policy_versions"]) for record in saved} == {(6, 6)}
    assert (
        reference.worst_gap(run / "hf", saved)
        < 1e-4
        < reference.worst_gap(run / "hf", rollouts(run, 4, "eval/test"))
    )
    alone = json.loads(tiny.open_rl("eval", config, f"model={run / 'hf'}").stdout)
    last = tiny.read_jsonl(run / "metrics.jsonl")[-1]
    assert alone == {name: value for name, value in last.items() if name.startswith("eval/")}


def test_export_writes_any_checkpoint_and_keeps_what_describes_the_model(
    finished, tiny_model, tmp_path
):
    run, source, out = finished[1], tiny_model("olmo3"), tmp_path / "out"
    tiny.open_rl("export", run, out, "--step", 4)
    assert reference.worst_gap(out, rollouts(run, 5)) < 1e-4
    assert (
        AutoConfig.from_pretrained(out).to_diff_dict()
        == AutoConfig.from_pretrained(source).to_diff_dict()
    )
    assert GenerationConfig.from_pretrained(out).eos_token_id == [tiny.EOS, tiny.END_OF_TURN]
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert "not an empty folder" in tiny.open_rl("export", run, out, status=1).stderr
    assert (
        "steps 4, 6 only"
        in tiny.open_rl("export", run, tmp_path / "b", "--step", 2, status=1).stderr
    )


def test_a_finished_run_is_not_trained_again_or_overwritten(finished, tmp_path):
    config, run = finished[0], shutil.copytree(finished[1], tmp_path / "run", symlinks=True)
    before = (run / "metrics.jsonl").read_bytes()
    said = tiny.open_rl("train", config, f"run_dir={run}").stdout
    assert "nothing is trained.\nFinished 6 steps" in said
    refusal = tiny.open_rl("train", config, f"run_dir={run}", "optim.lr=0.5", status=1)
    assert "optim.lr was 0.001 and is now 0.5" in refusal.stderr
    next(run.glob("checkpoints/step6/model_and_optim/*.distcp")).write_bytes(b"")
    refusal = tiny.open_rl("train", config, f"run_dir={run}", "steps=7", status=1)
    assert re.match(r"open-rl: RunDirError: .*step6 is damaged", refusal.stderr)
    assert (run / "metrics.jsonl").read_bytes() == before


def test_ctrl_c_checkpoints_and_two_ranks_carry_on_and_learn(tiny_model, tmp_path):
    config, run = (
        tiny.write_run(tmp_path, tiny_model(), steps=500, rollout={"drop_equal_rewards": False}),
        tmp_path / "run",
    )
    with live.Run("train", config) as first:
        first.wait_for("step 2/")
        first.process.suspend()
        assert "another run is using" in tiny.open_rl("train", config, status=1).stderr
        first.process.resume()
        assert first.end(signal.SIGINT) == 130
    assert not (run / "hf").exists()
    steps = tiny.read_jsonl(run / "metrics.jsonl")[-1]["step"] + 30
    command = ["train", config, f"steps={steps}", "checkpoint.keep=1", "eval.every=20"]
    command += ["checkpoint.export_every=20", f"checkpoint.copy_to={tmp_path / 'copies'}"]
    result = tiny.open_rl("-m", "open_rl", *command, launcher=tiny.torchrun(2))
    copies = {path.name for path in (tmp_path / "copies").glob("step*")}
    assert copies == {f"step{step}" for step in (*range(20, steps, 20), steps)}
    assert reference.worst_gap(tmp_path / "copies/step20", rollouts(run, 20, "eval/test"), 1) < 1e-4
    assert result.stdout.count("Resuming from step") == 1
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(steps + 1))
    assert metrics[-1]["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.4
    assert 1 <= max(line.get("staleness/max", 0) for line in metrics) <= 4
    draws = live.draws(run)
    assert len(draws) == len(set(draws)) and metrics[-1]["groups/pending"] == 0
    assert sorted(draws) == list(range(len(draws)))
    assert "lm_head.weight" not in load_file(run / "hf" / "model.safetensors")  # Still tied.


def test_a_failure_loses_no_step_and_rewrites_no_checkpoint(tiny_model, tmp_path):
    """The rollout process dies in the evaluation of the last step, and again on the relaunch."""
    config, run = tiny.write_run(tmp_path, tiny_model(), steps=2), tmp_path / "run"
    (tmp_path / "rewards.py").write_text(tiny.DIGITS_REWARD + FATAL_REWARD)
    command = ["train", config, f"reward={tmp_path / 'rewards.py'}:fatal"]
    assert "the rollout process died" in tiny.open_rl(*command, status=1).stderr
    marker = run / "checkpoints" / "step2" / ".metadata.json"
    written = marker.stat().st_mtime_ns
    tiny.open_rl(*command, status=1)
    (tmp_path / "rewards.py").write_text(tiny.DIGITS_REWARD + "fatal = digits")
    assert "eval at step 2" in tiny.open_rl(*command).stdout
    assert marker.stat().st_mtime_ns == written and (run / "hf" / "model.safetensors").exists()
    last = tiny.read_jsonl(run / "metrics.jsonl")[-1]
    assert last["step"] == 2 and {"loss/total", "eval/test/reward"} <= last.keys()


def test_rewards_that_never_differ_end_in_a_named_error(tiny_model, tmp_path):
    config = tiny.write_run(tmp_path, tiny_model(), rollout={"max_empty_steps": 3})
    result = tiny.open_rl("train", config, "reward.weight=0", status=1)
    assert "NoSignalError: for 3 steps" in result.stderr
    for line in tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")[1:]:
        assert (line["tokens/trained"], line["optim/skipped"], line["groups/dropped"]) == (0, 1, 20)
        assert line["parity/logprob_gap_max"] < 1e-3
    assert (tmp_path / "run" / "checkpoints" / "step2").is_dir()


def test_check_imports_neither_the_trainer_nor_vllm(finished):
    launcher = [sys.executable, "-X", "importtime", "-m", "open_rl"]
    result = tiny.open_rl("check", finished[0], launcher=launcher)
    assert "train: 30 prompts" in result.stdout and "would resume from step 6" in result.stdout
    assert " transformers" in result.stderr and not re.search(
        r"\| +(vllm|olmo_core)", result.stderr
    )
    assert " torch" not in tiny.open_rl("--help", launcher=launcher).stderr
