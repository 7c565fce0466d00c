"""Defines the layout of a run's folder, and checks that a run may start or resume in it."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from open_rl.config import Config
from open_rl.config.file import dump_config, load_config
from open_rl.errors import RunDirError, listing, reading, writing
from open_rl.storage.metrics_log import read_metrics
from open_rl.storage.saved_rollouts import saved_steps
from open_rl.system.atomic import write_atomically
from open_rl.system.checksums import require_intact
from open_rl.system.terminal import say

FORMAT_VERSION = 1
# OLMo-core cannot resume without these hidden files, which some copying tools skip.
_DOTFILES = (".metadata.json", "model_and_optim/.metadata")

# The settings that a resumed run may change, in the form of pydantic's `exclude`. None of them
# alters what a step optimises.
_MAY_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("run_dir", "steps", "trainer", "actor", "eval", "checkpoint", "wandb"), True),
    **dict.fromkeys(("resources", "slurm", "beaker", "curriculum"), True),
    "data": {"eval": True, "skip_bad_rows": True, "train": {"__all__": {"columns"}}},
    "reward": {"__all__": {"timeout", "workers"}},
    "env": {"workers", "max_episodes", "check_same_problem"},
    "rollout": {
        *("max_staleness", "refill", "max_empty_steps", "save_every"),
        *("max_seconds", "stall_timeout", "retry_seconds"),
    },
}


class RunDir:
    """The paths in a run's local folder, each of which docs/runs.md describes."""

    def __init__(self, path: str | Path) -> None:
        if url := re.match(r"(\w+):/", str(path)):  # A Path has only one of a URL's two slashes.
            raise RunDirError(
                f"run_dir: expected a local folder, not a {url[1]}:// URL. To keep a run's models "
                "in a bucket, set checkpoint.copy_to"
            )
        self.path = Path(path).expanduser()
        self.format = self.path / "format.json"
        self.config = self.path / "config.yaml"
        self.prompts_digest = self.path / "prompts.sha256"
        self.inputs = self.path / "inputs.json"
        self.metrics = self.path / "metrics.jsonl"
        self.rollouts = self.path / "rollouts"
        self.checkpoints = self.path / "checkpoints"
        self.description = self.path / "model"  # The starting model's config and tokenizer.
        self.logs = self.path / "logs"
        self.hf = self.path / "hf"
        self.exports = self.path / "exports"
        self.nodes = self.path / "nodes"
        self.earlier = self.path / "earlier"
        self.solved = self.path / "solved.json"

    def saved_checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints by step, oldest first. Only a complete one is named `step<N>`."""
        steps = {path.name.removeprefix("step"): path for path in self.checkpoints.glob("step*/")}
        return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step{step}"

    def newest_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 if there is none."""
        return max(self.saved_checkpoints(), default=0)

    def require_intact_checkpoint(self) -> None:
        """Verify the checkpoint from which the run would resume, if there is one."""
        *older, newest = [None, *self.saved_checkpoints().values()]
        if newest:
            remedy = f"resume from {older[-1].name}" if older[-1] else "start again"
            require_intact(newest, f". Restore it, or move it away to {remedy}", _DOTFILES)

    def is_last_step(self, step: int, config: Config) -> bool:
        """Return whether this step is the config's last, or the one that solved the task."""
        solved = self.solved.is_file() and self.solved.read_text() == _solved_note(step, config)
        return solved or step == config.steps

    def note_solved(self, step: int, config: Config) -> None:
        """Record that the task was solved, so that the same config trains no further."""
        write_atomically(self.solved, _solved_note(step, config))

    def resumed(self, config: Config) -> Config:
        """Return `config` with the `objective.ratio_to` that the run began with, unless it is set.

        The default was `sampler` before 0.7.0, and a run must not change its objective midway.
        """
        if "ratio_to" in config.objective.model_fields_set or not self.saved_checkpoints():
            return config
        self.require_known_format()
        began_with = load_config(self.config).objective.ratio_to
        objective = config.objective.model_copy(update={"ratio_to": began_with})
        return config.model_copy(update={"objective": objective})

    def require_known_format(self) -> None:
        """Raise unless the folder is a run folder in the format that this version reads."""
        try:
            version = json.loads(self.format.read_bytes())["version"]
        except (FileNotFoundError, NotADirectoryError):
            raise RunDirError(
                f"{self.path} is not a run folder: it has no format.json. Give the `run_dir` of a "
                "run that has started"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunDirError(f"{self.format}: unreadable or damaged ({error!r})") from None
        if version != FORMAT_VERSION:
            raise RunDirError(f"{self.path} has format {version}, from a newer open-rl; upgrade")

    def require_fit_for(self, config: Config) -> None:
        """Raise if running `config` in this folder would overwrite results or mix two runs."""
        if self.path.is_file():
            raise RunDirError(f"run_dir: {self.path} is a file")
        copies = os.path.expanduser(config.checkpoint.copy_to or "")
        is_folder = copies and "://" not in copies
        if is_folder and Path(copies).resolve().is_relative_to(self.path.resolve()):
            raise RunDirError("checkpoint.copy_to: choose a place outside run_dir")
        if not self.format.exists():
            results = (self.metrics, self.rollouts, self.checkpoints, self.description, self.hf)
            if taken := [path.name for path in (self.config, *results) if path.exists()]:
                raise RunDirError(
                    f"run_dir: {self.path} is not a run folder, and a run would overwrite its "
                    f"{', '.join(taken)}; choose another run_dir"
                )
            return
        self.require_known_format()
        if not self.saved_checkpoints():
            if self.hf.exists():
                raise RunDirError(
                    f"run_dir: {self.path} holds a finished model but no checkpoint to resume "
                    "from; choose another run_dir"
                )
            return
        old, new = (c.model_dump(exclude=_MAY_CHANGE) for c in (load_config(self.config), config))
        changes = list(differences(old, new))
        if config.steps < (step := self.newest_step()):
            changes.append(f"steps is {config.steps}, but the run is at step {step}")
        if changes:
            raise RunDirError(
                f"run_dir: {self.path} holds a run with other settings. Restore them to resume "
                f"it, or choose another run_dir:{listing(changes)}"
            )

    def require_same_prompts(self, digest: str) -> None:
        """Raise if the run would resume with other training prompts than it began with.

        A checkpoint holds a position in one shuffle of the prompts, which fits no other list.
        """
        if not self.saved_checkpoints():
            return
        with reading(self.prompts_digest):
            recorded = self.prompts_digest.read_text(errors="replace").strip()
        if recorded != digest:
            raise RunDirError(
                f"data.train: the prompts have changed since the run in {self.path} began, so it "
                "would repeat some and skip others. Restore them, or choose another run_dir"
            )

    @contextmanager
    def claim(self, config: Config, prompts_digest: str) -> Iterator[None]:
        """Lock the folder for one run, and record its format, its config and its prompts."""
        self.require_fit_for(config)
        self.require_same_prompts(prompts_digest)
        with exclusive(self.path / ".lock", f"another run is using {self.path}"):
            with writing(self.logs):
                self.logs.mkdir(exist_ok=True)
            if not self.saved_checkpoints():
                self._set_earlier_results_aside()
                # An earlier attempt may have used another model.
                shutil.rmtree(self.description, ignore_errors=True)
            self.record_config(config)
            write_atomically(self.prompts_digest, prompts_digest + "\n")
            yield

    def record_config(self, config: Config) -> None:
        """Write the format version and the config, which make this folder a run folder."""
        write_atomically(self.format, json.dumps({"version": FORMAT_VERSION}) + "\n")
        write_atomically(self.config, dump_config(config))

    def _set_earlier_results_aside(self) -> None:
        """Move an attempt that left no checkpoint to `earlier/<N>`, before the run starts again."""
        if not (max(read_metrics(self.metrics)[0], default=0) or saved_steps(self.rollouts)):
            return
        aside = next(path for n in count(1) if not (path := self.earlier / str(n)).exists())
        with writing(aside):
            aside.mkdir(parents=True)
            shutil.copy(self.format, aside)
            for path in (self.metrics, self.rollouts, self.config, self.description):
                if path.exists():
                    path.rename(aside / path.name)
        say(f"{self.path} has no checkpoint. The results of its earlier steps are now in {aside}.")


def _solved_note(step: int, config: Config) -> str:
    """Return the text of solved.json.

    The text includes a digest of the config, because under other settings, such as a higher
    `curriculum.retire_after`, the task may not count as solved.
    """
    digest = hashlib.sha256(config.model_dump_json(exclude={"run_dir"}).encode()).hexdigest()
    return json.dumps({"step": step, "config": digest}) + "\n"


def exclusive(path: Path, refusal: str) -> AbstractContextManager[object]:
    """Lock a file in the run folder, or raise `refusal` if another process holds the lock.

    Leaving the returned context releases the lock, and so does any end of the process.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path, blocking=False).acquire()
    except Timeout:
        raise RunDirError(f"run_dir: {refusal}") from None
    except OSError as error:
        raise RunDirError(f"run_dir: cannot write to {path.parent}: {error.strerror}") from None


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Describe each value that differs between two dumped configs, under its dotted key."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for name in old:
            yield from differences(old[name], new[name], f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r} and is now {new!r}"
