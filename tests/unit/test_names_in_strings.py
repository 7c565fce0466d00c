"""Every module, class and function that the package names in a string exists.

Workers, commands, built-in tools and vLLM's extensions are imported by such names, often in another
process or only on a GPU. mypy cannot check them.
"""

import ast
import re
from symtable import symtable

import pytest

import open_rl
from open_rl.cli.parser import _COMMANDS
from paths import ROOT

NAME = r"open_rl\.[\w.:]*\w"
# This one is the name of a file in an exported model.
NOT_CODE = {"open_rl.json"}


def exists(name):
    """Return whether `a.b`, `a.b:c` or `a.b.c` is a module, or something that a module defines.

    This reads the module and does not import it, since some modules need vLLM's CUDA build.
    """

    def source_of(module):
        path = ROOT.joinpath(*module.split("."))
        files = (path.with_suffix(".py"), path / "__init__.py")
        return next((file.read_text() for file in files if file.is_file()), None)

    if source_of(name) is not None:
        return True
    module, _, member = name.rpartition(":" if ":" in name else ".")
    symbols = symtable(source_of(module) or "", module, "exec").get_symbols()
    return member in {symbol.get_name() for symbol in symbols if symbol.is_assigned()}


def literals():
    for file in (ROOT / "open_rl").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and re.fullmatch(NAME, str(node.value)):
                yield node.value


def test_every_name_in_the_source_exists():
    names = set(literals()) - NOT_CODE
    assert {"open_rl.run.rank", "open_rl.envs.builtin.calculator:calculator"} < names
    assert [name for name in names if not exists(name)] == []


def test_every_command_has_its_function():
    assert [name for name in _COMMANDS if not exists(f"open_rl.cli.{name}:run")] == []


def test_every_public_name_exists():
    assert [name for name in open_rl.__all__ if not hasattr(open_rl, name)] == []


def test_every_name_that_users_give_their_own_servers_exists():
    page = (ROOT / "docs" / "cluster.md").read_text()
    names = re.findall(rf"--(?:middleware|worker-extension-cls)\s+({NAME})", page)
    assert len(set(names)) == 3 and [name for name in names if not exists(name)] == []


@pytest.mark.parametrize(
    "name",
    [
        "open_rl.run.rnak",
        "open_rl.cli.trian:run",
        "open_rl.cli.train:rnu",
        "open_rl.cluster.guard.RequireSecrets",
    ],
)
def test_a_misspelt_name_is_noticed(name):
    assert not exists(name)
