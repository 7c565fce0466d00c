"""Samplers, and the process that turns tasks into scored groups."""
