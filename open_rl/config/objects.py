"""Turns settings that were written in Python into the values that a YAML file would give."""

from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from open_rl.config.data import DataSource, InMemoryRows
from open_rl.config.section import MAX_CONFIG_DEPTH, Section
from open_rl.errors import ConfigError
from open_rl.system.user_code import OBJECT_PREFIX


def as_yaml_values(value: Any, keys: tuple[str, ...] = ()) -> Any:
    """Return a copy of `value` with text for paths, lists for tuples, and dicts for sections.

    Rows of data become an `InMemoryRows` without being copied or read, so the config's limits on
    size and nesting do not apply to them. `keys` is the place of `value` in the config.
    """
    if len(keys) > MAX_CONFIG_DEPTH:
        raise ConfigError(f"config: nested deeper than {MAX_CONFIG_DEPTH} levels")
    if keys[:2] in (("data", "train"), ("data", "eval")) and _is_rows(value, keys[-1]):
        path = InMemoryRows(OBJECT_PREFIX + ".".join(keys).removesuffix(".path"))
        path.rows = value
        return path
    if isinstance(value, Section):
        value = {key: item for key, item in value if key in value.model_fields_set}
    if isinstance(value, dict):
        return {key: as_yaml_values(item, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_yaml_values(item, (*keys, str(i))) for i, item in enumerate(value)]
    return str(value) if isinstance(value, PurePath) else value


def _is_rows(value: Any, key: str) -> bool:
    """Return whether `value` is a dataset or a list of rows, rather than one or more sources.

    A list under `path` is rows. Any other list is rows if it starts with a dict that is not a
    source, which has a `path` and only the keys of a source.
    """
    if not isinstance(value, list | tuple):
        # This spares importing `datasets`, which is slow. A DatasetDict is a mapping of datasets.
        return hasattr(value, "with_format") and not isinstance(value, dict)
    if key == "path" or not (value and isinstance(first := value[0], dict)):
        return key == "path"
    # A source with a misspelt key must be refused for that key, and not be trained on as a row.
    known = (get_close_matches(str(name), DataSource.model_fields, cutoff=0.8) for name in first)
    return not ("path" in first and all(known))
