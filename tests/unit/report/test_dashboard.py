"""`open-rl dashboard` with the real wandb-workspaces, against a mock of wandb's server."""

import json
import re
import threading

import psutil
import pytest

import live
from mock_wandb import KEY, as_wandb, patterns_of, sections_of, workspace_patterns
from open_rl.cli import dashboard, main
from open_rl.report.questions import QUESTIONS


class Server:
    def __init__(self):
        self.awake, self.refusal = threading.Event(), None
        self.awake.set()
        personal = {"name": "nw-nwuserme-w", "displayName": "open-rl"}
        self.projects = {("me", "open-rl"): [personal], ("team", "sums"): [], ("me", "sums"): []}
        self.saved, self.clients = [], []
        self._others = set(psutil.Process().children(recursive=True))

    def __call__(self, method, path, body):
        self.clients += set(psutil.Process().children(recursive=True)) - self._others
        self.awake.wait()
        request = json.loads(body)
        operation, given = re.search(r"\w+ (\w+)", request["query"])[1], request.get("variables")
        data = {"viewer": {"id": "0", "entity": "me"}}
        if self.refusal and self.refusal[0] == operation:
            return self.refusal[1], json.dumps({"errors": [{"message": self.refusal[2]}]}).encode()
        if operation == "SavedViews":
            views = self.projects.get((given["entity"], given["project"]))
            edges = [{"node": view} for view in views or ()]
            data = {"project": None if views is None else {"allViews": {"edges": edges}}}
        elif operation == "UpsertView2":
            self.saved.append(given)
            self.projects[given["entityName"], given["projectName"]].append(given)
            data = {"upsertView": {"view": {"id": "1", "name": given["name"]}}}
        return 200, json.dumps({"data": data}).encode()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with as_wandb(Server(), tmp_path, monkeypatch) as mock:
        yield mock


@pytest.fixture
def command(capfd):
    def run(*args, status=0):
        assert main(["dashboard", *map(str, args)]) == status
        output = "".join(capfd.readouterr())
        assert KEY not in output
        return output

    return run


@pytest.mark.slow
def test_the_workspace_is_laid_out_by_question_and_saved_once(server, command):
    url = command()
    (view,) = server.saved
    assert url == f"{server.url}/me/open-rl?nw={view['name'][3:-2]}\n"
    spec = json.loads(view["spec"])
    *asked, rollouts, hidden = sections_of(spec)
    assert (hidden["name"], hidden["panels"]) == ("Hidden Panels", [])  # wandb adds this one.
    assert [section["name"] for section in asked] == list(QUESTIONS)
    assert spec["section"]["workspaceSettings"]["linePlot"]["xAxis"] == "step"
    sent = []
    for section, charts in zip(asked, QUESTIONS.values(), strict=True):
        page = section["flowConfig"]
        assert page["columnsPerPage"] * page["rowsPerPage"] >= len(charts)
        for panel, (title, metrics) in zip(section["panels"], charts.items(), strict=True):
            plot = panel["config"]
            assert (plot["chartTitle"], plot["xAxis"]) == (title, "step")
            for pattern, name in zip(patterns_of(plot), metrics, strict=True):
                assert re.fullmatch(pattern, name.replace("*", "gsm8k"))
            sent += patterns_of(plot)
    assert sent == workspace_patterns()
    tables = [panel["config"]["panel2Config"]["exp"]["fromOp"] for panel in rollouts["panels"]]
    assert [op["inputs"]["key"]["val"] for op in tables] == ["rollouts/train", "rollouts/eval"]

    again = command()
    assert "left as it is" in again and again.endswith(url) and server.saved == [view]


@pytest.mark.parametrize(
    ("metric", "charts"),
    [
        ("reward/mean", 1),
        ("eval/test/reward", 1),
        ("dataset/allenai/math/reward", 1),
        ("eval/test/dataset/math/reward", 0),
        ("eval/test/reward/exact", 0),
    ],
)
def test_a_star_stands_for_one_name(metric, charts):
    assert sum(bool(re.fullmatch(pattern, metric)) for pattern in workspace_patterns()) == charts


@pytest.mark.slow
def test_flags_win_over_the_config(server, command, tmp_path):
    settings = {"model": "m", "data": {"train": "t.jsonl"}, "reward": "exact"}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(settings | {"wandb": {"entity": "team", "project": "sums"}}))
    assert "'open-rl' in team/sums" in command(config, "--dry-run")
    assert "in team/other" in command(config, "--dry-run", "--project", "other")
    assert server.clients == []
    command(config, "--entity", "me", "--name", "Mine")
    (view,) = server.saved
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("me", "sums", "Mine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no key", "No API key configured. Use `wandb login`"),
        ("entity", "no project nobody/open-rl"),
        (("Viewer", 401, f"bad key {KEY}"), "Failed to verify credentials"),
        (("UpsertView2", 403, f"{KEY} may not write"), "*** may not write"),
    ],
)
def test_a_refusal_is_a_clear_error(fault, message, server, command, monkeypatch):
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    elif fault != "entity":
        server.refusal = fault
    output = command("--entity", "nobody" if fault == "entity" else "me", status=1)
    assert message in output and output.count("\n") == 1 and server.saved == []


def test_a_name_that_the_library_refuses_is_a_clear_error(command):
    assert "--name 'a+b'" in command("--dry-run", "--name", "a+b", status=1)


@pytest.mark.slow
def test_a_server_that_hangs_is_given_up(server, command, monkeypatch):
    monkeypatch.setattr(dashboard, "_SECONDS", 3.0)
    server.awake.clear()
    assert "out of reach" in command(status=1)
    assert live.survivors(server.clients) == []
