"""The sections that say which rows a run reads, and how they become prompts."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, WrapValidator, field_validator

from open_rl.config.section import (
    Abbreviated,
    OneOrMore,
    Options,
    Section,
    Text,
    as_list,
    require_unique,
)
from open_rl.system.user_code import OBJECT_PREFIX


class InMemoryRows(str):
    """The path `object:KEY`, which also refers to the rows that were given for that config key.

    Pickling it gives the plain string, since only the process that makes the plan reads rows.
    """

    # This is a list of dicts, or a `datasets.Dataset`.
    rows: Any

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


# pydantic would turn an InMemoryRows into a plain string, which has no rows.
_KEEP_ROWS = WrapValidator(
    lambda path, as_text: path if isinstance(path, InMemoryRows) else as_text(path)
)


class DataSource(Abbreviated):
    """One source of rows: files, a dataset folder, a Hub dataset, seeds, or rows from Python."""

    main_key = "path"

    path: Annotated[Text, _KEEP_ROWS]
    name: Annotated[str, Field(pattern=r"^\w[\w.+ -]*$")] | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    # Each key is a column that open-rl reads, and its value is that column's name in the rows.
    # A value of None hides the column.
    columns: dict[Text, Text | None] = {}
    limit: PositiveInt | None = None
    weight: PositiveFloat | None = None

    @property
    def label(self) -> str:
        """The name under which metrics report this source: its `name`, or one from its path."""
        if self.path.startswith(OBJECT_PREFIX):
            return self.name or self.path.partition(".")[2].replace(".", "_")
        path = "seeds" if self.path.startswith("seeds:") else self.path
        # A glob is named by what comes before its first wildcard, and a revision is left out.
        path = re.sub(r"[-_./]*[*?].*", "", path)
        path = re.sub(r"^(hf://datasets/[^/]+/[^/@]+)@[^/]+", r"\1", path)
        return self.name or PurePath(path.removesuffix(".gz")).stem or "data"


class DataConfig(Section):
    """The training and evaluation sources, and what to do with rows that are long or bad."""

    train: OneOrMore[DataSource] = []
    eval: list[DataSource] = []
    system_prompt: Text | None = None
    wrap_prompts: bool = False
    max_prompt_tokens: PositiveInt | None = None
    skip_long_prompts: bool = False
    skip_bad_rows: bool = False

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: list[DataSource]) -> list[DataSource]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("a weight is a share of the prompts, so give every source one")
        return sources

    @field_validator("eval", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        """Read a mapping from names to sources, unless one of its keys is a source's own key."""
        if isinstance(value, dict) and not value.keys() & DataSource.model_fields.keys():
            return [
                {"name": name, **(entry if isinstance(entry, dict) else {"path": entry})}
                for name, entry in value.items()
            ]
        return as_list(value)

    @field_validator("eval")
    @classmethod
    def _unique(cls, sets: list[DataSource]) -> list[DataSource]:
        require_unique([source.label for source in sets], "give each a `name`")
        if any(source.weight for source in sets):
            raise ValueError("an eval set takes no weight, since each is reported by itself")
        return sets


class ChatConfig(Section):
    """A chat template to use in place of the model's, and the options that the template reads."""

    template: Text | None = None
    options: Options = {}


class CurriculumConfig(Section):
    """When to stop drawing a prompt because the policy keeps solving it."""

    retire_after: PositiveInt = 2
    solved_reward: float | None = None
