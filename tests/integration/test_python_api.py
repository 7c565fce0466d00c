"""`open_rl.train`, and the parts in a user's own Trainer, as an OLMo-core user would try them."""

import asyncio
import json
import logging
import os
import signal
import threading
from pathlib import Path

import pytest
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback

import forks
import open_rl
import tiny
from open_rl.errors import ConfigError

# The script that the manual of 0.5.0 showed, which must keep working as it is.
RELEASED_SCRIPT = """
from pathlib import Path

from olmo_core.train import Duration, TrainerConfig

import open_rl

out = Path("out")
config = open_rl.load_config("config.yaml", ["steps=2"])
plan = open_rl.make_plan(config)
sizing = open_rl.size_run(plan)

with open_rl.Rollouts(plan, sizing, logs=out / "logs") as rollouts:
    TrainerConfig(
        save_folder=str(out / "checkpoints"),
        device=sizing.trainer.device,
        max_duration=Duration.steps(config.steps),
        callbacks={
            "weights": open_rl.WeightSyncCallback(rollouts),
            "parity": open_rl.ParityCallback(),
            "eval": open_rl.EvalCallback(rollouts, every=50),
            "metrics": open_rl.MetricsFileCallback(out / "metrics.jsonl"),
            "checkpoint": open_rl.CheckpointCallback(every=50),
        },
    ).build(
        open_rl.GRPOTrainModule(config, plan.model, sizing.trainer, plan.teacher),
        open_rl.RolloutDataLoader(rollouts, out),
    ).fit()
"""


def run_script(folder, text):
    os.chdir(folder)
    exec(text, {"__name__": "__main__"})


def succeed(function, *args):
    result = forks.run(function, *args)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_released_script_logs_rewards_and_leaves_a_run_folder(tiny_model, tmp_path):
    tiny.write_run(tmp_path, tiny_model(), data={"eval": []})
    printed = succeed(run_script, tmp_path, RELEASED_SCRIPT)
    steps = tiny.read_jsonl(tmp_path / "out/metrics.jsonl")[-2:]
    assert [step["step"] for step in steps] == [1, 2]
    assert f"step 2/2  reward {steps[1]['reward/mean']:.3f}" in printed
    tiny.open_rl("export", tmp_path / "out", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").is_file()
    tiny.open_rl("report", tmp_path / "out")
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.slow
def test_under_torchrun_the_released_script_shards_the_model(tiny_model, tmp_path, monkeypatch):
    tiny.write_run(tmp_path, tiny_model())
    monkeypatch.chdir(tmp_path)
    again = "open_rl.train(config, ['steps=1'])\n"  # It makes a second process group.
    Path("script.py").write_text(
        RELEASED_SCRIPT + "assert sizing.trainer.shard_degree == 2\n" + again
    )
    tiny.open_rl("script.py", launcher=tiny.torchrun(2))
    assert "eval/test/reward" in tiny.read_jsonl("out/metrics.jsonl")[-1]
    assert len(list(Path("out/checkpoints/step2/train").iterdir())) == 2
    assert Path("run/hf/model.safetensors").is_file()


def fit_for(file, duration, callbacks=None):
    plan, out = open_rl.make_plan(file), file.with_name("out")
    sizing = open_rl.size_run(plan)
    with open_rl.Rollouts(plan, sizing, out / "logs", out / "rollouts") as rollouts:
        TrainerConfig(
            save_folder=str(out / "checkpoints"),
            device="cpu",
            max_duration=duration,
            callbacks=open_rl.build_callbacks(plan, rollouts, out) | (callbacks or {}),
        ).build(
            open_rl.GRPOTrainModuleConfig.from_config(plan.config).build(
                plan.model, sizing.trainer
            ),
            open_rl.RolloutDataLoader(rollouts, out),
        ).fit()


@pytest.mark.slow
def test_the_trainers_duration_is_the_only_one(tiny_model, tmp_path):
    """The config has 2 steps, and an epoch of its 30 prompts has 3."""
    sections = {"optim": {"schedule": "linear"}, "rollout": {"prompts_per_step": 10}}
    file = tiny.write_run(tmp_path, tiny_model(), steps=2, **sections)
    (tmp_path / "rewards.py").write_text(
        "def digits(completions, trainer_state, log_metric, **_):\n"
        "    log_metric('last_step', trainer_state.max_steps)\n"
        "    return list(range(len(completions)))\n"
    )
    succeed(fit_for, file, Duration.steps(4))
    succeed(fit_for, file, Duration.epochs(2))  # This resumes in the middle of the second epoch.
    steps = tiny.read_jsonl(tmp_path / "out/metrics.jsonl")[1:]
    rates = [1, 3 / 4, 2 / 4, 1 / 4, 2 / 6, 1 / 6]
    assert [step["optim/lr"] / 2e-3 for step in steps] == pytest.approx(rates)
    assert [step["logged/last_step"] for step in steps] == [4, 4, 4, 4, 6, 6]
    assert [step["step"] for step in steps if "eval/test/reward" in step] == [4, 6]


class SignalWhileWaiting(Callback):
    def __init__(self, gate):
        self.gate = gate

    def pre_optim_step(self):
        self.gate.touch()  # From now on, the reward hangs.

    def post_step(self):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()


@pytest.mark.slow
def test_sigterm_ends_a_users_trainer_that_waits_for_rollouts(tiny_model, tmp_path):
    file = tiny.write_run(tmp_path, tiny_model(), rollout={"max_staleness": 0})
    (tmp_path / "rewards.py").write_text(
        "import os, time\n"
        "def digits(completions, **_):\n"
        f"    while os.path.exists({str(tmp_path / 'gate')!r}): time.sleep(0.1)\n"
        "    return list(range(len(completions)))\n"
    )
    callbacks = {"signal": SignalWhileWaiting(tmp_path / "gate")}
    result = forks.run(fit_for, file, Duration.steps(4), callbacks)
    assert result.returncode == 1 and "Stopped" in result.stderr
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step1"]


def train_in_a_notebook(model, folder):
    import datasets

    class StopEarly(Callback):
        def post_step(self):
            Path(folder, f"rank{os.getenv('RANK', '0')}").write_text(str(self.step))
            if self.step == 3:
                self.trainer.max_duration = Duration.steps(3)

    def global_state():
        handlers = [signal.getsignal(name) for name in signal.valid_signals()]
        return dict(os.environ), handlers, logging.getLogger("olmo_core").level

    async def cell():
        rows, scale = [{"question": f"write digits {i}?"} for i in range(8)], 8
        config = {
            "model": model,
            "run_dir": folder / "run",
            "data": {"train": rows, "eval": {"held": datasets.Dataset.from_list(rows[:2])}},
            "reward": lambda completions, **_: [i / scale for i in range(len(completions))],
            "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_tokens": 8},
        }
        before = global_state()
        open_rl.train(config | {"steps": 2})
        config["reward"] = lambda completions, **_: [-i / scale for i in range(len(completions))]
        # This resumes on two ranks, and its callback has the name of one of ours.
        run = open_rl.train(config, ["resources.ranks=2"], callbacks={"eval": StopEarly()})
        assert global_state() == before
        print(json.loads((run.hf / "open_rl.json").read_text())["checkpoint"])

    asyncio.run(cell())


@pytest.mark.slow
def test_train_takes_objects_twice_in_a_running_event_loop(tiny_model, tmp_path):
    printed = succeed(train_in_a_notebook, tiny_model(), tmp_path)
    assert printed.endswith("step3\n") and "Resuming from step 2" in printed
    assert "object:lambda has changed" in printed
    assert [file.read_text() for file in tmp_path.glob("rank*")] == ["3", "3"]
    *_, second, third = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")
    assert (second["reward/mean"], third["reward/mean"]) == (1.5 / 8, -1.5 / 8)
    assert "eval/held/reward" in third


@pytest.mark.parametrize(
    ("config", "callbacks", "complaint"),
    [
        (7, None, "a path, a dict or a Config"),
        ({"model": "m", "data": {"train": "a"}, "stepz": 1}, None, "stepz: unknown key"),
        ({"model": "m", "data": {"train": "a"}}, [Callback()], "callbacks: expected a dict"),
        ({"model": "m", "data": {"train": "a"}}, {"a": Callback}, "callbacks: expected a dict"),
    ],
)
def test_train_refuses_a_wrong_argument_by_name(
    config, callbacks, complaint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=complaint):
        open_rl.train(config, callbacks=callbacks)
    assert not list(tmp_path.iterdir())
