"""Run under torchrun: takes one step for each pickled case, and pickles the results."""

import copy
import pickle
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.attention import flex_attention

import reference
import trainers
from open_rl import GRPOTrainModule, ModelSource

if __name__ == "__main__":
    exchange, results = Path(sys.argv[1]), []
    dist.init_process_group("gloo")
    # The GPU's path on a CPU: FlexAttention has no CPU kernel for its backward pass, but without
    # Inductor it has a reference one. It warns if a block falls out of compilation.
    flex_attention._validate_device = lambda *_: None
    torch.compiler.set_stance(force_backend="aot_eager")
    warnings.filterwarnings("error", "flex_attention called without torch.compile")
    for config, sizing, batches in pickle.loads(exchange.read_bytes()):
        module = GRPOTrainModule(config, ModelSource.open(config.model), sizing)
        result = {"adapters": config.lora and trainers.move_adapters(module)}
        result["sent"] = config.lora and reference.weights_of(module.model, torch.float64)
        result["metrics"] = module.accumulate_gradients(batches[dist.get_rank()])
        result["gradients"] = copy.deepcopy(reference.gradients_of(module.model))
        result["after"] = module.apply_gradients(1e-3)
        results.append(result | {"gaps": module.token_gaps().in_order()})
    if dist.get_rank() == 0:
        exchange.write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
