"""Whatever ends a run, or damages its folder, the steps that it has taken are not lost."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import live
import tiny
from open_rl import cli, load_config, make_plan
from open_rl.config.file import dump_config
from open_rl.errors import NoSignalError, RunDirError
from open_rl.rollout import saving
from open_rl.rollout.metrics import step_metrics
from open_rl.rollout.stream import StepGroups, StreamState
from open_rl.run.inputs import Inputs
from open_rl.run.rollout_parts import build_empty_steps
from open_rl.run.sizing.disk import peak_model_bytes
from open_rl.storage.run_dir import RunDir
from open_rl.types import Episode, Group, Score, Task

pytestmark = pytest.mark.slow
# A surrogate runs in the trainer's process, so it can act on that process in the third step.
SURROGATE = """
import os, pathlib, pty, signal
def lose(ours, theirs):
    os.close(theirs)
    os.dup2(ours, 1)
def surrogate(ratio, advantages):
    if pathlib.Path(__file__).with_name("run").joinpath("rollouts/step_000003.jsonl").exists():
        {action}
    return -advantages * ratio
"""
REWARDS = """
def breaking(completions, trainer_state):
    if trainer_state.global_step >= 2:
        raise ConnectionError("the judge is down")
    return digits(completions)
def learnt(completions, trainer_state):
    return [1] * len(completions) if trainer_state.global_step >= 2 else digits(completions)
def choosy(completions, prompts):
    return [None] * len(completions) if "31?" in str(prompts) else digits(completions)
"""


def write_run(folder, model, action="pass", reward="digits", **sections):
    (folder / "surrogate.py").write_text(SURROGATE.format(action=action))
    settings = {
        "objective": {"surrogate": f"{folder / 'surrogate.py'}:surrogate", "kl_coef": 0.01},
        "reward": f"{folder / 'rewards.py'}:{reward}",
        "rollout": {"max_staleness": 0, "prompts_per_step": 2},
        "eval": {"samples_per_prompt": 1},
    }
    config = tiny.write_run(folder, model, **settings | sections)
    (folder / "rewards.py").write_text(tiny.DIGITS_REWARD + REWARDS)
    return config


def saved(folder):
    return list(RunDir(folder / "run").saved_checkpoints())


def steps_logged(run):
    return [line["step"] for line in tiny.read_jsonl(run / "metrics.jsonl")]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    config = write_run(folder, tiny_model(), checkpoint={"every": 2})
    tiny.open_rl("train", config)
    return config, folder / "run"


@pytest.fixture
def copy(finished, tmp_path, capsys):
    """A copy of the finished run, and a function that returns the error of a command on it."""
    run = shutil.copytree(finished[1], tmp_path / "run")

    def error_of(*command):
        assert cli.main(list(map(str, command))) == 1
        return capsys.readouterr().err

    resume = ("check", finished[0], f"run_dir={run}", "steps=5")
    return run, resume, error_of


@pytest.mark.parametrize(
    "action",
    ["os.kill(os.getpid(), signal.SIGHUP)", "lose(*os.pipe()[::-1])", "lose(*pty.openpty()[::-1])"],
    ids=["hangup", "closed pipe", "lost terminal"],
)
def test_a_run_that_loses_its_user_saves_first(action, tiny_model, tmp_path):
    config = write_run(tmp_path, tiny_model(), action, steps=50, data={"eval": None})
    assert tiny.open_rl("train", config, status=130).stderr == ""
    assert saved(tmp_path) == [steps_logged(tmp_path / "run")[-1]] and saved(tmp_path) in ([3], [4])


def test_a_step_whose_surrogate_fails_is_repeated_exactly(finished, tiny_model, tmp_path):
    config, run = write_run(tmp_path, tiny_model(), "1 / 0"), tmp_path / "run"
    assert "ZeroDivisionError" in tiny.open_rl("train", config, status=1).stderr
    assert saved(tmp_path) == [2] and steps_logged(run) == [0, 1, 2]
    write_run(tmp_path, tiny_model())
    lines = (run / "metrics.jsonl").read_text().replace("\n", "\r\n\r\n")
    (run / "metrics.jsonl").write_text("\ufeff" + lines.rstrip(), newline="")
    assert "surrogate.py has changed" in tiny.open_rl("train", config).stdout
    assert steps_logged(run) == list(range(5))
    ours, theirs = (load_file(folder / "hf/model.safetensors") for folder in (run, finished[1]))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_surrogate_that_fails_on_one_rank_saves_on_all(tiny_model, tmp_path):
    """It fails in its backward pass, since it changes a tensor that the gradient needs."""
    action = "ratio = ratio.exp().mul_(2) if os.environ['RANK'] == '1' else ratio"
    config = write_run(tmp_path, tiny_model(), action, data={"eval": None})
    result = tiny.open_rl("train", config, "resources.ranks=2", status=1)
    assert "surrogate failed in the backward pass" in result.stderr and saved(tmp_path) == [2]


def test_a_reward_that_keeps_failing_uses_up_no_step_and_no_prompt(tiny_model, tmp_path):
    config, run = write_run(tmp_path, tiny_model(), reward="breaking"), tmp_path / "run"
    result = tiny.open_rl("train", config, "rollout.retry_seconds=0", status=1)
    assert re.match("open-rl: RewardError: .*the judge is down", result.stderr)
    assert "no rewards differ" not in result.stdout and "Finished" not in result.stdout
    assert saved(tmp_path) == [2] and steps_logged(run) == [0, 1, 2]
    (tmp_path / "rewards.py").write_text(tiny.DIGITS_REWARD + REWARDS + "breaking = choosy")
    said = tiny.open_rl("train", config).stdout
    assert "rewards.py has changed" in said and "1 of 10 replies of test abstained" in said
    assert sorted(draws := live.draws(run)) == list(range(len(draws)))


def test_a_solved_task_ends_well(tiny_model, tmp_path):
    config, run = write_run(tmp_path, tiny_model(), reward="learnt", steps=50), tmp_path / "run"
    command = ("train", config, "rollout.max_empty_steps=2", "rollout.save_every=2")
    said = tiny.open_rl(*command).stdout
    assert "nothing is trained.\nFinished 4 steps" in tiny.open_rl(*command).stdout
    assert (
        "The training set is solved" in said
        and "eval at step 4" in said
        and "Finished 4 steps" in said
    )
    assert json.loads((run / "hf/open_rl.json").read_text())["checkpoint"] == "step4"
    names = sorted(file.name for file in (run / "rollouts").glob("step*"))
    assert names == ["step_000002.gaps.npy", "step_000002.jsonl", "step_000004.jsonl"]


@pytest.mark.parametrize(
    ("before", "score", "solved"),
    [
        ([0, 1], Score(1), True),
        ([0, 5], Score(5), True),
        ([0, 1], Score(0), False),
        ([1, 2], Score(1), False),
        ([0, 1], Score(1, wrong=True), False),
        ([0, 1], Score(None), False),
        ([1, 0], Score(1, {"format": 1, "accuracy": 0}), False),
        ([1, 0], Score(2, {"format": 1, "accuracy": 1}), True),
    ],
)
def test_only_full_rewards_count_as_solved(before, score, solved):
    def note(scores, status):
        episodes = [tiny.episode([1], [2], [0], score=score, status=status) for score in scores]
        groups = {0: Group(Task("", "", {}), episodes)}
        parts = (groups, {}) if status == "trained" else ({}, groups)
        return watch.note(StepGroups(*parts, StreamState()), step_metrics([groups[0]], 1))

    watch = build_empty_steps(
        tiny.config(rollout={"max_empty_steps": 2}, reward=["a.py:format", "a.py:accuracy"])
    )
    assert note(map(Score, before), "trained") is note([score] * 2, "equal_rewards") is None
    if solved:
        assert "earned the full reward" in note([score] * 2, "equal_rewards")
    else:
        with pytest.raises(NoSignalError):
            note([score] * 2, "equal_rewards")


def zero_8_kib(checkpoint):
    with max(checkpoint.rglob("*.distcp"), key=lambda f: f.stat().st_size).open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(8192))


def remove_dotfiles(checkpoint):
    for file in list(checkpoint.parents[1].rglob(".*")):
        file.unlink()


def cut(checkpoint):
    for file in checkpoint.rglob("*.distcp"):
        file.write_bytes(file.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (zero_8_kib, "distcp does not match its checksum"),
        (cut, "distcp does not match its checksum"),
        (remove_dotfiles, ".metadata.json is missing"),
        (lambda checkpoint: (checkpoint / "train/rank0.pt").unlink(), "rank0.pt is missing"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_nothing_is_removed(damage, cause, copy, tmp_path):
    run, resume, error_of = copy
    damage(run / "checkpoints/step4")
    before = contents(run)
    refusal = error_of(*resume)
    assert cause in refusal and "move it away to resume from step2" in refusal
    assert cause in error_of("export", run, tmp_path / "out")
    assert contents(run) == before and not (tmp_path / "out").exists()


def test_a_checkpoint_without_checksums_exports_unless_it_is_cut(copy, tmp_path):
    run, _, error_of = copy
    (run / "checkpoints/step4/checksums.json").unlink()
    assert cli.main(["export", str(run), str(tmp_path / "whole")]) == 0
    cut(run / "checkpoints/step4")
    assert "step4 does not load" in error_of("export", run, tmp_path / "cut")


def test_a_run_whose_last_checkpoint_was_moved_away_takes_its_steps_again(copy, finished):
    shutil.rmtree(copy[0] / "checkpoints/step4")
    said = tiny.open_rl("train", finished[0], f"run_dir={copy[0]}").stdout
    assert "Resuming from step 2" in said and "Finished 4 steps" in said


def test_a_run_with_no_checkpoint_keeps_its_earlier_results(copy, finished):
    run = RunDir(copy[0])
    shutil.rmtree(run.checkpoints), shutil.rmtree(run.hf)
    for _ in range(2):
        with run.claim(tiny.config(), "digest"):
            assert not run.metrics.exists() and not run.rollouts.exists()
    (aside,) = run.earlier.iterdir()
    assert steps_logged(aside) == list(range(5)) and live.draws(aside) == live.draws(finished[1])
    assert cli.main(["metrics", str(aside)]) == 0


def test_a_run_keeps_the_ratio_that_it_began_with(copy):
    """The folder is made to look as 0.5.0 left it, with the default surrogate and its old ratio."""
    run, resume, error_of = copy
    saved_config, resume = run / "config.yaml", (*resume, "objective.surrogate=clip")
    old = ["objective.surrogate=clip", "objective.ratio_to=sampler"]
    saved_config.write_text(dump_config(load_config(saved_config, old)))
    (run / "inputs.json").unlink()
    assert "ratio_to was 'sampler'" in error_of(*resume, "objective.ratio_to=trainer")
    assert "Resuming from step 4" in tiny.open_rl("train", *resume[1:]).stdout
    assert load_config(saved_config).objective.ratio_to == "sampler"


def change_weights(model):
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def change_rows(folder):
    rows = tiny.read_jsonl(folder / "train.jsonl")
    tiny.write_jsonl(folder / "train.jsonl", [row | {"level": 2} for row in rows])


CHANGES = {
    "model": lambda folder: change_weights(folder / "model"),
    "teacher": lambda folder: change_weights(folder / "teacher"),
    "template": lambda folder: (folder / "model/chat_template.jinja").write_text("{{ messages }}"),
    "rows": change_rows,
    "game": lambda folder: (folder / "game.py").write_text(GAME + "# Edited."),
}
GAME = """
import open_rl
class Game(open_rl.Env):
    def step(self, reply):
        return open_rl.Feedback("", len(reply), True)
"""


@pytest.mark.parametrize(
    ("settings", "change", "refused", "message"),
    [
        ("objective.kl_coef=0.1", "model", True, "it is the KL reference"),
        ("lora.rank=2", "model", True, "the base of the adapters"),
        ("teacher=teacher", "teacher", True, "teacher: teacher has changed"),
        ("seed=0", "template", True, "config or tokenizer of model"),
        ("env=game.py:Game", "rows", True, "the env makes its problems"),
        ("seed=0", "model", False, "which a resume does not use"),
        ("seed=0", "rows", False, "other columns of data.train"),
        ("env=game.py:Game", "game", False, "game.py has changed"),
    ],
)
def test_a_resume_notices_other_inputs(
    settings, change, refused, message, tiny_model, tmp_path, monkeypatch
):
    async def no_preflight(*_):
        """These cases need no workers, which take a second to start."""

    def inputs():
        return Inputs(make_plan(load_config(config, [settings])), run)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("open_rl.run.plan.try_episodes", no_preflight)
    shutil.copytree(tiny_model(), "model"), shutil.copytree(tiny_model(), "teacher")
    Path("game.py").write_text(GAME)
    config, run = tiny.write_run(tmp_path, "model"), RunDir("run")
    with run.claim((first := inputs()).plan.config, first.plan.prompts_digest):
        first.record()
    (run.checkpoints / "step2").mkdir(parents=True)
    assert inputs().compare() == []
    CHANGES[change](tmp_path)
    if refused:
        with pytest.raises(RunDirError, match=message):
            inputs().compare()
    else:
        (said,) = inputs().compare()
        assert message in said


def test_rollouts_leave_room_for_the_checkpoints_to_come(finished, tmp_path, monkeypatch):
    plan, told = make_plan(load_config(finished[0], ["steps=100"])), []
    real = sum(map(len, contents(finished[1] / "checkpoints/step4").values()))
    export = (finished[1] / "hf/model.safetensors").stat().st_size
    needed = 4 * real + export  # Three are kept, and a fourth is written beside them.
    saver = saving.RolloutSaver(tmp_path / "rollouts", 1, peak_model_bytes(plan), told.append)
    groups = {0: Group(Task("", "", {}), [Episode([1], [2], [0])])}
    for step, free in enumerate([2 * needed, needed, needed // 2, 2 * needed], 1):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        saver.save_step(step, groups)
    assert [file.name for file in sorted(contents(tmp_path))] == [
        "step_000001.jsonl",
        "step_000004.jsonl",
    ]
    assert len(told) == 1 and "From step 2" in told[0]
