"""Reinforcement learning for language models, as an OLMo-core training module."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that the command and reward workers start without torch.
_MODULES = {
    "CheckpointCallback": "training.callbacks.checkpoint",
    "Config": "config",
    "DemonstrationLoader": "run.supervised",
    "Env": "envs.env",
    "EnvError": "errors",
    "Episode": "types",
    "EvalCallback": "training.callbacks.evaluation",
    "Feedback": "envs.env",
    "GRPOTrainModule": "training.module",
    "GRPOTrainModuleConfig": "training.config",
    "LimitReached": "envs.env",
    "MetricsFileCallback": "training.callbacks.metrics_file",
    "ModelSource": "model.source",
    "OpenRLError": "errors",
    "PackedBatch": "packing.packs",
    "ParityCallback": "training.callbacks.parity",
    "ProgressCallback": "training.callbacks.progress",
    "RolloutDataLoader": "training.loader",
    "Rollouts": "run.rollouts",
    "Stopped": "errors",
    "Tool": "envs.env",
    "WandbCallback": "training.callbacks.wandb",
    "WeightSyncCallback": "training.callbacks.weight_sync",
    "build_callbacks": "run.assembly",
    "load_config": "config.file",
    "make_plan": "run.plan",
    "pack_sequences": "packing.packs",
    "rank_batches": "packing.batches",
    "size_run": "run.sizing.fit",
    "train": "run.train",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
