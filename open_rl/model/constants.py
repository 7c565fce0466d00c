"""Sizes that bound the model's temporary memory. Sizing reads them without importing torch."""

# On a CPU, one chunk of the head holds about this many logits, so that they stay in the cache.
CPU_CHUNK_LOGITS = 2**21
# On a GPU, one chunk of the head covers this many entries of the vocabulary. The chunk's memory
# then grows with the number of tokens, so a short pack takes little.
GPU_CHUNK_VOCAB = 8192
# A weight update gathers and sends buckets of this many bytes, or smaller ones on a small GPU.
BUCKET_BYTES = 2**30
