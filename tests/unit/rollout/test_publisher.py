"""The states of the weight publisher, against a scripted rollout process."""

from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from open_rl.rollout.publisher import State, WeightPublisher, Weights
from open_rl.samplers.base import Health


class Process:
    """Each poll reports the next of `healths`, and the wait ends when they run out."""

    def __init__(self):
        self.sent, self.healths, self.health, self.evaluation = [], [], Health(), Future()
        self.begin_wait, self.poll_startup, self.submit = Mock(), Mock(), Mock()
        self.evaluate, self.result = lambda: self.evaluation, lambda _: (None, [])

    def poll(self, call, wake_on):
        done = not self.healths
        self.health = Health() if done else self.healths.pop(0)
        return done

    def send_weights(self, buckets, version):
        self.sent.append(version)
        return 0.5


@pytest.fixture
def held():
    publisher = WeightPublisher(process := Process())
    assert publisher.state is State.EMPTY
    publisher.publish(Weights(list, 0))
    assert publisher.state is State.SENT
    publisher.start_evaluation()
    publisher.publish(Weights(list, 1))
    publisher.publish(Weights(list, 2))
    assert (publisher.state, process.sent) == (State.HELD, [0])
    return publisher, process


def test_only_the_newest_weights_are_sent_once_an_evaluation_ends(held):
    publisher, process = held
    assert publisher.collect_evaluation(wait=False) is None
    process.evaluation.set_result((0, {}))
    assert publisher.state is State.DUE
    publisher.wait_for(Future())
    assert (publisher.state, process.sent, publisher.paused_seconds) == (State.SENT, [0, 2], 1)
    assert [publisher.collect_evaluation(wait=False) for _ in range(2)] == [(0, {}), None]


@pytest.mark.parametrize(("serving", "sent"), [(True, [0]), (False, [0, 2])])
def test_a_restarted_actor_ends_the_hold_only_if_no_other_serves(held, serving, sent):
    publisher, process = held
    process.healths = [Health(wants_weights=True, serving=serving)]
    publisher.wait_for(Future())
    assert process.sent == sent


def test_a_restarted_actor_gets_the_same_weights_again():
    publisher = WeightPublisher(process := Process())
    publisher.publish(Weights(list, 3))
    process.healths = [Health(), Health(wants_weights=True), Health()]
    publisher.wait_for(Future())
    assert process.sent == [3, 3]
