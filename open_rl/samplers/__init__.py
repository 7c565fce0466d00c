"""Samples replies from the policy, and keeps the samplers' copy of its weights up to date.

A sampler takes the token ids of a prompt and gives a `Turn`. `base` defines that interface, `vllm`
implements it on vLLM servers, and `embedded` implements it on transformers. `transfer` carries new
weights from the trainer to either kind of sampler.
"""
