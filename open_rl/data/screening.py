"""Sorts a source's rows into usable tasks and bad rows, and refuses or skips the bad ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from open_rl.config import DataConfig
from open_rl.errors import DataError, listing, refuse_bad_rows
from open_rl.types import Task

# If less than this share of a source is usable, the config is probably at fault, not the rows.
_MIN_USABLE_SHARE = 0.1


@dataclass(frozen=True)
class BadRow:
    """A row that cannot become a task, with its place in the source and the reason."""

    origin: str
    cause: str
    # The row is well formed, but over a limit on length.
    too_long: bool = False

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass
class SourceRows:
    """The usable tasks and the bad rows of one source."""

    path: str
    is_eval: bool = False
    tasks: list[Task] = field(default_factory=list)
    bad: list[BadRow] = field(default_factory=list)

    def add(self, results: Iterable[Task | BadRow]) -> None:
        """Sort a source's results into tasks and bad rows. Raise a DataError if it has none."""
        for result in results:
            if isinstance(result, BadRow):
                self.bad.append(result)
            else:
                self.tasks.append(result)
        if not (self.tasks or self.bad):
            raise DataError(f"{self.path}: has no rows")

    def reject(self, problems: Iterable[tuple[Task, str]]) -> None:
        """Move each of these tasks to the bad rows, with the cause that is paired with it."""
        if causes := {id(task): BadRow(task.origin, cause) for task, cause in problems}:
            self.bad += causes.values()
            self.tasks = [task for task in self.tasks if id(task) not in causes]


@dataclass(frozen=True)
class SkippedRows:
    """The rows that were left out of one source, which had `total` rows."""

    source: str
    total: int
    rows: list[BadRow]

    def describe(self, most: int) -> str:
        """Return a message that counts the rows, and lists the first `most` with their causes."""
        count = len(self.rows)
        return (
            f"Leaving out {count:,} of {self.total:,} rows ({count / self.total:.2%}) of "
            f"{self.source}:{listing(list(map(str, self.rows)), most)}"
        )


def skip_or_refuse(sources: Sequence[SourceRows], config: DataConfig) -> list[SkippedRows]:
    """Return the skipped rows of each source, or raise a DataError if one may not be skipped.

    An eval set never skips a row for its length, and no source may lose nearly all of its rows.
    """
    refused, fixes = [], set()
    for source in sources:
        for row in source.bad:
            if row.too_long and source.is_eval:
                refused.append(f"{row}; an eval set never leaves out a long prompt")
            elif not (config.skip_bad_rows or (row.too_long and config.skip_long_prompts)):
                refused.append(str(row))
                fixes.add("data.skip_bad_rows=true leaves bad rows out, and lists them.")
                if row.too_long:
                    fixes.add("data.skip_long_prompts=true leaves out only those that are long.")
    refuse_bad_rows(refused, " ".join(sorted(fixes)))
    skipped = []
    for source in filter(lambda source: source.bad, sources):
        # A user who skips long prompts may want only the few short ones.
        broken = sum(not (row.too_long and config.skip_long_prompts) for row in source.bad)
        usable, total = len(source.tasks), len(source.tasks) + len(source.bad)
        if not usable or usable < _MIN_USABLE_SHARE * (usable + broken):
            raise DataError(
                f"{source.path}: only {usable:,} of {total:,} rows can be used, "
                f"which is too few to skip the rest:{listing(list(map(str, source.bad)))}"
            )
        name = f"the eval set {source.path}" if source.is_eval else source.path
        skipped.append(SkippedRows(name, total, source.bad))
    return skipped
