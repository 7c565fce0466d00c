"""The trainer's side of a weight update: by files, by CUDA IPC or by an NCCL broadcast.

Each sender runs on rank 0. It takes a proxy of the sampler, the weights in buckets and their
version, and returns the seconds for which sampling was paused.
"""
