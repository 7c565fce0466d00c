"""Hugging Face models as OLMo-core transformers that score packs of token trees.

The package takes a model's folder or Hub name. It gives a `ModelSource` (the config and tokenizer)
and a `Policy`, which turns a pack into the logprob and entropy of each trained token. It also
converts the policy's weights back to Hugging Face's names, for samplers and for exports.
"""
