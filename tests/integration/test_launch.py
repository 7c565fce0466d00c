import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import ModuleType

import grpc
import pytest
import yaml
from beaker import BeakerExperimentSpec, beaker_pb2, beaker_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

import slurm
import tiny
from open_rl import Config, load_config
from open_rl.cli import main
from open_rl.cluster.launch.job import freeze
from open_rl.storage.run_dir import RunDir
from paths import ROOT

HOSTILE = "a b'c\"d $(touch ran) `touch ran` $HOME %j \\ {{.Env}} é\n#SBATCH --hold"
SECRET = "hf_abcdefghijklmnopqrstuvwxyz"
ON_BEAKER = ["beaker.image=me/open-rl", "beaker.weka.bucket=/weka", "run_dir=/weka/me/run"]


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """Launches my.yaml from a hostile folder, and returns what the command printed."""
    folder = tmp_path / HOSTILE
    folder.mkdir()
    (folder / "my.yaml").write_text("{model: m, data: {train: t.jsonl}, reward: exact}")
    monkeypatch.chdir(folder)

    def run(scheduler, *args, status=0, config="my.yaml"):
        result = main(["launch", scheduler, str(config), *args])
        printed = "".join(capsys.readouterr())
        assert result == status, printed
        return printed

    yield run
    assert not list(tmp_path.rglob("ran"))


@pytest.fixture
def no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")


@pytest.fixture(scope="module")
def cluster():
    with slurm.private_cluster():
        yield


class Job:
    def __init__(self, printed, run_dir="runs/my"):
        self.id = re.search(r"Submitted job (\d+)", printed)[1]
        self.run_dir = RunDir(run_dir)
        self.log = self.run_dir.logs / f"slurm-{self.id}.log"

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(.*?)(?= [\w/:]+=|\s*$)", self.describe(), re.MULTILINE)[1]

    def describe(self):
        return slurm.run("scontrol", "show", "job", self.id)

    def wait_until(self, condition, seconds=40):
        def explain():
            return self.describe() + (self.log.read_text() if self.log.exists() else "")

        return slurm.wait_until(condition, seconds, explain)

    def seen(self, name):
        """What the stand-in recorded as it started."""
        path = self.run_dir.path / name
        return json.loads(self.wait_until(lambda: path.exists() and path.read_text()))

    def settled(self, seconds=40):
        """The job's state once its processes are gone."""
        busy = ("RUNNING", "SIGNALING", "COMPLETING")
        self.wait_until(lambda: self["JobState"] not in busy, seconds)
        return self["JobState"]

    def resume(self, seconds=40):
        """Spares the two minutes for which Slurm holds back a requeued job."""
        assert self.settled() == "PENDING", self.log.read_text()
        time.sleep(1)  # A node refuses a job in the second in which it ended it.
        slurm.run("scontrol", "update", f"JobId={self.id}", "StartTime=now")
        self.wait_until(lambda: self["JobState"] != "PENDING")
        assert (self.settled(seconds), self["Restarts"]) == ("COMPLETED", "1"), self.log.read_text()

    def warn(self):
        """As Slurm does ahead of the time limit, which it checks only twice a minute."""
        script = slurm.run("scontrol", "write", "batch_script", self.id, "-")
        signal = re.search(r"^#SBATCH --signal=B:(\w+)@", script, re.MULTILINE)[1]
        slurm.run("scancel", "--batch", f"--signal={signal}", self.id)

    def cancel(self):
        slurm.run("scancel", self.id)

    def warn_and_cancel(self):
        self.warn()
        self.cancel()

    def requeue(self):
        slurm.run("scontrol", "requeue", self.id)

    def preempt(self):
        slurm.run("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", os.devnull, "--wrap=true")


@pytest.fixture
def stand_in(cluster, launch, monkeypatch):
    """Submits the real script around a quick stand-in for training."""
    monkeypatch.setattr(
        "open_rl.cluster.launch.slurm.TRAIN", shlex.quote(f"{ROOT}/tests/support/stand_in_run.py")
    )

    def submit(act, *args):
        monkeypatch.setenv("STAND_IN", act)
        return Job(launch("slurm", *args))

    yield submit
    slurm.cancel_all()


TWO_NODES = ["resources.nodes=2", "resources.ranks=2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "partition", "act"),
    [
        (Job.warn, "main", "saves"),
        (Job.preempt, "main", "saves"),
        (Job.preempt, "graceful", "dies"),
    ],
)
def test_a_stopped_job_is_requeued(stand_in, event, partition, act):
    job = stand_in(act, *TWO_NODES, f"slurm.partition={partition}")
    job.seen("started-0"), job.seen("started-1")
    event(job)
    job.wait_until(lambda: job["Restarts"] == "1")
    job.resume()
    assert job.seen("resumed-1") == job.seen("started-1")
    assert bool(job.run_dir.saved_checkpoints()) == (act == "saves")
    assert re.findall(r"Start (\d) of job", job.log.read_text()) == ["1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "act", "state"),
    [
        (Job.cancel, "saves", "CANCELLED"),
        (Job.warn_and_cancel, "saves", "CANCELLED"),
        (Job.warn, "saves nothing", "FAILED"),
        (Job.warn, "fails to stop", "FAILED"),
        (lambda job: None, "loses a node", "FAILED"),
    ],
)
def test_a_job_that_must_end_is_not_requeued(stand_in, event, act, state):
    job = stand_in(act, *TWO_NODES)
    job.seen("started-0"), job.seen("started-1")
    event(job)
    assert (job.settled(), job["Restarts"]) == (state, "0")
    assert bool(job.run_dir.saved_checkpoints()) == (act != "saves nothing")
    assert ("Raise slurm.time" in job.log.read_text()) == (act == "saves nothing")


@pytest.mark.slow
def test_a_queued_job_keeps_its_config_and_gets_what_it_asked_for(stand_in):
    text = HOSTILE.replace("\n", " ")
    args = ["slurm.partition=gpu", f"slurm.args={json.dumps(['--hold', f'--comment={text}'])}"]
    first = stand_in(
        "finishes", *args, f"data.system_prompt={HOSTILE}", "resources.gpus_per_node=2"
    )
    Path("my.yaml").write_text("{model: other, data: {train: t.jsonl}}")
    second = stand_in("finishes", *args)
    assert (first["Comment"], second["TresPerNode"]) == (text, "gres:gpu:1")
    slurm.run("scontrol", "release", first.id)
    seen = first.seen("started-0")
    assert (seen["config"]["model"], seen["config"]["data"]["system_prompt"]) == ("m", HOSTILE)
    assert (seen["cwd"], seen["cpus"], seen["gpus"]) == (os.getcwd(), str(slurm.CPUS), "0,1")
    assert (first.settled(), first["Restarts"]) == ("COMPLETED", "0")


def test_a_refusal_quotes_sbatch(cluster, launch):
    printed = launch("slurm", "slurm.partition=absent", status=1)
    assert re.search(r"ClusterError: .*invalid partition specified: absent", printed)


@pytest.mark.slow
def test_training_on_two_nodes_is_requeued_and_finishes(cluster, launch, tiny_model, monkeypatch):
    monkeypatch.setenv("OPEN_RL_HOST", "127.0.0.1")
    steps, run_dir = 12, f"runs/{HOSTILE}"
    config = tiny.write_run(Path.cwd(), tiny_model(), steps=steps, actor={"backend": "embedded"})
    job = Job(launch("slurm", *TWO_NODES, f"run_dir={run_dir}", config=config), run_dir)
    metrics = job.run_dir.metrics
    job.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 1, 240)
    job.requeue()
    job.settled()
    assert 0 < max(job.run_dir.saved_checkpoints(), default=0) < steps, job.log.read_text()
    job.resume(240)
    assert [row["step"] for row in tiny.read_jsonl(metrics)] == list(range(steps + 1))
    assert (job.run_dir.hf / "config.json").exists()


def test_a_dry_run_needs_no_slurm_and_writes_nothing(launch, no_slurm):
    assert "#SBATCH --gres=gpu:1\n" in launch("slurm", "--dry-run")
    assert "--gres=gpu:4\n" in launch("slurm", "resources={ranks: 2, actors: 2}", "--dry-run")
    assert "--gres" not in launch("slurm", "resources.gpus_per_node=0", "--dry-run")
    script = launch("slurm", "resources.gpus_per_node=8", "--dry-run")
    assert "--gres=gpu:8\n#SBATCH --cpus-per-task=64\n#SBATCH --mem=393216M\n" in script
    assert os.listdir() == ["my.yaml"]
    assert "ClusterError: cannot run Slurm's sbatch" in launch("slurm", status=1)


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("2", 30), ("4:40", 70), ("0:08:00", 120), ("0-0:04", 60), ("0-1", 300), ("0", 300)],
)
def test_the_warning_fits_the_time_limit(launch, no_slurm, limit, seconds):
    assert f"USR1@{seconds}\n" in launch("slurm", f"slurm.time={limit}", "--dry-run")


@pytest.mark.parametrize(
    ("scheduler", "override", "message"),
    [
        ("slurm", "resources={gpus_per_node: 2, ranks: 3}", "do not hold"),
        ("beaker", "resources.ranks=9", "do not hold"),
        ("slurm", "slurm={time: 12:00:00}", "in quotes"),
        ("slurm", "slurm.partition=a\n#SBATCH --hold", "slurm.partition"),
        ("slurm", "slurm.args=--comment=a\nreboot", "on one line"),
        ("slurm", f"slurm.args=--export=ALL,A={SECRET}", "keep secrets"),
        ("slurm", "slurm.args=--export=A=b,WANDB_API_KEY=abcdefghij", "keep secrets"),
        ("slurm", f"slurm.args=--export A={SECRET}", "--flag=value"),
        ("beaker", "beaker.env.GITHUB_TOKEN=abcdefghij", "use beaker.secrets"),
        ("beaker", f"beaker.env.A={SECRET}", "use beaker.secrets"),
        ("beaker", f"beaker.secrets.HF_TOKEN={SECRET}", "in place of a secret's name"),
        ("beaker", "beaker.env.OPEN_RL_CONFIG=a", "set twice"),
        ("beaker", "beaker.image=null", "beaker.image"),
        ("slurm", "slurm.args=--nodes=3", "set resources.nodes"),
        ("beaker", "checkpoint.copy_to=exports", "copy_to: exports is on no Weka mount"),
        ("beaker", "beaker.weka.other=/weka", "one mount path"),
        ("beaker", "run_dir=runs/my", "on no Weka mount"),
        ("beaker", "run_dir=/weka2/run", "on no Weka mount"),
        ("beaker", "run_dir=/weka/../run", "on no Weka mount"),
    ],
)
def test_a_bad_config_is_refused_without_showing_secrets(
    launch, no_slurm, scheduler, override, message
):
    printed = launch(scheduler, *ON_BEAKER, override, "--dry-run", status=1)
    assert "ConfigError" in printed and message in printed and "abcdefghij" not in printed


@pytest.mark.parametrize("scheduler", ["slurm", "beaker"])
def test_a_job_calls_the_command_and_names_no_module(launch, no_slurm, scheduler):
    printed = launch(scheduler, *ON_BEAKER, "--dry-run")
    modules = "|".join(module.name for module in pkgutil.iter_modules([ROOT / "open_rl"]))
    assert "-m open_rl train" in printed
    assert not re.findall(rf"open_rl[./](?:{modules})\b|(?:from|import) open_rl", printed)


@pytest.mark.parametrize(
    ("folders", "step"), [([], 0), (["step9", "step10", "step2", "step11-tmp", "stepx"], 10)]
)
def test_a_job_script_finds_the_newest_checkpoint(launch, no_slurm, folders, step):
    run_dir = RunDir(f"runs/{HOSTILE}")
    script = launch("slurm", f"run_dir={run_dir.path}", "--dry-run")
    for name in folders:
        (run_dir.checkpoints / name).mkdir(parents=True)
        (run_dir.checkpoints / name / ".metadata.json").touch()
    parts = re.search(r"(?ms)^(checkpoints=.*?)^logs=.*^(saved_step\(\) {.*?^})", script).groups()
    printed = subprocess.check_output(["/bin/bash", "-c", "".join(parts) + "; saved_step"])
    assert int(printed) == step == run_dir.newest_step()


def test_a_folder_of_another_run_is_refused(launch, no_slurm):
    run_dir = RunDir("runs/my")
    with run_dir.claim(load_config("my.yaml"), "digest"):
        (run_dir.checkpoints / "step1").mkdir(parents=True)
        (run_dir.checkpoints / "step1" / ".metadata.json").touch()
    launch("slurm", "slurm.time=30", "--dry-run")
    assert "seed was 0 and is now 1" in launch("slurm", "seed=1", status=1)


@pytest.mark.slow
@given(st.text(min_size=1) | st.text("${}\\'\"\n 1e-:", min_size=1))
def test_a_frozen_config_is_the_same_config(text):
    objective = {"name": "grpo", "clip_high": 0.28}  # Not the preset's value, but the default.
    config = tiny.config(text, objective=objective, wandb={}, chat={"options": {"a": [text]}})
    frozen = freeze(config)
    assert Config.model_validate(yaml.safe_load(frozen)) == config
    assert "$" not in frozen and "{{" not in frozen


def test_launch_imports_no_torch(no_slurm):
    script = "import sys; from open_rl.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    for scheduler in ("slurm", "beaker"):
        args = ["launch", scheduler, ROOT / "configs" / "gsm8k.yaml", *ON_BEAKER, "--dry-run"]
        tiny.open_rl(*args, launcher=[sys.executable, "-c", script])


@pytest.mark.parametrize("example", ["gsm8k.yaml", "gsm8k-2-nodes.yaml"])
def test_an_example_spec_is_what_its_command_prints_and_round_trips(launch, monkeypatch, example):
    monkeypatch.chdir(ROOT)
    path = Path("beaker", example)
    comment, spec = re.fullmatch(r"((?:#[^\n]*\n)+)(.*)", path.read_text(), re.DOTALL).groups()
    scheduler, config, *args = comment.replace("#", "").replace("\\", "").split("launch")[1].split()
    assert launch(scheduler, *args, config=config) == spec
    assert BeakerExperimentSpec.from_file(path).to_json() == yaml.safe_load(spec)


def test_the_container_trains_with_the_launched_config(launch, tmp_path):
    overrides = [*ON_BEAKER, f"run_dir=/weka/{HOSTILE}", "resources.gpus_per_node=1"]
    printed = launch("beaker", *overrides, "--dry-run")
    assert "$" not in printed and "{{" not in printed
    (task,) = BeakerExperimentSpec.from_json(yaml.safe_load(printed)).tasks
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "python").chmod(0o755)
    env = {variable.name: variable.value for variable in task.env_vars}
    command = [part.replace("/tmp/", f"{tmp_path}/") for part in task.command]
    ran = subprocess.check_output(command, env=env | {"PATH": f"{tmp_path}:{os.defpath}"})
    *train, config = ran.decode().split()
    assert train == ["-m", "open_rl", "train"]
    assert load_config(config) == load_config("my.yaml", overrides)


@pytest.fixture
def mock_beaker(tmp_path, monkeypatch):
    """Beaker's two protocols on loopback. Gives the list of experiments that were created."""
    created = []

    class Rest(BaseHTTPRequestHandler):
        def do_POST(self):
            spec = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            created.append((self.path, spec))
            self.send_response(200 if "budget" in spec else 400)
            self.end_headers()
            self.wfile.write(b'{"id": "01EX", "message": "a budget is required"}')

    class Rpc(beaker_pb2_grpc.BeakerServicer):
        def ResolveWorkspaceName(self, request, context):
            return beaker_pb2.ResolveWorkspaceNameResponse(workspace_id=request.workspace_name)

        def GetWorkload(self, request, context):
            workload = {"experiment": {"id": request.workload_id}}
            return beaker_pb2.GetWorkloadResponse(workload=workload)

    rest, rpc = HTTPServer(("127.0.0.1", 0), Rest), grpc.server(ThreadPoolExecutor(1))
    beaker_pb2_grpc.add_BeakerServicer_to_server(Rpc(), rpc)
    account = {
        "user_token": SECRET,
        "agent_address": f"http://127.0.0.1:{rest.server_port}",
        "rpc_address": f"127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}",
    }
    (tmp_path / "account.yml").write_text(yaml.safe_dump(account))
    monkeypatch.setenv("BEAKER_CONFIG", str(tmp_path / "account.yml"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("BEAKER_ADDR", "BEAKER_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(grpc, "secure_channel", lambda at, *_, **__: grpc.insecure_channel(at))
    threading.Thread(target=rest.serve_forever, args=[0.05]).start()
    rpc.start()
    yield created
    rpc.stop(0).wait()
    rest.shutdown()
    rest.server_close()


def test_beaker_gets_the_printed_spec(launch, mock_beaker, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    args = [*ON_BEAKER, "beaker.workspace=org/space", "beaker.secrets.HF_TOKEN=my-token"]
    assert "a budget is required" in launch("beaker", *args, status=1)
    args += ["beaker.budget=org/money", "beaker.priority=high", "beaker.min_runtime=1h"]
    assert "/ex/01EX" in launch("beaker", *args)
    printed = launch("beaker", *args, "--dry-run")
    assert mock_beaker[1:] == [("/api/v3/workspaces/space/experiments", yaml.safe_load(printed))]
    (task,) = yaml.safe_load(printed)["tasks"]
    assert task["context"] == {"priority": "high", "minRuntime": 3600 * 10**9, "autoResume": True}
    assert {"name": "HF_TOKEN", "secret": "my-token"} in task["envVars"] and SECRET not in printed


def test_a_missing_extra_is_named(launch, monkeypatch):
    # Without beaker-py, the import finds the checkout's folder of that name.
    monkeypatch.setitem(sys.modules, "beaker", ModuleType("beaker"))
    assert 'pip install "beaker-py' in launch("beaker", *ON_BEAKER, "--dry-run", status=1)


@pytest.mark.slow
def test_overrides_may_follow_the_flag(no_slurm):
    config = ROOT / "configs" / "gsm8k.yaml"
    printed = tiny.open_rl("launch", "slurm", config, "seed=7", "--dry-run", "steps=3").stdout
    assert "steps: 3\n" in printed and "seed: 7\n" in printed
    assert "--dryrun" in tiny.open_rl("launch", "slurm", config, "--dryrun", status=2).stderr
