"""The errors that a user can act on, and functions that word their messages.

The command line prints any `OpenRLError` as a message, without a traceback.
"""

import errno
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class OpenRLError(Exception):
    """The base class of every error that a user can act on. Its message says what is wrong.

    `on_every_rank` is true if all trainer ranks raise the error at the same point. The ranks can
    then still run a collective together, such as saving a checkpoint.
    """

    on_every_rank = False


class ConfigError(OpenRLError):
    """A setting is missing or invalid, or conflicts with another setting."""


class DataError(OpenRLError):
    """A data source or one of its rows cannot be read, or cannot be turned into tokens."""


class ModelError(OpenRLError):
    """A model, its tokenizer or its chat template cannot be loaded, or is not supported."""


class RewardError(OpenRLError):
    """A reward could not be loaded, or failed to score a reply."""


class EnvError(OpenRLError):
    """An environment or tool could not be loaded, or failed through no fault of the policy.

    Raise it from a tool to report a fault such as an outage. The model is not shown the error, and
    the episode gets no reward and is not trained.
    """


class RunDirError(OpenRLError):
    """A run folder or a checkpoint is missing, damaged or unusable."""


class StorageError(OpenRLError):
    """A file could not be written, as on a full disk."""

    @property
    def disk_is_full(self) -> bool:
        return str(self).endswith((os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)))


class ClusterError(OpenRLError):
    """A node or a job scheduler could not be reached, or refused a request."""


class GpuError(OpenRLError):
    """This machine's GPU, its driver or its compiler cannot run the job."""


class GpuMemoryError(GpuError):
    """The trainer has run out of GPU memory."""


class RankError(OpenRLError):
    """A trainer rank has died or hung, so its shard of the weights is lost."""


class ParityError(OpenRLError):
    """The trainer's and the sampler's logprobs disagree, though their weights should be equal."""

    on_every_rank = True


class RolloutError(OpenRLError):
    """The rollouts can supply no further batch. The trainer's state is intact and can be saved."""


class ActorError(RolloutError):
    """A process that samples or scores has died, hung or refused a request."""


class AdvantageError(RolloutError):
    """A user's advantage function has failed."""


class NoSignalError(RolloutError):
    """For too many steps, no episode was left to train on, and the training set is not solved."""


class StallError(RolloutError):
    """The trainer is waiting for a batch, but nothing is being sampled or scored."""


class Stopped(RolloutError):
    """The run was asked to stop, as by a signal, while the caller was waiting."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn any failure inside the block into a StorageError that names `path` and the cause.

    Libraries bury the OSError in errors of their own, so the cause is taken from the traceback.
    """
    try:
        yield
    except OpenRLError:
        raise
    except Exception as error:
        found = re.search(r"\[Errno \d+\] ([^:\n]+)", "".join(traceback.format_exception(error)))
        cause = found[1] if found else error
        raise StorageError(f"could not write {path}: {cause}") from error


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read a run's file into a RunDirError that names `path` and the cause."""
    try:
        yield
    except OSError as error:
        raise RunDirError(f"{path}: {error.strerror}") from None


def says_out_of_gpu_memory(message: str) -> bool:
    """Return whether an error message reports that GPU memory has run out.

    The exception's type would not tell: torch's allocator, CUDA and cuBLAS each report it
    differently, and Inductor wraps their errors.
    """
    return bool(re.search(r"CUDA.{0,12}out of memory|CUBLAS_STATUS_ALLOC_FAILED", message))


def listing(problems: Sequence[str], most: int = 10) -> str:
    """Return the first `most` problems, each on a new indented line, and a count of the rest."""
    rest = [f"... and {len(problems) - most:,} more"] if len(problems) > most else []
    return "".join(f"\n  {line}" for line in [*problems[:most], *rest])


def refuse_bad_rows(problems: Sequence[str], fix: str = "") -> None:
    """Raise a DataError that lists `problems`, if there are any, and ends with the advice `fix`."""
    if problems:
        raise DataError(f"bad rows in the data:{listing(problems)}\n{fix}".rstrip())


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choice closest to `word`, or all choices if none is close."""
    choices = list(choices)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"
