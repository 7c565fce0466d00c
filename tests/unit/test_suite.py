"""The tests themselves share code only through tests/support."""

import ast

from paths import ROOT


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(a.name for a in node.names)):
                yield from name.split(".")


def test_no_file_imports_a_test_file():
    files = sorted((ROOT / "tests").rglob("*.py"))
    tests = {file.stem for file in files if file.stem.startswith(("test_", "conftest"))}
    assert "test_suite" in tests
    assert [(file.name, name) for file in files for name in tests & {*imported_by(file)}] == []
