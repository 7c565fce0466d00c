"""vLLM's FlashAttention backend, extended to read each shared prefix once.

`shared_prefix` explains the method. `rollout/vllm_gpu_worker.py` registers this backend with vLLM.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends import flash_attn

from open_rl.samplers.vllm import shared_prefix


class SharedPrefixBuilder(flash_attn.FlashAttentionMetadataBuilder):
    """Builds each step's attention metadata, in which FlashAttention sees only the requests' tails.

    The shared prefixes are attached to the metadata as `prefixes`, for `SharedPrefixAttention`.
    """

    supports_update_block_table = False

    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, config, device)
        layers = config.compilation_config.static_forward_context
        self._applies = all(layers[name].impl.reads_prefixes_once for name in layer_names)
        # A CUDA graph replays on the addresses that it recorded, so these buffers are allocated
        # once and each step refills them.
        most = max(config.scheduler_config.max_num_seqs, self.max_cudagraph_size or 0)
        width = -(-config.model_config.max_model_len // self.block_size)
        self._tails = torch.zeros(most, width, dtype=torch.int32, device=device)
        # The rows are the tails' lengths and the three tensors of `Sharing`, each 16-byte aligned.
        self._arrays = torch.zeros(4, most + -most % 4, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        batch = common_attn_metadata
        if not self._applies or batch.causal is not True:
            return super().build(common_prefix_len, batch, **options)
        requests, size = batch.num_reqs, self.block_size
        width = min(max(1, -(-batch.max_seq_len // size)), self._tails.shape[1])
        sharing, tail_table, tail_lengths = shared_prefix.split_requests(
            batch.block_table_tensor[:requests, :width],
            batch.seq_lens[:requests],
            batch.query_start_loc[: requests + 1],
            cache_blocks=self.cache_config.num_gpu_blocks * (self.kv_cache_spec.block_size // size),
            block_size=size,
            heads_per_kv=self.num_heads_q // self.num_heads_kv,
        )
        arrays = self._arrays[:, :requests].copy_(torch.stack([tail_lengths, *sharing]))
        self._tails[:requests, :width] = tail_table
        tails = replace(batch, seq_lens=arrays[0], block_table_tensor=self._tails[:requests])
        metadata = super().build(common_prefix_len, tails, **options)
        metadata.prefixes = (batch.block_table_tensor, shared_prefix.Sharing(*arrays[1:]))
        return metadata


class SharedPrefixAttention(flash_attn.FlashAttentionImpl):
    """Runs FlashAttention over the tails, and then adds the shared prefixes to its output."""

    @property
    def reads_prefixes_once(self) -> bool:
        """Whether this layer is plain attention on FlashAttention 3. Others run as in vLLM."""
        return (
            self.vllm_flash_attn_version == 3
            and self.head_size in (64, 128)
            and self.num_queries_per_kv <= shared_prefix.QUERY_ROWS
            and self.kv_cache_dtype == "auto"
            and self.sliding_window == (-1, -1)
            and self.sinks is None
            and self.dcp_world_size == 1
            and not (self.logits_soft_cap or self.batch_invariant_enabled)
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        tails = attn_metadata
        if not hasattr(tails, "prefixes"):
            return super().forward(layer, query, key, value, kv_cache, tails, output, **options)
        halves = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        keys, values = map(flash_attn.canonicalize_singleton_dim_strides, halves)
        queries, outputs = query[: tails.num_actual_tokens], output[: tails.num_actual_tokens]
        _, logsumexp = flash_attn.flash_attn_varlen_func(
            q=queries,
            k=keys,
            v=values,
            out=outputs,
            cu_seqlens_q=tails.query_start_loc,
            max_seqlen_q=tails.max_query_len,
            seqused_k=tails.seq_lens,
            max_seqlen_k=tails.max_seq_len,
            softmax_scale=self.scale,
            causal=True,
            block_table=tails.block_table,
            scheduler_metadata=tails.scheduler_metadata,
            num_splits=tails.max_num_splits,
            fa_version=3,
            return_softmax_lse=True,
        )
        starts, (table, sharing) = tails.query_start_loc, tails.prefixes
        shared_prefix.attend_to_prefixes(
            queries, keys, values, outputs, logsumexp, starts, table, sharing, self.scale
        )
        return output


class SharedPrefixBackend(flash_attn.FlashAttentionBackend):
    """Gives vLLM the two classes above in place of its own."""

    @staticmethod
    def get_impl_cls() -> type[SharedPrefixAttention]:
        return SharedPrefixAttention

    @staticmethod
    def get_builder_cls() -> type[SharedPrefixBuilder]:
        return SharedPrefixBuilder
