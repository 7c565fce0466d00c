"""A vLLM weight-transfer engine that reads safetensors files. The built-in ones need CUDA."""

from dataclasses import dataclass

from safetensors import safe_open
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    paths: list[str]


class FileEngine(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = FileUpdate

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        # Kernels keep repacked copies of weights, which a bare `load_weights` would miss.
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, list[str]]) -> None:
        # The base class goes on to synchronise an accelerator.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: FileUpdate) -> None:
        for path in update_info.paths:
            with safe_open(path, "pt") as file:
                self.model.load_weights((n, file.get_tensor(n)) for n in file.offset_keys())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # No weight arrives under a tied head's name, so the reload leaves its repacked copy stale.
        if self.model_config.hf_config.tie_word_embeddings:
            head = self.model.lm_head
            head.quant_method.process_weights_after_loading(head)

    def shutdown(self) -> None:
        pass


class WorkerExtension:
    """Named on vLLM's command line so that its workers import this module."""


WeightTransferEngineFactory.register_engine("file", FileEngine)
