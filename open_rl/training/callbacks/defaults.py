"""The callbacks that every Trainer gets from the train module, as it gets OLMo-core's defaults."""

from pathlib import Path

from olmo_core.io import is_url
from olmo_core.train import Trainer
from olmo_core.train.callbacks import Callback

from open_rl.config import Config
from open_rl.model.source import ModelSource
from open_rl.storage.run_dir import RunDir
from open_rl.training.callbacks.interrupt import InterruptCallback
from open_rl.training.callbacks.progress import ProgressCallback
from open_rl.training.callbacks.run_folder import RunFolderCallback
from open_rl.training.callbacks.solved import SolvedCallback
from open_rl.training.callbacks.step_metrics import StepMetricsCallback


def add_default_callbacks(trainer: Trainer, config: Config | None, model: ModelSource) -> None:
    """Add each default, unless the Trainer already has a callback of that class."""
    defaults: list[Callback] = [ProgressCallback(), StepMetricsCallback()]
    defaults += [InterruptCallback(), SolvedCallback()]
    folder = Path(trainer.save_folder)
    saves_locally = not (trainer.no_checkpoints or is_url(trainer.save_folder))
    if config and saves_locally and folder.name == "checkpoints":
        defaults.append(RunFolderCallback(RunDir(folder.parent), config, model))
    for callback in defaults:
        if not trainer.has_callback(type(callback)):
            trainer.add_callback(type(callback).__name__, callback)
