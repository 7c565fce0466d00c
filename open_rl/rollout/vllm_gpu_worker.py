"""Registers a faster IPC engine and the shared-prefix attention backend in a vLLM GPU worker.

This module runs inside vLLM's workers and belongs with `samplers.vllm`. It stays here because
docs/cluster.md gives users its path for their own servers.
"""

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


class InPlaceIpcEngine(IPCWeightTransferEngine):
    """vLLM's CUDA IPC engine, which here skips the layerwise reload for unquantised weights."""

    def start_weight_update(self) -> None:
        # The layerwise reload exists for weights that kernels repack, and on a GPU only quantised
        # weights are repacked. For other weights it ends in the same copy as `load_weights` alone,
        # but takes five times the CPU time.
        if self.vllm_config.quant_config:
            super().start_weight_update()


class WorkerExtension:
    """Naming this empty class in `--worker-extension-cls` makes workers import this module."""


WeightTransferEngineFactory.register_engine("ipc_in_place", InPlaceIpcEngine)
# vLLM still chooses the attention backend. Wherever it chooses FlashAttention, it gets this one.
register_backend(
    AttentionBackendEnum.FLASH_ATTN, "open_rl.samplers.vllm.attention.SharedPrefixBackend"
)
