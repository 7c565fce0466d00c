"""Saves rollouts, unless they would take the disk space that checkpoints and exports need."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from open_rl.errors import StorageError, writing
from open_rl.run.plan import Plan
from open_rl.run.sizing.memory import GIB, moment_bytes, parameter_count, trained_count, width_of
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import save_groups
from open_rl.types import Group

# These cover what the parameter counts leave out: norms, the tokenizer and the trainer's state.
_MARGIN, _METADATA_BYTES = 1.05, 2**19
# A saved token takes at most about this many bytes: its id, its logprob, its text and its gap.
_TOKEN_BYTES = 50


class RolloutSaver:
    """Training goes on when rollouts cannot be saved. `tell` gives the user the reason, once."""

    def __init__(self, plan: Plan, folder: Path, tell: Callable[[str], None]) -> None:
        self._folder, self._tell, self._told = folder, tell, False
        self._every = plan.config.rollout.save_every
        run_dir = RunDir(folder.parent)
        self._model_folders = (run_dir.checkpoints, run_dir.exports)
        self._peak_model_bytes = peak_model_bytes(plan)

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
        reserved = max(0, self._peak_model_bytes - held)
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


def peak_model_bytes(plan: Plan) -> int:
    """Return the most disk space that the run's checkpoints and exports take at one time."""
    steps, config = plan.config.steps, plan.config.checkpoint
    best_every = plan.config.eval.every if config.best_metric else None
    # One more is saved at the end or at a stop, and an old one goes only once the new one is whole.
    checkpoints = 2 + sum(steps // n for n in (config.every, config.export_every, best_every) if n)
    if config.keep:
        best = config.keep_best if config.best_metric else 0
        checkpoints = min(checkpoints, config.keep + best + 1)
    exports = 1 + (steps // config.export_every if config.export_every else 0)
    checkpoint = width_of("float32") * trained_count(plan) + moment_bytes(plan) + _METADATA_BYTES
    export = width_of(config.export_dtype) * parameter_count(plan.model)
    return round(_MARGIN * (checkpoints * checkpoint + exports * export))


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in folder.walk():
        with suppress(FileNotFoundError):  # The trainer has just renamed or pruned this folder.
            total += sum((parent / name).stat().st_size for name in names)
    return total
