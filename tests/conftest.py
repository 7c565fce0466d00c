import os
from pathlib import Path

# Before any library reads them: nothing here reports usage or talks to wandb's servers.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    VLLM_LOGGING_LEVEL="INFO",  # Tests read its log, and importing TRL would quieten it.
    OMP_WAIT_POLICY="PASSIVE",
    PYTHONPATH=os.pathsep.join(
        filter(None, [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")])
    ),
)
if "PYTEST_XDIST_WORKER" in os.environ and os.cpu_count() < 4:
    os.environ["OMP_NUM_THREADS"] = "1"  # The other worker has the other core.

import gzip
import json
import shutil
import subprocess
import sys
from functools import cache

import pytest
from filelock import FileLock
from hypothesis import settings

# Only `make test-cuda` runs these, in an environment with the CUDA builds.
collect_ignore = ["cuda"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def selects_gpu_tests(config):
    """Return whether `-m` selects only tests that are marked `gpu`."""
    words = config.getoption("markexpr").split()
    return words[:1] == ["gpu"] and "or" not in words


def pytest_configure(config):
    """Hide the GPUs from these tests and all that they start, unless they are the GPU's own.

    CUDA reads the variable only once in a process, so the choice cannot be made test by test. For
    the same reason, this file does not import torch until the choice has been made.
    """
    if not selects_gpu_tests(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that parallel workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and `-m gpu` to see it")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a small random model of the named kind."""
    import tiny

    @cache
    def build(kind="llama"):
        return tiny.save_model(kind, tmp_path_factory.mktemp(kind))

    return build


@pytest.fixture(scope="session")
def chatml_model(tmp_path_factory):
    """The folder of a model without weights, whose template can carry tools."""
    import scripted
    import tiny
    from paths import ROOT

    tokenizer = tiny.bytewise_tokenizer((ROOT / "configs/tool_use/chat_template.jinja").read_text())
    tokenizer.eos_token = "<|im_end|>"
    return scripted.describe_model(tmp_path_factory.mktemp("chatml"), tokenizer)


@pytest.fixture(scope="session")
def humaneval():
    from paths import SHARED

    file = SHARED / "data" / "humaneval" / "HumanEval.jsonl.gz"
    if not file.exists():
        pytest.skip("HumanEval is not at ../shared/data/humaneval")
    with gzip.open(file) as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="session")
def gsm8k():
    from paths import SHARED

    folder = SHARED / "data" / "gsm8k"
    if not folder.is_dir():
        pytest.skip("GSM8K is not at ../shared/data/gsm8k")
    return folder


@pytest.fixture(scope="session")
def real_tokenizers(request):
    """A folder with three real tokenizers, and real chat templates under templates/."""
    from paths import SHARED

    builder = SHARED / "chat-masks" / "build_tokenizers.py"
    if not builder.is_file():
        pytest.skip("the reference masks are not at ../shared/chat-masks")
    folder = request.config.cache.mkdir("tokenizers")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # It runs pip.
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "built").exists():
            subprocess.run(
                [sys.executable, builder, folder], check=True, env=os.environ | {"PATH": path}
            )
            (folder / "built").touch()
    return folder


@pytest.fixture(scope="module")
def page():
    """A tab of headless Chromium."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1500, "height": 1000})
        browser.close()


@pytest.fixture
def show(page):
    """Opens a report, after which an error, a refusal by its policy or a request fails the test."""
    from playwright.sync_api import expect

    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: faults.append(message.text),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }

    def show(run, view=""):
        page.goto("about:blank")
        page.goto(f"{(run.path / 'report.html').as_uri()}#{view}")
        page.wait_for_selector("#curves")
        expect(page.locator("[aria-busy=true]")).to_have_count(0)

    for event, listener in listeners.items():
        page.on(event, listener)
    yield show
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not faults
