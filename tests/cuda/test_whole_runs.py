"""Whole runs with real vLLM on null GPUs. They show that every part starts, talks and ends."""

import os
import signal
from unittest.mock import patch

import pytest

import live
import null_gpu
import tiny

MAX_STALENESS = 2
LAYOUTS = {
    "one shared GPU": {"gpus": 1, "rank_gpus": [0], "actor_gpu": 0, "engine": "ipc"},
    "three GPUs": {"gpus": 3, "rank_gpus": [0, 1], "actor_gpu": 2, "engine": "nccl"},
}


def last_step(run_dir):
    """A line that is still being written is not counted, and neither is the evaluation's."""
    return (run_dir / "metrics.jsonl").read_text().count("\n") - 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_run_outlives_its_actor_stops_and_resumes(layout, tiny_model, tmp_path):
    # OLMo-core's Beaker presets set this, and the null GPU refuses to share such memory.
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    env, run_dir = null_gpu.environment("h100", layout["gpus"], **allocator), tmp_path / "run"
    compiles = layout["gpus"] == 1
    config = tiny.write_run(
        tmp_path,
        tiny_model("olmo3"),
        # One layout covers vLLM's compilation, which is most of the time that it takes to start.
        actor={"vllm_args": [] if compiles else ["--enforce-eager"]},
        steps=100_000,
        resources={"ranks": len(layout["rank_gpus"])},
        rollout={"max_staleness": MAX_STALENESS},
    )

    with patch.dict(os.environ, env, clear=True), live.Run("train", config) as run:
        run.wait_for("step 3/")
        (server,) = live.vllm_servers(run.process)
        server.kill()
        run.wait_for("Replacing an actor")
        # The replies of the old actor are too stale for this step, so the new one has sampled it.
        run.wait_for(f"step {last_step(run_dir) + MAX_STALENESS + 5}/")
        assert run.end(signal.SIGTERM) == 130
    stopped_at = last_step(run_dir)
    assert "(cuda, bfloat16, vllm sampler)" in run.output
    assert f"Stopped at step {stopped_at}." in run.output

    final_step = stopped_at + 3
    resumed = null_gpu.run(env, *tiny.OPEN_RL, "train", config, f"steps={final_step}")
    assert f"Resuming from step {stopped_at}:" in resumed.stdout
    assert (run_dir / "hf" / "model.safetensors").exists()

    _, *steps = tiny.read_jsonl(run_dir / "metrics.jsonl")
    assert [line["step"] for line in steps] == list(range(1, final_step + 1))
    assert all(line["tokens/trained"] and line["staleness/max"] <= MAX_STALENESS for line in steps)
    assert steps[0]["actor/restarts"] == 0 and max(line["actor/restarts"] for line in steps) == 1
    assert "eval/test/reward" in steps[-1]
    assert len(set(draws := live.draws(run_dir))) == len(draws) == 4 * final_step

    log = (run_dir / "logs" / "vllm.log").read_text().lower()
    # vLLM saved what it compiled, for OLMo 3 too, and the later actors loaded it.
    assert "unable to save" not in log and ("directly load" in log) == compiles
    engines = [line for line in log.splitlines() if "creating weight transfer engine" in line]
    assert len(engines) == 3 and all(layout["engine"] in line.split()[-1] for line in engines)

    # Three actors and two sets of ranks have come and gone, each on its own GPU and on no other.
    working = [peak for peak in null_gpu.process_peaks(env) if peak.bytes > null_gpu.CONTEXT_BYTES]
    actor_gpus = [peak.gpu for peak in working if peak.command.startswith("VLLM::")]
    rank_gpus = [peak.gpu for peak in working if not peak.command.startswith("VLLM::")]
    assert actor_gpus == [layout["actor_gpu"]] * 3
    assert sorted(rank_gpus) == sorted(layout["rank_gpus"] * 2)
