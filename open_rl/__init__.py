"""Reinforcement learning for language models, as an OLMo-core training module."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that the command line and reward workers start without torch.
_HOMES = {
    "CheckpointCallback": "training.callbacks.checkpoint",
    "Config": "config",
    "DemonstrationLoader": "training.supervised",
    "Env": "envs.env",
    "EnvError": "errors",
    "Episode": "types",
    "EvalCallback": "training.callbacks.evaluation",
    "Feedback": "envs.env",
    "GRPOTrainModule": "training.module",
    "LimitReached": "envs.env",
    "MetricsFileCallback": "training.callbacks.metrics_file",
    "ModelSource": "model.source",
    "OpenRLError": "errors",
    "PackedBatch": "packing.packs",
    "ParityCallback": "training.callbacks.parity",
    "ProgressCallback": "training.callbacks.progress",
    "RolloutDataLoader": "training.loader",
    "Rollouts": "rollout.client",
    "Tool": "envs.env",
    "WandbCallback": "training.callbacks.wandb",
    "WeightSyncCallback": "training.callbacks.weight_sync",
    "load_config": "config.file",
    "make_plan": "run.plan",
    "pack_sequences": "packing.packs",
    "rank_batches": "packing.batches",
    "size_run": "run.sizing.fit",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
