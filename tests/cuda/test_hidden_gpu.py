"""On a machine with a GPU, only the tests that are marked `gpu` may see it."""

import sys
from pathlib import Path

import pytest

import null_gpu

SAMPLE_TESTS = """
import subprocess, sys
import pytest, torch

AT_COLLECTION = torch.cuda.is_available()
ASK_THE_DRIVER = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"

def seen():
    by_a_child = subprocess.call([sys.executable, "-c", ASK_THE_DRIVER]) == 0
    return [AT_COLLECTION, torch.cuda.device_count() > 0, by_a_child]

@pytest.mark.gpu
def test_marked():
    assert all(seen())

def test_unmarked():
    assert not any(seen())
"""


@pytest.mark.parametrize(
    ("selection", "outcome"), [("", "1 passed, 1 skipped"), ("gpu", "1 passed, 1 deselected")]
)
def test_only_marked_tests_see_the_gpu(selection, outcome, tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    env = null_gpu.environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    env["PYTHONPATH"] = str(Path(__file__).parents[1])  # The conftest.py there is the one to test.
    command = [sys.executable, "-P", "-m", "pytest", "-p", "conftest", "-m", selection, tmp_path]
    assert outcome in null_gpu.run(env, *command).stdout
