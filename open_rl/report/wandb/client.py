"""The wandb client, for a worker: its calls and its exit hook can wait for ever on wandb-core."""

import os
import re
import signal
from pathlib import Path
from typing import Any

import psutil
import wandb

from open_rl.errors import ConfigError
from open_rl.report.wandb.tables import RolloutTables
from open_rl.system.processes import Finalizer

# A refusal has the same type as an outage, and often only the server's own words.
_OUTAGE = re.compile(r"deadline exceeded|Timed out|giving up|invalid character|error 5\d\d")


class WandbRun:
    _tables: RolloutTables | None = None

    def start(self, options: dict[str, Any], timeout: float) -> tuple[str | None, Path, str | None]:
        """Returns the run's URL and folder, and why it is offline if it was not meant to be."""
        outage = None
        try:
            self._init(options, init_timeout=timeout)
        except wandb.Error as error:
            if not _OUTAGE.search(str(error)):
                raise ConfigError(f"wandb: {error} (wandb.mode=offline needs no account)") from None
            outage = str(error).partition("\n")[0]
            wandb.teardown()  # This wandb-core would say that the run's id is in use.
            self._end_core.run()
            self._init(options | {"mode": "offline"})
        # wandb's own step cannot go back, and a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")
        return None if self._run.offline else self._run.url, Path(self._run.dir).parent, outage

    def show_rollouts(self, folder: Path, every: int, last_step: int) -> None:
        self._tables = RolloutTables(self._run, folder, every, last_step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "step": step})
        if self._tables:
            self._tables.follow(step, metrics)

    def finish(self, exit_code: int, table_seconds: float) -> None:
        if self._tables:
            self._tables.finish(table_seconds)
        self._run.finish(exit_code=exit_code)

    def _init(self, options: dict[str, Any], **settings: Any) -> None:
        wandb.setup()
        # wandb-core has a process group of its own, and a frozen one would not see us die.
        groups = [-child.pid for child in psutil.Process().children()]
        self._end_core = Finalizer('kill -s KILL -- "$@"', *groups)
        trainer = os.getppid()  # System metrics and the website's stop button are about it.
        settings |= {"x_stats_pid": trainer, "stop_fn": lambda: os.kill(trainer, signal.SIGINT)}
        self._run = wandb.init(**options, settings={"silent": True, "console": "off", **settings})
