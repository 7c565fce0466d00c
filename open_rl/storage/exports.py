"""Exports checkpoints, and copies the exports, while the run trains on. See docs/exports.md."""

import secrets
from pathlib import Path
from typing import Self

from open_rl.config import CheckpointConfig
from open_rl.errors import ConfigError, RunDirError, StorageError, listing
from open_rl.storage import copies
from open_rl.storage.retry_queue import RetryQueue
from open_rl.storage.run_dir import RunDir
from open_rl.system.atomic import remove_partial_folders, write_atomically

_CLAIM_SECONDS = 60


class Exporter:
    """A context manager that rank 0 enters once it has claimed the run folder.

    It reads from the disk what is left to do, so a new launch completes the work of a killed one.
    """

    def __init__(self, config: CheckpointConfig, run_dir: RunDir) -> None:
        self._config, self._run_dir = config, run_dir
        self._copied: set[int] = set()
        self._final: dict[int, Path] = {}  # The final model by its step, once there is one.
        # With two queues, a destination that hangs cannot delay an export, and so block pruning.
        log = run_dir.logs / "exports.log"
        self._exports = RetryQueue("export", log, self._unexported, self._export)
        self._copies = RetryQueue("copy", log, self._uncopied, self._copy)

    def __enter__(self) -> Self:
        remove_partial_folders(self._run_dir.path, self._run_dir.hf.name)
        remove_partial_folders(self._run_dir.exports, "step*")
        if (exported := max(self._exported(), default=0)) > (newest := self._run_dir.newest_step()):
            raise RunDirError(
                f"run_dir: {self._run_dir.exports} holds step{exported}, which this run has not "
                "reached; move it away, or choose another run_dir"
            )
        if destination := self._config.copy_to:
            claim = (copies.__name__, "claim", destination, self._run_id(), newest)
            try:
                self._copied = self._copies.call(*claim, timeout=_CLAIM_SECONDS)
            except (StorageError, TimeoutError) as error:
                reason = str(error) or f"{destination} gave no answer in {_CLAIM_SECONDS} s"
                raise ConfigError(f"checkpoint.copy_to: {reason}") from None
        self.catch_up()
        return self

    def __exit__(self, *_: object) -> None:
        self._exports.stop()  # Exports stop first, since each one wakes the queue of copies.
        self._copies.stop()

    def catch_up(self) -> None:
        """Start the exports and copies that are new or have failed, without waiting for them."""
        self._exports.wake()
        self._copies.wake()

    def needs(self, step: int) -> bool:
        """Return whether this step's checkpoint must be kept, because it has yet to be exported."""
        every = self._config.export_every
        return bool(every and step % every == 0) and step not in self._exported()

    def finish(self, step: int) -> None:
        """Copy the final model as `step`, wait for all work, and raise if any of it still fails."""
        failures = self._exports.wake().result()
        self._final = {step: self._run_dir.hf}
        if failures := failures + self._copies.wake().result():
            raise StorageError(
                f"the model is in {self._run_dir.hf}. Run the same command to try these again:"
                + listing(failures)
            )

    def _run_id(self) -> str:
        """Return the run's random id. Its path would not do, as a folder can move or be reused."""
        if not (file := self._run_dir.path / "run_id").exists():
            write_atomically(file, secrets.token_hex(8) + "\n")
        return file.read_text().strip()

    def _exported(self) -> set[int]:
        return copies.steps_among(path.name for path in self._run_dir.exports.glob("*"))

    def _unexported(self) -> list[int]:
        return list(filter(self.needs, self._run_dir.saved_checkpoints()))

    def _uncopied(self) -> set[int]:
        return {*self._exported(), *self._final} - self._copied if self._config.copy_to else set()

    def _export(self, step: int) -> None:
        folder, name, dtype = self._run_dir, f"step{step}", self._config.export_dtype
        paths = (folder.checkpoints / name, folder.description, folder.exports / name)
        self._exports.call("open_rl.model.export", "export_checkpoint", *paths, dtype)
        self._copies.wake()

    def _copy(self, step: int) -> None:
        source = self._final.get(step, self._run_dir.exports / f"step{step}")
        destination = self._config.copy_to
        self._copies.call(copies.__name__, "copy", destination, self._run_id(), source, step)
        self._copied.add(step)
