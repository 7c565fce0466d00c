"""A machine that cannot train is refused at once, with the remedy and without a traceback."""

import pytest

import null_gpu
import tiny

MACHINES = {
    "a T4": ({"card": "t4"}, ["Tesla T4", "8.0 or newer", "resources.gpus_per_node=0"], "card"),
    "a CUDA 12 driver": ({"old_driver": True}, ["driver for CUDA 13", "580"], "driver"),
    "no compiler": ({"PATH": "/nowhere"}, ["C compiler", "apt install gcc"], "compiler"),
}


@pytest.mark.parametrize(("machine", "words", "check"), MACHINES.values(), ids=MACHINES)
def test_train_and_doctor_name_the_fault(machine, words, check, tmp_path):
    env = null_gpu.environment(**machine)
    # Neither the model nor the data exists, so the refusal has to come before they are read.
    config = tiny.write_run(tmp_path, "no/model", data={"train": "missing.jsonl"})
    error = null_gpu.run(env, *tiny.OPEN_RL, "train", config, status=1).stderr
    assert error.startswith("open-rl: GpuError: ") and error.count("\n") == 1
    assert all(word in error for word in words) and not (tmp_path / "run").exists()

    report = null_gpu.run(env | {"TMPDIR": str(tmp_path)}, *tiny.OPEN_RL, "doctor", status=1).stdout
    (failure,) = (line for line in report.splitlines() if line.startswith("FAIL"))
    assert failure.split()[1] == check and all(word in failure for word in words)
    assert report.count(f"the {check} check failed") >= 5 and "sandbox" in report
