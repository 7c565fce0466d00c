"""Times one decoding step's attention on a Hopper GPU: vLLM's own, and with prefixes read once."""

import numpy as np
import torch
from triton.testing import do_bench_cudagraph
from vllm.vllm_flash_attn import flash_attn_varlen_func

from benchmarks.result import print_result
from benchmarks.stand_in import stand_in_config
from benchmarks.workloads import WORKLOADS, Workload
from open_rl.samplers.vllm.shared_prefix import attend_to_prefixes, split_requests

_GROUPS, _BLOCK, _MOST_SPLITS = 32, 16, 32


def requests_in_flight(load: Workload, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the block table and lengths of groups of every age, whose shorter replies are over."""
    rng, rows, lengths, free = np.random.default_rng(0), [], [], 1
    prompt_blocks = load.prompt_tokens // _BLOCK
    for age in np.linspace(1, 3 * load.mean_reply, _GROUPS, dtype=int):
        prompt, free = np.arange(free, free + prompt_blocks), free + prompt_blocks
        own = -(-(load.prompt_tokens + age) // _BLOCK) - prompt_blocks
        for _ in range(sum(rng.geometric(1 / load.mean_reply, load.samples_per_prompt) >= age)):
            row, free = np.r_[prompt, free : free + own], free + own
            rows.append(np.pad(row, (0, width - len(row))))
            lengths.append(load.prompt_tokens + age)
    return torch.tensor(np.array(rows)).int().cuda(), torch.tensor(lengths).int().cuda()


def time_attention(load: Workload) -> dict[str, float]:
    model = stand_in_config("0.6B")
    table, lengths = requests_in_flight(load, model.max_position_embeddings // _BLOCK)
    heads, size, scale = model.num_attention_heads, model.head_dim, model.head_dim**-0.5
    on_gpu = {"device": "cuda", "dtype": torch.bfloat16}
    cache = torch.randn(int(table.max()) + 1, _BLOCK, model.num_key_value_heads, 2 * size, **on_gpu)
    (keys, values), query = cache.chunk(2, -1), torch.randn(len(table), heads, size, **on_gpu)
    starts = torch.arange(len(table) + 1).int().cuda()

    def flash(table: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shape = {"max_seqlen_q": 1, "cu_seqlens_q": starts, "max_seqlen_k": table.shape[1] * _BLOCK}
        options = {"num_splits": _MOST_SPLITS, "fa_version": 3, "return_softmax_lse": True}
        return flash_attn_varlen_func(
            query,
            keys,
            values,
            seqused_k=lengths,
            block_table=table,
            causal=True,
            **shape,
            **options,
        )

    def stock() -> torch.Tensor:
        for _ in range(model.num_hidden_layers):
            output, _ = flash(table, lengths)
        return output

    def shared() -> torch.Tensor:
        sharing, *tails = split_requests(
            table,
            lengths,
            starts,
            cache_blocks=len(cache),
            block_size=_BLOCK,
            heads_per_kv=heads // keys.shape[2],
        )
        for _ in range(model.num_hidden_layers):
            output, sums = flash(*tails)
            attend_to_prefixes(query, keys, values, output, sums, starts, table, sharing, scale)
        return output

    error = float((shared() - stock()).abs().max())
    theirs, ours = (do_bench_cudagraph(step, rep=50) for step in (stock, shared))
    times = {"vllm_ms": theirs, "shared_ms": ours, "ratio": theirs / ours}
    return {"requests": len(table), **times, "largest_difference": error}


if __name__ == "__main__":
    names = ("long-prompt", "reasoning")
    print_result({name: time_attention(WORKLOADS[name]) for name in names}, gpu=True)
