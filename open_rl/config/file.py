"""Builds a Config from YAML or a dict, applies `key=value` overrides, and explains mistakes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from open_rl.config.objects import as_yaml_values
from open_rl.config.root import YAML_VALUES, Config
from open_rl.config.section import MAX_CONFIG_DEPTH, Section
from open_rl.errors import ConfigError, listing, nearest

ConfigLike = str | Path | dict[str, Any] | Config
MAX_CONFIG_BYTES = 256 * 1024
# A section that is written as one value, as in `reward: math`, sets this key.
_SHORT_FORMS = {"reward": "name", "objective": "name", "env": "name", "teacher": "model"}
# Aliases let a short YAML text expand to a huge value, so the number of values has a limit too.
_MAX_VALUES = MAX_CONFIG_BYTES
# People bring these keys from other trainers. The most similar key here means something
# else, so each gets its own advice. A pattern must match the entire dotted key.
_FALSE_FRIENDS = {
    r"(?!objective\.).*epochs?": (
        "a run's length is `steps`, and one pass over the data takes at most its rows / "
        "rollout.prompts_per_step steps (in SFT, its rows / sft.conversations_per_step)"
    ),
    r"rollout\.(top_[pk]|min_p|.*_penalty)": (
        "it makes the sampler's distribution differ from the one the loss assumes, so training "
        "does not take it (eval takes top_p and top_k)"
    ),
    r"(?!eval\.)(.*\.)?top_[pk]": (
        "training samples without it, and eval.top_p and eval.top_k apply to evaluations alone"
    ),
    r"(eval|checkpoint)\.(save_|eval_)?steps": "the steps between two of them are set by `every`",
    r"(rollout|env)\.(max_)?steps": "a run has `steps`, and an episode has rollout.max_turns",
    r"(objective\.)?(eps|epsilon)": (
        "the clipping range is objective.clip_low and objective.clip_high, and Adam's is optim.eps"
    ),
    r"data\.max_tokens": "prompts have data.max_prompt_tokens, and replies rollout.max_tokens",
    r"(rollout|eval)\.min_\w*tokens": "replies have no least length",
    r"checkpoint\.keep_(last|latest)": "`keep` counts the latest, and `keep_best` the best",
}


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, whose first value would be silently lost."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def as_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Return the `Config` that a YAML file, a dict or another `Config` describes.

    :param config: The path of a YAML file, a dict with the same keys, or a `Config`.
    :param overrides: Settings that replace the config's own, such as ``"optim.lr=3e-6"``. A
        `Config` already holds its objective's preset, so an override of ``objective.name``
        keeps the old preset's values.
    :raises ConfigError: If a setting is wrong. The message names its key.
    """
    if isinstance(config, str | Path):
        return load_config(config, overrides)
    if isinstance(config, Config) and not overrides:
        return config
    if not isinstance(config, dict | Config):
        raise ConfigError(f"a config is a path, a dict or a Config, not {type(config).__name__}")
    return validate(Config, _override(as_yaml_values(config), overrides), "config")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, and return its validated `Config`.

    :param path: The YAML file. Paths inside it are relative to the working directory.
    :param overrides: Settings that replace the file's own, such as ``"optim.lr=3e-6"``.
    :raises ConfigError: If the file cannot be read or a setting is wrong. The message names the
        line or the key.
    """
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path}: a config is at most {MAX_CONFIG_BYTES // 1024} KiB")
    settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected lines of `key: value`")
    return validate(Config, _override(settings, overrides), str(path))


def _override(settings: Any, overrides: Sequence[str]) -> Any:
    """Return a copy of `settings` with each `key=value` applied, in order."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not (key and equals):
            raise ConfigError(f"{override!r}: an override is key=value, such as optim.lr=1e-6")
        if key.count(".") >= MAX_CONFIG_DEPTH:
            raise ConfigError(f"{key:.60}...: nested deeper than {MAX_CONFIG_DEPTH} levels")
        # A plain value stays text until its key's type is known, so `run_dir=007` is not read as 7.
        if ".options." in key:
            value = parse_option(value)
        elif value.startswith(("[", "{")) or value == "null":
            value = parse_yaml(value, key)
        settings = _with(settings, key.split("."), value)
    return settings


def parse_option(text: str) -> Any:
    """Parse a value under `options` as JSON, or return it unchanged if it is not JSON.

    An option has no declared type. It is not parsed as YAML, which would mangle a regular
    expression such as `[a-z]`.
    """
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def validate[S: Section](section: type[S], settings: Any, origin: str) -> S:
    """Build `section`, or raise a ConfigError that starts with `origin` and lists the problems."""
    _require_bounded(settings, origin)
    try:
        return section.model_validate(settings, context=YAML_VALUES)
    except ValidationError as error:
        problems = [_explain(section, problem) for problem in error.errors()]
        raise ConfigError(f"{origin}:{listing(problems)}") from None


def dump_config(config: Config) -> str:
    """Return the config as YAML with every key spelled out, and only the names of objects."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML within the limits on nesting and size. Error messages start with `origin`."""
    try:
        depth = 0
        for event in yaml.parse(text, _StrictLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_CONFIG_DEPTH:
                raise ConfigError(f"{origin}: nested deeper than {MAX_CONFIG_DEPTH} levels")
        _require_bounded(yaml.compose(text, _StrictLoader), origin)
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{origin}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin}: {error}") from None


def _require_bounded(root: Any, origin: str) -> None:
    """Refuse settings, or YAML's nodes for them, that are too deep or too many to validate."""
    level, room = [root], _MAX_VALUES
    for _ in range(MAX_CONFIG_DEPTH + 1):
        level = list(islice((item for value in level for item in _items(value)), room + 1))
        if not level:
            return
        if (room := room - len(level)) < 0:
            raise ConfigError(f"{origin}: holds over {_MAX_VALUES:,} values, counting its aliases")
    raise ConfigError(f"{origin}: nested deeper than {MAX_CONFIG_DEPTH} levels")


def _items(value: Any) -> Iterable[Any]:
    """Return the children of a YAML node, a dict or a list. Any other value has none."""
    if isinstance(value, yaml.MappingNode):
        return chain.from_iterable(value.value)
    if isinstance(value, yaml.SequenceNode):
        return value.value
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _with(node: Any, keys: list[str], value: Any, parent: str = "") -> Any:
    """Return a copy of `node` with `value` at the path `keys`. `parent` is the key of `node`."""
    if not keys:
        return value
    key, *rest = keys
    is_short_form = isinstance(node, str) or callable(node)
    if key.isdecimal() and (is_short_form or isinstance(node, dict)):
        node = [node]  # A single entry stands for a list of one.
    if isinstance(node, list) and len(node) == 1 and not key.isdecimal():
        key, rest = "0", keys
    if isinstance(node, list):
        if not (key.isdecimal() and int(key) < len(node)):
            raise ConfigError(
                f"{parent} is a list of {len(node)}: choose one, as in {parent}.0.KEY=VALUE"
            )
        index = int(key)
        return [*node[:index], _with(node[index], rest, value, parent), *node[index + 1 :]]
    if is_short_form:  # Expand a section such as `reward: math` or `train: a.jsonl`.
        node = {_SHORT_FORMS.get(parent, "path"): node}
    section = node if isinstance(node, dict) else {}
    return {**section, key: _with(section.get(key), rest, value, key)}


def _explain(root: type[Section], problem: Any) -> str:
    """Turn one of pydantic's errors into a line that names the key and the cause."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        *parents, name = (part for part in problem["loc"] if isinstance(part, str))
        return f"{key}: unknown key; {_suggest(root, '.'.join(parents), name)}"
    if problem["type"] == "missing":
        return f"{key}: this key is required"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    expected = "Expected `key: value` pairs" if problem["type"] == "model_type" else problem["msg"]
    given = problem["input"]
    # The message leaves out any value that may hold a secret.
    unsaid = isinstance(given, dict | list) or "options" in problem["loc"]
    shown = repr(given) if isinstance(given, str | int | float | None) else type(given).__name__
    return f"{key}: {expected}" + ("" if unsaid else f", not {shown}")


def _suggest(root: type[Section], section: str, name: str) -> str:
    """Return a hint at the key that the user meant by the unknown `name` in `section`."""
    for pattern, advice in _FALSE_FRIENDS.items():
        if re.fullmatch(pattern, f"{section}.{name}".removeprefix(".").lower()):
            return advice
    keys = [key.rpartition(".") for key in config_keys(root)]
    elsewhere = ["".join(key) for key in keys if key[2] == name]
    if elsewhere:
        return f"did you mean {' or '.join(elsewhere)}?"
    return nearest(name, (leaf for parent, _, leaf in keys if parent == section))


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key that a config may hold."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from config_keys(kind, f"{prefix}{name}.")
