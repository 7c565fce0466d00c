"""The benchmarks' arithmetic and wiring. No test here asserts a speed."""

import json
import subprocess
import sys
from argparse import Namespace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from benchmarks import compare
from benchmarks.peer_run import peer_settings
from benchmarks.slow_tool import SlowTool, trl_rollout
from benchmarks.stand_in import build_stand_in, stand_in_config
from benchmarks.watch import read_steps
from benchmarks.window import Window, sampled_during
from benchmarks.workloads import WORKLOADS
from paths import ROOT


def steps_of(seconds):
    counts = {"tokens/trained": 100, "samples/trained": 4, "peak_gib": 1.0}
    timed = enumerate(zip(seconds, np.cumsum(seconds), strict=True), 1)
    return {n: {"time/step": length, "ended": end, **counts} for n, (length, end) in timed}


def test_a_window_skips_the_first_wave_and_covers_whole_ones():
    assert (list(Window(2).timed), Window(2).last_step) == ([2, 3], 3)
    assert (list(Window(4, 2).timed), Window(4, 2).last_step) == ([4, 5, 6, 7, 8, 9], 11)


@pytest.mark.parametrize(("sampled", "speed"), [(100, 50), (40, 20), (300, 50)])
def test_only_what_was_both_sampled_and_trained_in_the_window_counts(sampled, speed):
    during = {1: 999, 2: 999, 3: sampled, 4: sampled, 5: 999}
    summary = Window(2, 1).summarise(steps_of([60, 9, 1, 3, 7]), during)
    assert summary["tokens_per_second"] == speed
    assert (summary["seconds_per_step"], summary["mean_reply"]) == ({"time/step": 2}, 25)


def test_a_reply_is_shared_among_the_steps_that_sampled_it(tmp_path):
    plain = {"reply_ids": [7] * 5, "policy_versions": [0, 0]}
    turns = {"reply_ids": [7] * 4, "tool_mask": [1, 0, 0, 1], "policy_versions": [0, 1]}
    tiny.write_jsonl(tmp_path / "step_000001.jsonl", [plain])
    tiny.write_jsonl(tmp_path / "step_000002.jsonl", [turns | {"forks": [{"reply_ids": [7, 7]}]}])
    assert sampled_during(steps_of([3, 1]), tmp_path) == {1: 5 + 3, 2: 1}


def test_late_and_half_written_metrics_are_read(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1, "a": 1}\n{"step": 2}\n{"step": 1, "b": 2}\n{"step": 3, "a')
    assert read_steps(file) == {1: {"step": 1, "a": 1, "b": 2}, 2: {"step": 2}}


@pytest.mark.slow
def test_the_stand_in_has_geometric_replies_of_the_chosen_mean(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(build_stand_in(tmp_path, "0.6B", 4, True))
    torch.manual_seed(0)
    prompts = torch.randint(6, 1000, (600, 1))
    replies = model.float().generate(prompts, do_sample=True, top_k=0, max_new_tokens=40)[:, 1:]
    lengths = (replies == model.config.eos_token_id).int().argmax(1).numpy() + 1
    assert lengths.mean() == pytest.approx(4, rel=0.12)
    assert lengths.std() == pytest.approx(12**0.5, rel=0.2)


@pytest.mark.parametrize(("shape", "billions"), [("0.6B", 0.596), ("1.7B", 1.721), ("4B", 4.022)])
def test_the_shapes_have_qwen3s_sizes(shape, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(stand_in_config(shape))
    assert round(model.num_parameters() / 1e9, 3) == billions


def test_an_agents_random_episode_has_its_turns_and_tool_results():
    mask = WORKLOADS["agent"].tool_mask(np.random.default_rng(0))
    assert (mask[0], mask[-1], np.diff(mask).sum(), (~mask).sum()) == (1, 1, 14, 7 * 300)


def test_trls_turns_wait_once_for_their_tools_and_mask_the_results(tmp_path):
    trainer = SimpleNamespace(
        processing_class=AutoTokenizer.from_pretrained(build_stand_in(tmp_path, "0.6B", 4, True)),
        max_completion_length=9,
        use_vllm=False,
        _tokenize_prompts=lambda prompts: (prompts, None),
        _generate_single_turn=lambda ids, *_: ([[9] * row[0] + [0] for row in ids], None, None),
    )
    waits = []
    rollout = trl_rollout(SlowTool(2, 1.0, "w8"), [[1], [3], [6]], trainer, waits.append)
    assert rollout["completion_ids"][0] == [9, 0, 3, 8, 0, 4, 9, 0]
    assert rollout["env_mask"] == [[1, 1, 0, 0, 0, 0, 1, 1], [1] * 4 + [0] * 4 + [1], [1] * 7]
    assert len(waits) == 1


def test_trl_recomputes_only_if_no_micro_batch_fits_and_its_best_counts(monkeypatch, tmp_path):
    def run_peer(plan, settings, folder, until):
        size = settings["per_device_train_batch_size"]
        if size == 8 or not settings["gradient_checkpointing"]:
            raise subprocess.CalledProcessError(-9, "peer")
        return steps_of([60, 4 / size])

    monkeypatch.setattr(compare, "run_peer", run_peer)
    monkeypatch.setattr(compare, "load_config", lambda *_: tiny.config())
    monkeypatch.setattr(compare, "make_plan", lambda config: SimpleNamespace(config=config))
    args = Namespace(set=[], steps=1, peer_vllm=False, peer_set={}, peer_micro_batch=[2, 8, 4, 1])
    best = compare._time_peer(tmp_path, args, False, WORKLOADS["cpu"])
    assert [run["tokens_per_second"] for run in best["tried"]] == [None] * 4 + [50, None, 100, 25]
    assert best["settings"]["per_device_train_batch_size"] == 4
    args.peer_micro_batch = None
    tried = compare._time_peer(tmp_path, args, False, WORKLOADS["cpu"])["tried"]
    assert [run["micro_batch"] for run in tried] == [4, 4, 8]  # It doubles while that helps.


@pytest.mark.skipif(not find_spec("trl"), reason="TRL is in the benchmark group")
def test_trl_takes_its_settings(tmp_path):
    from trl import GRPOConfig

    config = GRPOConfig(str(tmp_path), **peer_settings(tiny.config(), 4, gpu=False))
    assert (config.generation_batch_size, config.epsilon_high) == (8 * 16, 0.28)


@pytest.mark.slow
def test_our_side_of_a_small_agent_workload():
    load = ["prompts_per_step=2", "samples_per_prompt=2", "turns=3", "max_latency=0.1"]
    command = [sys.executable, "-m", "benchmarks.compare", "agent", "--miniature", "--only=ours"]
    command += ["--steps=2", "--set=rollout.max_staleness=0", *(f"--load={n}" for n in load)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    assert "ours: step 3 " in run.stderr
    result = json.loads(run.stdout)
    ours = result["sides"]["ours"]
    assert result["miniature"] and result["ours"] == ours["trained_per_second"]
    assert ours["sampled_per_second"] == pytest.approx(ours["trained_per_second"], rel=1e-3)
    assert ours["mean_reply"] > 3 and ours["peak_memory_gib"] > 0
