"""Records what a run reads from outside its folder, so that a resume can tell what has changed."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from open_rl.config import Config
from open_rl.errors import RunDirError, listing
from open_rl.model.source import ModelSource, description_files
from open_rl.run.plan import Plan
from open_rl.storage.run_dir import RunDir
from open_rl.system.atomic import write_atomically
from open_rl.system.checksums import digest_files
from open_rl.system.user_code import PickledCode


class Fingerprints(BaseModel):
    """The content of inputs.json. A folder from before 0.7.0 has none, so nothing is compared."""

    # The commit of each Hub model and dataset, by the name that the config gives it.
    revisions: dict[str, str] = {}
    # Digests of `model`, `tokenizer`, `teacher` and `rows`.
    digests: dict[str, str] = {}
    # A digest of each file of the user's code, by the name that the config gives it.
    code: dict[str, str] = {}

    @classmethod
    def of_run(cls, run_dir: RunDir) -> Self:
        """Return the fingerprints that a resume must match. A new run has none."""
        return cls.read(run_dir) if run_dir.saved_checkpoints() else cls()

    @classmethod
    def read(cls, run_dir: RunDir) -> Self:
        try:
            return cls.model_validate_json(run_dir.inputs.read_text("utf-8-sig"))
        except FileNotFoundError:
            return cls()
        except (OSError, UnicodeError, ValidationError):
            raise RunDirError(f"{run_dir.inputs}: unreadable or damaged") from None

    def require_same_weights(self, key: str, source: ModelSource) -> None:
        if key in self.digests and self.digests[key] != source.fingerprint():
            raise RunDirError(f"{key}: {source.name} has changed since the run began; restore it")


@dataclass
class Inputs:
    """What one launch reads, to be compared with what the run's earlier launches recorded."""

    plan: Plan
    run_dir: RunDir

    @cached_property
    def _present(self) -> Fingerprints:
        plan = self.plan
        digests = {
            "model": plan.model.fingerprint(),
            "tokenizer": _description_digest(plan.model),
            "rows": _rows_digest(plan),
        }
        if plan.teacher:
            digests["teacher"] = plan.teacher.fingerprint()
        code = _code_digests(plan.config)
        return Fingerprints(revisions=plan.revisions, digests=digests, code=code)

    def compare(self) -> list[str]:
        """Refuse a change that would alter what the run learns, and describe any other."""
        self.run_dir.require_same_prompts(self.plan.prompts_digest)
        recorded = Fingerprints.of_run(self.run_dir)
        changes = list(self._changes(recorded)) if recorded.digests else []
        if refused := [change for change, harmful in changes if harmful]:
            raise RunDirError(
                f"the run in {self.run_dir.path} began with other inputs. Restore them to resume "
                f"it, or choose another run_dir:{listing(refused)}"
            )
        return [f"Since the last launch, {change}." for change, _ in changes]

    def record(self) -> None:
        # A replay starts from the first model, so that digest is never replaced.
        first = {k: v for k, v in Fingerprints.of_run(self.run_dir).digests.items() if k == "model"}
        record = self._present.model_copy(update={"digests": self._present.digests | first})
        write_atomically(self.run_dir.inputs, record.model_dump_json(indent=2) + "\n")

    def _changes(self, recorded: Fingerprints) -> Iterator[tuple[str, bool]]:
        """Yield each change, and whether it would alter what the run learns."""
        config, present = self.plan.config, self._present
        changed = {key for key, old in recorded.digests.items() if present.digests.get(key) != old}
        if "tokenizer" in changed:
            yield f"model: the config or tokenizer of {config.model} has changed", True
        elif "model" in changed and (config.objective.kl_coef or config.lora):
            role = "base of the adapters" if config.lora else "KL reference"
            yield f"model: {config.model} has changed, and it is the {role}", True
        elif "model" in changed:
            yield f"{config.model} has other weights, which a resume does not use", False
        if "teacher" in changed and config.teacher:
            yield f"teacher: {config.teacher.model} has changed", True
        if "rows" in changed and config.env.name:
            yield "data.train: the rows from which the env makes its problems have changed", True
        elif "rows" in changed:
            yield "the answers or other columns of data.train have changed", False
        for file, digest in present.code.items():
            if recorded.code.get(file, digest) != digest:
                yield f"{file} has changed", False


def _description_digest(model: ModelSource) -> str:
    digests = digest_files(description_files(model.folder))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _rows_digest(plan: Plan) -> str:
    digest = hashlib.sha256()
    for task in plan.train:
        digest.update(json.dumps(sorted(task.columns.items()), default=str).encode())
    return digest.hexdigest()


def _code_digests(config: Config) -> dict[str, str]:
    """Return a digest of each file and each Python object that the config names as code."""
    names = [reward.name for reward in config.reward] + config.tools
    names += [config.env.name or "", config.objective.surrogate, config.objective.advantages]
    files = sorted({file for name in names if (file := name.rpartition(":")[0]).endswith(".py")})
    digests = dict(zip(files, digest_files([Path(f).expanduser() for f in files]), strict=True))
    return digests | {str(name): name.digest for name in names if isinstance(name, PickledCode)}
