"""Reinforcement learning for language models, as an OLMo-core training module."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that the command line and reward workers start without torch.
_HOMES = {
    "CheckpointCallback": "train.callbacks.checkpoint",
    "Config": "config",
    "DemonstrationLoader": "train.supervised",
    "Env": "envs.env",
    "EnvError": "errors",
    "Episode": "episode",
    "EvalCallback": "train.callbacks.evaluation",
    "Feedback": "envs.env",
    "GRPOTrainModule": "train.module",
    "LimitReached": "envs.env",
    "MetricsFileCallback": "train.callbacks.metrics_file",
    "ModelSource": "model.source",
    "OpenRLError": "errors",
    "PackedBatch": "packing",
    "ParityCallback": "train.callbacks.parity",
    "ProgressCallback": "train.callbacks.progress",
    "RolloutDataLoader": "train.loader",
    "Rollouts": "rollout.client",
    "Tool": "envs.env",
    "WandbCallback": "train.callbacks.wandb",
    "WeightSyncCallback": "train.callbacks.weight_sync",
    "load_config": "config.file",
    "make_plan": "plan",
    "pack_sequences": "packing",
    "rank_batches": "batch",
    "size_run": "sizing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
