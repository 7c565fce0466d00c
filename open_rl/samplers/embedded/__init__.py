"""A sampler that runs the model with transformers, for machines without vLLM.

It takes a `ModelSource`, implements the `Sampler` protocol, and reads new weights from files.
"""
