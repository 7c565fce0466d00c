"""Makes OLMo-core's checkpoints appear and disappear atomically.

OLMo-core writes a background checkpoint under its final name, does not sync every file, and
records no checksums. Here a checkpoint is written as `partial-step<N>`, and is then committed:
synced, checksummed and renamed. A bucket has no rename, so a checkpoint in one is written in place
and without checksums, and OLMo-core ignores it until its last file, the marker, is there.
"""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from olmo_core import io
from olmo_core.aliases import PathOrStr
from olmo_core.distributed.utils import barrier
from olmo_core.train import Checkpointer
from torch.distributed.checkpoint import CheckpointException, SavePlanner

from open_rl.cluster.ranks import is_rank_zero, on_rank_zero
from open_rl.errors import StorageError
from open_rl.storage.copies import writing_to
from open_rl.system.atomic import sync
from open_rl.system.checksums import write_checksums

_PARTIAL = "partial-"


class _BackgroundSave(Future[None]):
    """A future whose callbacks are left for `AtomicCheckpointer.check` to run.

    The Trainer's callback records a metric, which ranks must do at the same step to reduce it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.callbacks: list[Callable[[Future[None]], object]] = []

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        self.callbacks.append(fn)


class AtomicCheckpointer(Checkpointer):
    """Takes the place of a Trainer's checkpointer, and writes one checkpoint at a time.

    :param base: The checkpointer whose settings to use.
    :param after_commit: Called on rank 0, from any thread, once a new checkpoint is complete.
    """

    def __init__(self, base: Checkpointer, after_commit: Callable[[], None]) -> None:
        super().__init__(**{each.name: getattr(base, each.name) for each in fields(Checkpointer)})
        self._after_commit = after_commit
        self._pending: _BackgroundSave | None = None
        # torch keeps its plans for saving in the class, with no public way to drop them. Those of
        # an earlier run in this process would make every save of a run on other ranks fail.
        for name, cache in vars(SavePlanner).items():
            if name.startswith("_cached_"):
                cache.clear()

    def save(self, dir: PathOrStr, *args: Any, **kwargs: Any) -> None:
        staging = self._prepare(dir)
        with _writing(dir):
            super().save(staging, *args, **kwargs)
            barrier()  # Every rank looks for the folder under its staging name.
        on_rank_zero(lambda: self._commit(dir))

    def save_async(self, dir: PathOrStr, *args: Any, **kwargs: Any) -> Future[None]:
        """Return as soon as the state is copied to host memory. The future includes the commit."""
        staging = self._prepare(dir)
        with _writing(dir):
            written = super().save_async(staging, *args, **kwargs)
        pending = self._pending = _BackgroundSave()

        def commit(_: object) -> None:
            try:
                with _writing(dir):
                    written.result()
                if is_rank_zero():
                    self._commit(dir)
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        written.add_done_callback(commit)  # It follows OLMo-core's, which writes the marker.
        return pending

    def check(self, *, block: bool = False) -> None:
        """If the background save has ended, run its callbacks or raise its error, on every rank."""
        if (pending := self._pending) is None:
            return
        if block or on_rank_zero(pending.done):
            wait([pending])
            self._pending = None
            on_rank_zero(pending.result)
            for callback in pending.callbacks:
                callback(pending)

    def remove(self, checkpoint: PathOrStr) -> None:
        """Delete a checkpoint so that, if the process is killed, no part of it passes for one."""
        with writing_to(checkpoint):
            if io.is_url(checkpoint):
                with suppress(FileNotFoundError):
                    io.remove_file(f"{checkpoint}/{self.METADATA_FNAME}")
                io.clear_directory(checkpoint, force=True)
            else:
                io.clear_directory(Path(checkpoint).rename(_partial(checkpoint)))

    def _prepare(self, final: PathOrStr) -> PathOrStr:
        """Wait for the previous save, and return an empty location in which to write `final`."""
        self.check(block=True)
        if not io.is_url(final):
            return _partial(final)
        on_rank_zero(lambda: self.remove(final))  # A killed attempt may have left some files.
        return final

    def _commit(self, final: PathOrStr) -> None:
        with _writing(final):
            # A background save hides a failure to write the marker.
            if not self.dir_is_checkpoint(final if io.is_url(final) else _partial(final)):
                raise StorageError(f"could not write {final}: it lacks {self.METADATA_FNAME}")
            if not io.is_url(final):
                partial = _partial(final)
                sync(*partial.rglob("*"))
                write_checksums(partial)
                sync(partial)
                io.clear_directory(final)
                partial.rename(final)
                sync(partial.parent)  # The rename must be on the disk before anything is pruned.
            self._after_commit()


def remove_partial_checkpoints(save_folder: PathOrStr) -> None:
    """Delete what failed or killed saves have left in a local save folder."""
    for partial in () if io.is_url(save_folder) else Path(save_folder).glob(f"{_PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)


def _partial(checkpoint: PathOrStr) -> Path:
    return Path(checkpoint).with_name(_PARTIAL + Path(checkpoint).name)


@contextmanager
def _writing(final: PathOrStr) -> Iterator[None]:
    """Turn a failure into a StorageError, and free the disk space that the attempt took."""
    on_every_rank = False
    try:
        with writing_to(final):
            try:
                yield
            except CheckpointException as error:  # torch raises it on every rank.
                on_every_rank, ((cause, _), *_) = True, error.failures.values()
                raise cause from None
    except Exception as error:
        remove_partial_checkpoints(io.get_parent(final))
        if isinstance(error, StorageError):
            error.on_every_rank = on_every_rank
        raise
