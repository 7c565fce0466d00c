"""Runs on several nodes, which here are processes that reach each other over loopback."""

import json
import re
import signal
import stat
import urllib.error
import urllib.request
from importlib.util import find_spec
from multiprocessing import AuthenticationError

import pytest

import live
import tiny
from loopback import wait_until
from open_rl.cluster.link import dial, open_link
from open_rl.cluster.nodes import ProcessSpec, lead_nodes
from open_rl.config import ResourcesConfig
from open_rl.errors import ClusterError


def status_of(url, method, secret):
    request = urllib.request.Request(url, method=method, headers={"Authorization": secret})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_two_ranks_and_two_actors_learn_in_parity_and_outlive_the_actors(tiny_model, tmp_path):
    config = tiny.write_run(
        tmp_path,
        tiny_model("qwen2"),
        steps=500,
        resources={"nodes": 2, "ranks": 2, "actors": 2},
        actor={"hang_timeout": 15},
        rollout={"max_staleness": 0, "drop_equal_rewards": False},
        eval={"every": 16},
    )
    run = tmp_path / "run"
    with live.Run("train", config) as first, live.Run("train", config, node=1) as second:
        first.wait_for("step 3/")
        servers = live.vllm_servers(second.process)
        secrets = [server.environ()["OPEN_RL_SECRET"] for server in servers]
        for server, secret in zip(servers, secrets, strict=True):
            ((ip, port),) = live.listening([server])
            logs = "".join(log.read_text() for log in (run / "logs").glob("vllm*.log"))
            routes = set(re.findall(r"Route: (\S+), Methods: (\w+)", logs))
            assert {"/update_weights", "/collective_rpc", "/health"} <= {r for r, _ in routes}
            for route, method in routes:
                assert status_of(f"http://{ip}:{port}{route}", method, "Bearer guess") == 401
            assert status_of(f"http://{ip}:{port}/health", "GET", f"Bearer {secret}") == 200
        everything = [p for r in (first, second) for p in (r.process, *r.process.children(True))]
        assert {ip for ip, _ in live.listening(filter(lambda p: p.is_running(), everything))} == {
            "127.0.0.1"
        }

        dead, hung = servers
        dead.kill()
        for engine in hung.children(recursive=True):
            engine.suspend()
        first.wait_for("eval at step 16")
        # The hung actor counts as lost only once it has been stopped, which may take longer.
        first.wait_for("hung for 15 s")
        first.wait_for(f"step {int(re.findall(r'step (\d+)/', first.output)[-1]) + 2}/")
        ours = first.process.children(recursive=True)
        assert (second.end(signal.SIGTERM), first.wait()) == (0, 130)
        assert live.survivors([*ours, *everything]) == []
    assert "was killed by signal 9" in first.output
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert metrics[16]["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.3
    assert max(line["parity/logprob_gap_max"] for line in metrics[1:]) < 1e-3
    assert metrics[-1]["actor/restarts"] == 2 and tiny.undocumented(metrics[16]) == []
    assert live.draws(run)[:64] == list(range(64))
    assert (run / "checkpoints" / f"step{metrics[-1]['step']}").is_dir()
    written = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert not any(secret.encode() in written + first.output.encode() for secret in secrets)


@pytest.fixture
def follower(tmp_path):
    """It starts with a stale address file that an earlier launch has left."""
    config = tmp_path / "config.yaml"
    config.write_text("{model: m, data: {train: t}, resources: {nodes: 2}}")
    address_file = tmp_path / "run/nodes/1.json"
    address_file.parent.mkdir(parents=True)
    address_file.write_text("{")
    with live.Run("train", config, f"run_dir={tmp_path / 'run'}", node=1) as run:
        yield run, address_file


@pytest.mark.slow
def test_a_node_runs_only_what_one_leader_with_its_key_sends(follower, tmp_path):
    run, address_file = follower
    said = json.loads(wait_until(lambda: address_file.read_text().removesuffix("{")))
    assert stat.S_IMODE(address_file.stat().st_mode) == 0o600
    with pytest.raises(AuthenticationError):
        open_link(dial(said["host"], said["port"]), "guess")
    with (
        dial(said["host"], said["port"]),
        lead_nodes(ResourcesConfig(nodes=2), address_file.parent) as nodes,
    ):
        with live.Run("train", tmp_path / "config.yaml", f"run_dir={tmp_path}/run", node=1) as twin:
            assert twin.wait() == 1 and "already node 1" in twin.output
        late = ResourcesConfig(nodes=2, timeout=0.3)
        with (
            pytest.raises(ClusterError, match="node 1 did not join"),
            lead_nodes(late, address_file.parent),
        ):
            pass
        child = nodes[1].start(ProcessSpec(["json.tool", "$(missing)"], {}, tmp_path / "log"))
        assert child.ended.wait(20) and child.status > 0 and "$(missing)" in child.error_tail()
        nodes[1].start(
            ProcessSpec(["timeit", "import time; time.sleep(999)"], {}, tmp_path / "log")
        )
        sleepers = wait_until(lambda: live.descendants(run.process, "timeit"))
    assert run.wait() == 0 and live.survivors(sleepers) == []


@pytest.mark.slow
def test_the_children_of_a_lost_node_are_known_to_be_lost(follower, tmp_path):
    run, address_file = follower
    with lead_nodes(ResourcesConfig(nodes=2), address_file.parent) as (_, node):
        job = ProcessSpec(["timeit", "import time; time.sleep(999)"], {}, tmp_path / "log")
        child = node.start(job)
        wait_until(lambda: live.descendants(run.process, "finalizer")[1:])
        run.end(signal.SIGKILL)
        assert child.ended.wait(5) and child.status is None
        with pytest.raises(ClusterError, match="does not answer"):
            node.start(job)
