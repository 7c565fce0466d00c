"""Reads the rows of any data source: files, dataset folders, the Hub, seeds, or Python objects."""

import glob
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import Any

from open_rl.config import DataSource
from open_rl.config.data import InMemoryRows
from open_rl.data import hub
from open_rl.data.columns import rename_columns
from open_rl.data.files import Rows, from_arrow, is_data_file, is_text_file, read_file
from open_rl.data.in_memory import read_in_memory
from open_rl.errors import DataError
from open_rl.system.atomic import write_atomically
from open_rl.system.user_code import OBJECT_PREFIX

MAX_SEEDS = 10_000_000
# If a dataset's card has one of these settings, only `datasets` knows how to read its text files.
_CARD_SETTINGS = ("field", "column_names", "names", "skiprows", "escapechar")


def read_rows(source: DataSource, default_split: str) -> Rows:
    """Yield each row with its origin, such as `a.jsonl, line 3`, for error messages.

    A DataError stands in for a row that cannot be read. `default_split` applies to a dataset whose
    source names no split.
    """
    rows = islice(_read(hub.pin_revision(source), default_split), source.limit)
    if not source.columns:
        return rows
    return ((origin, rename_columns(row, source.columns)) for origin, row in rows)


def expected_rows(source: DataSource) -> int | None:
    """Estimate the number of rows for a progress bar, or return None if that is not cheap."""
    if isinstance(source.path, InMemoryRows):
        return source.limit or length_hint(source.path.rows) or None
    path = Path(source.path).expanduser()
    lined = path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson", ".csv", ".tsv")
    if source.limit or not lined:
        return source.limit
    with suppress(OSError), path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))
    return None


def _read(source: DataSource, default_split: str) -> Rows:
    if source.path.startswith(OBJECT_PREFIX):
        return read_in_memory(source)
    path, location = Path(source.path).expanduser(), hub.hub_location(source)
    if location and (is_data_file(location.path) or glob.has_magic(location.path)):
        with hub.hub_errors(source):
            files = hub.download_matches(location)
        root = source.path.rstrip("/").removesuffix(location.path)
        return _read_files(source, {root + name: file for name, file in files.items()})
    if location:
        return _read_dataset(source, location, source.split or default_split)
    if source.revision:
        raise DataError(f"{source.path}: `revision` is for data on the Hub")
    if source.path.startswith("seeds:"):
        return _count_seeds(source.path)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return _read_saved(source, path, default_split)
    if path.is_dir():
        return _read_dataset(source, None, source.split or default_split)
    is_glob = glob.has_magic(source.path) and not path.exists()
    names = sorted(glob.glob(str(path), recursive=True)) if is_glob else [str(path)]
    return _read_files(source, {name: Path(name) for name in names})


def _count_seeds(name: str) -> Rows:
    """Return a row for each seed, for an environment that generates its own problems."""
    ends = re.fullmatch(r"seeds:(\d{1,18})-(\d{1,18})", name)
    if not ends or int(ends[2]) - int(ends[1]) >= MAX_SEEDS:
        raise DataError(f"{name}: write seeds:FIRST-LAST, for at most {MAX_SEEDS:,} seeds")
    return ((f"seed {seed}", {"seed": seed}) for seed in range(int(ends[1]), int(ends[2]) + 1))


def _read_files(source: DataSource, files: Mapping[str, Path]) -> Rows:
    if source.split or source.subset:
        raise DataError(f"{source.path}: `split` and `subset` are for Hub datasets, not files")
    if not (files := {name: path for name, path in files.items() if not path.is_dir()}):
        raise DataError(f"{source.path}: no file matches")
    return chain.from_iterable(read_file(path, name, source) for name, path in files.items())


def _read_saved(source: DataSource, folder: Path, default_split: str) -> Rows:
    """Read a folder that `save_to_disk` wrote, which holds one table or one for each split."""
    from datasets import DatasetDict, load_from_disk

    with hub.hub_errors(source):
        saved = load_from_disk(str(folder))
    if source.subset or (source.split and not isinstance(saved, DatasetDict)):
        key = "subset" if source.subset else "split"
        raise DataError(f"{source.path}: this saved dataset has no {key}s; leave `{key}` out")
    if not isinstance(saved, DatasetDict):
        return _read_table(source, saved, "row")

    def read(split: str) -> Rows:
        return _read_table(source, saved[split], f"{split} row")

    return _select(source, source.split or default_split, list(saved), read)


def _read_dataset(source: DataSource, location: hub.HubLocation | None, split: str) -> Rows:
    """Read a split of a dataset that has the Hub's layout, on the Hub or in a local folder.

    `datasets` says which files make up the split. It would guess the types in CSV and JSON files,
    so that 007 became 7. Files of those formats therefore go through `read_file` instead.
    """
    from datasets import load_dataset

    arguments: dict[str, Any] = {"path": str(Path(source.path).expanduser()), "name": source.subset}
    if location:
        arguments |= {"path": location.repository, "revision": location.revision}
        arguments |= {"data_dir": location.path or None}
    with hub.hub_errors(source):
        files = _hub_text_files(location, arguments) if location else _text_files(arguments)
        if not files:
            return _read_table(source, load_dataset(**arguments, split=split), f"{split} row")

    def read(split: str) -> Rows:
        for name in files[split]:
            with hub.hub_errors(source):
                path = hub.download_file(location, name) if location else Path(name)
            yield from read_file(path, f"{arguments['path']}/{name}" if location else name, source)

    return _select(source, split, list(files), read)


def _text_files(arguments: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the files of each split if all are CSV or JSON, and otherwise an empty dict."""
    from datasets import load_dataset_builder

    builder, revision = load_dataset_builder(**arguments), arguments.get("revision")
    # When offline, `datasets` takes its latest cached copy, whichever revision was asked for.
    if revision and builder.hash != revision:
        raise ConnectionError(f"the Hub cannot be reached, and the cached copy is {builder.hash}")
    files = {str(split): list(names) for split, names in (builder.config.data_files or {}).items()}
    is_plain = not any(getattr(builder.config, setting, None) for setting in _CARD_SETTINGS)
    return files if is_plain and all(map(is_text_file, chain(*files.values()))) else {}


def _hub_text_files(
    location: hub.HubLocation, arguments: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Return what `_text_files` does, but as paths inside the Hub repository.

    The result for a commit is cached, so that the dataset can be read again offline.
    """
    from urllib.parse import quote

    from huggingface_hub import cached_assets_path, parse_hf_uri

    part = quote(f"{location.revision}:{arguments['name'] or ''}:{location.path}", safe="")
    cached = cached_assets_path("open_rl", location.repository, "splits") / f"{part}.json"
    if cached.is_file():
        return json.loads(cached.read_bytes())
    files = {
        split: [parse_hf_uri(url).path_in_repo for url in urls]
        for split, urls in _text_files(arguments).items()
    }
    if files and hub.is_commit(location.revision):
        write_atomically(cached, json.dumps(files))
    return files


def _select(
    source: DataSource, wanted: str, splits: list[str], read: Callable[[str], Rows]
) -> Rows:
    """Read one split, or a `datasets` split expression such as `train[:10%]+test`."""
    from datasets import ReadInstruction

    if wanted in splits:
        return read(wanted)
    sizes = {split: sum(1 for _ in read(split)) for split in splits if split in wanted}
    try:
        parts = ReadInstruction.from_spec(wanted).to_absolute(sizes)
    except ValueError:
        raise DataError(
            f"{source.path}: has no split {wanted!r}; set `split` to one of {', '.join(splits)}"
        ) from None
    return chain.from_iterable(islice(read(part.splitname), part.from_, part.to) for part in parts)


def _read_table(source: DataSource, table: Iterable[dict[str, Any]], place: str) -> Rows:
    with hub.hub_errors(source):
        for number, row in enumerate(table, 1):
            yield f"{source.path}, {place} {number}", from_arrow(row, source)
