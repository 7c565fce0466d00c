"""Opens the teacher for distillation, and checks that it can score the student's token ids."""

from collections.abc import Iterator
from contextlib import contextmanager

from open_rl.config.objective import TeacherConfig
from open_rl.errors import ModelError
from open_rl.model.source import ModelSource


@contextmanager
def as_teacher() -> Iterator[None]:
    """Make a `ModelError` from this block name the config key `teacher.model`, not `model`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"teacher.{error}") from None


def open_teacher(
    config: TeacherConfig, student: ModelSource, revision: str | None = None
) -> ModelSource:
    """Open the teacher, and refuse it unless it has the student's token for each id."""
    with as_teacher():
        teacher = ModelSource.open(config.model, revision=revision)
        theirs = teacher.tokenizer.get_vocab()
        ours = student.tokenizer.get_vocab()
        ours = {token: i for token, i in ours.items() if i < student.config.vocab_size}
        if differing := sorted((i, token) for token, i in ours.items() if theirs.get(token) != i):
            number, token = differing[0]
            raise ModelError(
                f"model: {teacher.name} has another vocabulary than {student.name}: "
                f"{len(differing):,} tokens differ. The first, {token!r}, is {number} for the "
                f"student and {theirs.get(token, 'unknown')} for the teacher"
            )
        if (size := teacher.config.vocab_size) < student.config.vocab_size:
            raise ModelError(
                f"model: {teacher.name} scores {size:,} ids, but {student.name} samples from "
                f"{student.config.vocab_size:,}"
            )
    return teacher
