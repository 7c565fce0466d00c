"""Environments and tools: the API that users implement, and the processes that run their code.

This package takes a dataset row and the policy's replies or tool calls. It gives back observations,
as chat messages, and rewards. It never samples: `rollout.episode_runner` does that, and calls an
`EnvHandle` between turns.
"""
