"""An evaluation that the test holds up, beside a Trainer in this process."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest
import torch
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback

import open_rl
import reference
import tiny
from open_rl.errors import RolloutError, Stopped
from open_rl.rollout.client import RolloutClient
from open_rl.rollout.process import RolloutProcess
from open_rl.rollout.publisher import Weights
from open_rl.rollout.stream import StreamState
from open_rl.training.callbacks.evaluation import PeriodicEvaluation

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


@pytest.mark.parametrize(
    ("evaluated", "resumed", "expected"),
    [(None, 0, [0, 5, 10, 12]), (5, 7, [10, 12]), (0, 5, [5, 10, 12]), (0, 7, [7, 10, 12])],
)
def test_a_resumed_run_makes_up_for_an_evaluation_that_was_cut_short(evaluated, resumed, expected):
    trainer, steps = Mock(global_step=resumed, max_steps=12), []

    class Counted(PeriodicEvaluation):
        every = 5

        def evaluate(self):
            steps.append(self.step)
            self.report(self.step, {})

    callback = Counted()
    callback.trainer = trainer
    callback.load_state_dict({"evaluated_step": evaluated})
    callback.pre_train()
    while trainer.global_step < 12:
        trainer.global_step += 1
        callback.post_step()
    assert steps == expected


@pytest.mark.parametrize("signal_came_first", [False, True])
def test_a_stop_keeps_a_result_that_came_before_it(signal_came_first, monkeypatch):
    call, asked, logger = Future(), threading.Event(), Mock()
    process = RolloutProcess(None, *[(9, "timeout")] * 3)
    process.stopping, process.submit, process.poll_startup = asked.is_set, lambda _: call, Mock()
    rollouts = RolloutClient(process, 9)
    monkeypatch.setattr(rollouts.publisher, "_send", Mock())
    rollouts.publisher.publish(Weights(list, 5))
    callback = open_rl.EvalCallback(rollouts, every=5, background=True)
    callback.trainer = Mock(global_step=5, max_steps=9, callbacks={"logger": logger})
    callback.load_state_dict({"evaluated_step": 0})
    callback.post_step()
    callback.trainer.global_step = 7
    if signal_came_first:
        asked.set()
    call.set_result((5, {"eval/test/reward": 0.5}))
    asked.set()
    callback.on_error(Stopped())
    assert callback.state_dict() == {"evaluated_step": 0 if signal_came_first else 5}
    expected = [] if signal_came_first else [(5, {"eval/test/reward": 0.5})]
    assert [logged.args for logged in logger.log_metrics.call_args_list] == expected


def test_late_metrics_join_the_line_of_their_step(tmp_path):
    path = tmp_path / "metrics.jsonl"
    for launch, logged in {0: [1, 2, 0, 3, 1], 2: [3, 2]}.items():
        callback = open_rl.MetricsFileCallback(path)
        callback.trainer = Mock(global_step=launch)
        callback.pre_train()
        for place, step in enumerate(logged):
            callback.log_metrics(step, {f"m{launch}{place}": step})
    assert [list(line) for line in tiny.read_jsonl(path)] == [
        ["step", "m02"],
        ["step", "m00", "m04"],
        ["step", "m01", "m21"],
        ["step", "m20"],
    ]
