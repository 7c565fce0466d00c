"""Errors that a user can act on. The command line prints them without a traceback."""

import errno
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class OpenRLError(Exception):
    # Whether all ranks raise it at the same point, so that they can still act together.
    on_every_rank = False


class ConfigError(OpenRLError):
    pass


class DataError(OpenRLError):
    pass


class ModelError(OpenRLError):
    pass


class RewardError(OpenRLError):
    pass


class EnvError(OpenRLError):
    """An environment or tool could not be loaded, or failed through no fault of the policy."""


class RunDirError(OpenRLError):
    pass


class StorageError(OpenRLError):
    """A file could not be written, as on a full disk."""

    @property
    def disk_is_full(self) -> bool:
        return str(self).endswith((os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)))


class ClusterError(OpenRLError):
    """A node or a scheduler could not be reached, or refused."""


class GpuError(OpenRLError):
    """This machine's GPU, its driver or its compiler cannot run the job."""


class GpuMemoryError(GpuError):
    """The trainer has run out of GPU memory."""


class RankError(OpenRLError):
    """A trainer rank has died or hung. Its share of the weights is gone with it."""


class ParityError(OpenRLError):
    """The trainer and the sampler disagree about the same weights."""

    on_every_rank = True


class RolloutError(OpenRLError):
    """No further batch will come. The trainer's own state is intact."""


class ActorError(RolloutError):
    """A process that samples or scores has died, hung or refused a request."""


class AdvantageError(RolloutError):
    """A user's advantage function has failed."""


class NoSignalError(RolloutError):
    """Step after step, no group had rewards that differ, and the task is not solved."""


class StallError(RolloutError):
    """The trainer waits, and nothing is being sampled or scored."""


class Stopped(RolloutError):
    """A signal asked the run to stop while the trainer waited."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Names the file in a failure to write it. Libraries bury the OSError in their own errors."""
    try:
        yield
    except OpenRLError:
        raise
    except Exception as error:
        found = re.search(r"\[Errno \d+\] ([^:\n]+)", "".join(traceback.format_exception(error)))
        cause = found[1] if found else error
        raise StorageError(f"could not write {path}: {cause}") from error


def says_out_of_gpu_memory(message: str) -> bool:
    """torch's allocator, CUDA and cuBLAS each say so in their own way, and Inductor wraps them."""
    return bool(re.search(r"CUDA.{0,12}out of memory|CUBLAS_STATUS_ALLOC_FAILED", message))


def listing(problems: Sequence[str], most: int = 10) -> str:
    """The first few problems, one per line, and a count of the rest."""
    rest = [f"... and {len(problems) - most:,} more"] if len(problems) > most else []
    return "".join(f"\n  {line}" for line in [*problems[:most], *rest])


def refuse_bad_rows(problems: Sequence[str], fix: str = "") -> None:
    if problems:
        raise DataError(f"bad rows in the data:{listing(problems)}\n{fix}".rstrip())


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the closest choice, or all of them if none is close."""
    choices = list(choices)
    close = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"
