"""The callback with the real wandb client and wandb-core, against a mock of wandb's server."""

import json
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import live
import tiny
from loopback import wait_until
from mock_wandb import as_wandb
from open_rl.errors import ConfigError
from open_rl.storage.saved_rollouts import save_groups, step_file
from open_rl.training.callbacks import wandb as module
from open_rl.training.callbacks.wandb import WandbCallback
from open_rl.types import Group, Score, Task

pytestmark = pytest.mark.slow


class Server:
    def __init__(self):
        self.status, self.refused, self.awake = 200, None, threading.Event()
        self.awake.set()
        self.asked_for, self.runs, self.steps, self.exit_codes = [], set(), [], []
        self.tables, self.uploads, self.takes_tables = [], [], threading.Event()
        self.takes_tables.set()

    def __call__(self, method, path, body):
        self.awake.wait()
        if method == "PUT":
            self.uploads.append(json.loads(body))
            return 200, b""
        request = json.loads(body)
        operation, data = request.get("operationName"), {}
        if "artifact" in request.get("query", "").lower():
            self.takes_tables.wait()
        if self.status != 200 and self.refused in (None, operation):
            return self.status, b'{"errors": [{"message": "user is not logged in"}]}'
        if operation == "RunResumeStatus":
            self.asked_for.append(request["variables"]["name"])
        elif operation == "UpsertBucket":
            self.runs.add(name := request["variables"]["name"])
            project = {"name": "p", "entity": {"name": "e"}}
            data = {"upsertBucket": {"bucket": {"id": "0", "name": name, "project": project}}}
        elif operation == "CreateRunFiles":
            data = {"createRunFiles": {"runID": "0", "uploadHeaders": [], "files": []}}
        elif operation == "Viewer":
            data = {"viewer": {"id": "0", "entity": "e"}}
        elif "query ArtifactType(" in request.get("query", ""):
            data = {"project": None}
        elif operation == "CreateArtifact":
            artifact = {"id": "a", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
            data = {"createArtifact": {"artifact": artifact}}
        elif operation == "CreateArtifactManifest":
            file = {"uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}
            data = {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
        elif operation == "CreateArtifactFiles":
            file = {"uploadUrl": f"{self.url}/table", "uploadHeaders": [], "artifact": {"id": "a"}}
            data = {"createArtifactFiles": {"files": {"edges": [{"node": file}]}}}
        elif operation == "ClientIDMapping":
            data = {"clientIDMapping": {"serverID": "a"}}
        elif path.endswith("/file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            for row in map(json.loads, history):
                keys = [(key, row["step"]) for key in row if key.startswith("rollouts/")]
                self.tables += keys
                self.steps += [] if keys else [row["step"]]
            self.exit_codes += [request["exitcode"]] if "exitcode" in request else []
        return 200, json.dumps({"data": data}).encode()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with as_wandb(Server(), tmp_path, monkeypatch) as mock:
        yield mock


def attached(config, folder):
    """Return a callback whose trainer takes five steps, whatever the config says."""
    callback = WandbCallback(config, folder)
    callback.trainer = SimpleNamespace(max_steps=5)
    return callback


@pytest.fixture
def callback(server, tmp_path):
    callback = attached(tiny.config(wandb={"mode": "online"}), tmp_path / "my run")
    yield callback
    callback.close()


def wandb_processes(parent=None):
    """The worker, wandb-core, and whatever else they have started."""
    (worker,) = (
        child
        for child in (parent or psutil.Process()).children()
        if child.status() != psutil.STATUS_ZOMBIE and "WandbRun" in "".join(child.cmdline())
    )
    (core,) = (child for child in worker.children() if child.name() == "wandb-core")
    return core, [worker, *worker.children(recursive=True)]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def sync(server, warning):
    """Ends the outage, and does what the warning says."""
    server.awake.set()
    time.sleep(0.1)  # For the answers to requests that were hanging.
    server.asked_for, server.steps = [], []
    command = shlex.split(warning.rpartition(": ")[2])
    subprocess.run([sys.executable, "-m", *command], check=True, timeout=60)


def seconds(work):
    start = time.monotonic()
    work()
    return time.monotonic() - start


def test_a_resumed_run_continues_the_same_wandb_run(server, callback, caplog):
    callback.pre_train()
    _, processes = wandb_processes()
    callback.log_metrics(1, {"loss": 0.5})
    callback.on_error(RuntimeError())
    callback.log_metrics(2, {"loss": 0.4})  # As when the checkpoint is saved after the error.
    callback.close()
    assert live.survivors(processes) == []
    resumed = attached(callback.config, callback.folder)
    resumed.load_state_dict(callback.state_dict())
    resumed.pre_train()
    resumed.log_metrics(3, {"loss": 0.3})
    resumed.close()
    assert server.asked_for == [callback.run_id] * 2 and server.runs == {callback.run_id}
    assert (server.steps, server.exit_codes, warnings(caplog)) == ([1, 2, 3], [1, 0], [])


@pytest.mark.parametrize("fault", ["down", "hanging"])
def test_an_outage_at_the_start_keeps_the_run_offline(fault, server, callback, caplog, monkeypatch):
    monkeypatch.setattr(module, "_SERVER_SECONDS", 0.5)
    server.awake.clear()
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        if fault == "down":
            patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        callback.pre_train()
        callback.log_metrics(1, {"loss": 0.5})
        callback.close()
    (warning,) = warnings(caplog)
    assert "out of reach" in warning and server.steps == []
    if fault == "hanging":
        sync(server, warning)
        assert server.steps == [1] and server.asked_for == [callback.run_id]


@pytest.mark.parametrize("refused", ["RunResumeStatus", "UpsertBucket", "no key"])
def test_a_missing_or_rejected_key_is_an_error(refused, server, callback, caplog, monkeypatch):
    server.status, server.refused = 401, refused
    if refused == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(ConfigError, match=r"wandb: .*(not logged in|No API key)"):
        callback.pre_train()
    callback.close()
    assert warnings(caplog) == []


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_frozen_or_dead_wandb_core_holds_up_neither_a_step_nor_the_end(
    fault, server, callback, caplog, monkeypatch
):
    monkeypatch.setattr(module, "_FINISH_SECONDS", 0.5)
    callback.pre_train()
    core, processes = wandb_processes()
    core.send_signal(fault)
    metrics = {f"metric/{i}": 0.5 for i in range(500)}  # Together they fill any socket's buffer.
    assert seconds(lambda: [callback.log_metrics(step, metrics) for step in range(200)]) < 3
    if fault == signal.SIGKILL:  # The user hears of it during the run.
        wait_until(lambda: callback.log_metrics(200, {}) or warnings(caplog))
    assert seconds(callback.close) < 5
    (warning,) = warnings(caplog)
    assert "wandb sync" in warning and live.survivors(processes) == []


def test_an_outage_from_mid_run_to_the_end_is_not_waited_for_and_loses_nothing(
    server, callback, caplog, monkeypatch
):
    monkeypatch.setattr(module, "_FINISH_SECONDS", 1.5)
    callback.pre_train()
    _, processes = wandb_processes()
    server.awake.clear()
    assert seconds(lambda: [callback.log_metrics(step, {"loss": 0.5}) for step in range(3)]) < 1
    assert seconds(lambda: callback.on_error(RuntimeError())) < 1  # The checkpoint comes next.
    assert seconds(callback.close) < 5 and live.survivors(processes) == []
    sync(server, *warnings(caplog))
    assert server.steps == [0, 1, 2]


def test_a_start_that_hangs_is_given_up(callback, caplog, monkeypatch):
    monkeypatch.setattr(module, "_START_SECONDS", 0.01)
    callback.pre_train()
    callback.log_metrics(1, {"loss": 0.5})
    assert len(warnings(caplog)) == 1


# As the callback starts it. The callback itself would take seconds to import.
TRAINER = """
import sys
from open_rl.system.worker import Worker
worker = Worker("wandb", "open_rl.report.wandb.client:WandbRun")
print(worker.submit("start", {"dir": sys.argv[1]}, 15).result(), flush=True)
sys.stdin.read()
"""


def test_kill_9_leaves_no_wandb_core_even_if_it_is_frozen(server, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", TRAINER, tmp_path], **pipes) as trainer:
        assert server.url.encode() in trainer.stdout.readline()
        core, processes = wandb_processes(trainer)
        core.suspend()
        trainer.send_signal(signal.SIGKILL)
    assert live.survivors(processes) == []


SAMPLED = {"groups/trained": 1.0}


def episode(completion="4", reward=1.0, parts=None, error=None, **fields):
    score = Score(reward, parts or {}, error=error)
    return tiny.episode([1], [2, 3], [0, 0], completion=completion, score=score, **fields)


def group(*episodes, prompt="2+2?"):
    return Group(Task("f:1", prompt, {}, np.array([1]), dataset="sums"), list(episodes))


def logging_to(folder, mode="offline", every=2, **sections):
    config = tiny.config(steps=50, wandb={"mode": mode, "table_every": every}, **sections)
    return attached(config, folder)


def written_tables(folder):
    """What wandb keeps for `wandb sync`, by the set and step of the first row."""
    tables = {}
    for file in folder.glob("wandb/copies/artifacts/staging/*"):
        table = json.loads(file.read_bytes())
        table["rows"] = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
        tables[table["rows"][0]["set"], table["rows"][0]["step"]] = table
    return tables


FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t =1+1"]
MARKUP = '<script>alert("é")</script> **x**'
TURNS = [
    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "It is 4."},
]


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    """Stops after step 4, resumes from step 2, and ends at step 5."""
    home = tmp_path_factory.mktemp("home")
    saved = home / "run" / "rollouts"
    judged = episode(parts={"exact": 1, "style": 0.5}, status="trained", advantage=0.7)
    failed = episode("?", None, {"exact": None}, "boom", status="abstained", truncated=True)
    chat = group(episode(messages=TURNS), prompt=[{"role": "user", "content": "Add."}])
    texts = [MARKUP, "a\ud800", "<" + "x" * 50_000 + ">", *FORMULAS]
    steps = {
        1: {7: group(judged, failed), 8: chat},
        2: {0: group(*(episode(text, float("nan")) for text in texts))},
        3: {0: group(episode())},
        5: {number: group(*[episode()] * 10) for number in range(60)},
    }
    for step, groups in steps.items():
        save_groups(saved, step, groups)
    step_file(saved, 4).write_text("damaged\n")
    for name in ("a", "b"):
        save_groups(saved / "eval" / name, 2, dict.fromkeys(range(99), group(episode())))
    many = [episode("x" * 9000, parts={f"r{i}": 1.0}) for i in range(128)]
    save_groups(saved / "eval" / "a", 5, {0: group(*many)})

    with pytest.MonkeyPatch.context() as patch, as_wandb(Server(), home, patch):
        first, resumed = logging_to(home / "run"), logging_to(home / "run")
        first.pre_train()
        for step in (1, 2, 3, 4):
            first.log_metrics(step, SAMPLED)
        first.log_metrics(2, {"eval/a/reward": 1.0, "eval/b/reward": 1.0})
        first.close()
        resumed.load_state_dict(first.state_dict())
        resumed.pre_train()
        resumed.log_metrics(2, {"checkpoint/load_duration_s": 1.0})
        for step in (3, 4, 5):
            resumed.log_metrics(step, SAMPLED | ({"eval/a/reward": 1.0} if step == 5 else {}))
        resumed.close()
    return home / "run"


def test_each_table_that_is_due_comes_once_and_a_damaged_file_costs_only_its_own(offline_run):
    due = {("train", 1), ("train", 2), ("train", 5), ("a", 2), ("a", 5)}
    assert written_tables(offline_run).keys() == due
    assert len(list(offline_run.rglob("*.table.json"))) == len(due)
    log = (offline_run / "logs" / "wandb.log").read_text()
    assert "Left out the table rollouts/train of step 4" in log and "line 1: damaged" in log


def test_a_row_shows_a_saved_sample(offline_run):
    judged, failed, chat = written_tables(offline_run)["train", 1]["rows"]
    assert judged == {
        "step": 1,
        "set": "train",
        "group": 7,
        "sample": 0,
        "dataset": "sums",
        "prompt": "2+2?",
        "reply": "4",
        "reward": 1,
        "reward/exact": 1,
        "reward/style": 0.5,
        "advantage": 0.7,
        "status": "trained",
        "length": 2,
        "truncated": False,
        "error": None,
    }
    assert failed == judged | {
        "sample": 1,
        "reply": "?",
        "status": "abstained",
        "truncated": True,
        "error": "boom",
        **dict.fromkeys(("reward", "reward/exact", "reward/style", "advantage")),
    }
    assert chat["prompt"] == "[user]\nAdd."
    assert chat["reply"] == '[assistant]\nadd({"a": 2})\n\n[tool]\n4\n\n[assistant]\nIt is 4.'


def test_columns_keep_their_types_when_they_are_empty(offline_run):
    tables = written_tables(offline_run)
    first, empty = tables["train", 1], tables["train", 2]
    assert {(row["reward"], row["reward/style"]) for row in empty["rows"]} == {(None, None)}
    assert first["column_types"] == empty["column_types"] == tables["a", 2]["column_types"]
    assert "unknown" not in json.dumps(empty["column_types"])


def test_text_stays_text(offline_run):
    rows = written_tables(offline_run)["train", 2]["rows"]
    markup, surrogate, long, *formulas = (row["reply"] for row in rows)
    assert (markup, surrogate, formulas) == (MARKUP, r"a\ud800", [f"'{f}" for f in FORMULAS])
    assert long == f"<{'x' * 3999}\n[42,002 characters cut]\n{'x' * 3999}>"


def test_a_table_is_bounded_and_holds_whole_groups(offline_run):
    tables = written_tables(offline_run)
    groups = Counter(row["group"] for row in tables["train", 5]["rows"])
    assert groups == dict.fromkeys(range(0, 60, 10), 10)
    assert Counter(row["set"] for row in tables["a", 2]["rows"]) == {"a": 32, "b": 32}
    large = tables["a", 5]
    assert len(large["rows"]) == 128 and max(len(row["reply"]) for row in large["rows"]) < 4100
    assert sum(name.startswith("reward/") for name in large["columns"]) == 32


def test_sync_uploads_the_tables_at_their_own_steps(offline_run, server, tmp_path):
    first = min(offline_run.glob("wandb/offline-run-*"))
    sync(server, f": wandb sync {shlex.quote(str(first))}")
    assert server.tables == [("rollouts/train", 1), ("rollouts/train", 2), ("rollouts/eval", 2)]
    assert sorted(len(file["data"]) for file in server.uploads if "data" in file) == [3, 8, 64]
    assert server.steps == [1, 2, 3, 4, 2]


@pytest.mark.parametrize("off", [{"every": None}, {"objective": "sft", "reward": []}])
def test_tables_can_be_off_and_sft_has_none(off, server, tmp_path):
    for folder in () if "objective" in off else ("rollouts", "rollouts/eval/a"):  # SFT saves none.
        save_groups(tmp_path / folder, 1, {0: group(episode())})
    callback = logging_to(tmp_path, "online", **off)
    callback.pre_train()
    callback.log_metrics(1, SAMPLED | {"eval/a/loss": 1.0})
    callback.close()
    assert (server.steps, server.tables) == ([1], [])


@pytest.mark.parametrize("tables", ["taken", "refused", "hanging"])
def test_metrics_arrive_whatever_becomes_of_a_table(tables, server, tmp_path, caplog, monkeypatch):
    if tables == "refused":
        server.status, server.refused = 403, "CreateArtifact"
    elif tables == "hanging":
        monkeypatch.setattr(module, "_FINISH_SECONDS", 5.0)
        server.takes_tables.clear()
    run = tmp_path / "run"
    save_groups(run / "rollouts", 1, {0: group(episode())})
    callback = logging_to(run, "online", every=10)
    callback.pre_train()
    for step in (1, 2, 3):
        callback.log_metrics(step, SAMPLED)
    callback.close()
    server.takes_tables.set()
    assert (server.steps, server.exit_codes, warnings(caplog)) == ([1, 2, 3], [0], [])
    if tables == "taken":
        assert server.tables == [("rollouts/train", 1)] and "2+2?" in str(server.uploads)
    copies = [f for f in tmp_path.rglob("*") if f.is_file() and b"2+2?" in f.read_bytes()]
    assert [file for file in copies if not file.is_relative_to(run)] == []  # None in the home.
