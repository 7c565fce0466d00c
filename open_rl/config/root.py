"""The whole config, and the checks that span several of its sections."""

from collections import Counter
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from open_rl.config.data import ChatConfig, CurriculumConfig, DataConfig
from open_rl.config.launch import BeakerConfig, SlurmConfig
from open_rl.config.objective import ObjectiveConfig, TeacherConfig
from open_rl.config.objects import as_yaml_values
from open_rl.config.resources import ActorConfig, ResourcesConfig
from open_rl.config.results import CheckpointConfig, EvalConfig, WandbConfig, pass_at_sizes
from open_rl.config.rollout import EnvConfig, RewardConfig, RolloutConfig, SandboxConfig
from open_rl.config.section import Code, OneOrMore, Section, Text, require_unique
from open_rl.config.training import LoraConfig, OptimConfig, SFTConfig, TrainerConfig
from open_rl.errors import nearest
from open_rl.system.user_code import OBJECT_PREFIX, PickledCode

# This validation context marks settings that come from YAML, or have been through `as_yaml_values`.
# Such settings need no conversion, and a list of dicts in them is never taken for rows of data.
YAML_VALUES = "yaml values"


class Config(Section):
    """Every setting of a run. docs/configuration.md gives the keys of each section.

    A section may be given as a dict. Wherever YAML names a function, a class or a data file, Python
    code may give the object itself. A function or class is pickled at once, with the present values
    of the variables that it uses. A saved config keeps only each object's name.

    :param model: A folder, a Hub name, or ``ORG/NAME@REVISION``.
    :param run_dir: The folder for checkpoints, metrics and saved rollouts.
    :param steps: The number of batches to train on.
    :param seed: The seed of the prompt order and of the sampler.
    :param data: The ``train`` and ``eval`` sources. Each may be a path, a list of row dicts or a
        ``datasets.Dataset``.
    :param chat: A chat template to use in place of the model's, and the template's options.
    :param reward: A verifier's name or a function, or a list of them whose weighted values are
        added.
    :param tools: The tools that the model may call, as names or as typed functions.
    :param env: An environment's name, an ``Env`` subclass or an agent-loop function.
    :param sandbox: The extra packages that sandboxed code may import.
    :param rollout: The batch size, the limits on an episode, and the staleness allowed.
    :param objective: The loss, as a preset's name or as its parts.
    :param teacher: A model to distil from, if any.
    :param curriculum: When to stop drawing a solved prompt. None keeps every prompt.
    :param sft: The batch size of supervised training.
    :param lora: The LoRA adapters to train. None trains all of the model's weights.
    :param optim: The optimizer and its schedule.
    :param trainer: The trainer's precision, pack length and ways of saving memory.
    :param actor: The sampler's backend and limits.
    :param resources: The nodes and GPUs, and their division among trainer ranks and actors.
    :param eval: How often to evaluate, and how to sample for it.
    :param checkpoint: When to save checkpoints and exports.
    :param wandb: Where to log in Weights & Biases. None logs nothing there.
    :param slurm: What ``open-rl launch`` asks of Slurm.
    :param beaker: What ``open-rl launch`` asks of Beaker.
    """

    model: Text
    run_dir: Text | None = None
    steps: PositiveInt = 200
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataConfig
    chat: ChatConfig = ChatConfig()
    reward: OneOrMore[RewardConfig] = []
    tools: OneOrMore[Code] = []
    env: EnvConfig = EnvConfig()
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    teacher: TeacherConfig | None = None
    curriculum: CurriculumConfig | None = None
    sft: SFTConfig = SFTConfig()
    lora: LoraConfig | None = None
    optim: OptimConfig = OptimConfig()
    trainer: TrainerConfig = TrainerConfig()
    actor: ActorConfig = ActorConfig()
    resources: ResourcesConfig = ResourcesConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig | None = None
    slurm: SlurmConfig = SlurmConfig()
    beaker: BeakerConfig = BeakerConfig()

    @field_validator("*", mode="before")
    @classmethod
    def _from_python(cls, value: Any, info: ValidationInfo) -> Any:
        is_ready = info.context == YAML_VALUES or isinstance(value, Section)
        return value if is_ready else as_yaml_values(value, (str(info.field_name),))

    @model_validator(mode="before")
    @classmethod
    def _adapters_learn_faster(cls, value: Any) -> Any:
        """Raise the default learning rate tenfold when LoRA adapters are trained."""
        adapted = isinstance(value, dict) and value.get("lora") is not None
        if adapted and isinstance(optim := value.get("optim", {}), dict):
            return {**value, "optim": {"lr": 1e-5, **optim}}
        return value

    @field_validator("reward")
    @classmethod
    def _number_repeated_objects(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        """Give distinct labels to objects that share a name, as all lambdas do."""
        seen: Counter[str] = Counter()
        for i, reward in enumerate(rewards):
            seen[name := reward.name] += 1
            if isinstance(name, PickledCode) and seen[name] > 1:
                rewards[i] = reward.model_copy(update={"name": name.numbered(seen[name])})
        return rewards

    @field_validator("reward")
    @classmethod
    def _unique(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        """Refuse two rewards that would report under one label for the same row."""
        for_all = [reward.label for reward in rewards if not reward.datasets]
        require_unique(for_all, "rename one function")
        for label in {reward.label for reward in rewards}:
            same = [reward for reward in rewards if reward.label == label]
            datasets = [name.lower() for reward in same for name in reward.datasets]
            if (datasets and label in for_all) or len(set(datasets)) < len(datasets):
                raise ValueError(f"two entries called {label!r} cover the same rows")
        return rewards

    @model_validator(mode="after")
    def _sft_samples_nothing(self) -> Self:
        keys = ("reward", "env", "teacher", "curriculum")
        unused = [key for key in keys if getattr(self, key) not in (None, [], EnvConfig())]
        if self.supervised and unused:
            raise ValueError(f"objective sft samples nothing, so it takes no `{unused[0]}`")
        if not self.supervised and self.sft != SFTConfig():
            raise ValueError("the `sft` section needs `objective: sft`")
        return self

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        objective, rollout = self.objective, self.rollout
        if not (objective.uses_rewards or self.teacher):
            raise ValueError("objective: it ignores rewards, so it needs a `teacher`")
        keeps_all = self.teacher or not rollout.drop_equal_rewards
        needs_no_group = not objective.uses_rewards or (":" in objective.advantages and keeps_all)
        if rollout.samples_per_prompt == 1 and not needs_no_group:
            raise ValueError(
                "rollout.samples_per_prompt: a reply needs another to be compared with"
            )
        samples = rollout.prompts_per_step * rollout.samples_per_prompt
        if objective.minibatches > samples:
            raise ValueError(f"objective.minibatches: a step has only {samples} samples")
        return self

    @model_validator(mode="after")
    def _solved_is_defined(self) -> Self:
        others = (":" in reward.name or reward.weight != 1 for reward in self.reward)
        out_of_one = not (len(self.reward) > 1 or self.env.name or any(others))
        if self.curriculum and self.curriculum.solved_reward is None and not out_of_one:
            raise ValueError(
                "curriculum.solved_reward: say which total reward counts as solved. It is 1 by "
                "default only for a single built-in verifier with no weight"
            )
        return self

    @model_validator(mode="after")
    def _best_metric_is_logged(self) -> Self:
        ks = pass_at_sizes(self.eval.samples_per_prompt)
        names = ["loss"] if self.supervised else ["reward", *(f"pass@{k}" for k in ks)]
        names += [f"reward/{reward.label}" for reward in self.reward if reward.name != "auto"]
        known = [f"eval/{source.label}/{name}" for source in self.data.eval for name in names]
        if (best := self.checkpoint.best_metric) and best not in known:
            hint = nearest(best, known) if known else "there is no data.eval"
            raise ValueError(f"checkpoint.best_metric: no evaluation gives {best}; {hint}")
        return self

    @property
    def object_names(self) -> list[str]:
        """The name of each function, class or set of rows that was given from Python."""
        names = [source.path for source in (*self.data.train, *self.data.eval)]
        names += [*(reward.name for reward in self.reward), *self.tools, self.env.name or ""]
        names += [self.objective.surrogate, self.objective.advantages]
        return [name for name in names if name.startswith(OBJECT_PREFIX)]

    @property
    def supervised(self) -> bool:
        """Whether the run imitates given conversations (SFT), and so samples nothing."""
        return self.objective.name == "sft"

    @property
    def sampler(self) -> ActorConfig | None:
        """The `actor` section, or None in supervised training, which samples nothing."""
        return None if self.supervised else self.actor

    @property
    def task_noun(self) -> str:
        """What messages to the user call one row of the data."""
        return "conversation" if self.supervised else "prompt"

    @property
    def drops_equal_rewards(self) -> bool:
        """Whether a group whose rewards are all equal is left out of training.

        A teacher gives a learning signal on every reply, so a run with a teacher drops no group.
        """
        return self.rollout.drop_equal_rewards and not self.teacher

    @property
    def interactive(self) -> bool:
        """Whether episodes involve tools or an environment."""
        return bool(self.tools or self.env.name)

    @property
    def temperature(self) -> float:
        """The temperature by which the loss divides the logits."""
        return 1.0 if self.supervised else self.rollout.temperature

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.rollout.max_tokens
