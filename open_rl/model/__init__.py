"""Hugging Face models as OLMo-core transformers that read packs."""

# The head holds this many logits at once on a CPU, which wants them near its cache.
CPU_CHUNK_LOGITS = 2**21
# On a GPU it holds this many for each token, so that short packs take little memory.
GPU_CHUNK_WORDS = 8192
# Weights are gathered and sent this many bytes at a time, where memory allows.
BUCKET_BYTES = 2**30
