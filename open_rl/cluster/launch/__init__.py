"""Submits a run to a scheduler."""
