"""This package takes a run's metrics and saved rollouts, and gives wandb its logs and a workspace.

Its calls to wandb run in worker processes, so that an outage cannot block the caller.
"""
