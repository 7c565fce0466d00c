"""Against real vLLM: its CPU build or, for the tests marked `gpu`, its CUDA build."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import socket
import stat
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from unittest.mock import Mock, patch

import numpy as np
import psutil
import pytest
import torch
from torch.multiprocessing import reductions

import live
import reference
import tiny
from fake_actors import FakeServer, pool_of, remote, scenario
from open_rl import Rollouts, load_config, make_plan, size_run
from open_rl.cluster.nodes import Node, ProcessSpec
from open_rl.config import ActorConfig
from open_rl.run.rollout_parts import server_settings
from open_rl.samplers.base import ActorAffinity, Sampling
from open_rl.samplers.transfer import ipc as ipc_transfer
from open_rl.samplers.vllm.actor_pool import ActorPool
from open_rl.samplers.vllm.server import start_server, users_server
from open_rl.system.processes import private_folder
from paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
EXACT = {"actor": {"backend": "vllm"}, "trainer": {"precision": "float32"}}
ONE_DEVICE = {"gpus_per_node": min(1, torch.cuda.device_count())}
ON_EITHER = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
QUICKSTART = ROOT / "configs" / "quickstart"


@ON_EITHER
def test_a_real_model_keeps_parity_through_weight_updates(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TESTS_ORDINARY_VLLM", "1")  # This test starts vLLM as users do.
    config = tiny.write_run(
        tmp_path,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        **EXACT,
        data={"train": {"path": str(QUICKSTART / "train.jsonl"), "limit": 2}, "eval": None},
        rollout={
            "prompts_per_step": 2,
            "samples_per_prompt": 4,
            "temperature": 0.7,
            "max_staleness": 0,
        },
        optim={"lr": 2e-5},
        objective={"kl_coef": 0.01},
    )
    (tmp_path / "rewards.py").write_text(
        "def digits(completion_ids, **_): return [sum(ids) % 7 for ids in completion_ids]"
    )
    assert f"({device}, float32, vllm sampler)" in tiny.open_rl("train", config).stdout
    metrics = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [line["optim/skipped"] for line in metrics] == [0] * 4
    assert max(line["parity/logprob_gap_max"] for line in metrics) < 1e-3
    # The policy moved far more than that, on the same prompts, each longer than a cache block.
    assert metrics[-1]["loss/kl"] > 1e-3
    assert len(tiny.read_jsonl(tmp_path / "run/rollouts/step_000004.jsonl")[0]["prompt_ids"]) > 32


@pytest.mark.soak
def test_updates_of_adapters_reach_vllm(tiny_model, tmp_path):
    settings = {"lora": {"rank": 4}, "objective": {"kl_coef": 0.01}, "optim": {"lr": 5e-3}}
    config = tiny.write_run(
        tmp_path, tiny_model("qwen2"), **EXACT, **settings, rollout={"max_staleness": 0}
    )
    tiny.open_rl("train", config)
    _, *steps = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert max(step["parity/logprob_gap_max"] for step in steps) < 1e-3 < steps[-1]["loss/kl"]


async def check_updates(pool, plan, device, folder):
    """Each parameter in turn, then an update between two turns, then among replies in flight."""
    model, prompt = reference.load(plan.model.folder), plan.train[0].prompt_ids
    assert len(prompt) > 32

    async def gap(context=prompt, affinity=None):
        episode = await reference.sample(
            pool, context, Sampling(4, (), 0.7), 0, affinity or ActorAffinity()
        )
        return reference.gap(model, episode, 0.7)

    await reference.update(pool, model, 0, folder, device)
    for version, parameter in enumerate(model.parameters(), 1):
        parameter.data += 0.1 * torch.randn_like(parameter)
        assert await gap() > 1e-3  # This also warms the prefix cache with the old weights.
        await reference.update(pool, model, version, folder, device)
        assert await gap() < 1e-3

    affinity, history, version = ActorAffinity(), np.tile(prompt, 2)[:66], version + 1
    await gap(history, affinity)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    await reference.update(pool, model, version, folder, device)
    assert await gap(history, affinity) > 1e-3  # It did not compute its history again.
    assert await gap(history) < 1e-3

    replies = [
        reference.sample(pool, prompt, Sampling(n, ()), 0, ActorAffinity()) for n in [1, *[200] * 8]
    ]
    jobs = [asyncio.create_task(reply) for reply in replies]
    await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    await reference.update(pool, model, 99, folder, device)
    assert (version, 99) in {episode.policy_versions for episode in await asyncio.gather(*jobs)}
    return model


@asynccontextmanager
async def connected(start, transfer):
    pool = ActorPool([start], ActorConfig(max_restarts=0), transfer)
    connecting = asyncio.create_task(pool.connect())
    try:
        while not (await asyncio.wait([connecting], timeout=0.1))[0]:
            pool.health()
        yield pool
    finally:
        await pool.close()


@ON_EITHER
def test_every_parameter_reaches_a_warm_engine_that_only_this_user_can(
    device, tiny_model, tmp_path
):
    config = tiny.write_run(tmp_path, tiny_model("qwen3"), **EXACT, resources=ONE_DEVICE)
    plan = make_plan(load_config(config, ["rollout.max_tokens=200"]))
    sizing = size_run(plan)

    async def use(private):
        start = partial(
            start_server, server_settings(plan, sizing), [Node(private=str(private))], tmp_path, 0
        )
        async with connected(start, sizing.transfer) as pool:
            await check_updates(pool, plan, device, tmp_path)
            (server,) = live.vllm_servers(psutil.Process())
            assert stat.S_IMODE(private.stat().st_mode) == 0o700 and live.listening([server]) == []
            assert {ip for ip, _ in live.listening(server.children(True))} <= {"127.0.0.1", "::1"}

    with private_folder() as private:
        asyncio.run(use(private))


def test_the_server_in_the_manual_takes_every_parameter_and_a_run(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPEN_RL_SECRET", "sesame")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, model = f"http://127.0.0.1:{port}", tiny_model("olmo3")
    config = tiny.write_run(tmp_path, model, actor={"urls": url}, rollout={"max_staleness": 0})
    plan = make_plan(load_config(config))
    manual = (ROOT / "docs" / "cluster.md").read_text()
    flags = shlex.split(re.search(r"vllm serve MODEL(.*?)```", manual, re.S)[1].replace("\\\n", ""))
    flags += [f"--model={model}", "--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    flags += ['--weight-transfer-config={"backend": "file"}', "--enforce-eager", "--block-size=32"]
    flags += ["--worker-extension-cls=open_rl.rollout.vllm_file_engine.WorkerExtension"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    entry = ["vllm.entrypoints.launchers.api_server.entry", "--kv-cache-memory-bytes=50000000"]
    server = ProcessSpec([*entry, *flags], env, tmp_path / "vllm.log", grace=5).start()

    async def use():
        async with connected(partial(users_server, url), "file") as pool:
            await check_updates(pool, plan, "cpu", tmp_path)
            await pool.pause()  # As a run that is killed in the middle of an update leaves it.
            await pool.load_weights({"paths": []})

    try:
        asyncio.run(use())
        tiny.open_rl("train", config)
        assert not server.ended.is_set()
    finally:
        server.stop()
    steps = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")[1:]
    assert len(steps) == 4 and max(line["parity/logprob_gap_max"] for line in steps) < 1e-3


def test_vllm_reads_an_export_as_the_trainer_does(tiny_model, tmp_path):
    """It does so even with RoPE settings that it would drop, as transformers does."""
    config = tiny.write_run(tmp_path, tiny_model("qwen2"), steps=2, resources=ONE_DEVICE)
    tiny.open_rl("train", config, "actor.backend=embedded", "data.eval=null")
    linear = {"rope_type": "linear", "factor": 2.0}
    right = tiny.edited_copy(tmp_path / "run/hf", tmp_path / "right", rope_scaling=linear)
    theta = {"rope_theta": None, "rope_parameters": {"rope_theta": 1000.0}}
    misread = tiny.edited_copy(right, tmp_path / "misread", **theta)
    overrides = [f"model={misread}", "actor.backend=vllm", "trainer.precision=float32"]
    plan = make_plan(load_config(config, overrides), training=False)
    with Rollouts(plan, size_run(plan), tmp_path / "logs", tmp_path / "saved") as rollouts:
        assert rollouts.evaluate()["eval/test/reward"] > 0
    saved = tiny.read_jsonl(tmp_path / "saved/eval/test/step_000000.jsonl")
    assert reference.worst_gap(right, saved, 1.0) < 1e-3
    untrained = tiny.edited_copy(tiny_model("qwen2"), tmp_path / "untrained", rope_scaling=linear)
    assert reference.worst_gap(untrained, saved, 1.0) > 0.1


def test_a_sampler_that_computes_another_model_stops_the_first_step(tiny_model, tmp_path):
    other = json.dumps({"rms_norm_eps": 0.1})
    actor = {"backend": "vllm", "vllm_args": ["--hf-overrides", other]}
    config = tiny.write_run(tmp_path, tiny_model(), **EXACT | {"actor": actor}, data={"eval": None})
    error = tiny.open_rl("train", config, status=1).stderr
    assert "ParityError" in error and "at step 1" in error and "check actor.vllm_args" in error
    assert not list((tmp_path / "run" / "checkpoints").iterdir())


def test_a_restarted_actor_that_computes_another_model_ends_the_run(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = tiny.write_run(tmp_path, model, **EXACT, steps=10_000, data={"eval": None})
    with live.Run("train", config, "rollout.drop_equal_rewards=false") as run:
        run.wait_for("step 2/")
        settings = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
        live.vllm_servers(run.process)[0].kill()
        assert run.wait() == 1
    assert "ActorError: a restarted actor disagrees with the trainer" in run.output
    steps = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert (tmp_path / "run" / "checkpoints" / f"step{steps[-1]['step']}").is_dir()


def test_another_run_of_a_model_has_the_same_compile_cache_key(tiny_model, tmp_path):
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    config = tiny.write_run(tmp_path, tiny_model("qwen3"), **EXACT, resources=ONE_DEVICE)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

    def key(attempt, *overrides):
        plan, node = make_plan(load_config(config, overrides)), Mock(private=f"folder{attempt}")
        start_server(server_settings(plan, size_run(plan)), [node], tmp_path, 0, attempt)
        (job,) = node.start.call_args.args
        arguments, _ = parser.parse_known_args(job.arguments[1:])
        with patch.dict(os.environ, job.env):
            engine = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
            return aot_compile_hash_factors(engine)

    first = key(0)
    assert key(1, "seed=5", "rollout.max_tokens=100", "actor.kv_cache_gib=0.1") == first
    assert key(0, "trainer.precision=bfloat16") != first


@pytest.mark.parametrize("quantised", [False, True])
@scenario
async def test_vllm_unpacks_what_cuda_ipc_sends(quantised, monkeypatch):
    """A handle is a place in a list here. Real ones are covered where there is a GPU."""
    from vllm.model_executor.model_loader import reload

    from open_rl.rollout.vllm_gpu_worker import WeightTransferEngineFactory

    shared, received, server = [], {}, FakeServer()

    def share(tensor):
        shared.append(tensor)
        return None, (len(shared) - 1,) * 15

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setattr(ipc_transfer, "reduce_tensor", share)
    monkeypatch.setattr(ipc_transfer, "_plain_segments", nullcontext)
    monkeypatch.setattr(torch.UntypedStorage, "_release_ipc_counter_cuda", Mock())
    monkeypatch.setattr(reductions, "rebuild_cuda_tensor", lambda place, *_: shared[place])
    monkeypatch.setattr(reload, "initialize_layerwise_reload", layerwise := Mock())
    monkeypatch.setattr(torch.accelerator, "synchronize", Mock())
    for name in ("current_device", "get_device_properties", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=Mock(uuid="gpu-0")))
    model = torch.nn.Module()
    model.load_weights = received.update
    engine = WeightTransferEngineFactory.create_engine(
        Mock(backend="ipc_in_place"), Mock(quant_config=quantised), torch.device("cpu"), model
    )
    steps = {
        "/init_weight_transfer_engine": lambda init_info: engine.init_transfer_engine(
            engine.parse_init_info(init_info)
        ),
        "/start_weight_update": engine.start_weight_update,
        "/update_weights": engine.update_weights,
        "/finish_weight_update": lambda weight_version: engine.finish_weight_update(),
    }
    server.hooks = {r: lambda body, f=f: asyncio.sleep(0, f(**body)) for r, f in steps.items()}
    sent = [
        {f"{n}.w": torch.randn(3, n).bfloat16().T, f"{n}.b": torch.randn(n).bfloat16()}
        for n in (4, 2, 9)
    ]

    def buckets():
        for bucket in sent:
            assert server.running.is_set() == (bucket is sent[0])
            yield bucket

    async with pool_of(1, lambda _: server, "ipc") as (pool, _):
        assert await asyncio.to_thread(ipc_transfer.by_cuda_ipc, remote(pool), buckets(), 1) > 0
    torch.testing.assert_close(received, sent[0] | sent[1] | sent[2], atol=0, rtol=0)
    assert len(shared) == 2 and layerwise.called == quantised


@pytest.mark.gpu
@pytest.mark.parametrize(
    "resources",
    [
        {"gpus_per_node": 1},
        {"gpus_per_node": 2},
        {"gpus_per_node": 4},
        {"gpus_per_node": 4, "tensor_parallel": 2},
        {"gpus_per_node": 8, "shard_degree": 2},
    ],
    ids=str,
)
def test_a_run_learns_on_gpus_and_outlives_an_actor(resources, tiny_model, tmp_path):
    if torch.cuda.device_count() < resources["gpus_per_node"]:
        pytest.skip("needs more GPUs")
    config = tiny.write_run(tmp_path, tiny_model("qwen3"), steps=500, resources=resources)
    with live.Run("train", config, "eval.every=24", "rollout.drop_equal_rewards=false") as run:
        run.wait_for("step 10/")
        for server in live.vllm_servers(run.process):
            server.kill()
        run.wait_for("eval at step 24")
        assert run.end(signal.SIGTERM) == 130
    assert "(cuda, bfloat16, vllm sampler)" in run.output and "Replacing an actor" in run.output
    metrics = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert metrics[24]["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.3
