"""The model that is trained: an OLMo-core transformer, built from a Hugging Face config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from olmo_core.nn.attention import AttentionBackendName, AttentionConfig
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormConfig, LayerNormType
from olmo_core.nn.lm_head import LMHeadConfig
from olmo_core.nn.rope import RoPEConfig, compute_inv_freqs
from olmo_core.nn.transformer import Transformer, TransformerBlockConfig, TransformerBlockType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from open_rl.model.attention import (
    AttentionLayout,
    FlexKernel,
    SdpaKernel,
    TreeAttention,
    to_device,
)
from open_rl.model.compiling import any_length, compiled_for_any_length
from open_rl.model.head import TargetHead
from open_rl.model.source import ModelSource
from open_rl.packing.packs import PackedBatch


class Policy(Transformer):
    """An OLMo-core `Transformer` that reads a pack and returns the logprobs of its trained tokens.

    A new policy is on the meta device and has no weights. Shard it if necessary, and then call
    `load_hf_weights`. `compute_dtype` is the precision of the activations.
    """

    def __init__(self, source: ModelSource, compute_dtype: torch.dtype = torch.float32) -> None:
        config = source.config
        olmo = config.model_type.startswith("olmo")
        # These two RMS norms differ only in where they round to bfloat16.
        norm_type = LayerNormType.rms if olmo else LayerNormType.qwen_rms
        norm = LayerNormConfig(name=norm_type, eps=config.rms_norm_eps, bias=False)
        shape = {"d_model": config.hidden_size, "vocab_size": config.vocab_size}
        super().__init__(
            **shape,
            n_layers=config.num_hidden_layers,
            block=TransformerBlockConfig(
                name=TransformerBlockType.reordered_norm if olmo else TransformerBlockType.default,
                # This attention and the head are placeholders, which are replaced below.
                sequence_mixer=AttentionConfig(n_heads=1),
                feed_forward=FeedForwardConfig(
                    hidden_size=config.intermediate_size, bias=getattr(config, "mlp_bias", False)
                ),
                layer_norm=norm,
            ),
            lm_head=LMHeadConfig(),
            init_device="meta",
        )
        for index, block in enumerate(self.blocks.values()):
            block.attention = _build_attention(source, index, norm)
        self.lm_head: TargetHead = TargetHead(
            **shape, layer_norm=norm, bias=False, init_device="meta"
        )
        # A tied head is handed the embeddings on each call, so sharding cannot break the tie.
        self.tie_word_embeddings = config.tie_word_embeddings
        if self.tie_word_embeddings:
            del self.lm_head.w_out
        self.source, self.compute_dtype = source, compute_dtype
        # With LoRA, these are the scale of the adapters and the fingerprint of the base weights.
        self.adapter_scale, self.base_fingerprint = 0.0, torch.empty(0)
        self._kernel: type[SdpaKernel | FlexKernel] = SdpaKernel
        self._frequencies = {
            kind: _rope_frequencies(source, kind) for kind in set(source.layer_types)
        }

    def apply_compile(self) -> None:
        """Compile the head, and the blocks with FlexAttention. Packs must then be padded."""
        self._kernel = FlexKernel
        # torch compiles a variant of the block for each type of layer, model and kind of pass.
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, 64)
        for block in self.blocks.values():
            block.forward = partial(_run_block, compiled_for_any_length(block.forward))
        self.lm_head.fuse_kernels()

    def forward(  # type: ignore[override]
        self, pack: PackedBatch, temperature: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logprob and the entropy at each of `pack.targets`, both [trained tokens]."""
        device, targets = self.device, pack.targets
        layouts = {kind: self._lay_out(pack, kind) for kind in self._frequencies}
        mixed = self.compute_dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            hidden = self.embeddings(to_device(pack.input_ids[None], device)).to(self.compute_dtype)
            for block, kind in zip(self.blocks.values(), self.source.layer_types, strict=True):
                hidden = block(hidden, layout=layouts[kind])
        # A token is predicted from its parent in the tree, which need not be the token before it.
        parents = hidden[0].index_select(0, to_device(pack.parents[targets], device))
        labels = to_device(pack.input_ids[targets], device)
        tied_weight = self.embeddings.weight if self.tie_word_embeddings else None
        return self.lm_head(parents, labels, temperature, tied_weight)

    def _lay_out(self, pack: PackedBatch, layer_type: str) -> AttentionLayout:
        """Return the attention kernel and the RoPE tables that all layers of one type share."""
        frequencies, scale = self._frequencies[layer_type]
        positions = to_device(pack.position_ids, self.device)
        angles = (positions[:, None] * to_device(frequencies, self.device)).repeat(1, 2)
        kernel = self._kernel(pack, self.source.window(layer_type), self.device)
        return AttentionLayout(kernel, angles.sin() * scale, angles.cos() * scale)


def _run_block(
    compiled: Callable[..., Any], hidden: torch.Tensor, layout: AttentionLayout
) -> torch.Tensor:
    """Run a compiled block on hidden states of shape [1, tokens, hidden size]."""
    # The length is marked as dynamic only here, because FSDP's hook hands the block a new tensor.
    return compiled(any_length(hidden, 1), layout=layout)


def _build_attention(source: ModelSource, layer: int, norm: LayerNormConfig) -> TreeAttention:
    """Return one layer's attention, with the biases, norms and RoPE of the model's family."""
    config, kind = source.config, source.config.model_type
    # Despite its name, SmolLM3's `no_rope_layers` holds 1 for a layer that uses RoPE.
    uses_rope = kind != "smollm3" or config.no_rope_layers[layer]
    attention = TreeAttention(
        d_model=config.hidden_size,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        head_dim=source.head_dim,
        bias=kind == "qwen2" or config.attention_bias,
        rope=RoPEConfig() if uses_rope else None,
        qk_norm=norm if kind in ("olmo2", "olmo3", "qwen3") else None,
        use_head_qk_norm=kind == "qwen3",
        backend=AttentionBackendName.torch,
        init_device="meta",
    )
    if kind == "qwen2":
        attention.w_out.register_parameter("bias", None)
    return attention


def _rope_frequencies(source: ModelSource, layer_type: str) -> tuple[Any, float]:
    """Return RoPE's inverse frequencies, of shape [head dim / 2], and the scale of its tables."""
    rope, cpu = source.rope(layer_type), torch.device("cpu")
    if rope["rope_type"] == "default":
        return compute_inv_freqs(rope["rope_theta"], source.head_dim, cpu).numpy(), 1.0
    # Scaled frequencies come from transformers, which defines what the keys of a config mean.
    per_type = layer_type if layer_type in source.config.rope_parameters else None
    compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    frequencies, scale = compute(source.config, cpu, layer_type=per_type)
    return frequencies.numpy(), scale
