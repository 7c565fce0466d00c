"""Exports checkpoints and copies the exports while the run trains on. See docs/exports.md."""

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
    """For the first rank, while it holds the run folder. What is left to do is read from disk."""

    def __init__(self, config: CheckpointConfig, run_dir: RunDir) -> None:
        self._config, self._run_dir = config, run_dir
        self._copied: set[int] = set()
        self._final: dict[int, Path] = {}
        # Apart, so that a destination that hangs keeps no checkpoint from being pruned.
        log = run_dir.logs / "exports.log"
        self._exports = RetryQueue("export", log, self._unexported, self._export)
        self._copies = RetryQueue("copy", log, self._uncopied, self._copy)

    def __enter__(self) -> Self:
        remove_partial_folders(self._run_dir.path, self._run_dir.hf.name)
        remove_partial_folders(self._run_dir.exports, "step*")
        newest = self._run_dir.newest_step()
        if (exported := max(self._exported(), default=0)) > newest:
            raise RunDirError(
                f"run_dir: {self._run_dir.exports} holds step{exported}, which this run has not "
                "reached; move it away, or choose another run_dir"
            )
        if place := self._config.copy_to:
            claim = (copies.__name__, "claim", place, self._run_id(), newest)
            try:
                self._copied = self._copies.call(*claim, timeout=_CLAIM_SECONDS)
            except (StorageError, TimeoutError) as error:
                reason = str(error) or f"{place} gave no answer in {_CLAIM_SECONDS} s"
                raise ConfigError(f"checkpoint.copy_to: {reason}") from None
        self.catch_up()
        return self

    def __exit__(self, *_: object) -> None:
        self._copies.stop()
        self._exports.stop()

    def catch_up(self) -> None:
        """Starts on new checkpoints, and on what has failed. Returns at once."""
        if self._config.export_every:
            self._exports.wake()
        if self._config.copy_to:
            self._copies.wake()

    def needs(self, step: int) -> bool:
        """Whether this step's checkpoint must be kept, since it has yet to be exported."""
        every = self._config.export_every
        return bool(every and step % every == 0) and step not in self._exported()

    def finish(self, step: int) -> None:
        """Waits until all is exported and copied, with the final model as `step`."""
        failures = self._exports.wake().result()
        self._final = {step: self._run_dir.hf}
        if failures := failures + self._copies.wake().result():
            raise StorageError(
                f"the model is in {self._run_dir.hf}. Run the same command to try these again:"
                + listing(failures)
            )

    def _run_id(self) -> str:
        """Not its path: a folder can move, and a new run can take the place of a deleted one."""
        if not (file := self._run_dir.path / "run_id").exists():
            write_atomically(file, secrets.token_hex(8) + "\n")
        return file.read_text().strip()

    def _exported(self) -> dict[int, Path]:
        steps = copies.steps_among(path.name for path in self._run_dir.exports.glob("*"))
        return {step: self._run_dir.exports / f"step{step}" for step in steps}

    def _unexported(self) -> list[int]:
        return list(filter(self.needs, self._run_dir.saved_checkpoints()))

    def _uncopied(self) -> set[int]:
        return {*self._exported(), *self._final} - self._copied if self._config.copy_to else set()

    def _export(self, step: int) -> None:
        folder, name = self._run_dir, f"step{step}"
        paths = (folder.checkpoints / name, folder.description, folder.exports / name)
        dtype = self._config.export_dtype
        self._exports.call("open_rl.model.export", "export_checkpoint", *paths, dtype)
        self._copies.wake()

    def _copy(self, step: int) -> None:
        place, source = self._config.copy_to, (self._exported() | self._final)[step]
        self._copies.call(copies.__name__, "copy", place, self._run_id(), source, step)
        self._copied.add(step)
