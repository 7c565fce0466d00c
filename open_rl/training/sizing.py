"""The trainer's settings that depend on the hardware."""

from dataclasses import dataclass

from open_rl.config import Precision
from open_rl.model.constants import BUCKET_BYTES


@dataclass(frozen=True)
class TrainerSizing:
    """How a step is computed. `size_run` fits these settings to the machine."""

    device: str = "cpu"
    precision: Precision = "float32"
    compile: bool = False
    # This many layers keep only their input, and are recomputed in the backward pass.
    recomputed_layers: int = 0
    pack_length: int = 2048
    # This many ranks share one copy of the model. None means all of them.
    shard_degree: int | None = None
    offload_optimizer: bool = False
    # Weights go to the actors in buckets of this size, or of one layer if that is larger.
    bucket_bytes: int = BUCKET_BYTES
    # If a sampler shares rank 0's GPU, that rank's allocator may hold at most this many bytes.
    memory_limit: int | None = None
