"""One run that uses every part at once, and what can be done with its folder afterwards."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

import reference
import tiny
from mock_wandb import workspace_patterns
from open_rl.cli import main
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import load_gaps, load_groups, saved_steps
from paths import ROOT

pytestmark = pytest.mark.slow

PARTS = """
def bonus(prompts, log_metric, **_):
    log_metric("calls", 1)
    return [10.0 * (int(prompt[0]["content"][-2]) % 2) for prompt in prompts]

def ranks(rewards):
    return rewards.argsort().argsort() / len(rewards) - 0.5

def gated(sequence_ratio, advantages, width):
    near = (sequence_ratio - 1).abs() < width
    return -advantages * sequence_ratio * near, {"clip_fraction": ~near}
"""


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Four steps on two ranks, then three on one."""
    folder = tmp_path_factory.mktemp("everything")
    (parts := folder / "parts.py").write_text(PARTS)
    objective = {"surrogate": f"{parts}:gated", "advantages": f"{parts}:ranks"}
    objective |= {"options": {"width": 0.02}, "ratio_to": "trainer", "minibatches": 2, "epochs": 2}
    config = tiny.write_run(
        folder,
        tiny_model("qwen2"),
        data={"train": {"path": str(folder / "train.jsonl"), "limit": 8}},
        reward=[f"{folder}/rewards.py:digits", f"{parts}:bonus"],
        objective=objective | {"kl_coef": 0.1, "mask_truncated": True},
        teacher={"model": str(tiny_model()), "coef": 0.1},
        lora={"rank": 4},
        curriculum={"retire_after": 1, "solved_reward": 10},
        rollout={"max_staleness": 0, "max_tokens": 32},
        optim={"lr": 2e-3, "schedule": "linear"},
        checkpoint={"every": 2, "keep": None},
    )
    tiny.open_rl("train", config, "resources.ranks=2")
    tiny.open_rl("train", config, "steps=7")
    return RunDir(folder / "run")


def command(capsys, *args, status=0):
    assert main(list(map(str, args))) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def test_updates_of_adapters_reach_the_sampler(run):
    steps = tiny.read_jsonl(run.metrics)[1:]
    assert max(step["parity/logprob_gap_max"] for step in steps) < 1e-3
    assert steps[-1]["loss/kl"] > 1e-3 and steps[-1]["loss/clip_fraction"] > 0


def test_retired_prompts_stay_retired_after_a_resume(run):
    groups = [g for file in saved_steps(run.rollouts).values() for g in load_groups(file).values()]
    tries = Counter(int(group.task.prompt[0]["content"][-2]) for group in groups)
    assert [tries[number] for number in (1, 3, 5, 7)] == [1] * 4
    assert min(tries[number] for number in (0, 2, 4, 6)) >= 5
    assert [step["curriculum/retired"] for step in tiny.read_jsonl(run.metrics)[2:]] == [4] * 6


def test_the_workspace_and_the_manual_name_what_a_run_logs(run):
    names = {name for step in tiny.read_jsonl(run.metrics) for name in step} - {"step"}
    assert not tiny.undocumented(names)
    table = (ROOT / "docs" / "metrics.md").read_text().split("\n## ")[1]
    listed = re.findall(r"`(.+?)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", table)))
    patterns = {name: re.sub(r"<\w+>", "[^/]+", name) for name in listed}
    unlogged = {n for n, p in patterns.items() if not any(re.fullmatch(p, name) for name in names)}
    # These need tools, SFT or vLLM.
    others = {"data/epochs", "eval/<set>/loss", "actor/restarts"}
    assert {name for name in unlogged if not name.startswith("episode/")} == others
    absent = [p for p in workspace_patterns() if not any(re.fullmatch(p, name) for name in names)]
    # test_sft.py and test_agent_runs.py see these logged.
    elsewhere = ["eval/test/loss", "episode/turns", "episode/tool_calls", "episode/tool_errors"]
    assert len(absent) == 4 and all(map(re.fullmatch, absent, elsewhere))


def test_each_trained_token_has_its_gap_saved(run):
    for file in saved_steps(run.rollouts).values():
        groups = load_groups(file)
        gaps = load_gaps(file, groups)
        assert {episode.status for g in groups.values() for episode in g.episodes} > {"trained"}
        logged = tiny.read_jsonl(run.metrics)[int(file.stem[-1])]
        assert sum(map(len, gaps.values())) == logged["tokens/trained"]
        assert np.abs(np.concatenate(list(gaps.values()))).max() == logged["parity/logprob_gap_max"]


def test_an_adapter_in_peft_and_the_merged_model_are_the_sampled_policy(
    run, tiny_model, tmp_path, capsys
):
    import peft

    command(capsys, "export", run.path, tmp_path / "merged", "--step=6")
    command(capsys, "export", run.path, tmp_path / "adapter", "--step=6", "--adapter")
    episodes = [e for g in load_groups(saved_steps(run.rollouts)[7]).values() for e in g.episodes]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert abs(reference.gaps(model, episodes[:4])).max() < 1e-4
    assert abs(reference.gaps(reference.load(tiny_model("qwen2")), episodes[:4])).max() > 0.05
    assert not list(run.hf.glob("adapter*"))
    weights = [
        sum(f.stat().st_size for f in d.rglob("*")) for d in (run.hf, run.checkpoints / "step6")
    ]
    assert weights[1] < weights[0]


def test_reward_metrics_come_again_from_the_rollouts(run, capsys):
    lines = list(map(json.loads, command(capsys, "metrics", run.path).splitlines()))
    ours = ("reward/", "reply/", "samples/", "dataset/", "eval/", "logged/", "staleness/", "step")
    assert len(lines) == 8
    for line, logged in zip(lines, tiny.read_jsonl(run.metrics), strict=True):
        assert {name for name in logged if name.startswith(ours)} <= line.keys()
        assert line == pytest.approx({name: logged[name] for name in line}, rel=1e-6)


def test_rollouts_without_the_later_fields_still_open(run, tmp_path, capsys):
    copy = RunDir(shutil.copytree(run.path, tmp_path / "copy"))
    file = saved_steps(copy.rollouts)[1]
    file.with_suffix(".gaps.npy").unlink()
    later = ("wrong", "logged", "answer", "turns")
    tiny.write_jsonl(file, [{k: r[k] for k in r if k not in later} for r in tiny.read_jsonl(file)])
    old, new = (json.loads(command(capsys, "metrics", r.path).splitlines()[1]) for r in (copy, run))
    assert new.keys() - old.keys() == {"reward/wrong", "logged/calls"} and old.items() < new.items()
    assert "left out" not in command(capsys, "report", copy.path)
    file.write_text("")
    assert "it is empty" in command(capsys, "metrics", copy.path, status=1)


@pytest.mark.parametrize("step", [2, 6])
def test_a_replay_gives_the_logged_step_and_writes_nothing(step, run, capsys):
    files = {file: file.stat().st_mtime_ns for file in run.path.rglob("*")}
    replayed = json.loads(command(capsys, "replay", run.path, f"--step={step}", "--json"))
    logged = {name: tiny.read_jsonl(run.metrics)[step][name] for name in replayed}
    assert {"loss/total", "loss/kl", "loss/teacher_kl", "optim/grad_norm"} < replayed.keys()
    assert replayed == pytest.approx(logged, rel=1e-3, abs=2e-5)
    assert files == {file: file.stat().st_mtime_ns for file in run.path.rglob("*")}


def test_a_replay_under_another_objective_starts_from_the_same_weights(run, capsys):
    out = command(capsys, "replay", run.path, "--step", 6, "objective=dr_grpo", "teacher=null")
    rows = {name: values for name, *values in map(str.split, out.splitlines())}
    assert float(rows["parity/logprob_gap_max"][1]) < 1e-3
    assert float(rows["samples/dropped_truncated"][0]) > float(rows["samples/dropped_truncated"][1])
    assert len(set(rows["optim/grad_norm"])) == 2 and "loss/kl" not in rows


def test_naming_a_preset_keeps_the_runs_own_keys(run, capsys):
    assert main(["replay", str(run.path), "--step=1", "objective.name=grpo"]) == 0
    out, err = capsys.readouterr()
    assert "loss/kl" in out
    assert re.findall(r"objective\.(\w+) was", err) == ["name", "clip_high", "normaliser"]


def test_a_starting_model_that_has_changed_is_refused(run, tiny_model, tmp_path, capsys):
    copy, base = RunDir(shutil.copytree(run.path, tmp_path / "copy")), str(tiny_model("qwen2"))
    for file in (copy.config, copy.description / "adapter_config.json"):
        file.write_text(file.read_text().replace(base, str(run.hf)))
    export, replay = ["export", copy.path, tmp_path / "out"], ["replay", copy.path, "--step=3"]
    assert "has changed since the run began" in command(capsys, *replay, status=1)
    copy.inputs.unlink()  # A folder from before 0.7.0 has only the adapters' own digest.
    for args in (export, replay):
        assert "not the weights that the adapters" in command(capsys, *args, status=1)
    file.unlink()
    assert file.name in command(capsys, "export", copy.path, tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_replayed_or_exported_is_named(run, tmp_path, capsys):
    assert "holds steps 1 to 7" in command(capsys, "replay", run.path, "--step=9", status=1)
    assert "can change only" in command(capsys, "replay", run.path, "--step=1", "seed=1", status=1)
    copy = RunDir(shutil.copytree(run.path, tmp_path / "copy"))
    saved_steps(copy.rollouts)[5].unlink()
    assert "lacks step 5" in command(capsys, "replay", copy.path, "--step=6", status=1)
    copy.config.write_text(re.sub(r"\nlora:.*?\n(?=\w)", "\n", copy.config.read_text(), flags=re.S))
    assert "no lora" in command(capsys, "export", copy.path, tmp_path / "a", "--adapter", status=1)
