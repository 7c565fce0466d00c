"""Finds a verifier by its name in the config, or by the `dataset` column of a row."""

from collections.abc import Sequence

from open_rl.config import RewardConfig
from open_rl.config.file import validate
from open_rl.rewards.verifiers.base import Verifier
from open_rl.rewards.verifiers.choice.verifier import Choice
from open_rl.rewards.verifiers.code.verifier import Code
from open_rl.rewards.verifiers.judge import Judge
from open_rl.rewards.verifiers.math.verifier import Math
from open_rl.rewards.verifiers.shape import Format, Overlong
from open_rl.rewards.verifiers.text import F1, Exact

VERIFIERS: dict[str, type[Verifier]] = {
    "math": Math,
    "exact": Exact,
    "choice": Choice,
    "f1": F1,
    "code": Code,
    "judge": Judge,
    "format": Format,
    "overlong": Overlong,
}

# `reward: auto` picks a verifier from this table. A dataset may have the name of a verifier that
# judges answers without any options, or one of open-instruct's names.
VERIFIER_OF_DATASET = {name: name for name in ("math", "exact", "choice", "f1", "code")} | {
    "gsm8k": "math",
    "strict_math": "math",
    "string_matcher": "exact",
    "string_f1": "f1",
    "code_stdio": "code",
    "humaneval": "code",
    "mbpp": "code",
}


def build_verifier(config: RewardConfig, packages: Sequence[str] = ()) -> Verifier | None:
    """Return the verifier that a reward names, or None if the reward is a user's function.

    The `code` verifier gets `packages` in addition to those in its own options.
    """
    if config.name not in VERIFIERS:
        return None
    place = f"the options of reward {config.name}"
    verifier = validate(VERIFIERS[config.name], config.options, place)
    if isinstance(verifier, Code):
        return verifier.model_copy(update={"packages": [*packages, *verifier.packages]})
    return verifier
