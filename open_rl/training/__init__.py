"""The parts that plug into OLMo-core's Trainer."""
