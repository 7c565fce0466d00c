"""Every setting of a run, with its default and its checks.

The package takes a YAML file or a dict, with `key=value` overrides, and gives a validated, frozen
`Config`, which has a section for each part of a run. docs/configuration.md describes each key.
"""

# ruff: noqa: F401
from open_rl.config.data import ChatConfig, CurriculumConfig, DataConfig, DataSource
from open_rl.config.launch import BeakerConfig, SlurmConfig
from open_rl.config.objective import ObjectiveConfig, TeacherConfig
from open_rl.config.resources import ActorConfig, ResourcesConfig
from open_rl.config.results import CheckpointConfig, EvalConfig, WandbConfig, pass_at_sizes
from open_rl.config.rollout import EnvConfig, RewardConfig, RolloutConfig, SandboxConfig
from open_rl.config.root import Config
from open_rl.config.training import LoraConfig, OptimConfig, Precision, SFTConfig, TrainerConfig
