"""A run that is killed, or that goes on for long, ends as if nothing had happened."""

import random
import signal
import time
from statistics import median

import pytest
import torch
from olmo_core.distributed.checkpoint import load_keys
from safetensors.torch import load_file

import live
import tiny
from loopback import wait_until

pytestmark = pytest.mark.slow
# Both take as long as chance has it. A third of the groups tie, and are replaced.
UNSTEADY = """
import random, time
import open_rl
class Unsteady(open_rl.Env):
    def step(self, reply):
        time.sleep(random.random() / 50)
        return open_rl.Feedback("more", 0)
def unsteady(completions, prompts):
    time.sleep(random.random() / 20)
    tie = int(prompts[0][0]["content"].split()[-1][:-1]) % 3 == 0
    return [0 if tie else sum(map(ord, str(turns))) % 5 for turns in completions]
"""


@pytest.fixture
def unsteady(tiny_model, tmp_path):
    def write(**sections):
        reward = f"{tmp_path / 'unsteady.py'}:unsteady"
        (tmp_path / "unsteady.py").write_text(UNSTEADY)
        return tiny.write_run(tmp_path, tiny_model(), reward=reward, **sections)

    return write


def test_a_killed_synchronous_run_ends_with_the_same_bits(unsteady, tmp_path):
    """With refill, several turns, a cache too small for a step, and evaluations in one run only."""
    config = unsteady(
        steps=6,
        env=f"{tmp_path / 'unsteady.py'}:Unsteady",
        rollout={"max_staleness": 0, "max_tokens": 60, "max_turn_tokens": 30, "max_turns": 2},
        actor={"max_requests": 24},
        objective={"kl_coef": 0.01},
        checkpoint={"every": 2},
        eval={"every": 1, "samples_per_prompt": 1},
    )
    whole, run = tmp_path / "whole", tmp_path / "run"
    tiny.open_rl("train", config, f"run_dir={whole}")
    assert sum(m["groups/dropped"] for m in tiny.read_jsonl(whole / "metrics.jsonl")[1:]) > 5
    with live.Run("train", config, "data.eval=null") as first:
        first.wait_for("step 3/")
        wait_until((run / "checkpoints" / "step2").exists)
        first.end(signal.SIGKILL)
    assert "Resuming from step" in tiny.open_rl("train", config, "data.eval=null").stdout
    assert [line["step"] for line in tiny.read_jsonl(run / "metrics.jsonl")] == list(range(1, 7))
    ours, theirs = (load_file(folder / "hf" / "model.safetensors") for folder in (run, whole))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_kills_at_random_moments_lose_and_repeat_no_prompt(unsteady, tmp_path, kills=20):
    """Every other one falls in a save, and some change the number of ranks."""
    config = unsteady(
        steps=2000, checkpoint={"every": 2, "keep": 2}, data={"eval": None}, optim={"lr": 1e-5}
    )
    run, chance, torn, step = tmp_path / "run", random.Random(0), 0, 0
    had_pending = []
    for kill in range(kills):
        with live.Run("train", config, f"resources.ranks={1 + (kill % 5 >= 3)}") as launch:
            launch.wait_for("Resuming" if step else "Training")
            if kill % 7 != 6:  # Else as it starts.
                launch.wait_for(f"step {step + 3}/")
            time.sleep(chance.random())
            while kill % 2 == 0 and kill % 7 != 6 and not any(run.glob("checkpoints/partial-*")):
                time.sleep(0.001)
            launch.end(signal.SIGKILL)
        torn += any(run.glob("checkpoints/partial-*"))
        steps = [int(path.name[4:]) for path in run.glob("checkpoints/step*")]
        assert max(steps, default=0) >= step
        step = max(steps, default=0)
        for checkpoint in run.glob("checkpoints/step*"):
            assert all(load_keys(checkpoint / "model_and_optim", ["model", "optim"]))
            state = torch.load(checkpoint / "train/rank0.pt", weights_only=False)
            assert state["global_step"] in steps
            had_pending.append(bool(state["data_loader"]["pending"]))
    # A sampler that outruns the trainer pauses, so now and then a checkpoint has no pending draw.
    assert torn >= kills // 4 and sum(had_pending) > len(had_pending) / 2
    tiny.open_rl("train", config, f"steps={step + 8}")
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, step + 9))
    assert max(line["staleness/max"] for line in metrics) > 0 and metrics[-1]["groups/pending"] == 0
    drawn = live.draws(run)
    assert sorted(drawn) == list(range(len(drawn)))
    assert len(drawn) == sum(line["groups/trained"] + line["groups/dropped"] for line in metrics)
    assert not any(run.glob("checkpoints/partial-*"))
    print(f"{kills} kills, {torn} in a save, {len(metrics)} steps, {len(drawn)} prompts")


@pytest.mark.soak
def test_memory_is_flat_over_a_thousand_steps(tiny_model, tmp_path):
    config = tiny.write_run(
        tmp_path,
        tiny_model(),
        steps=1001,
        rollout={"drop_equal_rewards": False},
        optim={"lr": 1e-5},
        checkpoint={"every": 10},
        wandb={"mode": "offline"},
    )
    memory, files, threads = [], [], []
    with live.Run("train", config) as run:
        for step in range(10, 1000, 10):
            run.wait_for(f"step {step}/")
            processes = [run.process, *run.process.children(recursive=True)]
            memory.append(sum(process.memory_info().rss for process in processes) / 2**20)
            files.append(sum(process.num_fds() for process in processes))
            threads.append(sum(process.num_threads() for process in processes))
        assert run.wait() == 0
    early, late = ([median(x[i : i + 20]) for x in (memory, files, threads)] for i in (15, 79))
    print(f"MiB, files and threads: {early} near step 250, {late} near step 900")
    assert late[0] < early[0] + 20 and late[1] < early[1] + 5 and late[2] < early[2] + 5
