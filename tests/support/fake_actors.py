"""Servers that speak vLLM's routes, for faults that the real one cannot be made to have on cue."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial, wraps
from types import SimpleNamespace

from aiohttp import web

from open_rl.config import ActorConfig
from open_rl.samplers.vllm.actor_pool import ActorPool
from open_rl.samplers.vllm.server import Server

SECRET = "sesame"


class FakeServer:
    """A reply is one token. `hooks` maps a route to a coroutine that runs before its answer."""

    def __init__(self, world_size=1, guarded=True):
        self.world_size, self.guarded, self.hooks = world_size, guarded, {}
        self.label, self.prompts, self.salts, self.routes = "default", [], set(), []
        self.running, self.ended, self.status = asyncio.Event(), threading.Event(), None
        self.running.set()

    async def listen(self):
        self._runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def die(self):
        self.status = -9
        self.ended.set()
        await self._runner.cleanup()

    def stop(self):
        self.ended.set()

    def error_tail(self):
        return ""

    async def _answer(self, request):
        if self.guarded and request.headers.get("Authorization") != f"Bearer {SECRET}":
            return web.Response(status=401)
        route, body = request.path, await request.json() if request.can_read_body else {}
        self.routes.append(route)
        if route in self.hooks and (response := await self.hooks[route](body)) is not None:
            return response
        if route == "/pause":
            self.running.clear()
        elif route == "/resume":
            self.running.set()
        elif route == "/finish_weight_update":
            self.label = body.get("weight_version", self.label)
        elif route == "/inference/v1/generate":
            await self.running.wait()
            self.prompts.append(body["token_ids"][0])
            self.salts.add(body["cache_salt"])
            choice = {"token_ids": [1], "logprobs": {"content": [{"logprob": -1.0}]}}
            choice |= {"finish_reason": "stop", "weight_versions": [{"version": self.label}]}
            return web.json_response({"choices": [choice]})
        return web.json_response(
            {"world_size": self.world_size, "is_paused": not self.running.is_set()}
        )


@asynccontextmanager
async def pool_of(
    count, make=lambda number: FakeServer(), transfer="file", own=True, checked=False, **settings
):
    """Gives the pool, and for each actor the servers that it has had."""
    loop, servers = asyncio.get_running_loop(), [[] for _ in range(count)]

    def start(number, attempt):
        if own or not attempt:
            started = asyncio.run_coroutine_threadsafe(make(number).listen(), loop)
            servers[number].append(started.result())
        server = servers[number][-1]
        return Server(server.url, secret=SECRET, process=server if own else None)

    starts = [partial(start, number) for number in range(count)]
    pool = ActorPool(starts, ActorConfig(**settings), transfer, checked=checked)
    connecting = asyncio.create_task(pool.connect())
    try:
        await asyncio.sleep(0)
        await until(lambda: pool.health() and connecting.done())
        yield pool, servers
    finally:
        connecting.cancel()
        await pool.close()
        for server in (server for had in servers for server in had if server.status is None):
            await server.die()


def remote(sampler):
    """How the trainer's thread sees a sampler that runs on the current loop."""
    loop = asyncio.get_running_loop()

    def submit(name, *args):
        return asyncio.run_coroutine_threadsafe(getattr(sampler, name)(*args), loop)

    return SimpleNamespace(submit=submit, result=lambda call: call.result(60))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def scenario(test):
    """Runs an async test."""
    return wraps(test)(lambda **arguments: asyncio.run(asyncio.wait_for(test(**arguments), 120)))
