"""Logs a run to wandb from a worker process.

The trainer does not call wandb itself, because wandb's calls and its exit hook can wait for ever on
wandb-core, the background process that talks to the server.
"""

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

# wandb raises the same type of error for an outage as for a refusal, so only the text differs.
_OUTAGE = re.compile(r"deadline exceeded|Timed out|giving up|invalid character|error 5\d\d")


class WandbRun:
    """One wandb run. The trainer's wandb callback calls these methods through a `Worker`."""

    _tables: RolloutTables | None = None

    def start(self, options: dict[str, Any], timeout: float) -> tuple[str | None, Path, str | None]:
        """Start the run, offline if the server is down.

        Return the run's URL (None if it is offline), its local folder, and the outage if there was
        one.
        """
        outage = None
        try:
            self._init(options, init_timeout=timeout)
        except wandb.Error as error:
            if not _OUTAGE.search(str(error)):
                raise ConfigError(f"wandb: {error} (wandb.mode=offline needs no account)") from None
            outage = str(error).partition("\n")[0]
            wandb.teardown()  # The present wandb-core would say that the run's id is in use.
            self._end_core.run()
            self._init(options | {"mode": "offline"})
        # Charts use our `step` as their x axis. wandb's own step cannot go back, but a resumed run
        # repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")
        return None if self._run.offline else self._run.url, Path(self._run.dir).parent, outage

    def show_rollouts(self, folder: Path, every: int, last_step: int) -> None:
        """Also log the rollouts in `folder` as tables, once in `every` steps."""
        self._tables = RolloutTables(self._run, folder, every, last_step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "step": step})
        if self._tables:
            self._tables.follow(step, metrics)

    def finish(self, exit_code: int, table_seconds: float) -> None:
        """End the run, after waiting at most `table_seconds` for the tables that are queued."""
        if self._tables:
            self._tables.finish(table_seconds)
        self._run.finish(exit_code=exit_code)

    def _init(self, options: dict[str, Any], **settings: Any) -> None:
        wandb.setup()
        # wandb-core runs in a process group of its own. If it froze, it would not notice this
        # process ending, so a finalizer kills it.
        groups = [-child.pid for child in psutil.Process().children()]
        self._end_core = Finalizer('kill -s KILL -- "$@"', *groups)
        # The system metrics and the website's stop button must apply to the trainer, not this
        # worker.
        trainer = os.getppid()
        settings |= {"x_stats_pid": trainer, "stop_fn": lambda: os.kill(trainer, signal.SIGINT)}
        self._run = wandb.init(**options, settings={"silent": True, "console": "off", **settings})
