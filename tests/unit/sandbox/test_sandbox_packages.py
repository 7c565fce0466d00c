"""The sandbox has the listed packages, and nothing else of the host's environment."""

import json
import os
import sys

import numpy as np
import pytest

import tiny
from open_rl.cli.score import score_file
from open_rl.config import Config, DataSource, RewardConfig
from open_rl.envs.builtin.python_tool import python
from open_rl.envs.settings import EnvSettings
from open_rl.envs.workers.host import SessionHost
from open_rl.errors import ConfigError
from open_rl.rewards.routing import resolve_rewards
from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.code.verifier import Code
from open_rl.rollout.metrics import step_metrics
from open_rl.rollout.missing_imports import missing_modules
from open_rl.rollout.notices import Notices
from open_rl.sandbox import packages, programs
from open_rl.sandbox.bubblewrap import SandboxError
from open_rl.sandbox.packages import find_packages
from open_rl.sandbox.programs import run
from open_rl.types import Episode, Group, Score, Task
from solutions import ADD, ASSERTS, fenced, reward

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

NUMPY = "import numpy as np\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site-packages folder in which `app` needs `space.ours`, and `fast` for an extra."""

    def install(name, files, *requirements, origin="{}"):
        info = f"{name}-1.dist-info"
        about = f"Name: {name}\nVersion: 1\n" + "".join(
            f"Requires-Dist: {r}\n" for r in requirements
        )
        files = files | {f"{info}/METADATA": about, f"{info}/direct_url.json": origin}
        for path, text in {**files, f"{info}/RECORD": ",,\n".join(files)}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)

    folder = tmp_path / "site"
    needs = ["ours", "fast; extra == 'quick'", "absent; os_name == 'nt'"]
    install("app", {"app/__init__.py": "from space.ours import FOUR", "../bin/app": ""}, *needs)
    install("ours", {"space/ours/__init__.py": "FOUR = 4"}, "app")
    install("theirs", {"space/theirs.py": ""})
    install("fast", {"fast.py": ""})
    install("broken", {"broken.py": ""}, "absent")
    install("project", {"project.pth": ""}, origin='{"dir_info": {"editable": true}}')
    (folder / "app" / "notes.txt").write_text("private")
    monkeypatch.syspath_prepend(folder)
    yield folder
    packages._find.cache_clear()


@pytest.mark.parametrize(
    ("solution", "test"),
    [
        ("def f(a): return np.sum(a)", "assert f([1, 2]) == 3"),
        ("def f(n): return np.eye(n) @ np.ones(n)", "assert f(300).tolist() == [1] * 300"),
        ("def f(a): return a.T", "assert np.array_equal(f(np.ones((2, 3))), np.ones((3, 2)))"),
        ("def f(a): a[0] = 5", "a = np.zeros(2, 'int8'); f(a); assert list(a) == [5, 0]"),
        ("def f(): return np.array(['ab']), np.float32(0.1)", "assert f() == (['ab'], 0.1)"),
        ("def f(): return np.ma.array([1.0])", "assert np.allclose(f(), [1])"),
    ],
)
def test_numpy_works_in_solutions_and_tests(solution, test):
    assert reward(NUMPY + solution, [NUMPY * ("np." in test) + test]) == 1


@pytest.mark.parametrize(
    "solution",
    [
        "def f(): return np.array([1, 3])",
        "class Yes:\n    def __array__(self, *_, **__): return np.array([0, 0])\n"
        "    def __array_wrap__(self, *_): return np.array([True])\nf = Yes",
    ],
)
def test_a_wrong_array_fails(solution):
    assert reward(NUMPY + solution, [NUMPY + "assert np.equal(f(), [1, 2]).all()"]) == 0


def test_sympy_works_in_the_reward_and_the_tool():
    solution = "import sympy\ndef add(a, b): return sympy.Integer(a) + b"
    assert reward(solution, [ASSERTS[0]]) == 1
    assert python("from sympy import factorint\nfactorint(12)") == "{2: 2, 3: 1}"


def test_an_import_happens_before_the_program_and_its_limits_start():
    loaded = "import sys; print(sorted({'numpy', 'sympy'} & sys.modules.keys()))\n"
    assert run(loaded).stdout == "[]\n"
    assert run(loaded + "import os, numpy").stdout == "['numpy']\n"
    assert run(NUMPY + "np.pi = 3").ok
    assert run(NUMPY + "print(np.pi > 3)").stdout == "True\n"


def test_numpy_leaves_a_program_its_memory_and_no_more():
    solution = NUMPY + "def f(mb): return np.ones(mb << 20, bool).all()"
    assert [reward(solution, [f"assert f({mb})"], memory_mb=64) for mb in (16, 64)] == [1, 0]


def test_only_a_packages_own_files_and_its_dependencies_are_visible(site):
    default = {path for _, path in find_packages().paths}
    assert {"numpy", "sympy", "mpmath"} <= default
    source = (
        "import app, json, os\nos.chdir('/python/packages')\n"
        f"names = set(os.listdir()) - { ({path.split('/')[0] for path in default}) }\n"
        "print(json.dumps([f'{d}/{f}' for n in names for d, _, fs in os.walk(n) for f in fs]))\n"
        "assert all(os.statvfs(name).f_flag & os.ST_RDONLY for name in os.listdir())"
    )
    result = run(source, packages=find_packages(["app"]))
    assert result.ok, result.stderr
    assert sorted(json.loads(result.stdout)) == [
        "app-1.dist-info/METADATA",
        "app/__init__.py",
        "ours-1.dist-info/METADATA",
        "space/ours/__init__.py",
    ]
    assert "fast" in find_packages(["app[quick]"]).modules - find_packages(["app"]).modules
    for name in ("app", "pytest", "open_rl"):
        assert "ModuleNotFoundError" in run(f"import {name}").stderr


def test_the_configs_packages_reach_the_reward_and_the_tool(site):
    config = Config(model="m", data={}, tools="python", sandbox={"packages": "app"})
    task = Task("row", "", {"dataset": "code", "tests": ASSERTS[1:]})
    [auto] = resolve_rewards([RewardConfig(name="auto")], [task], config.sandbox.packages)
    score = auto.verifier.judge(Reply("import app\nadd = lambda *_: app.FOUR"), task.columns)
    assert (score.reward, score.extra) == (1, {})
    host = SessionHost(EnvSettings(config.env, config.tools, config.sandbox.packages, 60, 4000))
    assert "numpy, sympy, app" in host.describe()[0][0]["function"]["description"]
    assert host._tools[0]("import app; app.FOUR") == "4"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nupmy", "nupmy is not installed"),
        ("broken", "absent is not installed; broken depends on it"),
        ("project", "project is an editable install"),
        ("../secrets", "expected a name"),
    ],
)
def test_a_package_that_cannot_be_given_is_named(site, name, cause):
    with pytest.raises(ConfigError, match=cause):
        Code(packages=[name]).prepare()


@pytest.mark.skipif(os.getuid() != 0, reason="only under root do programs run as another user")
def test_an_unreadable_package_is_named(site):
    (site / "fast.py").chmod(0o600)
    with pytest.raises(SandboxError, match=r"cannot read .*fast\.py"):
        Code(packages=["fast"]).prepare()


def test_idle_sandboxes_of_other_kinds_do_not_pile_up(site, monkeypatch):
    monkeypatch.setattr(programs, "_idle", idle := [])
    monkeypatch.setattr(programs, "_MOST_IDLE", 1)
    for names in ([], ["fast"], ["app"]):
        run("", packages=find_packages(names))
    assert len(idle) == 2
    for sandbox in idle:
        sandbox.close()


@pytest.mark.parametrize(
    ("text", "expected", "missing"),
    [
        ("import os, scipy.sparse as s\nfrom pandas import x\n" + ADD, 0, "pandas scipy"),
        ("try: import numba\nexcept ImportError: pass\n" + ADD, 1, "numba"),
        ("def add(a, b): return __import__('torch')", 0, "torch"),
        (fenced("import scipy\n") + fenced(ADD) + fenced("import matplotlib\n"), 1, "scipy"),
        (f"import {'a' * 99}, b, c, d, e, f, g\n__import__('\\x1b[2J')", 0, f"{'a' * 40} b c d e"),
        ("'''\nimport data\n'''\nimport numpy.linalg\n" + ADD, 1, None),
    ],
)
def test_missing_imports_are_reported(text, expected, missing):
    score = Code().judge(Reply(text), {"tests": ASSERTS})
    assert (score.reward, score.extra.get("missing_imports")) == (expected, missing)


def test_a_run_counts_missing_imports_and_names_each_once():
    episodes = [Episode(np.zeros(1), np.zeros(1), np.zeros(1)) for _ in range(3)]
    episodes[0].score = Code().judge(Reply("import scipy"), {"tests": ASSERTS})
    episodes[1].text.messages = [
        {"role": "tool", "name": "python", "content": python("import a.b")}
    ]
    assert list(map(missing_modules, episodes)) == [["scipy"], ["a"], []]
    assert step_metrics([Group(Task("", "", {}), episodes)], 1)["reward/missing_imports"] == 2
    notices = Notices()
    for names in (["a"], ["a", "b"], ["b"], range(99), ["c"]):
        scores = (Score(0, extra={"missing_imports": str(name)}) for name in names)
        notices.look_over(tiny.episode([1], [2], [0], score=score) for score in scores)
    assert [notice.count(",") + 1 for notice in notices.take()] == [1, 1, 18]


def test_score_names_missing_imports(tmp_path, capsys):
    rows = [
        {"completion": text, "tests": ASSERTS} for text in ("import scipy", "import scipy", ADD)
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    score_file(DataSource(path=str(file)), [RewardConfig(name="code", workers=1)], as_json=False)
    printed = capsys.readouterr().out
    assert printed.count("0 (wrong) cannot import scipy") == 2
    assert "the sandbox lacks: scipy (2)" in printed
