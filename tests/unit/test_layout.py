"""The package is laid out as docs/architecture.md says."""

import re
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]
LAYOUT = (ROOT / "docs" / "architecture.md").read_text().split("## Layout")[1].split("\n## ")[0]


def test_every_entry_is_listed_and_imports_only_earlier_ones():
    cells = re.findall(r"(?m)^\| (`.*?) \|", LAYOUT)
    listed = [f"open_rl.{name}" for name in re.findall(r"`(\w+)`", "".join(cells))]
    graph = grimp.build_graph("open_rl", cache_dir=None)
    assert sorted(listed) == sorted(graph.find_children("open_rl"))
    assert graph.find_illegal_dependencies_for_layers(listed[::-1]) == set()
    # The package's own names are resolved as they are used, so an import of one could hide any.
    assert graph.find_modules_that_directly_import("open_rl") == set()


def test_the_files_to_read_exist():
    files = re.findall(r"`([\w/]+\.py)`", LAYOUT)
    assert files and [name for name in files if not (ROOT / "open_rl" / name).is_file()] == []
