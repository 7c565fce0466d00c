"""Writes OLMo-core checkpoints so that each appears, and later goes, by one rename."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from olmo_core.distributed.utils import (
    all_gather_object,
    barrier,
    get_local_tensor,
    get_local_world_size,
)
from olmo_core.train import Trainer
from torch.distributed.checkpoint import CheckpointException
from torch.utils._pytree import tree_leaves

from open_rl.cluster.ranks import is_rank_zero, on_rank_zero
from open_rl.errors import StorageError, writing
from open_rl.run.sizing.memory import free_host_bytes
from open_rl.system.atomic import sync
from open_rl.system.checksums import write_checksums

_PARTIAL = "partial-"


class CheckpointWriter:
    """One write at a time. The first rank calls `then` after each, from any thread."""

    def __init__(self, trainer: Trainer, background: bool | None, then: Callable[[], None]) -> None:
        self._trainer, self._folder, self._then = trainer, Path(trainer.save_folder), then
        leaves = tree_leaves(trainer.train_module.state_dict_to_save())
        own = sum(get_local_tensor(t).nbytes for t in leaves if isinstance(t, torch.Tensor))
        self.checkpoint_bytes: int = sum(all_gather_object(own))
        self._background = _has_room_for_a_copy(own) if background is None else background
        self._committed: Future[Path] | None = None
        if self._background and dist.is_initialized():
            # Its collectives must not mix with those of training.
            trainer.checkpointer.process_group = dist.new_group(backend="gloo")
        if is_rank_zero():
            for litter in self._folder.glob(f"{_PARTIAL}*"):
                shutil.rmtree(litter, ignore_errors=True)

    def saved(self) -> dict[int, Path]:
        found = sorted(self._trainer.checkpointer.find_checkpoints(self._folder))
        return {step: Path(path) for step, path in found}

    def write(self, *, now: bool = False) -> None:
        """In the background, returns once the state is copied to the host's memory."""
        assert self._committed is None, "`check` must first wait for the last write"
        trainer, checkpointer = self._trainer, self._trainer.checkpointer
        # As its own save does, or a crash could leave a checkpoint ahead of the metrics.
        trainer._log_metrics()
        trainer._join_bookkeeping_ops()
        final = self._folder / checkpointer.checkpoint_dirname(trainer.global_step)
        arguments: Any = (_partial(final), trainer.train_module, trainer.state_dict())
        written: Future[None] = Future()
        with _writing(final):
            if self._background and not now:
                written = checkpointer.save_async(*arguments)
            else:
                checkpointer.save(*arguments)
                barrier()  # Each rank looks for the folder under its first name.
                written.set_result(None)
        committed: Future[Path] = Future()
        self._committed = committed

        def commit(_: object) -> None:
            try:
                with _writing(final):
                    written.result()
                    if is_rank_zero():
                        self._commit(final)
                committed.set_result(final)
            except BaseException as error:
                committed.set_exception(error)

        written.add_done_callback(commit)  # After OLMo-core's, which writes the last file.
        self.check(wait_for_it=now)

    def check(self, *, wait_for_it: bool = False) -> None:
        """Raises, on every rank, if the last write has failed."""
        if (committed := self._committed) is None:
            return
        if wait_for_it:
            wait([committed])
        if on_rank_zero(committed.done):
            wait([committed])
            self._committed = None
            path = on_rank_zero(committed.result)
            for callback in self._trainer.callbacks.values():
                callback.post_checkpoint_saved(path)

    def remove(self, checkpoint: Path) -> None:
        shutil.rmtree(checkpoint.rename(_partial(checkpoint)), ignore_errors=True)

    def _commit(self, final: Path) -> None:
        partial = _partial(final)
        # OLMo-core hides a failure to write its marker, and does not sync the trainer's state.
        marker = partial / self._trainer.checkpointer.METADATA_FNAME
        sync(marker, *partial.rglob("*"))
        write_checksums(partial)
        sync(partial)
        shutil.rmtree(final, ignore_errors=True)  # Only ever a part of one.
        partial.rename(final)
        sync(self._folder)  # Before any older one goes.
        self._then()


def _partial(checkpoint: Path) -> Path:
    return checkpoint.with_name(_PARTIAL + checkpoint.name)


@contextmanager
def _writing(final: Path) -> Iterator[None]:
    """Names a failure, and gives back the space that the attempt took."""
    on_every_rank = False
    try:
        with writing(final):
            try:
                yield
            except CheckpointException as error:  # torch gives every rank the failures of all.
                on_every_rank, ((cause, _), *_) = True, error.failures.values()
                raise cause from None
    except Exception as error:
        for litter in final.parent.glob(f"{_partial(final).name}*"):
            shutil.rmtree(litter, ignore_errors=True)
        if isinstance(error, StorageError):
            error.on_every_rank = on_every_rank
        raise


def _has_room_for_a_copy(own_bytes: int) -> bool:
    return all(all_gather_object(2 * own_bytes * get_local_world_size() < free_host_bytes()))
