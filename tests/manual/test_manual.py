"""Runs every fenced block of README.md, docs/*.md and benchmarks/README.md, and follows every link.

Each page is followed from the top, in a folder of its own. A model, data file, config or
`runs/NAME` that it names but has not made gets a tiny stand-in. A block is saved as a file if its
first line is `# NAME.py`, or the text before it ends in "`NAME.yaml`:". By its language:

- yaml: a config, or part of one. It is planned, and trained for a step if marked `yaml train`.
- python: run by itself. Each function or class in it must be used by some block of the page.
- sh, bash: each command is run, unless NOT_RUN lists it.
- json, jsonl: parsed.
- text, or none: not code.
"""

import ast
import asyncio
import json
import re
import shlex
import subprocess
import threading
from contextlib import chdir, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from aiohttp.test_utils import TestServer

import manual
import manual_reader
from manual import PAGES
from manual_reader import Reader, forked
from paths import ROOT

each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT)).removeprefix("docs/")
)

# A page, some text of one of its blocks, and the test that reads that block from the page.
RUN_ELSEWHERE = [
    ("agents.md", "class Guess", "test_envs.py::test_the_env_in_the_manual_sums_its_rewards"),
    (
        "cluster.md",
        "vllm serve",
        "test_vllm.py::test_the_server_in_the_manual_takes_every_parameter_and_a_run",
    ),
    ("first-run.md", "pip install", "test_install.py::test_an_install_trains_a_model"),
    ("first-run.md", "init demo", "test_install.py::test_an_install_trains_a_model"),
]


def has_targets(words):
    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def is_made_by_make(words):
    assert f"\ninstall: {Path(words[1]).parents[1]}/installed\n" in (ROOT / "Makefile").read_text()


def is_installable(words):
    assert all(map(manual.installable, words[2:]))


def has_group(words):
    assert words[-1] in manual.PYPROJECT["dependency-groups"]


def has_dockerfile(words):
    assert (ROOT / words[words.index("-f") + 1]).is_file()


def parses(words):
    forked(manual_reader.parse_only, *words[2:])


def is_wandb_command(words):
    from wandb.cli.cli import cli

    cli.commands[words[1]].make_context(words[1], words[2:])


# How a command begins, why it is not run, and what is checked in its place.
NOT_RUN = [
    ("make ", "It installs, or runs these tests. Other tests train its configs", has_targets),
    ("source .venv/", "The tests have an environment of their own", is_made_by_make),
    ("pip install ", "It would change that environment", is_installable),
    ("uv pip install --group ", "So would this", has_group),
    ("docker build ", "It needs a Docker engine and a live Beaker", has_dockerfile),
    ("wandb login", "It needs an account on wandb's servers", is_wandb_command),
    ("python -m benchmarks.", "It takes minutes, or a GPU", parses),
]


@pytest.fixture(scope="module")
def server():
    loop, web = asyncio.new_event_loop(), TestServer(manual_reader.servers(), host="127.0.0.1")
    loop.run_until_complete(web.start_server())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{web.port}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(web.close())
    loop.close()


@pytest.fixture(scope="module")
def new_reader(tmp_path_factory, server):
    model = manual_reader.save_model(tmp_path_factory.mktemp("model"))
    folders = []

    @contextmanager
    def new():
        folders.append(tmp_path_factory.mktemp("page"))
        with chdir(folders[-1]):
            yield Reader(model, server, finished_run)

    def finished_run():
        """The README's, if that page has been followed, since a run takes seconds."""
        if not any(folders[0].glob("runs/my/hf")):
            with new() as reader:
                reader.command("open-rl train my.yaml")
            folders.insert(0, folders.pop())
        return folders[0] / "runs" / "my"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield new


def is_run_elsewhere(block):
    return any(page == block.page and text in block.text for page, text, _ in RUN_ELSEWHERE)


def follow(page, reader):
    blocks = manual.blocks(page)
    for block in blocks:
        if block.file and block.language == "python":  # A config may come before its functions.
            reader.save(block.file, block.language, block.text)
    for block in blocks:
        try:
            run_block(block, reader, blocks)
        except BaseException as error:
            error.add_note(f"In the block at {page.name}, line {block.line}")
            raise


def run_block(block, reader, blocks):
    file = block.file or f"block{block.line}.{block.language.replace('python', 'py')}"
    reader.save(file, block.language, block.text)
    commands = [command for other in blocks if other.language == "sh" for command in other.commands]
    assert block.flags == [] or (block.language, block.flags) == ("yaml", ["train"])
    if is_run_elsewhere(block):
        return
    if block.language == "yaml":
        if block.flags or not any(
            command.startswith(f"open-rl train {file}") for command in commands
        ):
            reader.config(file, train=bool(block.flags))
    elif block.language == "python":
        everything = "".join(other.text for other in blocks)
        for node in ast.parse(block.text).body:
            if name := getattr(node, "name", None):
                assert len(re.findall(rf"\b{name}\b", everything)) > 1, f"nothing uses {name}"
        if not any(command.startswith(f"python {file}") for command in commands):
            reader.script(file)
    elif block.language == "sh":
        for command in block.commands:
            checks = [check for start, _, check in NOT_RUN if command.startswith(start)]
            checks[0](shlex.split(command)) if checks else reader.command(command)
    elif block.language in ("json", "jsonl"):
        for text in block.text.splitlines() if block.language == "jsonl" else [block.text]:
            json.loads(text)
    else:
        assert block.language in ("", "text"), f"nothing runs {block.language}"
        code = re.search(r"(?m)^(open-rl |make |pip |import |def |model: \S+$).*", block.text)
        assert not code, f"{code[0]!r} is code, so give its block a language"


@pytest.mark.slow
@each_page
def test_every_example_runs(page, new_reader):
    with new_reader() as reader:
        follow(page, reader)


TOOL = "```python\n# t.py\ndef find(word: str):\n    return index[word]\n```\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```yaml\noptim: {rl: 1}\n```", "unknown key"),
        ("```yaml\nreward: gone.py:f\n```", "no such file"),
        ("```python\nimport open_rl\nopen_rl.gone\n```", "no attribute"),
        (TOOL, "nothing uses find"),
        (TOOL + "```yaml\ntools: t.py:find\n```", "NameError"),
        ("```sh\nopen-rl check my.yaml stpes=1\n```", "did you mean"),
        ("```sh\nopen-rl check configs/gone.yaml\n```", "No such file"),
        ("```sh\nmake gone\n```", "non-zero"),
        ("```sh\nls | gone\n```", "nothing runs"),
        ("```toml\na = 1\n```", "nothing runs"),
        ("- A list\n\n  ```\n  open-rl check my.yaml\n  ```", "is code"),
    ],
    ids=lambda text: "" if "```" in text else text,
)
def test_a_wrong_example_fails(text, complaint, new_reader, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with new_reader() as reader, pytest.raises(Exception, match=complaint):
        follow(page, reader)


@pytest.mark.parametrize(("page", "text", "test"), RUN_ELSEWHERE)
def test_a_block_that_is_left_to_another_test_is_read_by_it(page, text, test):
    (path,) = (path for path in PAGES if path.name == page)
    assert sum(text in block.text for block in manual.blocks(path)) == 1
    file, name = test.split("::")
    (source,) = (path.read_text() for path in (ROOT / "tests").rglob(file))
    assert f'"{page}"' in source and f"def {name}(" in source


@each_page
def test_every_link_leads_somewhere(page):
    broken = []
    for link in manual.links(page):
        scheme, _, path, _, anchor = urlsplit(unquote(link))
        target = page.parent / path if path else page
        if not (scheme or (target.exists() and (not anchor or anchor in manual.anchors(target)))):
            broken.append(link)
    assert broken == []
