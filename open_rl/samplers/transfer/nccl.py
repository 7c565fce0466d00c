"""The trainer's end of vLLM's NCCL engine: one broadcast of each bucket reaches every actor."""

import base64
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group
from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

from open_rl.errors import ActorError
from open_rl.samplers.transfer.base import (
    SamplerProxy,
    WeightBucket,
    call,
    describe,
    with_first_ready,
)


class NcclTransfer:
    """Broadcasts weights to the actors, over an NCCL group in which the trainer is rank 0.

    vLLM's own sender keeps one group for its lifetime. This sender forms a new group whenever the
    set of actors changes, so that a restarted actor can join.
    """

    def __init__(self) -> None:
        self._members: dict[str, int] = {}
        self._group: Any = None

    def __call__(
        self, sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int
    ) -> float:
        """Broadcast every bucket, and return the seconds for which sampling paused."""
        buckets = with_first_ready(buckets)
        # Wait for the optimizer's kernels now, so that sampling is not paused while they finish.
        torch.cuda.synchronize()
        members, complete = call(sampler, "pause"), False
        try:
            if members and (members == self._members or self._join(sampler, members)):
                complete = all(self._send(sampler, bucket) for bucket in buckets)
        finally:
            # Close the group at once. A broadcast to a lost actor never ends, so anything that
            # synchronised the GPU first would hang.
            if not complete:
                self.close()
        return call(sampler, "resume", version)

    def close(self) -> None:
        """Destroy the NCCL group. That also aborts a broadcast that is waiting for a lost actor."""
        if self._group is not None:
            self._group.destroy()
        self._members, self._group = {}, None

    def _join(self, sampler: SamplerProxy, members: dict[str, int]) -> bool:
        """Form a new group with these actors, and return False if one was lost meanwhile.

        `members` maps each actor's id to its number of devices, each of which takes one NCCL rank.
        """
        self.close()
        # The members meet through NCCL's unique id. Meeting at an address and port would need a
        # store that is open to the network and unpickles what it receives.
        unique = bytes(NCCLLibrary().ncclGetUniqueId().internal)
        *offsets, size = accumulate(members.values(), initial=1)
        shared = {"nccl_unique_id_b64": base64.b64encode(unique).decode(), "world_size": size}
        infos = {
            name: shared | {"rank_offset": offset, "packed": True}
            for name, offset in zip(members, offsets, strict=True)
        }
        groups: list[Any] = []

        def enter() -> None:
            groups.append(uid_init_process_group(unique, 0, size, torch.cuda.current_device()))

        if joined := _collective(sampler, enter, "join_group", infos):
            self._members, (self._group,) = members, groups
        return joined

    def _send(self, sampler: SamplerProxy, bucket: WeightBucket) -> bool:
        """Broadcast one bucket, and return False if an actor was lost meanwhile."""
        # The broadcast runs on CUDA streams of its own, so the bucket must be ready beforehand.
        torch.cuda.synchronize()
        weights = iter(list(bucket.items()))
        send = partial(packed_nccl_broadcast_producer, weights, self._group, 0, itemgetter(1))
        return _collective(sampler, send, "load_weights", describe(bucket))


def _collective(
    sampler: SamplerProxy, local: Callable[[], None], remote: str, payload: Any
) -> bool:
    """Run both halves of a collective, and return False if an actor was lost meanwhile.

    `local` is the trainer's half. The actors' half is the sampler's method named `remote`, called
    with `payload`. If an actor is lost, `local` may never return, so it runs in a daemon thread
    that can be abandoned.
    """
    done: Future[None] = Future()
    device = torch.cuda.current_device()

    def run() -> None:
        try:
            torch.cuda.set_device(device)
            local()
            done.set_result(None)
        except Exception as error:
            done.set_exception(ActorError(f"NCCL did not reach the actors: {error}"))

    answer = sampler.submit(remote, payload)
    threading.Thread(target=run, daemon=True).start()
    if complete := sampler.result(answer):
        sampler.result(done)
    return complete
