"""The train module with OLMo-core's own optimizer, scheduler and data-parallel configs."""

import copy
import json
from unittest.mock import Mock

import pytest
import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelConfig, DataParallelType
from olmo_core.optim import (
    AdamWConfig,
    LinearWithWarmup,
    LionConfig,
    OptimGroupOverride,
    SkipStepAdamWConfig,
)
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import CheckpointerCallback

import reference
import tiny
import trainers
from open_rl import GRPOTrainModuleConfig, RolloutDataLoader, rank_batches
from open_rl.config import LoraConfig
from open_rl.errors import ConfigError, RolloutError
from open_rl.training import models
from open_rl.training.loader import StepLoader
from open_rl.training.sizing import TrainerSizing


@pytest.fixture(scope="module")
def batch(tiny_model):
    return reference.random_episodes(reference.load(tiny_model()), 0, groups=1)


@pytest.mark.parametrize("kind", [AdamWConfig, SkipStepAdamWConfig, LionConfig])
def test_an_optimizer_steps_as_olmo_core_builds_it_and_resumes_exactly(kind, batch, tiny_model):
    config = GRPOTrainModuleConfig(optim=kind(lr=1e-2, weight_decay=0.1), max_grad_norm=None)
    module, plain = config.build(tiny_model()), config.build(tiny_model())
    untouched = config.optim.build(plain.model)
    for _ in range(2):
        saved = copy.deepcopy(module.state_dict())
        trainers.run(module, *batch)
        module.apply_gradients()
        trainers.run(plain, *batch)
        untouched.step()
    resumed = config.build(tiny_model())
    resumed.load_state_dict(saved)
    trainers.run(resumed, *batch)
    resumed.apply_gradients()
    for other in (plain, resumed):
        torch.testing.assert_close(
            other.model.state_dict(), module.model.state_dict(), atol=0, rtol=0
        )


def test_a_scheduler_scales_the_rate_of_each_group(batch, tiny_model):
    frozen = OptimGroupOverride(["embeddings.weight"], {"lr": 1e-2})
    module = GRPOTrainModuleConfig(
        optim=AdamWConfig(lr=1e-3, group_overrides=[frozen]),
        scheduler=LinearWithWarmup(warmup=4),
    ).build(tiny_model("olmo2"))
    module._trainer = Mock(global_step=1, max_steps=9)
    trainers.run(module, *batch)
    module.optim_step()
    assert sorted(group["lr"] for group in module.optimizer.param_groups) == [1e-3 / 4, 1e-2 / 4]


def test_the_defaults_are_those_of_a_config():
    assert GRPOTrainModuleConfig() == GRPOTrainModuleConfig.from_config(
        tiny.config(), run_config=None, scheduler=GRPOTrainModuleConfig().scheduler
    )


@pytest.mark.parametrize(
    ("name", "options", "shards"),
    [("fsdp", {}, 8), ("ddp", {}, 1), ("hsdp", {"num_replicas": 2}, 4)],
)
def test_dp_config_sets_the_shards_and_the_precision(name, options, shards, monkeypatch):
    monkeypatch.setattr(models, "get_world_size", lambda: 8)
    monkeypatch.setattr(models.ModelBuilder, "_join_mesh", Mock())
    dp = DataParallelConfig(DataParallelType(name), DType.bfloat16, **options)
    sizing = models.ModelBuilder(GRPOTrainModuleConfig(dp_config=dp), TrainerSizing()).sizing
    assert (sizing.shard_degree, sizing.precision) == (shards, "bfloat16")


def test_ranks_that_have_not_joined_a_group_are_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="prepare_training_environment"):
        GRPOTrainModuleConfig().build(tiny_model())


def test_the_loader_never_asks_for_rollouts_by_itself(tmp_path):
    rollouts = Mock(steps_per_epoch=3)
    with pytest.raises(RolloutError, match="WeightSyncCallback"):
        next(iter(RolloutDataLoader(rollouts, tmp_path)))
    assert not rollouts.method_calls


def trainer_for(module, batch, folder, duration):
    class Loader(StepLoader):
        def next_batch(self):
            return rank_batches(*batch, 512)[0] | {"metrics": {"reward/mean": 0.5}}

    return TrainerConfig(
        save_folder=str(folder / "checkpoints"),
        device="cpu",
        max_duration=duration,
        callbacks={"stock": CheckpointerCallback(save_interval=1, pre_train_checkpoint=False)},
    ).build(module, Loader(folder, 9))


def test_a_users_trainer_describes_the_model_that_it_really_trains(
    batch, tiny_model, tmp_path, capsys
):
    """It has OLMo-core's own checkpointer, other adapters than its config, and a reused folder."""
    config = tiny.config(tiny_model(), lora={"rank": 4, "alpha": 4})
    lora = LoraConfig(rank=4, alpha=32)
    module = GRPOTrainModuleConfig.from_config(config, lora=lora).build(tiny_model())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/stale.jinja").touch()
    (tmp_path / "format.json").write_text('{"version": 1}')
    trainer_for(module, batch, tmp_path, Duration.steps(1)).fit()
    assert "step 1/1  reward 0.500" in capsys.readouterr().out
    assert json.loads((tmp_path / "model/adapter_config.json").read_text())["lora_alpha"] == 32
    assert not (tmp_path / "model/stale.jinja").exists()


def test_a_folder_with_a_config_of_its_own_is_left_alone(batch, tiny_model, tmp_path, caplog):
    (tmp_path / "config.yaml").write_text("mine")
    trainer_for(trainers.build(tiny_model()), batch, tmp_path, Duration.steps(1)).fit()
    assert (tmp_path / "config.yaml").read_text() == "mine" and "of its own" in caplog.text


def test_a_duration_in_tokens_needs_a_scheduler_in_tokens(batch, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="scheduler in tokens"):
        trainer_for(trainers.build(tiny_model()), batch, tmp_path, Duration.tokens(99))
