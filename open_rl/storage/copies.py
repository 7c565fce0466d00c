"""Puts a run's exports in `checkpoint.copy_to`, and keeps other runs out of it."""

import re
from collections.abc import Iterable
from pathlib import Path

from open_rl.errors import StorageError
from open_rl.storage.stores import Store, open_store

# Begins the name of an empty file, which says whose exports a place holds.
_OWNER = ".open_rl-run-"


def steps_among(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := re.fullmatch(r"step(\d+)", name))}


def claim(place: str, run_id: str, newest_checkpoint: int) -> set[int]:
    """Returns the steps that are whole there."""
    with open_store(place) as store:
        steps = steps_among(_require_ours(store, run_id))
        if max(steps, default=0) > newest_checkpoint:
            raise StorageError(f"{place} holds step{max(steps)}, which this run has not reached")
        store.prepare(_OWNER + run_id)
        return {step for step in steps if store.is_whole(f"step{step}")}


def copy(place: str, run_id: str, source: Path, step: int) -> None:
    with open_store(place) as store:
        if _OWNER + run_id not in _require_ours(store, run_id):  # It has been emptied since.
            store.prepare(_OWNER + run_id)
        if not store.is_whole(f"step{step}"):
            store.put(source, f"step{step}")


def _require_ours(store: Store, run_id: str) -> set[str]:
    names, ours = store.names(), _OWNER + run_id
    if steps_among(names) and ours not in names:
        raise StorageError(f"{store.place} holds another run's exports")
    if others := [name for name in names - {ours} if name.startswith(_OWNER)]:
        raise StorageError(f"another run has claimed {store.place} with the file {others[0]}")
    return names
