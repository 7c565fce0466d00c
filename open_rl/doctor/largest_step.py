"""Checks that a config's largest step fits in memory, on random weights of the model's shape."""

import resource
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_local_tensor
from torch.distributed.device_mesh import DeviceMesh

from open_rl.cluster.memory import GIB, explaining_out_of_memory
from open_rl.config import Config
from open_rl.doctor.verdict import Skipped
from open_rl.errors import DataError, ModelError
from open_rl.model.policy import Policy
from open_rl.model.weights import hf_buckets
from open_rl.packing.batches import rank_batches
from open_rl.run.plan import make_plan
from open_rl.run.sizing.fit import Sizing, size_for, size_run
from open_rl.run.sizing.memory import Gpu, trainer_bytes
from open_rl.run.spec import RunSpec
from open_rl.samplers.transfer.ipc import in_shared_buffer
from open_rl.training.models import ModelBuilder
from open_rl.training.module import GRPOTrainModule
from open_rl.types import Episode


class StepTimes(NamedTuple):
    """The speed of the forward and backward passes, and the time that the update then took."""

    tokens_per_second: float
    update_seconds: float


class _RandomModelBuilder(ModelBuilder):
    """Draws random weights instead of loading the model's."""

    def _join_mesh(self) -> DeviceMesh:
        return self._new_mesh()  # The fake process group takes no timeout.

    def _load_weights(self, policy: Policy) -> None:
        for parameter in policy.to_empty(device=self.sizing.device).parameters():
            get_local_tensor(parameter.data).normal_(0, 0.02)


class _RandomTrainModule(GRPOTrainModule):
    _builder_class = _RandomModelBuilder


class SimulatedRank:
    """Rank 0 of a run, without the other ranks. Collectives allocate memory but send nothing."""

    def __init__(self, plan: RunSpec, sizing: Sizing) -> None:
        if (ranks := len(sizing.placement.rank_nodes)) > 1:
            if sizing.trainer.device == "cuda":
                torch.cuda.set_device(0)
            dist.init_process_group("fake", rank=0, world_size=ranks)
        self._shares_gpu = sizing.transfer == "ipc"
        self.module = _RandomTrainModule(plan.config, plan.model, sizing.trainer)
        self.module.warm_up()
        self._gather_weights()

    def step(self, episodes: Sequence[Episode]) -> StepTimes:
        """Train on `episodes` at a learning rate of 0, and gather the weights for a sampler."""
        module, sizing = self.module, self.module.sizing
        minibatches = module.config.objective.minibatches
        advantages = [1.0] * len(episodes)
        (batch,) = rank_batches(
            episodes, advantages, sizing.pack_length, pad=sizing.compile, minibatches=minibatches
        )
        start = time.perf_counter()
        # Reading the metrics waits for the GPU, so this call can be timed.
        module.accumulate_gradients(batch)
        passed = time.perf_counter()
        module.apply_gradients(0.0)
        module.zero_grads()
        self._gather_weights()
        tokens = int(batch["minibatches"][0].token_counts.sum())
        return StepTimes(tokens / (passed - start), time.perf_counter() - passed)

    @explaining_out_of_memory()
    def _gather_weights(self) -> None:
        module = self.module
        buckets = hf_buckets(module.model, module.compute_dtype, module.sizing.bucket_bytes)
        deque(in_shared_buffer(buckets) if self._shares_gpu else buckets, maxlen=0)


def largest_episodes(plan: RunSpec, pack_length: int) -> list[Episode]:
    """Return random episodes that fill two packs for each minibatch.

    Memory peaks in the second pack, because the gradients of the first are then already allocated.
    """
    count, rest = divmod(pack_length, plan.longest_trained)
    lengths = [plan.longest_trained] * count + [rest] * (rest > 1)
    rng, vocab_size = np.random.default_rng(0), plan.model.config.vocab_size
    packs = 2 * plan.config.objective.minibatches
    texts = (rng.integers(vocab_size, size=n) for n in lengths * packs)
    return [Episode(ids[:1], ids[1:], np.full(len(ids) - 1, -np.log(vocab_size))) for ids in texts]


def check_largest_step(config: Config) -> str:
    """Run the largest step as rank 0 would, and describe its peak memory and its speed."""
    if (wanted := config.resources.gpus_per_node) and not torch.cuda.device_count():
        raise Skipped("the config asks for GPUs, and this machine has none")
    try:
        plan = make_plan(config)
    except (ModelError, DataError) as error:
        raise type(error)(
            f"{error}\nThe doctor downloads nothing. `open-rl check CONFIG` fetches the data and "
            "the model's description"
        ) from None
    if on_gpu := torch.cuda.device_count() and wanted != 0:
        # This GPU stands for each GPU of the run, so a config for many can be tried on one.
        sizing = size_for(plan, None, Gpu.first(), wanted or torch.cuda.device_count())
    else:
        sizing = size_run(plan, starts_ranks=True)
    times = SimulatedRank(plan, sizing).step(largest_episodes(plan, sizing.trainer.pack_length))
    if on_gpu:
        peak, planned = torch.cuda.max_memory_reserved(), trainer_bytes(plan, sizing.trainer)
        memory = f"{peak / GIB:.1f} GiB at the trainer's peak, of {planned / GIB:.1f} planned"
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        memory = f"{peak / GIB:.1f} GiB at the trainer's peak"
    ranks = len(sizing.placement.rank_nodes)
    alone = f" This was the first of {ranks} ranks alone, with no communication." * (ranks > 1)
    return (
        f"{memory}; {times.tokens_per_second:,.0f} tokens/s forward and backward, and "
        f"{times.update_seconds:.2f} s to update.\n{sizing.describe()}.{alone}"
    )
