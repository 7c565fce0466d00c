"""A train module on a tiny model, driven by hand."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

import reference
import tiny
from open_rl import GRPOTrainModule, ModelSource, rank_batches
from open_rl.model.weights import hf_name
from open_rl.training.sizing import TrainerSizing

SIZING = TrainerSizing()


def build(folder, sizing=SIZING, **sections):
    config = tiny.config(folder, **sections)
    return GRPOTrainModule(config, ModelSource.open(str(folder)), sizing)


def run(module, episodes, advantages, pack_length=512):
    layout = {"pad": module.sizing.compile, "minibatches": module.config.objective.minibatches}
    (batch,) = rank_batches(episodes, advantages, pack_length, **layout)
    module.zero_grads()
    return module.accumulate_gradients(batch)


def copy_weights(module, model):
    weights = reference.weights_of(module.model, torch.float64)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])


def move_adapters(module):
    """Since B starts at 0, A would have no gradient. Returns them whole, by peft's names."""
    generator, adapters = torch.Generator().manual_seed(0), {}
    for name, weight in module.state_dict()["model"].items():
        value = 0.03 * torch.randn(weight.shape, generator=generator)
        adapters[hf_name(name, module.model.source.config.model_type)] = value
        if isinstance(weight, DTensor):
            value = distribute_tensor(value, weight.device_mesh, weight.placements)
        weight.copy_(value)
    return adapters
