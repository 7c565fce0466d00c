"""A vLLM weight-transfer engine that reads safetensors files, for actors on a CPU.

vLLM's built-in engines all need CUDA. This module runs inside vLLM's workers and belongs with
`samplers.vllm`. It stays here because docs/cluster.md gives users its path for their own servers.
"""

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
    """The body of one `/update_weights` request: the files to load."""

    paths: list[str]


class FileEngine(WeightTransferEngine):
    """Loads the files that `samplers.transfer.base.by_file` writes."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = FileUpdate

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        # CPU kernels keep repacked copies of the weights, which `load_weights` alone would miss.
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, list[str]]) -> None:
        # The base class would also synchronise an accelerator, and a CPU actor has none.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: FileUpdate) -> None:
        for path in update_info.paths:
            with safe_open(path, "pt") as file:
                self.model.load_weights((n, file.get_tensor(n)) for n in file.offset_keys())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # No weight arrives under a tied head's name, so its repacked copy must be refreshed here.
        if self.model_config.hf_config.tie_word_embeddings:
            head = self.model.lm_head
            head.quant_method.process_weights_after_loading(head)

    def shutdown(self) -> None:
        pass


class WorkerExtension:
    """Naming this empty class in `--worker-extension-cls` makes workers import this module."""


WeightTransferEngineFactory.register_engine("file", FileEngine)
