"""What the trainer does with memory: sharing it with the actor, offloading, and running out."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

import null_gpu
import shapes
from open_rl.cluster.memory import GIB
from open_rl.errors import OpenRLError
from open_rl.rollout.publisher import Weights


def update_with_no_actor():
    """Return the bytes that updates leave behind, and whether the user's setting still holds."""
    from open_rl.samplers.transfer.ipc import by_cuda_ipc

    nobody = SimpleNamespace(submit=lambda *_: Future(), result=lambda _: 0.0)
    torch.empty(4 * GIB, dtype=torch.uint8, device="cuda")  # This leaves a free block to reuse.
    for version in range(3):
        sizes = (GIB // 2, GIB, GIB // 4)
        buckets = ({"w": torch.empty(n, dtype=torch.uint8, device="cuda")} for n in sizes)
        by_cuda_ipc(nobody, buckets, version)
    left = torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    _ = torch.empty(GIB, device="cuda")
    return left, any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize("variable", [None, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_updates_leave_nothing_behind_and_work_beside_expandable_segments(variable):
    """The null GPU refuses to share an expandable segment, as a container does."""
    env = null_gpu.environment(**{variable: "expandable_segments:True"} if variable else {})
    assert null_gpu.call(env, update_with_no_actor) == (0, bool(variable))


def offloaded_step():
    from open_rl.training.config import GRPOTrainModuleConfig
    from open_rl.training.optimizer import Optimizer

    model = torch.nn.Sequential(*(torch.nn.Linear(6000, 3000, device="cuda") for _ in range(2)))
    optimizer = Optimizer(model, GRPOTrainModuleConfig().optim, 1.0, offload=True)
    copies, copy = [], torch.Tensor.copy_
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def note(target, source, non_blocking=False):
        host = target if target.is_cpu else source
        copies.append((host.is_pinned(), non_blocking, torch.cuda.current_stream().stream_id))
        return copy(target, source, non_blocking)

    with patch.object(torch.Tensor, "copy_", note):
        optimizer.step(1e-3)
    return copies


def test_offloaded_moments_are_pinned_and_copied_on_several_streams_at_once():
    pinned, non_blocking, streams = zip(
        *null_gpu.call(null_gpu.environment(), offloaded_step), strict=True
    )
    assert all(pinned) and all(non_blocking) and len(set(streams)) > 1


def outgrow_the_share():
    """Return the error, the allocator's peak and its cap, when a pack is far above the plan."""
    from open_rl.doctor.largest_step import SimulatedRank, largest_episodes
    from open_rl.run.sizing.fit import size_run

    torch.backends.cuda.enable_cudnn_sdp(False)  # The null GPU has no cuDNN.
    plan = shapes.plan("qwen3-0.6b", trainer={"compile": False})
    sizing = size_run(plan)
    rank = SimulatedRank(plan, sizing)
    rank.module.sizing = replace(sizing.trainer, pack_length=3 * sizing.trainer.pack_length)
    with pytest.raises(OpenRLError) as caught:
        rank.step(largest_episodes(plan, rank.module.sizing.pack_length))
    assert caught.value.__suppress_context__  # Or a rank's log would end in torch's advice.
    return caught.value, torch.cuda.max_memory_reserved(), sizing


def test_the_trainer_keeps_to_its_share_and_names_the_keys_when_that_runs_out():
    error, peak, sizing = null_gpu.call(null_gpu.environment("h100"), outgrow_the_share)
    actor = sizing.actor.gpu_share * null_gpu.CARDS["h100"].memory_bytes
    assert peak <= sizing.trainer.memory_limit < null_gpu.CARDS["h100"].memory_bytes - actor
    assert type(error).__name__ == "GpuMemoryError" and "expandable" not in str(error)
    assert "trainer.pack_length" in str(error) and "actor.kv_cache_gib" in str(error)


def ignore_the_estimate():
    from open_rl.doctor.largest_step import SimulatedRank
    from open_rl.run.sizing.fit import size_run

    plan = shapes.plan("qwen3-4b", actor={"kv_cache_gib": 1})
    with pytest.raises(OpenRLError) as caught:
        SimulatedRank(plan, size_run(plan))
    return caught.value


def test_a_model_that_is_tried_in_spite_of_the_estimate_ends_in_the_named_error():
    error = null_gpu.call(null_gpu.environment("4060"), ignore_the_estimate)
    assert type(error).__name__ == "GpuMemoryError"


def run_out_while_a_restarted_actor_gets_weights():
    from open_rl.rollout import client
    from open_rl.samplers.base import Health

    process = Mock(health=Health(wants_weights=True), **{"poll.return_value": True})
    rollouts = client.RolloutClient(process, 1)
    process.send_weights.return_value, process.result.return_value = 0.0, (None, [])
    rollouts.publisher.publish(Weights(lambda: iter([]), 0))
    # The trainer now waits for a step, and an actor that has come back asks for the weights.
    process.poll.return_value = False
    process.send_weights.side_effect = lambda *_: torch.empty(99 * GIB, device="cuda")
    with pytest.raises(OpenRLError) as caught:
        rollouts.next_step(Mock(step=0), 1)
    return caught.value


def test_running_out_during_a_wait_ends_in_the_named_error_too():
    error = null_gpu.call(null_gpu.environment(), run_out_while_a_restarted_actor_gets_weights)
    assert type(error).__name__ == "GpuMemoryError" and "expandable" not in str(error)
