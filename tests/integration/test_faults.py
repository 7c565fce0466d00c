"""Each way in which a run can be hurt ends it by name, in time, and with no process left."""

import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

import live
import tiny
from loopback import wait_until

pytestmark = pytest.mark.slow
STALLING_REWARD = """
import time
def stalling(completions, trainer_state):
    time.sleep(999 * (trainer_state.global_step == 2))
    return digits(completions)
"""


@pytest.fixture
def config(tiny_model, tmp_path):
    """A run whose third step never comes."""
    path = tiny.write_run(
        tmp_path,
        tiny_model(),
        steps=500,
        data={"eval": None},
        reward=f"{tmp_path / 'rewards.py'}:stalling",
        rollout={"max_staleness": 0},
    )
    (tmp_path / "rewards.py").write_text(tiny.DIGITS_REWARD + STALLING_REWARD)
    return path


def saved(tmp_path):
    return sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, "RankError: rank 1 on node 1 was killed by signal 9"),
        (signal.SIGSTOP, "RankError: a rank has died, or kept the others waiting for 20 s"),
    ],
    ids=["dead", "hung"],
)
def test_a_lost_rank(fault, message, config):
    command = ["train", config, "resources.nodes=2"]
    command += ["resources.timeout=20"] * (fault == signal.SIGSTOP)
    with live.Run(*command) as first, live.Run(*command, node=1) as second:
        first.wait_for("step 2/")
        theirs, start = second.process.children(recursive=True), time.monotonic()
        assert first.end(fault, *live.descendants(second.process, "open_rl.run.rank")) == 1
        assert time.monotonic() - start < 60
        assert second.wait() == 0 and live.survivors(theirs) == []
    assert message in first.output and "Traceback" not in first.output


def test_sigterm_to_every_process_checkpoints_without_waiting_for_the_step(config, tmp_path):
    """Then the first node is killed outright, and the second does not wait for it."""
    with live.Run("train", config, "resources.ranks=2") as run:
        run.wait_for("step 2/")
        for child in run.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.terminate()
        assert run.end(signal.SIGTERM) == 130
    assert "Stopped at step 2" in run.output and saved(tmp_path) == ["step2"]

    command = ["train", config, "resources.nodes=2"]
    with live.Run(*command) as first, live.Run(*command, node=1) as second:
        first.wait_for("Resuming from step 2")
        wait_until(lambda: live.descendants(first.process, "build_service"))
        theirs = second.process.children(recursive=True)
        first.end(signal.SIGKILL)
        assert second.wait() == 1 and live.survivors(theirs) == []
    assert "ClusterError: node 1 lost node 0" in second.output


def test_kill_9_of_torchrun_leaves_no_rank(config):
    with live.Run("-m", "open_rl", "train", config, launcher=tiny.torchrun(2)) as run:
        run.wait_for("step 2/")
        run.end(signal.SIGKILL)


@pytest.mark.parametrize("frozen", [False, True], ids=["a reward", "the rollout process"])
def test_a_stalled_stream(frozen, config, tmp_path):
    with live.Run("train", config, "rollout.stall_timeout=4") as run:
        run.wait_for("step 2/")
        (rollouts,) = live.descendants(run.process, "build_service")
        assert run.end(signal.SIGSTOP if frozen else signal.SIGCONT, rollouts) == 1
    assert "StallError: nothing was sampled or scored for 4 s" in run.output
    assert saved(tmp_path) == ["step2"]


def test_a_full_disk_keeps_the_last_checkpoint(tiny_model, tmp_path):
    """There is room for one checkpoint, and not for the next beside it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        config = tiny.write_run(
            tmp_path, tiny_model(), steps=6, run_dir=str(disk), checkpoint={"every": 2, "keep": 1}
        )
        error = tiny.open_rl("train", config, status=1).stderr
        assert error.startswith("open-rl: StorageError: could not write") and "No space" in error
        assert [path.name for path in (disk / "checkpoints").iterdir()] == ["step2"]
        subprocess.run(["mount", "-o", "remount,size=16m", disk], check=True)
        assert "Resuming from step 2" in tiny.open_rl("train", config).stdout
        assert [line["step"] for line in tiny.read_jsonl(disk / "metrics.jsonl")] == list(range(7))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
