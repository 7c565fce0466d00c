"""Exports in the background, and their copies in a folder and in a mock of S3."""

import fcntl
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from olmo_core.distributed.checkpoint import save_state_dict
from transformers import AutoModelForCausalLM

import live
import reference
from loopback import wait_until
from mock_s3 import serve_s3
from open_rl import ModelSource
from open_rl.config import CheckpointConfig
from open_rl.config.file import validate
from open_rl.errors import ConfigError, RunDirError, StorageError
from open_rl.model import export
from open_rl.model.policy import Policy
from open_rl.model.weights import load_hf_weights
from open_rl.storage import copies, exports
from open_rl.storage.exports import Exporter
from open_rl.storage.run_dir import RunDir

FILES = {"config.json": b"{}", "a.safetensors": b"a", "b.safetensors": b"b", "more/c.jinja": b"c"}


def write(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def shown(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def commit(run, step):
    write(run.checkpoints / f"step{step}", {".metadata.json": b"{}"})


def run_at(folder, step):
    """A run folder with a final model, and a checkpoint that has no weights."""
    run = RunDir(folder)
    run.logs.mkdir(parents=True)
    commit(run, step)
    write(run.hf)
    return run


def exporter(run, copy_to=None, **settings):
    return Exporter(CheckpointConfig(copy_to=copy_to and str(copy_to), **settings), run)


def workers():
    running = (c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running if "importlib:import_module" in child.cmdline()]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("open_rl")]


@contextmanager
def hanging(file):
    """Whoever opens the file waits, as on a network file system that is down."""
    if not hasattr(fcntl, "F_SETLEASE"):
        pytest.skip("needs Linux's file leases")
    with file.open() as held:
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)  # The default signal would end the test.
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


@pytest.fixture
def run(tmp_path):
    yield run_at(tmp_path / "run", 3)
    assert workers() == []


@pytest.fixture
def weights(run, tiny_model):
    """Those of a real checkpoint at step 2, which differ from the starting model's."""
    policy = Policy(source := ModelSource.open(str(tiny_model())))
    load_hf_weights(policy, torch.device("cpu"))
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.mul_(2)
    export.save_description(source, run.description)
    save_state_dict(run.checkpoints / "step2" / "model_and_optim", {"model": policy.state_dict()})
    return reference.weights_of(policy, torch.bfloat16)


@pytest.mark.slow
def test_transformers_loads_a_copy_with_the_weights_of_its_checkpoint(
    run, weights, tmp_path, caplog
):
    """The first attempt to export is killed, and the second is made while a copy hangs."""
    place = tmp_path / "copies"
    with exporter(run, place, export_every=2, export_dtype="bfloat16") as first:
        commit(run, 2)
        first.catch_up()
        assert first.needs(2) and not first.needs(3)
        wait_until(workers)[0].kill()
        wait_until(lambda: warnings(caplog))
        assert first.needs(2)
        with hanging(write(run.exports / "step1") / "a.safetensors"):
            first.catch_up()
            wait_until(lambda: not first.needs(2))
            assert shown(place) == []
        wait_until(lambda: shown(place) == ["step1", "step2"])
        first.finish(3)
    assert shown(place) == ["step1", "step2", "step3"] and shown(run.exports) == ["step1", "step2"]
    assert read(place / "step2") == read(run.exports / "step2") and read(place / "step3") == FILES
    assert {file.stat().st_nlink for file in place.rglob("*.safetensors")} == {1}
    loaded = AutoModelForCausalLM.from_pretrained(place / "step2").state_dict()
    torch.testing.assert_close({name: loaded[name] for name in weights}, weights, atol=0, rtol=0)
    assert len(warnings(caplog)) == 1 and "the export of step 2 failed" in warnings(caplog)[0]


def test_a_full_disk_is_a_storage_error_and_keeps_the_earlier_export(run, weights, monkeypatch):
    def fill_the_disk(weights, folder):
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b"0")

    monkeypatch.setattr(export, "save_torch_state_dict", fill_the_disk)
    with pytest.raises(StorageError, match="hf: No space left on device"):
        export.export_checkpoint(run.checkpoints / "step2", run.description, run.hf, "float32")
    assert read(run.hf) == FILES and list(run.path.glob(".*")) == []


def test_an_export_in_the_first_format_counts(run):
    write(run.hf, {"open_rl.json": b'{"checkpoint": "step3", "dtype": "float32"}\n'})
    assert export.is_exported(run.checkpoints / "step3", run.hf, "float32")


def test_without_either_key_it_only_removes_partial_folders(run, monkeypatch):
    monkeypatch.setattr("open_rl.storage.retry_queue.Worker", None)
    write(run.path / ".hf-cache")
    before = read(run.path)
    write(run.path / ".hf-0123abcd.partial" / "new")
    write(run.exports / ".step2-0123abcd.partial" / "new")
    with exporter(run) as idle:
        idle.catch_up()
        assert not idle.needs(3)
        idle.finish(3)
    assert read(run.path) == before


def test_a_failed_copy_warns_once_keeps_no_checkpoint_and_is_tried_again(run, tmp_path, caplog):
    place = tmp_path / "copies"
    with exporter(run, place, export_every=2) as first:
        shutil.rmtree(place)
        place.touch()
        write(run.exports / "step2")
        first.catch_up()
        wait_until(lambda: warnings(caplog))
        assert not first.needs(2)
        with pytest.raises(StorageError, match=r"(?s)same command.*copy of step 2.*copy of step 3"):
            first.finish(3)
    assert sum("step 2" in warning for warning in warnings(caplog)) == 1
    place.unlink()
    with exporter(run, place, export_every=2) as second:
        wait_until(lambda: shown(place) == ["step2"])
        second.finish(3)
    assert read(place / "step2") == read(place / "step3") == FILES


def test_a_destination_that_hangs_at_the_start_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "_CLAIM_SECONDS", 0.2)
    write(run.path, {"run_id": b"ours"})
    (marker := tmp_path / ".open_rl-run-ours").touch()
    with hanging(marker), pytest.raises(ConfigError, match=r"copy_to: .* gave no answer"):
        exporter(run, tmp_path).__enter__()


def test_a_copy_killed_halfway_shows_nothing_and_the_next_launch_completes_it(
    run, tmp_path, caplog
):
    place, source = tmp_path / "copies", write(run.exports / "step2")
    with hanging(source / "a.safetensors"), exporter(run, place):
        wait_until(lambda: list(place.glob(".step2-*/new/b.safetensors")))
        (copier,) = workers()
        left = time.monotonic()
    assert time.monotonic() - left < 5 and live.survivors([copier], seconds=0) == []
    assert shown(place) == [] and len(list(place.glob(".step2-*"))) == 1 and warnings(caplog) == []
    with exporter(run, place) as second:
        second.finish(3)
    assert read(place / "step2") == FILES and list(place.glob(".step*")) == []


def test_a_destination_that_is_unwritable_or_taken_is_refused(run, tmp_path):
    place, other = tmp_path / "copies", run_at(tmp_path / "other", 3)

    def refusal(run, place):
        with pytest.raises(ConfigError, match=r"^checkpoint\.copy_to: ") as error:
            exporter(run, place).__enter__()
        return str(error.value)

    assert "Not a directory" in refusal(run, run.hf / "config.json" / "copies")
    with exporter(run, place) as first:
        assert "another run has claimed" in refusal(other, place)
        first.finish(3)
    before = read(place)
    assert "holds another run's exports" in refusal(other, place)
    shutil.rmtree(run.checkpoints)
    assert "holds step3, which this run has not reached" in refusal(run, place)
    assert read(place) == before
    write(run.exports / "step2")
    with pytest.raises(RunDirError, match="holds step2, which this run has not reached"):
        exporter(run).__enter__()


def test_a_destination_that_another_run_takes_later_is_not_written_to(run, tmp_path):
    place = tmp_path / "copies"
    with exporter(run, place) as first:
        shutil.rmtree(place)
        before = read(write(place, {"step3/config.json": b"theirs"}))
        with pytest.raises(StorageError, match="another run's exports"):
            first.finish(3)
    assert read(place) == before


@pytest.mark.parametrize(
    "place",
    [
        *("s3://id:hunter2@b/p", "s3://id:hun/ter2@b/p", "gs://b/p?key=hunter2"),
        *("ftp://b/p", "s3:/b/p", "s3://b", "s3://b//p"),
    ],
)
def test_a_url_has_a_known_scheme_a_prefix_and_no_credentials(place):
    with pytest.raises(ConfigError, match="copy_to: expected a folder") as error:
        validate(CheckpointConfig, {"copy_to": place}, "my.yaml")
    assert "ter2" not in str(error.value)


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://id:hunter2@b/p", Path("gs://bucket/run")])
def test_a_url_is_refused_as_a_run_dir(url):
    with pytest.raises(RunDirError, match=r"run_dir: .*local folder.*checkpoint\.copy_to") as error:
        RunDir(url)
    assert "hunter2" not in str(error.value)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with serve_s3(tmp_path, monkeypatch) as mock:
        yield mock


def test_a_bucket_gets_the_config_only_after_all_else(run, s3):
    place = "s3://bucket/my run/"
    assert copies.claim(place, "ours", 3) == set()
    s3.refused = "b.safetensors"
    with pytest.raises(StorageError, match="AccessDenied"):
        copies.copy(place, "ours", write(run.path / "old", FILES | {"old.safetensors": b""}), 3)
    assert (
        "old.safetensors" in s3.under("my run/step3/") and copies.claim(place, "ours", 3) == set()
    )
    assert "config.json" not in s3.under("my run/step3/")
    s3.refused = None
    copies.copy(place, "ours", run.hf, 3)
    assert s3.under("my run/step3/") == FILES and list(s3.objects)[-1].endswith("config.json")
    assert s3.most_at_once > 1 and copies.claim(place, "ours", 3) == {3}
    copies.copy(place, "ours", run.path / "old", 3)
    with pytest.raises(StorageError, match="holds another run's exports"):
        copies.claim(place, "theirs", 3)
    assert s3.under("my run/step3/") == FILES


def test_weka_names_the_variable_that_it_lacks(run, s3, monkeypatch):
    with pytest.raises(StorageError, match="WEKA_PROFILE"):
        copies.claim("weka://bucket/run", "ours", 3)
    monkeypatch.setenv("WEKA_PROFILE", "default")
    copies.copy("weka://bucket/run", "ours", run.hf, 3)
    assert s3.under("run/step3/") == FILES


def test_no_error_or_log_quotes_a_credential(s3, caplog):
    caplog.set_level("DEBUG")
    s3.refused = "ours"
    with pytest.raises(StorageError, match=r"s3://bucket/run: .*AccessDenied") as error:
        copies.claim("s3://bucket/run", "ours", 3)
    assert "hunter2" not in str(error.value) + caplog.text


@pytest.mark.slow
def test_the_final_model_reaches_a_bucket(run, s3):
    with exporter(run, "s3://bucket/run") as first:
        first.finish(3)
    assert s3.under("run/step3/") == FILES
