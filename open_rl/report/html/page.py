"""Puts the data of some runs, the scripts and the styles into one HTML file."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from open_rl.config.file import parse_yaml
from open_rl.errors import StorageError, reading, writing
from open_rl.report.html.blocks import as_json, encode_block
from open_rl.report.html.curves import lay_out, read_curves
from open_rl.report.html.rollouts import BUDGET, RunRollouts, fit_budget
from open_rl.storage.run_dir import RunDir
from open_rl.system.atomic import write_atomically

_BEGINNING = b'<!doctype html><html lang="en"><meta name="generator" content="open-rl report">'
_SCRIPTS = ("elements.js", "state.js", "curves.js", "group.js", "browser.js", "main.js")


def write_report(
    runs: Sequence[RunDir], out: Path, steps: range, budget: int = BUDGET
) -> list[str]:
    """Write the report to `out`, and return its notes on what it leaves out and why.

    The page has the rollouts of `steps` only, and of fewer if they would exceed `budget` bytes.
    """
    for run in runs:
        run.require_known_format()
    _require_replaceable(out)
    named = _by_name(runs)
    rollouts = [RunRollouts(run, steps) for run in named.values()]
    fit_budget(rollouts, budget)
    described, notes, blocks = [], [], []
    for (name, run), saved in zip(named.items(), rollouts, strict=True):
        curves, problems = read_curves(run.metrics)
        notes += [f"{name}: {note}" for note in (*problems, *saved.notes())]
        blocks += [step.block for step in saved.kept]
        described.append({"name": name, "config": _config(run), "curves": curves, **saved.index()})
    sections = lay_out({metric for run in described for metric in run["curves"]})
    index = encode_block(as_json({"runs": described, "sections": sections, "notes": notes}))
    write_atomically(out.resolve(), b"".join(_html(index, blocks)))
    return notes


def _require_replaceable(out: Path) -> None:
    """Refuse to overwrite anything but an earlier report."""
    with writing(out):
        if not out.exists():
            return
        if out.is_file():
            with out.open("rb") as file:
                if file.read(len(_BEGINNING)) == _BEGINNING:
                    return
    raise StorageError(f"{out} exists and is not a report; choose another file with --out")


def _by_name(runs: Sequence[RunDir]) -> dict[str, RunDir]:
    """Name each run by the shortest ending of its path that no other run shares."""
    paths = {run.path.resolve().parts: run for run in runs}

    def name(parts: tuple[str, ...]) -> str:
        ends = (parts[-length:] for length in range(1, len(parts) + 1))
        return str(Path(*next(e for e in ends if sum(p[-len(e) :] == e for p in paths) == 1)))

    return {name(parts): run for parts, run in paths.items()}


def _config(run: RunDir) -> dict[str, str]:
    """Return a run's saved settings by their dotted keys.

    The config is not validated, because that would fill an older run's gaps with today's defaults.
    """
    with reading(run.config):
        text = run.config.read_text("utf-8", "replace")
    leaves = _leaves(parse_yaml(text, str(run.config)))
    # The run's name already shows its folder, and the page shows a null like an absent key.
    return {key: value for key, value in leaves if key != "run_dir" and value != "null"}


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict) and node:
        for name, value in node.items():
            yield from _leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, node if isinstance(node, str) else json.dumps(node, default=str)


def _html(index: bytes, blocks: list[bytes]) -> Iterator[bytes]:
    """Yield the page in parts. All data from runs is in base64, so none can be read as markup."""
    assets = files(__package__) / "assets"
    style = (assets / "page.css").read_text("utf-8")
    script = "".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    yield _BEGINNING
    yield (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width"><title>open-rl report</title>'
        f"<style>{style}</style><body><noscript>This report needs JavaScript.</noscript>"
    ).encode()
    yield b'<script type="text/plain" id="index">%b</script>' % index
    # The script precedes the tokens, so that the curves show while the tokens are still loading.
    yield f"<script>{script}</script>\n".encode()
    for block in blocks:
        yield from (b'<script type="text/plain" class="block">', block, b"</script>\n")


def _hash(source: str) -> str:
    """Return the hash by which the Content Security Policy allows an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
