"""A real model's shape takes its real memory on a null GPU, with no weights on the disk."""

import null_gpu
import shapes
from open_rl import GRPOTrainModule
from open_rl.training.sizing import TrainerSizing


def count_parameters_on_the_gpu(name):
    plan = shapes.plan(name)
    module = GRPOTrainModule(plan.config, plan.model, TrainerSizing("cuda", "bfloat16"))
    return sum(weight.numel() for weight in module.model.parameters() if weight.is_cuda)


def test_a_weightless_model_has_the_size_that_its_name_says():
    env = null_gpu.environment("h100", weightless=True)
    count = null_gpu.call(env, count_parameters_on_the_gpu, "qwen3-4b")
    assert round(count / 1e9, 1) == 4.0
    assert null_gpu.gpu_peaks(env)[0] > 4 * count  # The trainer keeps its weights in float32.
