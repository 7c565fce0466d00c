"""Logs to wandb, online or offline, from a child process.

OLMo-core's own callback is not used, because it demands an API key even offline, and fails to
finish on wandb 0.32.
"""

import logging
import secrets
import shlex
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from olmo_core.train.callbacks import Callback

from open_rl.cluster.ranks import on_rank_zero
from open_rl.config import Config, WandbConfig
from open_rl.errors import ActorError
from open_rl.storage.run_dir import RunDir
from open_rl.system.processes import private_folder
from open_rl.system.terminal import say
from open_rl.system.worker import Worker

logger = logging.getLogger(__name__)
_SERVER_SECONDS = 15.0  # If the server takes longer to answer at the start, the run goes offline.
_START_SECONDS = 60.0  # This limits the entire start, in case wandb-core itself hangs.
_FINISH_SECONDS = 10.0  # A cluster allows about 30 s after SIGTERM, checkpoint included.


@dataclass
class WandbCallback(Callback):
    """Logs metrics, and tables of any saved rollouts, to wandb from rank 0.

    No step waits for wandb. If wandb fails or hangs, training goes on without it after a warning.
    Only a refusal at the start, such as a rejected API key, is an error.

    :param config: The run's config, which wandb records. Its `wandb` section has the settings.
    :param folder: The run folder. Tables are read from its `rollouts/`, wandb writes to its
        `wandb/`, and its name is the default name of the wandb run.
    :param run_id: The id of the wandb run. A checkpoint restores it, so a resume continues the run.
    """

    priority: ClassVar[int] = 3  # A missing login should show before the sampler has started.

    config: Config
    folder: Path
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    _worker: Worker | None = None
    _logged: Future[None] | None = None  # The latest call to `log`.
    _files: Path | None = None  # wandb's folder for this launch, once wandb has started.
    _exit_code: int = 0
    _scratch: ExitStack = field(default_factory=ExitStack)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id = state_dict["run_id"]

    def pre_train(self) -> None:
        on_rank_zero(self._start)

    def _start(self) -> None:
        section = self.config.wandb or WandbConfig()
        options = section.model_dump(exclude_none=True, exclude={"table_every"})
        options = {"name": self.folder.name, **options, "id": self.run_id, "resume": "allow"}
        options |= {"dir": self.folder, "config": self.config.model_dump(mode="json")}
        run_dir = RunDir(self.folder)
        run_dir.logs.mkdir(parents=True, exist_ok=True)
        # wandb leaves temporary files behind, so it gets a folder that is deleted afterwards.
        env = {"TMPDIR": str(self._scratch.enter_context(private_folder()))}
        # By default, wandb's copies of each table pile up in the home folder. They go in the run
        # folder instead of the temporary one, because `wandb sync` needs them later.
        copies = str(run_dir.path.absolute() / "wandb" / "copies")
        env |= {"WANDB_DATA_DIR": copies, "WANDB_CACHE_DIR": copies}
        target = "open_rl.report.wandb.client:WandbRun"
        self._worker = Worker("wandb", target, log=run_dir.logs / "wandb.log", env=env)
        starting = self._worker.submit("start", options, _SERVER_SECONDS)
        if started := self._wait(starting, _START_SECONDS):
            url, self._files, outage = started
            say(f"wandb: {url or f'offline, in {self._files}'}")
            if outage:
                self._warn(f"wandb is out of reach ({outage}).")
            if every := section.table_every:  # A step with no saved rollouts gets no table.
                last_step = self.trainer.max_steps
                self._worker.submit("show_rollouts", run_dir.rollouts, every, last_step)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._worker and self._logged and self._logged.done():
            self._wait(self._logged)
        if self._worker:
            self._logged = self._worker.submit("log", step, dict(metrics))

    def on_error(self, exc: BaseException) -> None:
        # Finishing is left to `close`, so that it cannot delay the checkpoint after an error.
        self._exit_code = 1

    def close(self) -> None:
        if self._worker and self._files:
            # Tables get half of the time, so that a slow upload leaves time to finish the run.
            finishing = self._worker.submit("finish", self._exit_code, _FINISH_SECONDS / 2)
            self._wait(finishing, _FINISH_SECONDS)
        self._stop()

    def _wait(self, call: Future[Any], seconds: float = 0) -> Any:
        """Return the call's result. If it fails or times out, stop using wandb in this launch."""
        try:
            return call.result(seconds)
        except (ActorError, RuntimeError, TimeoutError):
            logger.info("A call to wandb failed", exc_info=True)
            self._warn("wandb has failed or does not answer; going on without it.")
            self._stop()

    def _warn(self, problem: str) -> None:
        sync = shlex.join(["wandb", "sync", "--no-skip-online", str(self._files)])
        logger.warning(problem + (f" To upload its data later: {sync}" if self._files else ""))

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()
        self._scratch.close()
