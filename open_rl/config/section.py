"""The base class, field types and checks that the sections of a config share."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    WrapValidator,
    model_validator,
)

from open_rl.system.user_code import PickledCode

MAX_CONFIG_DEPTH = 16

Text = Annotated[str, Field(min_length=1)]

_SECRET_KEY = re.compile(
    r"(^token|api.?key|secret(.key)?|password|authorization|(access|api|auth|bearer|hf).token"
    r"|(access|anthropic|openai|private).key)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"\w+://([^/\s]*@|\S*[?&]\w*(key|token)=)|(sk-|hf_|Bearer )[\w-]{16}", re.IGNORECASE
)
_SCIENTIFIC = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,2}")


def as_list(value: Any) -> Any:
    """Let a single value stand for a list of one, and None for an empty list."""
    return value if isinstance(value, list) else [] if value is None else [value]


_Item = TypeVar("_Item")
# A field of the type `OneOrMore[X]` holds a list of X, and may be written as a single X.
OneOrMore = Annotated[list[_Item], BeforeValidator(as_list)]


def require_unique(names: list[str], fix: str) -> None:
    """Refuse a name that occurs twice. `fix` tells the user what to do about it."""
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two entries are called {name!r}; {fix}")


def refuse_secret(key: str, text: str) -> None:
    """Refuse a setting whose key or text looks like a secret, since the config gets saved."""
    if _SECRET_KEY.search(key) or _SECRET_TEXT.match(text):
        raise ValueError(f"{key} would be saved with the run; keep secrets in the environment")


def _read_options(value: Any, key: str = "") -> Any:
    """Refuse secrets anywhere in free-form options, and read text such as 1e-3 as a number."""
    if isinstance(value, dict):
        return {name: _read_options(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_options(item, key) for item in value]
    if isinstance(value, str):
        refuse_secret(key, value)
    # YAML takes 1e-3 for text, and an option has no type to say otherwise.
    return float(value) if isinstance(value, str) and _SCIENTIFIC.fullmatch(value) else value


Options = Annotated[dict[str, JsonValue], AfterValidator(_read_options)]


def _read_code(value: Any, as_text: Callable[[Any], str]) -> str:
    if callable(value):
        return PickledCode.of(value)
    return value if isinstance(value, PickledCode) else as_text(value)


# A field of this type takes a built-in's name, `FILE.py:NAME`, or a function or class itself.
Code = Annotated[Text, WrapValidator(_read_code)]


class Section(BaseModel):
    """The base of every section of a config. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Abbreviated(Section):
    """A section that may be written as just the value of its `main_key`, as in `reward: math`."""

    main_key: ClassVar[str] = "name"

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {cls.main_key: value} if isinstance(value, str | None) or callable(value) else value
