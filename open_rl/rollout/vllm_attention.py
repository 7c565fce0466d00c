"""vLLM's FlashAttention backend, extended to read each shared prefix once."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends import flash_attn

from open_rl.rollout import shared_prefix


class SharedPrefixAttention(flash_attn.FlashAttentionImpl):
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
        batch = attn_metadata
        if batch is None or batch.causal is not True or not self.reads_prefixes_once:
            return super().forward(layer, query, key, value, kv_cache, batch, output, **options)
        halves = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        keys, values = map(flash_attn.canonicalize_singleton_dim_strides, halves)
        starts, table = batch.query_start_loc, batch.block_table[: len(batch.seq_lens)]
        # The first layer splits the requests, and the others reuse that. It does so on every call,
        # so that the split is recorded in vLLM's CUDA graph and costs the CPU nothing in a step.
        if getattr(batch, "split_by", self) is self:
            batch.split_by = self
            batch.split = shared_prefix.split_requests(
                table, batch.seq_lens, starts, keys, self.num_heads
            )
        sharing, tail_table, tail_lengths = batch.split
        queries, outputs = query[: batch.num_actual_tokens], output[: batch.num_actual_tokens]
        _, logsumexp = flash_attn.flash_attn_varlen_func(
            q=queries,
            k=keys,
            v=values,
            out=outputs,
            cu_seqlens_q=starts,
            max_seqlen_q=batch.max_query_len,
            seqused_k=tail_lengths,
            max_seqlen_k=batch.max_seq_len,
            softmax_scale=self.scale,
            causal=True,
            block_table=tail_table,
            num_splits=batch.max_num_splits,
            fa_version=3,
            return_softmax_lse=True,
        )
        shared_prefix.attend_to_prefixes(
            queries, keys, values, outputs, logsumexp, starts, table, sharing, self.scale
        )
        return output


class SharedPrefixBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SharedPrefixAttention]:
        return SharedPrefixAttention
