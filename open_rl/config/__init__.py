"""Every setting of a run, with its default. docs/configuration.md describes each one."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from open_rl.config.launch import BeakerConfig, SlurmConfig
from open_rl.config.objective import ObjectiveConfig, TeacherConfig
from open_rl.config.section import Named, Options, Section, Text, as_list
from open_rl.errors import nearest

Precision = Literal["float32", "bfloat16"]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _require_unique(names: list[str], fix: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two entries are called {name!r}; {fix}")


class DataSource(Section):
    path: Text
    name: Annotated[str, Field(pattern=r"^\w[\w.+ -]*$")] | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    # From the name that is read to the name that the rows have. None hides a column.
    columns: dict[Text, Text | None] = {}
    limit: PositiveInt | None = None
    weight: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        path = "seeds" if self.path.startswith("seeds:") else self.path
        # A glob is named by what comes before its first wildcard, and a revision is left out.
        path = re.sub(r"[-_./]*[*?].*", "", path)
        path = re.sub(r"^(hf://datasets/[^/]+/[^/@]+)@[^/]+", r"\1", path)
        return self.name or PurePath(path.removesuffix(".gz")).stem or "data"


class DataConfig(Section):
    train: Annotated[list[DataSource], BeforeValidator(as_list)] = []
    eval: list[DataSource] = []
    system_prompt: Text | None = None
    wrap_prompts: bool = False
    max_prompt_tokens: PositiveInt | None = None
    skip_long_prompts: bool = False
    skip_bad_rows: bool = False

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: list[DataSource]) -> list[DataSource]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("a weight is a share of the prompts, so give every source one")
        return sources

    @field_validator("eval", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        if isinstance(value, dict) and not value.keys() & DataSource.model_fields.keys():
            return [
                {"name": name, **(entry if isinstance(entry, dict) else {"path": entry})}
                for name, entry in value.items()
            ]
        return as_list(value)

    @field_validator("eval")
    @classmethod
    def _unique(cls, sets: list[DataSource]) -> list[DataSource]:
        _require_unique([source.label for source in sets], "give each a `name`")
        if any(source.weight for source in sets):
            raise ValueError("an eval set takes no weight, since each is reported by itself")
        return sets


class ChatConfig(Section):
    template: Text | None = None
    options: Options = {}


class RewardConfig(Named):
    name: Text
    weight: float = 1.0
    datasets: Annotated[list[Text], BeforeValidator(as_list)] = []
    options: Options = {}
    timeout: PositiveFloat | None = None
    workers: PositiveInt | None = None

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]


class EnvConfig(Named):
    name: Text | None = None
    options: Options = {}
    workers: PositiveInt = 1
    max_episodes: PositiveInt = 1024
    check_same_problem: bool = True


class SandboxConfig(Section):
    packages: Annotated[list[Text], BeforeValidator(as_list)] = []


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: PositiveInt = 16
    max_tokens: PositiveInt = 512
    max_turn_tokens: PositiveInt | None = None
    max_turns: PositiveInt = 10
    max_seconds: PositiveFloat = 300.0
    max_tool_characters: PositiveInt = 4000
    # vLLM raises lower temperatures to 0.01, which the loss would not know, and refuses higher.
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 1.0
    max_staleness: NonNegativeInt = 4
    drop_equal_rewards: bool = True
    refill: NonNegativeInt = 4
    max_empty_steps: PositiveInt = 10
    stall_timeout: PositiveFloat | None = None
    retry_seconds: NonNegativeFloat = 180.0
    save_every: PositiveInt | None = 1

    @model_validator(mode="before")
    @classmethod
    def _refuse_reshaped_sampling(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key in ("top_p", "top_k", "min_p") or str(key).endswith("_penalty"):
                raise ValueError(
                    f"{key} makes the sampler's distribution differ from the one the loss "
                    "assumes, so training does not take it (eval takes top_p and top_k)"
                )
        return value


class CurriculumConfig(Section):
    retire_after: PositiveInt = 2
    solved_reward: float | None = None


Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraConfig(Section):
    rank: PositiveInt = 32
    alpha: PositiveFloat = 32.0
    targets: Annotated[list[Projection], BeforeValidator(as_list), Field(min_length=1)] = list(
        get_args(Projection)
    )


class SFTConfig(Section):
    conversations_per_step: PositiveInt = 64


class OptimConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"


class TrainerConfig(Section):
    precision: Precision | None = None
    pack_length: PositiveInt | None = None
    compile: bool | None = None
    activation_checkpointing: bool | None = None
    offload_optimizer: bool | None = None
    max_logprob_gap: PositiveFloat | None = None


# Flags that parity, privacy or the memory plan rest on, and those that carry a secret.
_RESERVED_VLLM_FLAGS = """
    --api-key --config --dtype --generation-config --gpu-memory-utilization --hf-token --host
    --kv-cache-memory-bytes --load-format --logprobs-mode --max-model-len --max-num-seqs --model
    --override-generation-config --port --revision --uds --weight-transfer-config
    --worker-extension-cls
""".split()  # noqa: SIM905


class ActorConfig(Section):
    backend: Literal["vllm", "embedded"] | None = None
    kv_cache_gib: PositiveFloat | None = None
    max_requests: PositiveInt | None = None
    timeout: PositiveFloat = 1800.0
    hang_timeout: PositiveFloat = 300.0
    max_restarts: NonNegativeInt = 3
    vllm_args: list[str] = []
    urls: Annotated[list[Text], BeforeValidator(as_list)] = []

    @field_validator("urls")
    @classmethod
    def _bare_addresses(cls, urls: list[str]) -> list[str]:
        if not all(re.fullmatch(r"https?://[^\s/@?#]+/?", url) for url in urls):
            raise ValueError("expected http://HOST:PORT and no more (the secret is OPEN_RL_SECRET)")
        urls = [url.rstrip("/") for url in urls]
        _require_unique(urls, "name each server once")
        return urls

    @field_validator("vllm_args")
    @classmethod
    def _refuse_reserved(cls, args: list[str]) -> list[str]:
        for flag in (arg.partition("=")[0].replace("_", "-") for arg in args):
            # vLLM's parser accepts any unambiguous prefix of a flag.
            if len(flag) > 2 and any(known.startswith(flag) for known in _RESERVED_VLLM_FLAGS):
                raise ValueError(f"{flag} is open-rl's to set (secrets go in the environment)")
        return args


class ResourcesConfig(Section):
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    ranks: PositiveInt | None = None
    actors: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    shard_degree: PositiveInt | None = None
    timeout: PositiveFloat = 1800.0


def pass_at_sizes(samples: int) -> list[int]:
    """Each k for which an evaluation gives pass@k."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


class EvalConfig(Section):
    every: PositiveInt | None = 50
    samples_per_prompt: PositiveInt = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt | None = None
    pass_reward: float = 1.0


class CheckpointConfig(Section):
    every: PositiveInt | None = 50
    keep: PositiveInt | None = 3
    best_metric: Text | None = None
    keep_best: PositiveInt = 1
    background: bool | None = None
    export_every: PositiveInt | None = None
    export_dtype: Precision = "float32"
    copy_to: Text | None = None

    @field_validator("copy_to")
    @classmethod
    def _folder_or_bare_url(cls, place: str | None) -> str | None:
        # OLMo-core cannot list the root of a bucket, so it would seem empty.
        bare = r"(s3|gs|weka|r2)://[\w.-]+(/[^/?#]+)+/?"
        if place and re.search(r"^\w+:/|://", place) and not re.fullmatch(bare, place):
            raise ValueError(
                "expected a folder, or SCHEME://BUCKET/PREFIX with s3, gs, weka or r2, and no more "
                "(credentials go in the environment)"
            )
        return place


class WandbConfig(Section):
    project: Text = "open-rl"
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: Annotated[list[str], BeforeValidator(as_list)] = []
    mode: Literal["online", "offline"] | None = None
    table_every: PositiveInt | None = 10


class Config(Section):
    model: Text
    run_dir: Text | None = None
    steps: PositiveInt = 200
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: DataConfig
    chat: ChatConfig = ChatConfig()
    reward: Annotated[list[RewardConfig], BeforeValidator(as_list)] = []
    tools: Annotated[list[Text], BeforeValidator(as_list)] = []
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

    @model_validator(mode="before")
    @classmethod
    def _adapters_learn_faster(cls, value: Any) -> Any:
        adapted = isinstance(value, dict) and value.get("lora") is not None
        if adapted and isinstance(optim := value.get("optim", {}), dict):
            return {**value, "optim": {"lr": 1e-5, **optim}}
        return value

    @field_validator("reward")
    @classmethod
    def _unique(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        for_all = [reward.label for reward in rewards if not reward.datasets]
        _require_unique(for_all, "rename one function")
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
        if objective.minibatches > (
            samples := rollout.prompts_per_step * rollout.samples_per_prompt
        ):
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
    def supervised(self) -> bool:
        return self.objective.name == "sft"

    @property
    def sampler(self) -> ActorConfig | None:
        """The `actor` section, or None in supervised training, which samples nothing."""
        return None if self.supervised else self.actor

    @property
    def drops_equal_rewards(self) -> bool:
        """A teacher has something to say about any reply, so with one no group is dropped."""
        return self.rollout.drop_equal_rewards and not self.teacher

    @property
    def interactive(self) -> bool:
        return bool(self.tools or self.env.name)

    @property
    def temperature(self) -> float:
        """By which the loss divides the logits."""
        return 1.0 if self.supervised else self.rollout.temperature

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.rollout.max_tokens
