"""The parts of an objective, and the published ways to combine them. See docs/objectives.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from open_rl.config.section import Abbreviated, Code, Options, Section, Text
from open_rl.errors import nearest

# Each preset lists the keys in which it differs from the defaults of ObjectiveConfig.
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {},
    "grpo": {"clip_high": 0.2, "normaliser": "sample"},
    "dr_grpo": {"clip_high": 0.2, "normaliser": "constant", "advantages": "centred"},
    "cispo": {"surrogate": "cispo", "clip_low": 1, "clip_high": 4, "max_importance_weight": None},
    "gspo": {
        "surrogate": "gspo",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "normaliser": "sample",
        "ratio_to": "trainer",
        "minibatches": 4,
    },
    "sapo": {"surrogate": "sapo", "normaliser": "sample", "max_importance_weight": None},
    "rloo": {"surrogate": "reinforce", "normaliser": "constant", "advantages": "leave_one_out"},
    "distill": {"surrogate": "reinforce", "advantages": "none"},
    "sft": {"surrogate": "likelihood"},
}
# These keys apply only to sampled replies, so supervised training refuses a change to them.
_ONLY_FOR_SAMPLES = """
    surrogate dual_clip tau_positive tau_negative ratio_to correction correction_level
    mask_truncated minibatches epochs
""".split()  # noqa: SIM905


def _preset(name: str, surrogate: object = None) -> dict[str, Any]:
    """Return the keys in which a preset differs from the defaults, given this surrogate.

    CISPO, SAPO and a user's function treat stale tokens in their own way. A ratio to the trainer's
    logprobs would hide staleness from these surrogates, so by default they get the ratio to the
    sampler's logprobs.
    """
    preset = PRESETS.get(name, {})
    if (surrogate or preset.get("surrogate", "clip")) in ("clip", "gspo", "reinforce"):
        return dict(preset)
    return {"ratio_to": "sampler"} | preset


class ObjectiveConfig(Section):
    """The loss: its advantages, surrogate, importance correction, penalties and normaliser.

    `name` selects a preset, which supplies the keys that the config does not set itself.
    """

    name: str = "dapo"
    surrogate: Code = "clip"
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    clip_high: PositiveFloat = 0.28
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    tau_positive: PositiveFloat = 1.0
    tau_negative: PositiveFloat = 1.05
    advantages: Code = "standardised"
    options: Options = {}
    normaliser: Literal["token", "sample", "constant"] = "token"
    ratio_to: Literal["sampler", "trainer"] = "trainer"
    correction: Literal["truncate", "mask"] = "truncate"
    correction_level: Literal["token", "sequence"] = "token"
    max_importance_weight: PositiveFloat | None = 2.0
    min_importance_weight: Annotated[float, Field(ge=0, lt=1)] = 0.0
    kl_coef: NonNegativeFloat = 0.0
    kl_estimator: Literal["k1", "k2", "k3", "weighted_k3"] = "k3"
    entropy_coef: float = 0.0
    mask_truncated: bool = False
    minibatches: PositiveInt = 1
    epochs: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        preset = _preset(str(value.get("name")), value.get("surrogate"))
        # The CISPO and SAPO presets set no max_importance_weight, since their surrogates bound the
        # ratio. They need the default back if the weight is not that ratio, or is used to mask.
        if value.get("ratio_to") == "trainer" or value.get("correction") == "mask":
            preset.pop("max_importance_weight", None)
        return preset | value

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in PRESETS:
            raise ValueError(f"{name!r} is unknown; {nearest(name, PRESETS)}")
        return name

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.name == "sft":
            for key in filter(self.departs_in, _ONLY_FOR_SAMPLES):
                raise ValueError(f"sft samples nothing, so it takes no `{key}`")
            if self.normaliser == "constant":
                raise ValueError("sft has no limit on a reply, so it takes no constant normaliser")
        elif self.surrogate == "likelihood":
            raise ValueError("the surrogate likelihood ignores advantages, so it is for sft alone")
        if self.correction_level == "sequence" and self.ratio_to == "sampler":
            raise ValueError(
                "correction_level sequence needs ratio_to: trainer, since a ratio to the sampler "
                "has already weighted each token"
            )
        if self.min_importance_weight and self.correction != "mask":
            raise ValueError("min_importance_weight needs correction: mask")
        if self.departs_in("kl_estimator") and not self.kl_coef:
            raise ValueError("kl_estimator needs a kl_coef above 0")
        clips = self.surrogate in ("clip", "cispo", "gspo")
        for name, bound in ("1 + clip_high", 1 + self.clip_high), ("dual_clip", self.dual_clip):
            if clips and bound and self.max_ratio and self.max_ratio <= bound:
                raise ValueError(f"max_importance_weight must be above {name}, or null")
        if self.correction == "mask":
            if not (self.max_importance_weight or self.min_importance_weight):
                raise ValueError("correction mask needs a max_ or min_importance_weight")
            if self.max_importance_weight and self.max_importance_weight <= 1:
                raise ValueError("a max_importance_weight of 1 or less would mask fresh samples")
        return self

    def departs_in(self, key: str) -> bool:
        """Return whether `key` has another value than the preset gives it."""
        default = type(self).model_fields[key].default
        return getattr(self, key) != _preset(self.name, self.surrogate).get(key, default)

    @property
    def max_ratio(self) -> float | None:
        """The cap on the surrogate's ratio, or None if the ratio has no cap.

        A ratio to the sampler is itself the importance weight, so truncating the weight caps the
        ratio.
        """
        truncated = (self.ratio_to, self.correction) == ("sampler", "truncate")
        return self.max_importance_weight if truncated else None

    @property
    def uses_rewards(self) -> bool:
        return self.advantages != "none"


class TeacherConfig(Abbreviated):
    """The model to distil from, and the factor of the per-token reward that it gives."""

    main_key = "model"

    model: Text
    coef: PositiveFloat = 1.0
