"""Which device does what, worked out without the devices."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from open_rl.cluster.nodes import ProcessSpec, node_number
from open_rl.cluster.placement import ActorPlacement, place
from open_rl.errors import ConfigError

counts = st.none() | st.integers(1, 12)


def placed(gpus, actor=None, **resources):
    config = tiny.config(resources=resources, actor=actor or {})
    return place(config.resources, config.actor, gpus)


@given(st.integers(1, 4), st.integers(1, 8), counts, counts, st.sampled_from([1, 2, 4]))
def test_no_gpu_has_two_jobs_and_what_was_asked_for_is_given(nodes, gpus, ranks, actors, width):
    try:
        placement = placed(gpus, nodes=nodes, ranks=ranks, actors=actors, tensor_parallel=width)
    except ConfigError as error:
        assert str(error).startswith("resources")
        assert ranks or actors or width >= gpus
        return
    used = [(node, gpu) for node, n in Counter(placement.rank_nodes).items() for gpu in range(n)]
    if placement.shared:
        assert len(used) == nodes * gpus and placement.actors == (ActorPlacement(0, (0,)),)
    else:
        used += [(actor.node, gpu) for actor in placement.actors for gpu in actor.gpus]
    assert len(set(used)) == len(used) and all(gpu < gpus for _, gpu in used)
    assert {node for node, _ in used} == set(range(nodes)) and placement.rank_nodes[0] == 0
    assert ranks in (None, len(placement.rank_nodes)) and actors in (None, len(placement.actors))
    assert placement.actors and {len(actor.gpus) for actor in placement.actors} == {width}


@pytest.mark.parametrize(
    ("gpus", "resources", "rank_nodes", "actors"),
    [
        (0, {}, [0], []),
        (0, {"nodes": 2}, [0, 1], []),
        (0, {"nodes": 2, "ranks": 2, "actors": 2}, [0, 0], [(1, ()), (1, ())]),
        (1, {}, [0], [(0, (0,))]),
        (2, {}, [0], [(0, (1,))]),
        (8, {"tensor_parallel": 2}, [0] * 4, [(0, (4, 5)), (0, (6, 7))]),
        (4, {"ranks": 3}, [0] * 3, [(0, (3,))]),
        (2, {"nodes": 3}, [0, 0, 1], [(1, (1,)), (2, (0,)), (2, (1,))]),
    ],
)
def test_the_defaults(gpus, resources, rank_nodes, actors):
    placement = placed(gpus, **resources)
    assert (list(placement.rank_nodes), list(placement.actors)) == (rank_nodes, actors)


def test_with_the_users_servers_every_gpu_trains():
    placement = placed(4, {"urls": "http://127.0.0.1:1"})
    assert (placement.backend, placement.rank_nodes, placement.actors) == ("vllm", (0,) * 4, ())


@pytest.mark.parametrize(
    ("actor", "resources", "message"),
    [
        ({}, {"ranks": 4, "actors": 5}, "1 x 8 GPUs do not hold 4 for the ranks and 5 x 1"),
        ({}, {"shard_degree": 3}, "3 does not divide the 4 ranks"),
        ({}, {"ranks": 9}, "do not hold 9 ranks"),
        ({}, {"nodes": 2, "ranks": 2, "actors": 2}, "use only 1 of them"),
        ({"backend": "embedded"}, {"actors": 2}, "only one embedded sampler"),
        ({"urls": "http://127.0.0.1:1"}, {"actors": 2}, "leave out resources.actors"),
    ],
)
def test_resources_that_do_not_add_up_are_refused(actor, resources, message):
    with pytest.raises(ConfigError, match=message):
        placed(8, actor, **resources)


def test_an_actor_gets_its_share_of_the_gpus_that_its_node_was_given(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,5,6,7")
    (tmp_path / "show.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    child = ProcessSpec(
        ["show"], {"PYTHONPATH": str(tmp_path)}, tmp_path / "log", gpus=(2, 3)
    ).start()
    child.ended.wait()
    child.stop()
    assert (tmp_path / "log").read_text() == "6,7\n"


def test_a_node_must_know_its_number(monkeypatch):
    for name in ("OPEN_RL_NODE", "BEAKER_REPLICA_RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_PROCID", "2")
    assert node_number(tiny.config().resources) == 0
    assert node_number(tiny.config(resources={"nodes": 3}).resources) == 2
    with pytest.raises(ConfigError, match="OPEN_RL_NODE set from 0 to 1"):
        node_number(tiny.config(resources={"nodes": 2}).resources)
