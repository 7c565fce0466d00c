"""A config may be given as a path, a dict or a Config."""

from pathlib import Path

import pytest

from open_rl.config import Config, OptimConfig
from open_rl.config.file import as_config, dump_config
from open_rl.errors import ConfigError

SETTINGS = {"model": "m", "data": {"train": "a.jsonl"}, "reward": "math"}


def test_every_form_gives_the_same_config(tmp_path):
    config, path = Config.model_validate(SETTINGS), tmp_path / "config.yaml"
    path.write_text(dump_config(config))
    expected = Config.model_validate({**SETTINGS, "optim": {"lr": 0.5}})
    for form in (path, str(path), SETTINGS, config):
        assert as_config(form) == config
        assert as_config(form, ["optim.lr=0.5"]) == expected
    assert "optim" not in SETTINGS


def test_a_dict_may_hold_paths_tuples_and_sections():
    config = as_config(
        {
            "model": Path("m"),
            "data": {"train": (Path("a.jsonl"), {"path": Path("b.jsonl")})},
            "chat": {"options": {"files": (Path("c"),)}},
            "optim": OptimConfig(eps=0.25),
        },
        ["optim.lr=0.5"],
    )
    assert [source.path for source in config.data.train] == ["a.jsonl", "b.jsonl"]
    assert (config.model, config.chat.options) == ("m", {"files": ["c"]})
    assert config.optim == OptimConfig(eps=0.25, lr=0.5)


def test_a_mistake_is_a_config_error():
    with pytest.raises(ConfigError, match="step: unknown key; did you mean steps"):
        as_config({**SETTINGS, "step": 1})
    with pytest.raises(ConfigError, match="a path, a dict or a Config, not list"):
        as_config([SETTINGS])
    endless = dict(SETTINGS)
    endless["chat"] = endless
    with pytest.raises(ConfigError, match="nested deeper"):
        as_config(endless)
