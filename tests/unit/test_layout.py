"""The package is laid out as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import grimp

import open_rl
from paths import ROOT

PACKAGE = Path(open_rl.__file__).parent
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def section(title):
    return PAGE.split(f"## {title}")[1].split("\n## ")[0]


def test_every_entry_is_listed_and_imports_only_earlier_ones():
    cells = re.findall(r"(?m)^\| (`.*?) \|", section("Layout"))
    listed = [f"open_rl.{name}" for name in re.findall(r"`(\w+)`", "".join(cells))]
    graph = grimp.build_graph("open_rl", cache_dir=None)
    assert sorted(listed) == sorted(graph.find_children("open_rl"))
    assert graph.find_illegal_dependencies_for_layers(listed[::-1]) == set()
    # The package's own names are resolved as they are used, so an import of one could hide any.
    assert graph.find_modules_that_directly_import("open_rl") == set()


def test_the_core_holds_the_whole_objective_and_packer_within_its_limit():
    core = {PACKAGE / name for name in re.findall(r"`([\w/]+\.py)`", section("One sample"))}
    assert core >= {*PACKAGE.glob("objective/[!_]*.py"), *PACKAGE.glob("packing/[!_]*.py")}
    assert sum(file.read_text().count("\n") for file in core) <= 3500


def test_a_package_has_a_docstring_and_only_re_exports():
    for file in PACKAGE.glob("*/**/__init__.py"):
        tree = ast.parse(file.read_text())
        rest = [ast.unparse(node) for node in tree.body[1:]]
        assert ast.get_docstring(tree), file
        assert all(line.startswith(("from ", "__all__")) for line in rest), file
