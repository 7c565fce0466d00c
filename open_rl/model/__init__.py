"""Hugging Face models as OLMo-core transformers that read packs."""

# The side of FlexAttention's tiles, and the number of queries in one SDPA call.
TILE = 128
# How many logits the head holds at once. A CPU wants them near its cache; a GPU wants few kernels.
CPU_CHUNK_LOGITS = 2**21
GPU_CHUNK_LOGITS = 2**28
