"""Takes packed batches, and gives updated weights, metrics and checkpoints.

The train module, the data loader and the callbacks here all plug into OLMo-core's Trainer.
"""
