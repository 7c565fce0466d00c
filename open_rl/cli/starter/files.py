"""Writes the starter's config and data files."""

import json
import math
import os
from pathlib import Path
from string import Template

import yaml

from open_rl.cli.starter.sums import make_splits
from open_rl.errors import StorageError, listing, writing

CONFIG = "config.yaml"


def write_starter(folder: Path) -> list[Path]:
    """Write the files into `folder`, and return their paths. If any exists already, write none."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    splits = make_splits()
    paths = {"run_dir": "runs/sums"} | {split: f"{split}.jsonl" for split in splits}
    # The paths are absolute, so that the config works from any working directory.
    values = {key: _as_yaml(folder.resolve() / path) for key, path in paths.items()}
    template = Template(Path(__file__).with_name(CONFIG).read_text())
    texts = {folder / CONFIG: template.substitute(values)}
    for split, rows in splits.items():
        texts[folder / paths[split]] = "".join(json.dumps(row) + "\n" for row in rows)
    if taken := [str(path) for path in texts if os.path.lexists(path)]:
        raise StorageError(f"these exist already, so name another folder:{listing(taken)}")
    for path, text in texts.items():
        with writing(path), path.open("x", encoding="utf-8") as file:
            file.write(text)
    return list(texts)


def _as_yaml(path: Path) -> str:
    return yaml.safe_dump(str(path), default_style='"', allow_unicode=True, width=math.inf).strip()
