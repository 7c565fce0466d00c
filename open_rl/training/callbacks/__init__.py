"""Callbacks for OLMo-core's Trainer. Each takes the Trainer's events, and has one concern."""
