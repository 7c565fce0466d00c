"""The pool of actors, driven through its faults by fake servers. test_cluster.py has real ones."""

import asyncio
from collections import Counter

import numpy as np
import pytest
from aiohttp import web

from fake_actors import FakeServer, pool_of, scenario, until
from open_rl.errors import ActorError
from open_rl.samplers.base import ActorAffinity, Sampling
from open_rl.samplers.vllm import actor

GENERATE = "/inference/v1/generate"


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(actor, "_PROBE_SECONDS", 0.02)


async def update(pool, version):
    await pool.pause()
    await pool.load_weights({})
    await pool.resume(version)


def group(pool, prompt, size=4, affinity=None):
    affinity, ids = affinity or ActorAffinity(), np.array([prompt])
    return asyncio.gather(*(pool.generate(ids, Sampling(1, ()), 0, affinity) for _ in range(size)))


async def hang(body):
    await asyncio.Event().wait()


@scenario
async def test_groups_are_spread_and_each_stays_on_one_actor():
    async with pool_of(3) as (pool, servers):
        await update(pool, 0)
        await asyncio.gather(*(group(pool, prompt) for prompt in range(6)))
        for prompt in range(6, 9):  # One at a time, all are idle.
            await group(pool, prompt)
        for (server,) in servers:
            assert list(Counter(server.prompts).values()) == [4, 4, 4]


@scenario
async def test_a_group_keeps_its_cache_through_updates_until_it_has_to_move():
    async with pool_of(1) as (pool, (servers,)):

        async def turn(affinity):
            (episode,) = await group(pool, 1, 1, affinity)
            return episode.policy_versions, servers[-1].salts.pop().split("-")[1]

        affinity = ActorAffinity()
        await update(pool, 3)
        assert await turn(affinity) == ((3, 3), "3")
        await update(pool, 4)
        assert await turn(affinity) == ((3, 4), "3")
        assert await turn(ActorAffinity()) == ((4, 4), "4")
        await servers[0].die()
        await until(lambda: pool.health().wants_weights)
        await update(pool, 5)
        assert await turn(affinity) == ((5, 5), "5")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dies", "hangs", "errs", "has other weights"])
@scenario
async def test_a_lost_actors_requests_wait_for_a_new_one_with_the_current_weights(fault):
    async with pool_of(1, hang_timeout=1) as (pool, (servers,)):
        await update(pool, 7)
        if fault == "has other weights":
            servers[0].label = "default"
        elif fault == "errs":
            servers[0].hooks[GENERATE] = lambda _: asyncio.sleep(0, web.Response(status=500))
        else:
            servers[0].hooks[GENERATE] = hang
        replies = group(pool, 5)
        await until(lambda: GENERATE in servers[0].routes)
        if fault == "dies":
            await servers[0].die()
        elif fault == "hangs":
            servers[0].hooks["/weight_info"] = hang
        await until(lambda: pool.health().wants_weights)
        await asyncio.sleep(0.1)
        assert servers[0].ended.is_set() and GENERATE not in servers[1].routes
        await update(pool, 7)
        assert [episode.policy_versions for episode in await replies] == [(7, 7)] * 4
        assert servers[1].prompts == [5] * 4 and not servers[0].salts & servers[1].salts
        (loss,) = pool.health().losses
        assert {"dies": "signal 9", "hangs": "hung for 1 s"}.get(fault, "actor 0") in loss


@pytest.mark.slow
@pytest.mark.parametrize("route", ["/pause", "/update_weights", "/finish_weight_update", "/resume"])
@scenario
async def test_the_others_carry_on_when_one_fails_in_an_update(route):
    async with pool_of(2) as (pool, (broken, (sound,))):
        await update(pool, 0)
        broken[0].hooks[route] = lambda _: asyncio.sleep(0, web.Response(status=500))
        await update(pool, 1)
        await until(lambda: pool.health().wants_weights)
        episodes = [*await group(pool, 1), *await group(pool, 2)]
        assert {episode.policy_versions for episode in episodes} == {(1, 1)}
        assert len(sound.prompts) == 8


@scenario
async def test_an_actor_that_keeps_dying_ends_the_run_but_rare_deaths_do_not():
    async with pool_of(1, max_restarts=1) as (pool, (servers,)):
        for version in (0, 30, 60):
            await update(pool, version)
            await servers[-1].die()
            await until(lambda: pool.health().wants_weights)
        await update(pool, 61)
        await servers[-1].die()
        with pytest.raises(ActorError, match=r"after 1 restarts \(actor.max_restarts\)"):
            await until(lambda: not pool.health())


@scenario
async def test_a_refused_request_is_not_sent_again():
    async with pool_of(1) as (pool, ((server,),)):
        await update(pool, 0)
        server.hooks[GENERATE] = lambda _: asyncio.sleep(0, web.Response(status=400, text="long"))
        with pytest.raises(ActorError, match=r"refused .*generate: long"):
            await group(pool, 1, size=1)
        assert server.routes.count(GENERATE) == 1


@scenario
async def test_a_users_server_must_demand_the_secret():
    with pytest.raises(ActorError, match=r"answers without the secret.*--middleware"):
        async with pool_of(1, lambda _: FakeServer(guarded=False), own=False):
            pass


@scenario
async def test_a_users_server_is_waited_for_until_a_deadline():
    async with pool_of(1, own=False, timeout=1) as (pool, ((server,),)):
        await update(pool, 0)
        await server.die()
        with pytest.raises(ActorError, match=r"127.0.0.1:\d+\) did not come up in 1 s"):
            await until(lambda: not pool.health())


@scenario
async def test_no_actor_samples_with_part_of_a_broadcast():
    """One dies after its part of a bucket, so the sender gives up on the rest."""
    async with pool_of(2, transfer="nccl") as (pool, (quick, slow)):
        await update(pool, 0)
        await pool.pause()
        slow[0].hooks["/update_weights"] = lambda _: until(lambda: pool.health().losses)
        loading = asyncio.create_task(pool.load_weights({}))
        await until(lambda: quick[0].routes.count("/update_weights") == 2)
        await asyncio.sleep(0.05)
        await quick[0].die()
        assert not await loading
        await pool.resume(1)
        assert slow[0].label.endswith("-0")
        await until(lambda: len(pool.health().losses) == 2)


@scenario
async def test_a_restarted_actor_serves_only_once_it_is_admitted():
    async with pool_of(1, checked=True) as (pool, (servers,)):
        check = (np.array([7]), Sampling(1, ()), 3)
        await update(pool, 0)
        assert await pool.sample_unchecked(*check) == (None, [])
        await servers[0].die()
        waiting = group(pool, 1)
        await until(lambda: pool.health().wants_weights)
        await update(pool, 5)
        actor_id, replies = await pool.sample_unchecked(*check)
        assert [reply.policy_versions for reply in replies] == [(5, 5)] * 3
        assert servers[1].prompts == [7] * 3 and not waiting.done()
        await pool.admit(actor_id)
        assert len(await waiting) == 4 and await pool.sample_unchecked(*check) == (None, [])


@scenario
async def test_an_actor_that_runs_out_of_memory_names_our_keys_and_not_torchs():
    async with pool_of(1) as (pool, (servers,)):
        await update(pool, 0)
        said = "\n  OutOfMemoryError: CUDA out of memory. Try expandable_segments\n  See vllm.log"
        servers[0].error_tail = lambda: said
        await servers[0].die()
        await until(lambda: pool.health().losses)
        (loss,) = pool.health().losses
        assert "actor.kv_cache_gib" in loss and "vllm.log" in loss and "expandable" not in loss
