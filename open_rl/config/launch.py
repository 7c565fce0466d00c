"""The sections that tell `open-rl launch` what to ask of a scheduler. Training ignores them."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from open_rl.config.section import OneOrMore, Section, Text, refuse_secret

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _refuse_secret_variable(name: str, value: str) -> None:
    refuse_secret(name, value)
    if name.endswith(("_TOKEN", "_KEY")):
        raise ValueError(f"{name} would be saved with the run; keep secrets in the environment")


class SlurmConfig(Section):
    """The sbatch settings of a job on Slurm."""

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    time: str | None = None
    cpus: PositiveInt | None = None
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]?$")] | None = None
    args: OneOrMore[str] = []

    @field_validator("time", mode="before")
    @classmethod
    def _in_slurms_form(cls, time: Any) -> Any:
        # YAML reads a bare 12:00:00 as the number 43200, which Slurm would take for minutes.
        if time is None or (isinstance(time, str) and re.fullmatch(r"(\d+-)?\d+(:\d+){,2}", time)):
            return time
        raise ValueError('expected a limit in quotes, such as "30", "12:00:00" or "2-0"')

    @field_validator("args")
    @classmethod
    def _flags_without_secrets(cls, args: list[str]) -> list[str]:
        for arg in args:
            if not (re.fullmatch(r"--[a-z][a-z-]*(=.+)?", arg) and arg.isprintable()):
                raise ValueError("expected --flag or --flag=value, each on one line")
            if re.fullmatch(r"--(nodes|ntasks[a-z-]*|array)(=.*)?", arg):
                raise ValueError("a run is one task on each node; set resources.nodes instead")
            # The lookahead also finds a variable inside a value, as in --export=NAME=value.
            for name, value in re.findall(r"(?=\b([\w-]+)=(.*))", arg):
                _refuse_secret_variable(name, value)
        return args

    @property
    def seconds(self) -> int:
        """The time limit in seconds, or 0 if the config sets none or the job is unlimited."""
        days, _, clock = (self.time or "0").rpartition("-")
        parts = clock.split(":")
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(int(p) * u for p, u in zip(parts, units, strict=False))


class BeakerConfig(Section):
    """The image, clusters, storage and environment of a job on Beaker."""

    image: Text | None = None
    workspace: Text | None = None
    budget: Text | None = None
    clusters: OneOrMore[Text] = []
    priority: Literal["low", "normal", "high", "urgent", "immediate"] = "normal"
    min_runtime: Annotated[str, Field(pattern=r"^(0|(\d+[hms])+)$")] | None = None
    weka: dict[Text, Annotated[str, Field(pattern=r"^/[^/]")]] = {}
    secrets: dict[Variable, Text] = {}
    env: dict[Variable, str] = {}

    @field_validator("secrets")
    @classmethod
    def _names_only(cls, secrets: dict[str, str]) -> dict[str, str]:
        for name in secrets.values():
            refuse_secret("a value in place of a secret's name", name)
        return secrets

    @field_validator("env")
    @classmethod
    def _no_secrets(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            try:
                _refuse_secret_variable(name, value)
            except ValueError:
                raise ValueError(f"{name} looks like a secret; use beaker.secrets") from None
        return env
