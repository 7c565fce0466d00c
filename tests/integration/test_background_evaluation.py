"""An evaluation that the test holds up, beside a Trainer in this process."""

import threading
from dataclasses import dataclass, field

import pytest
import torch
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback

import open_rl
import reference
import tiny
from open_rl.errors import RolloutError
from open_rl.rollout.stream import StreamState

GATED = """
import asyncio, os, open_rl

class Gated(open_rl.Env):
    async def reset(self, row):
        while os.path.exists(row.get("gate") or ""):
            await asyncio.sleep(0.01)
"""


@dataclass
class Script(Callback):
    priority = 0.5  # After the weights are published, and before an evaluation.

    after: dict
    weights: dict = field(default_factory=dict)

    def post_step(self):
        policy = self.trainer.train_module.model
        self.weights[self.step] = reference.weights_of(policy, torch.float64)
        self.after.get(self.step, list)()


@pytest.mark.slow
def test_training_goes_on_during_an_evaluation(tiny_model, tmp_path, caplog):
    gate = tmp_path / "gate"
    (tmp_path / "env.py").write_text(GATED)
    path = tiny.write_run(
        tmp_path,
        tiny_model(),
        steps=15,
        env=f"{tmp_path / 'env.py'}:Gated",
        rollout={"max_staleness": 2, "drop_equal_rewards": False},
        eval={"samples_per_prompt": 2},
    )
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"question": "a?", "gate": str(gate)}] * 3)
    plan = open_rl.make_plan(open_rl.load_config(path))
    sizing = open_rl.size_run(plan)
    rollouts = open_rl.Rollouts(plan, sizing, tmp_path / "logs", tmp_path / "saved")
    script = Script(
        {
            5: gate.touch,
            # Step 9 cannot be sampled until the evaluation lets the weights go.
            8: threading.Timer(0.3, gate.unlink).start,
            10: gate.touch,
            12: lambda: (rollouts.publisher._send(), gate.unlink()),  # As a new actor makes it.
        }
    )
    with rollouts:
        with pytest.raises(RolloutError, match="publish them after every step"):
            rollouts.next_step(StreamState(), 1)
        callbacks = {
            "weights": open_rl.WeightSyncCallback(rollouts),
            "script": script,
            "eval": open_rl.EvalCallback(rollouts, every=5, background=True),
            "metrics": open_rl.MetricsFileCallback(tmp_path / "metrics.jsonl"),
        }
        TrainerConfig(
            save_folder=str(tmp_path / "checkpoints"),
            device="cpu",
            max_duration=Duration.steps(15),
            metrics_collect_interval=1,
            no_checkpoints=True,
            callbacks=callbacks,
        ).build(
            open_rl.GRPOTrainModule(plan.config, plan.model, sizing.trainer),
            open_rl.RolloutDataLoader(rollouts, tmp_path),
        ).fit()

    metrics = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(16))
    assert max(line["staleness/max"] for line in metrics[1:]) == 2
    assert [line["time/sampler_paused"] > 0 for line in metrics[5:10]] == [1, 0, 0, 0, 1]
    evaluated = [line["step"] for line in metrics if "eval/test/reward" in line]
    assert evaluated == [0, 5, 12, 15]
    assert "step 12 is evaluated in place of 10" in caplog.text
    model = reference.load(tiny_model())
    for step in evaluated[1:]:
        saved = tiny.read_jsonl(tmp_path / "saved" / "eval" / "test" / f"step_{step:06d}.jsonl")
        assert [record["policy_versions"] for record in saved] == [[step, step]] * 6
        mean = sum(record["reward"] for record in saved) / 6
        assert metrics[step]["eval/test/reward"] == pytest.approx(mean)
        model.load_state_dict(script.weights[step], strict=False)
        episode = open_rl.Episode(*(saved[0][k] for k in ("prompt_ids", "reply_ids", "logprobs")))
        assert reference.gap(model, episode) < 1e-4
