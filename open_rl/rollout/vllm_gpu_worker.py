"""What an actor on a GPU adds to vLLM, through its registries of engines and backends."""

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


class InPlaceIpcEngine(IPCWeightTransferEngine):
    """vLLM's CUDA IPC engine, less the work that it does for weights that kernels repack."""

    def start_weight_update(self) -> None:
        # On a GPU only quantised weights are repacked. For the others, the layerwise reload ends
        # in the same copy as a bare `load_weights`, and takes five times the CPU time.
        if self.vllm_config.quant_config:
            super().start_weight_update()


class WorkerExtension:
    """Named on vLLM's command line so that its workers import this module."""


WeightTransferEngineFactory.register_engine("ipc_in_place", InPlaceIpcEngine)
# vLLM still chooses the backend. This one takes FlashAttention's place, wherever that is chosen.
register_backend(
    AttentionBackendEnum.FLASH_ATTN, "open_rl.samplers.vllm.attention.SharedPrefixBackend"
)
