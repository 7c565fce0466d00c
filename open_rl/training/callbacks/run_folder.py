"""Makes the folder around a Trainer's checkpoints a run folder, which the commands can open."""

import logging
import shutil
from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import on_rank_zero
from open_rl.config import Config
from open_rl.errors import writing
from open_rl.model.export import save_description
from open_rl.model.lora import save_adapter_config
from open_rl.model.source import ModelSource
from open_rl.storage.run_dir import RunDir

log = logging.getLogger(__name__)


@dataclass
class RunFolderCallback(Callback):
    """Saves the run's config, and the model's config and tokenizer, which an export needs."""

    priority: ClassVar[int] = 4  # The files are there before any wait for the sampler can fail.

    run_dir: RunDir
    config: Config
    model: ModelSource

    def pre_train(self) -> None:
        on_rank_zero(self._save)

    def _save(self) -> None:
        run_dir, is_ours = self.run_dir, self.run_dir.format.exists()
        if not is_ours and (run_dir.config.exists() or run_dir.description.exists()):
            log.warning(
                f"{run_dir.path} has a config.yaml or model/ of its own, so `open-rl export` will "
                "not be able to read these checkpoints. Save them under a new folder."
            )
        elif not (is_ours and self.step):  # A resumed run keeps the files that it began with.
            module: Any = self.trainer.train_module
            lora = module.config.lora  # A script may have given the module other adapters.
            run_dir.record_config(self.config.model_copy(update={"lora": lora}))
            shutil.rmtree(run_dir.description, ignore_errors=True)  # It may be of another model.
            with writing(run_dir.description):
                save_description(self.model, run_dir.description)
                if lora:
                    save_adapter_config(lora, self.model, run_dir.description)
