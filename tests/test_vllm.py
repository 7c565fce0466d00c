"""Against real vLLM: on a GPU where there is one, else its CPU build."""

import asyncio
import json
import signal
import stat
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

import live
import reference
import tiny
from open_rl import Rollouts, load_config, make_plan, size_run
from open_rl.errors import ActorError
from open_rl.rollout import transfer, vllm_server
from open_rl.rollout.sampler import Sampling
from open_rl.rollout.vllm_sampler import VLLMSampler

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
EXACT = {"actor": {"backend": "vllm"}, "trainer": {"precision": "float32"}}
QUICKSTART = Path(__file__).parents[1] / "configs" / "quickstart"


def test_a_real_model_keeps_parity_through_weight_updates(tmp_path):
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
    tiny.open_rl("train", config)
    metrics = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [line["optim/skipped"] for line in metrics] == [0] * 4
    assert max(line["parity/logprob_gap_max"] for line in metrics) < 1e-3
    # The policy moved far more than that, on the same prompts, each longer than a cache block.
    assert metrics[-1]["loss/kl"] > 1e-3
    assert len(tiny.read_jsonl(tmp_path / "run/rollouts/step_000004.jsonl")[0]["prompt_ids"]) > 32


@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_every_parameter_reaches_a_warm_engine(kind, tiny_model, tmp_path):
    plan = make_plan(
        load_config(tiny.write_run(tmp_path, tiny_model(kind), **EXACT), ["rollout.max_tokens=200"])
    )
    sizing, model, prompt = (
        size_run(plan),
        reference.load(tiny_model(kind)),
        plan.train[0].prompt_ids,
    )
    assert len(prompt) > 32

    async def scenario(sampler):
        async def update(version):
            weights = {
                n: p.detach().float().to(sizing.trainer.device) for n, p in model.named_parameters()
            }
            on_gpu = sizing.trainer.device == "cuda"
            with (
                transfer.by_cuda_ipc(weights)
                if on_gpu
                else transfer.by_file(weights, tmp_path) as info
            ):
                await sampler.update_weights(info, version)

        async def gap():
            episode = await sampler.generate(prompt, Sampling(12, (), 0.7), 0)
            return reference.gap(model, episode, 0.7)

        await sampler.connect()
        await update(0)
        for version, parameter in enumerate(model.parameters(), 1):
            parameter.data += 0.1 * torch.randn_like(parameter)
            assert await gap() > 1e-3  # This also warms the prefix cache with the old weights.
            await update(version)
            assert await gap() < 1e-3

        replies = [sampler.generate(prompt, Sampling(200, ()), 0) for _ in range(64)]
        jobs = [asyncio.create_task(reply) for reply in replies]
        await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        await update(99)
        assert (version, 99) in {episode.policy_versions for episode in await asyncio.gather(*jobs)}

        engine = psutil.Process(server.process.pid).children(recursive=True)
        for process in engine:
            process.suspend()
        with pytest.raises(ActorError, match="answered nothing for 1 s"):
            await VLLMSampler(socket, 1).generate(prompt, Sampling(1, ()), 0)
        for process in engine:
            process.resume()

    async def connected():
        await scenario(VLLMSampler(socket, 300))

    # pytest's own folders can be too deep for a socket's name.
    with tempfile.TemporaryDirectory() as private:
        socket = vllm_server.socket_path(Path(private))
        server = vllm_server.start_server(plan, sizing, Path(private), tmp_path / "vllm.log")
        try:
            asyncio.run(connected())
        finally:
            server.stop()


def test_a_run_learns_privately_ends_when_vllm_dies_and_exports_for_vllm(tiny_model, tmp_path):
    config, run = (
        tiny.write_run(tmp_path, tiny_model("qwen2"), **EXACT, steps=500),
        tmp_path / "run",
    )
    with live.Run("train", config, "eval.every=30", "rollout.drop_equal_rewards=false") as training:
        training.wait_for("eval at step 30")
        children = training.process.children(recursive=True)
        (server,) = [p for p in children if any(a.startswith("--uds=") for a in p.cmdline())]
        (private,) = [Path(a[6:]).parent for a in server.cmdline() if a.startswith("--uds=")]
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
        assert [c for c in server.net_connections() if c.status == psutil.CONN_LISTEN] == []
        listening = {
            c.laddr.ip
            for p in children
            for c in p.net_connections()
            if c.status == psutil.CONN_LISTEN
        }
        assert listening <= {"127.0.0.1", "::1"}
        assert training.end(signal.SIGKILL, server) == 1
    assert "ActorError: vLLM" in training.output and not private.exists()
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert metrics[30]["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.3
    assert 1 <= max(line.get("staleness/max", 0) for line in metrics) <= 4

    # The run saved itself as it failed. vLLM, cold, reads that checkpoint's export as we do.
    tiny.open_rl("export", run, tmp_path / "out")
    plan = make_plan(load_config(config, [f"model={tmp_path / 'out'}"]), training=False)
    with Rollouts(plan, size_run(plan), tmp_path / "logs", tmp_path / "saved") as rollouts:
        assert rollouts.evaluate()["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.3
    saved = tiny.read_jsonl(tmp_path / "saved/eval/test/step_000000.jsonl")
    assert reference.worst_gap(tmp_path / "out", saved, 1.0) < 1e-3


def test_a_sampler_that_computes_another_model_stops_the_first_step(tiny_model, tmp_path):
    other = json.dumps({"rms_norm_eps": 0.1})
    actor = {"backend": "vllm", "vllm_args": ["--hf-overrides", other]}
    config = tiny.write_run(tmp_path, tiny_model(), **EXACT | {"actor": actor}, data={"eval": None})
    error = tiny.open_rl("train", config, status=1).stderr
    assert "ParityError" in error and "at step 1" in error and "check actor.vllm_args" in error
    assert not list((tmp_path / "run" / "checkpoints").iterdir())


def test_the_cuda_ipc_message_is_one_that_vllm_reads(monkeypatch):
    """Only its form: the handles themselves are covered where there is a GPU."""
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferUpdateInfo

    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    monkeypatch.setattr(transfer, "reduce_tensor", lambda weight: (None, (weight.numel(),)))
    cuda = Mock(**{"get_device_properties.return_value.uuid": "gpu-0"})
    monkeypatch.setattr(transfer, "torch", Mock(cuda=cuda))
    with transfer.by_cuda_ipc({"w": torch.zeros(2, 3, dtype=torch.bfloat16)}) as info:
        read = IPCWeightTransferUpdateInfo(**json.loads(json.dumps(info)))
    assert (read.names, read.dtype_names, read.shapes) == (["w"], ["bfloat16"], [[2, 3]])
    assert read.ipc_handles == [{"gpu-0": (6,)}]


@pytest.mark.gpu
def test_the_default_set_up_learns_on_a_gpu(tiny_model, tmp_path):
    result = tiny.open_rl("train", tiny.write_run(tmp_path, tiny_model("qwen3"), steps=24))
    assert "(cuda, bfloat16, vllm sampler)" in result.stdout
    metrics = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert metrics[-1]["eval/test/reward"] > metrics[0]["eval/test/reward"] + 0.3
