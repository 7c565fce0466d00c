"""The built-in verifiers by name, and by the name of a row's `dataset`."""

from collections.abc import Sequence

from open_rl.config import RewardConfig
from open_rl.config.file import validate
from open_rl.rewards.verifiers.base import Verifier
from open_rl.rewards.verifiers.choice import Choice
from open_rl.rewards.verifiers.code import Code
from open_rl.rewards.verifiers.judge import Judge
from open_rl.rewards.verifiers.math import Math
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

# Those that need no options under their own names, then open-instruct's names for them.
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
    """None for a user's function. The `code` reward gets `packages` besides its own."""
    if config.name not in VERIFIERS:
        return None
    place = f"the options of reward {config.name}"
    verifier = validate(VERIFIERS[config.name], config.options, place)
    if isinstance(verifier, Code):
        return verifier.model_copy(update={"packages": [*packages, *verifier.packages]})
    return verifier
