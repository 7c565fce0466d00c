"""Saving and pruning, on OLMo-core's Trainer in this process."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from olmo_core.distributed.checkpoint import filesystem, load_keys
from olmo_core.train import Checkpointer, Duration, TrainerConfig
from olmo_core.train.callbacks import Callback

import reference
import tiny
from mock_s3 import serve_s3
from open_rl import CheckpointCallback, GRPOTrainModule, ModelSource, rank_batches
from open_rl.config.file import load_config
from open_rl.errors import ConfigError, StorageError
from open_rl.storage.saved_rollouts import step_file
from open_rl.system.atomic import write_atomically
from open_rl.training.callbacks.step_metrics import StepMetricsCallback
from open_rl.training.loader import StepLoader
from open_rl.training.sizing import TrainerSizing


@dataclass
class Script(Callback):
    """Keeps each step's weights, logs `scores` as if evaluated, and runs `after[step]`."""

    scores: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    saved: list = field(default_factory=list)
    logged: dict = field(default_factory=dict)

    def log_metrics(self, step, metrics):
        self.logged.setdefault(step, {}).update(metrics)

    def post_checkpoint_saved(self, path):
        self.saved.append(Path(path).name)

    def post_step(self):
        state = self.trainer.train_module.model.state_dict()
        self.weights[self.step] = {name: weight.clone() for name, weight in state.items()}
        for name in ("reward", "loss") if self.step in self.scores else ():
            self.trainer.record_metric(f"eval/test/{name}", self.scores[self.step])
        self.after.get(self.step, list)()


@pytest.fixture
def fit(tiny_model, tmp_path):
    episodes, advantages = reference.random_episodes(reference.load(tiny_model()), seed=0, groups=1)

    class Loader(StepLoader):
        def next_batch(self):
            return rank_batches(episodes, advantages, 512)[0]

    def run(steps, script=None, save_folder=tmp_path, **options):
        config = tiny.config(tiny_model(), steps=steps, optim={"lr": 1e-3})
        module = GRPOTrainModule(config, ModelSource.open(config.model), TrainerSizing())
        callbacks = {"script": script or Script(), "checkpoint": CheckpointCallback(**options)}
        TrainerConfig(
            save_folder=str(save_folder),
            work_dir=str(tmp_path),
            device="cpu",
            max_duration=Duration.steps(steps),
            callbacks=callbacks | {"speed": StepMetricsCallback()},
        ).build(module, Loader(tmp_path, steps_per_epoch=100)).fit()
        return names(tmp_path)

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_training_goes_on_during_a_write_and_does_not_change_it(fit, tmp_path, monkeypatch):
    write, allowed, seen = filesystem._write_items, threading.Event(), []
    monkeypatch.setattr(filesystem, "_write_items", lambda *a: allowed.wait(60) and write(*a))
    script = Script(after={5: lambda: (seen.extend(names(tmp_path)), allowed.set())})
    assert fit(6, script, every=3) == script.saved == ["step3", "step6"]
    assert seen == ["partial-step3"]
    logged = {(step, name) for step, names in script.logged.items() for name in names}
    waits = {(step, "checkpoint/save_duration_s") for step in (3, 6)}
    assert {pair for pair in logged if pair[1].startswith("checkpoint/")} == waits
    (saved,) = load_keys(tmp_path / "step3" / "model_and_optim", ["model"])
    torch.testing.assert_close(saved, script.weights[3], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_a_failed_write_ends_the_run_and_costs_no_checkpoint(
    background, fit, tmp_path, monkeypatch
):
    def fail(*_):
        raise OSError(122, "Disk quota exceeded")

    script = Script(after={2: lambda: monkeypatch.setattr(filesystem, "_write_items", fail)})
    assert fit(1) == ["step1"]
    with pytest.raises(StorageError, match="step2: Disk quota exceeded"):
        fit(50, script, every=2, keep=1, background=background)
    assert names(tmp_path) == ["step1"] and max(script.weights) <= 4


@pytest.mark.parametrize("background", [True, False])
def test_a_checkpoint_over_the_quota_takes_the_room_of_the_oldest_rollouts(
    background, fit, tmp_path, monkeypatch
):
    write, files = (
        filesystem._write_items,
        [step_file(tmp_path / "rollouts", n) for n in (8, 9, 10)],
    )

    def within_quota(*arguments):
        if files[1].exists():
            raise OSError(122, "Disk quota exceeded")
        return write(*arguments)

    monkeypatch.setattr(filesystem, "_write_items", within_quota)
    for file in files:
        write_atomically(file, bytes(4_000_000))
    kept = fit(6, every=2, keep=1, background=background, rollouts=tmp_path / "rollouts")
    assert kept == ["rollouts", "step6"] and [file.exists() for file in files] == [
        False,
        False,
        True,
    ]


def test_metrics_are_logged_before_their_checkpoint_is_written(fit, monkeypatch):
    script, write, logged = Script({2: 0.5}), filesystem._write_items, []
    monkeypatch.setattr(
        filesystem, "_write_items", lambda *a: logged.append(2 in script.logged) or write(*a)
    )
    fit(2, script)
    assert logged and all(logged)


def test_a_save_through_the_trainer_is_committed_too(fit, tmp_path):
    script = Script(after={1: lambda: script.trainer.save_checkpoint_async()[1].result(60)})
    assert fit(2, script) == script.saved == ["step1", "step2"]
    assert (tmp_path / "step1" / "checksums.json").exists()


@pytest.mark.slow
def test_a_save_folder_in_a_bucket_is_written_pruned_and_resumed(fit, tmp_path, monkeypatch):
    def steps():
        return {key.partition("/")[0] for key in s3.under("run/")}

    monkeypatch.chdir(tmp_path)
    options = {"save_folder": "s3://bucket/run", "every": 1, "keep": 1, "background": True}
    with serve_s3(tmp_path, monkeypatch) as s3:
        s3.objects["run/step2/train/rank7.pt"] = b"left by a killed save"
        assert "s3:" not in fit(2, **options)
        assert steps() == {"step2"} and "train/rank7.pt" not in s3.under("run/step2/")
        s3.refused = ".metadata.json"
        with pytest.raises(StorageError, match=r"bucket/run/step3: .*AccessDenied") as error:
            fit(3, **options)
        assert "hunter2" not in str(error.value) and "step2" in steps()
        s3.refused = None
        fit(3, resumed := Script(), **options)
        assert steps() == {"step3"} and list(resumed.weights) == [3]
    fit(3, local := Script(), save_folder=tmp_path / "local")
    torch.testing.assert_close(resumed.weights[3], local.weights[3], atol=0, rtol=0)


def test_any_error_saves_unless_it_cuts_an_update_short(fit, tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        fit(9, Script(after={2: lambda: 1 / 0}))
    breaking = {3: lambda: monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        fit(9, Script(after=breaking))
    assert names(tmp_path) == ["step2"]


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "best"), [("reward", [3, 5]), ("loss", [1, 7])])
def test_the_best_are_kept_through_a_resume(metric, best, fit, tmp_path):
    scores = {1: 0.1, 3: 0.9, 5: 0.7, 7: 0.2, 9: 0.7}
    options = {"every": 2, "keep": 1, "best_metric": f"eval/test/{metric}", "keep_best": 2}
    fit(4, Script(scores), **options)
    (tmp_path / "partial-step9").mkdir()
    assert fit(10, Script(scores), **options) == sorted(f"step{step}" for step in [*best, 10])


def test_a_best_metric_that_no_evaluation_gives_is_refused(tmp_path):
    config = tiny.write_run(tmp_path, "model")
    load_config(config, ["checkpoint.best_metric=eval/test/pass@4"])
    with pytest.raises(ConfigError, match="did you mean eval/test/reward"):
        load_config(config, ["checkpoint.best_metric=eval/tset/reward"])


@pytest.mark.slow
def test_a_job_with_too_little_memory_for_a_copy_saves_in_the_foreground(
    fit, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4")
    monkeypatch.delattr(Checkpointer, "save_async")
    assert fit(3, every=2) == ["step2", "step3"]
