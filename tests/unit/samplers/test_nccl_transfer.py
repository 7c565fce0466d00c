"""Our sender against vLLM's own NCCL engine. Queues stand in for NCCL, which needs two GPUs."""

import asyncio
import contextlib
import os
import queue
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from aiohttp import web

from fake_actors import FakeServer, pool_of, remote, scenario, until
from open_rl.errors import Stopped

pytestmark = pytest.mark.slow


class Wire:
    """As in NCCL, joining and broadcasting block until every member takes part, or gives up."""

    def __init__(self):
        self.members, self.joining = defaultdict(dict), threading.Condition()
        self.sending = set()

    def synchronize(self):
        assert all(aborted.is_set() for aborted in self.sending), "this would wait for ever"

    def join(self, unique, rank, world_size, device):
        members, inbox, aborted = self.members[unique], queue.Queue(), threading.Event()

        def broadcast(tensor, src):
            if rank == src:
                self.sending.add(aborted)
                for other in members.keys() - {src}:
                    members[other].put(tensor.clone())
                while any(box.unfinished_tasks for box in members.values()):
                    if aborted.wait(0.01):
                        raise RuntimeError("aborted")
                self.sending.remove(aborted)
            else:
                tensor.copy_(inbox.get(timeout=20))
                inbox.task_done()

        with self.joining:
            assert rank not in members
            members[rank] = inbox
            self.joining.notify_all()
            assert self.joining.wait_for(lambda: members.keys() == set(range(world_size)), 20)
        return SimpleNamespace(broadcast=broadcast, destroy=aborted.set)


@pytest.fixture
def wire(monkeypatch):
    pytest.importorskip("vllm")
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.weight_transfer import packed_tensor

    from open_rl.samplers.transfer import nccl as nccl_transfer

    wire, stream = Wire(), SimpleNamespace(synchronize=lambda: None)
    library = SimpleNamespace(ncclGetUniqueId=lambda: SimpleNamespace(internal=os.urandom(128)))
    monkeypatch.setattr(nccl_transfer, "NCCLLibrary", lambda: library)
    monkeypatch.setattr(PyNcclCommunicator, "from_unique_id_bytes", wire.join)
    monkeypatch.setattr(packed_tensor, "_get_streams", lambda _, count: [stream] * count)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", wire.synchronize)
    for name in ("set_device", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    for name in ("synchronize", "current_device_index"):
        monkeypatch.setattr(torch.accelerator, name, lambda: 0)
    return wire


def server_with_engines(number):
    """Actor 0 has one GPU, and actor 1 has two."""
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    server, engines = FakeServer(world_size=number + 1), []
    server.weights = [{} for _ in range(server.world_size)]
    for rank, weights in enumerate(server.weights):
        parallel = SimpleNamespace(data_parallel_index=0, world_size=server.world_size, rank=rank)
        config = SimpleNamespace(parallel_config=parallel, model_config=None)
        model = SimpleNamespace(load_weights=weights.update)
        engines.append(NCCLWeightTransferEngine(None, config, torch.device("cpu"), model))

    def on_all(work):
        async def hook(body):
            await asyncio.gather(*(asyncio.to_thread(work, engine, body) for engine in engines))

        return hook

    server.hooks = {
        "/init_weight_transfer_engine": on_all(
            lambda engine, body: engine.init_transfer_engine(
                engine.parse_init_info(body["init_info"])
            )
        ),
        "/update_weights": on_all(lambda engine, body: engine.update_weights(body["update_info"])),
    }
    return server


@scenario
async def test_every_gpu_of_every_actor_gets_every_bucket_through_restarts(wire):
    from open_rl.samplers.transfer.nccl import NcclTransfer

    send = NcclTransfer()

    async def update(version):
        buckets = [{f"{i}.{j}": torch.randn(i + 1, 3).bfloat16() for j in "ab"} for i in range(3)]

        def gather():
            assert all(had[-1].running.is_set() for had in servers)
            yield from buckets

        assert await asyncio.to_thread(send, remote(pool), gather(), version) > 0
        return {name: weight for bucket in buckets for name, weight in bucket.items()}

    def assert_all_hold(sent):
        for weights in (weights for had in servers for weights in had[-1].weights):
            torch.testing.assert_close(weights, sent, atol=0, rtol=0)

    async with pool_of(2, server_with_engines, "nccl") as (pool, servers):
        for version in range(2):
            assert_all_hold(await update(version))
        assert [len(members) for members in wire.members.values()] == [4]

        await servers[0][0].die()  # Between updates: the other stays, in a group without it.
        await update(2)
        await until(lambda: pool.health().wants_weights)
        assert_all_hold(await update(2))
        assert [len(had) for had in servers] == [2, 1]

        # In a broadcast, which then never ends for the others.
        refusal = web.Response(status=500)
        servers[1][0].hooks["/update_weights"] = lambda _: asyncio.sleep(0.2, refusal)
        await update(3)
        await until(lambda: len(pool.health().losses) == 3 and not pool.health().starting)
        assert_all_hold(await update(3))

        # A signal in a broadcast, after which the trainer still has to save.
        def stop_when_stuck(call):
            while not call.done():
                if wire.sending - abandoned:
                    raise Stopped
            return call.result()

        abandoned, stopping = set(wire.sending), remote(pool)
        stopping.result = stop_when_stuck
        servers[1][-1].hooks["/update_weights"] = lambda _: asyncio.Event().wait()
        with pytest.raises(Stopped):
            await asyncio.to_thread(send, stopping, [{"w": torch.ones(1)}], 4)
        wire.synchronize()
