"""Saves rollouts, unless they would take the disk space that checkpoints and exports need."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from open_rl.cluster.memory import GIB
from open_rl.errors import StorageError, writing
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import save_groups
from open_rl.types import Group

# A saved token takes at most about this many bytes: its id, its logprob, its text and its gap.
_TOKEN_BYTES = 50


class RolloutSaver:
    """Saves every evaluation, and the rollouts of every `every`-th step, under `folder`.

    The run's checkpoints and exports need up to `reserved_bytes` of the same disk. When rollouts
    cannot be saved, training goes on, and `tell` gives the user the reason once.
    """

    def __init__(
        self, folder: Path, every: int | None, reserved_bytes: int, tell: Callable[[str], None]
    ) -> None:
        self._folder, self._every, self._tell, self._told = folder, every, tell, False
        run_dir = RunDir(folder.parent)
        self._model_folders = (run_dir.checkpoints, run_dir.exports)
        self._reserved_bytes = reserved_bytes

    def save_step(self, step: int, groups: Mapping[int, Group]) -> None:
        if self._every and step % self._every == 0:
            self._save(self._folder, step, groups)

    def save_evaluation(self, name: str, step: int, groups: Mapping[int, Group]) -> None:
        self._save(self._folder / "eval" / name, step, groups)

    def _save(self, folder: Path, step: int, groups: Mapping[int, Group]) -> None:
        try:
            self._require_room(groups)
            save_groups(folder, step, groups)
        except StorageError as error:
            if not self._told:
                self._tell(
                    f"From step {step}, rollouts are saved only when they can be: {error}. "
                    "rollout.save_every saves fewer."
                )
            self._told = True

    def _require_room(self, groups: Mapping[int, Group]) -> None:
        held = sum(map(_bytes_in, self._model_folders))
        reserved = max(0, self._reserved_bytes - held)
        tokens = sum(
            len(group.episodes[0].prompt_ids) + sum(episode.length for episode in group.episodes)
            for group in groups.values()
        )
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(self._folder).free
        if free - _TOKEN_BYTES * tokens < reserved:
            raise StorageError(
                f"the disk has {free / GIB:.3g} GiB free, and checkpoints and exports still need "
                f"{reserved / GIB:.3g}"
            )


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in folder.walk():
        with suppress(FileNotFoundError):  # The trainer has just renamed or pruned this folder.
            total += sum((parent / name).stat().st_size for name in names)
    return total
