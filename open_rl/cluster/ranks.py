"""Collectives through which rank 0 works for all ranks. They also run with no process group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from open_rl.errors import OpenRLError, RolloutError


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def on_rank_zero[T](work: Callable[[], T]) -> T:
    """Call `work` on rank 0, and return its result on every rank.

    If `work` raises an OpenRLError, every rank raises it, so that no rank is left waiting.
    """
    outcome: list[Any] = [None]
    if is_rank_zero():
        try:
            outcome = [work()]
        except OpenRLError as error:
            outcome = [error]
    if dist.is_initialized():
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], OpenRLError):
        outcome[0].on_every_rank = True
        raise outcome[0]
    return outcome[0]


def ranks_can_act_together(error: BaseException) -> bool:
    """Return whether every rank has stopped at the same point, so that a collective cannot hang."""
    if not isinstance(error, Exception):  # A second Ctrl-C asks to quit at once.
        return False
    alone = not dist.is_initialized() or dist.get_world_size() == 1
    return alone or isinstance(error, RolloutError) or getattr(error, "on_every_rank", False)


def gather_on_rank_zero[T](own: T) -> list[T]:
    """Return every rank's value on rank 0, and a list of only `own` on each other rank."""
    everyone = [own] * (dist.get_world_size() if dist.is_initialized() and is_rank_zero() else 1)
    if dist.is_initialized():
        dist.gather_object(own, everyone if is_rank_zero() else None)
    return everyone


def scatter_from_rank_zero[T](shares: Callable[[], Sequence[T]]) -> T:
    """Call `shares` on rank 0, and return item `i` of its result on rank `i`."""
    if not dist.is_initialized():
        return shares()[0]
    own: list[Any] = [None]
    dist.scatter_object_list(own, list(shares()) if is_rank_zero() else None)
    return own[0]
