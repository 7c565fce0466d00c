"""Estimates what a vLLM actor takes of a GPU, beside its weights and its KV cache."""

from open_rl.cluster.memory import GIB
from open_rl.config import Precision
from open_rl.run.sizing.memory import Gpu, width_of
from open_rl.run.spec import RunSpec

_MAX_REQUESTS = 512
# Sampling holds a request's logits several times over, which takes this many bytes per logit.
_LOGIT_BYTES = 16
# By default, those logits take at most this share of the GPU.
_LOGITS_SHARE = 0.02
# This covers the CUDA context, with the kernels that vLLM loads and cuBLAS's workspaces.
_CONTEXT_BYTES = 0.8 * GIB
# vLLM records a CUDA graph for every eighth batch size, and each holds every layer's kernels.
_GRAPH_BYTES_PER_LAYER_AND_REQUEST = 40_000
# vLLM's allocator also keeps the blocks that it has freed.
_ALLOCATOR_MARGIN = 1.35


def default_requests(spec: RunSpec, gpu: Gpu) -> int:
    """Return a power of two, since the number is in the key of vLLM's compile cache."""
    fitting = int(_LOGITS_SHARE * gpu.total_bytes / (_LOGIT_BYTES * spec.model.config.vocab_size))
    return min(_MAX_REQUESTS, 2 ** (max(fitting, 32).bit_length() - 1))


def batch_tokens(gpu: Gpu, requests: int) -> int:
    """Return the most tokens of prompts and replies that one forward pass of vLLM takes."""
    return max(requests, 8192 if gpu.total_bytes > 60 * GIB else 2048)


def actor_overhead(
    spec: RunSpec, precision: Precision, gpu: Gpu, requests: int, bucket: int
) -> int:
    """Return the bytes on each of its GPUs. Receiving weights takes `bucket` of them."""
    config = spec.model.config
    per_token = width_of(precision) * (8 * config.hidden_size + 4 * config.intermediate_size)
    activations = batch_tokens(gpu, requests) * per_token
    logits = requests * config.vocab_size * _LOGIT_BYTES
    graphs = config.num_hidden_layers * requests * _GRAPH_BYTES_PER_LAYER_AND_REQUEST
    return int(_CONTEXT_BYTES + graphs + _ALLOCATOR_MARGIN * (activations + logits + bucket))
