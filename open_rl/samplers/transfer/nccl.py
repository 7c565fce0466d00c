"""The trainer's end of vLLM's NCCL engine: one broadcast for each bucket reaches every actor."""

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
    """vLLM's own sender keeps one group for life. This makes a new one when the actors change."""

    def __init__(self) -> None:
        self._members: dict[str, int] = {}
        self._group: Any = None

    def __call__(
        self, sampler: SamplerProxy, buckets: Iterable[WeightBucket], version: int
    ) -> float:
        buckets = with_first_ready(buckets)
        torch.cuda.synchronize()  # Or the pause would include the end of the optimizer's step.
        members, complete = call(sampler, "pause"), False
        try:
            if members and (members == self._members or self._join(sampler, members)):
                complete = all(self._send(sampler, bucket) for bucket in buckets)
        finally:
            if not complete:  # At once: anything that synchronises the GPU would wait for ever.
                self.close()
        return call(sampler, "resume", version)

    def close(self) -> None:
        """Also frees a broadcast that waits for a lost actor."""
        if self._group is not None:
            self._group.destroy()
        self._members, self._group = {}, None

    def _join(self, sampler: SamplerProxy, members: dict[str, int]) -> bool:
        self.close()
        # By NCCL's own id, which needs no open store of pickles as an address and port would.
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
        torch.cuda.synchronize()  # The broadcast has streams of its own.
        weights = iter(list(bucket.items()))
        send = partial(packed_nccl_broadcast_producer, weights, self._group, 0, itemgetter(1))
        return _collective(sampler, send, "load_weights", describe(bucket))


def _collective(
    sampler: SamplerProxy, local: Callable[[], None], remote: str, payload: Any
) -> bool:
    """Does both halves of a collective. Ours may never return, so it has a thread to be left in."""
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
