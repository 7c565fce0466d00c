"""When evaluations are due, and where their results go after a resume or a stop."""

import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

import open_rl
import tiny
from open_rl.errors import Stopped
from open_rl.rollout.client import RolloutClient
from open_rl.rollout.process import RolloutProcess
from open_rl.rollout.publisher import Weights
from open_rl.training.callbacks.evaluation import PeriodicEvaluation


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
