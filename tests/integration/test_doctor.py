"""`open-rl doctor` on a CPU. tests/cuda has it on null GPUs, where its checks must fail."""

import os
import re

import pytest

import tiny
from open_rl.doctor import runner


def verdicts(report):
    return {name: status for status, name in re.findall(r"(?m)^(\w+) +(.+?) +\d+ s  ", report)}


@pytest.mark.slow
def test_a_cpu_runs_what_applies_and_measures_a_configs_step(tiny_model, tmp_path):
    report = tiny.open_rl(
        "doctor", tiny.write_run(tmp_path, tiny_model()), "resources.ranks=2"
    ).stdout
    passed = {name for name, status in verdicts(report).items() if status == "ok"}
    assert passed == {"sandbox", "learning", "weights by file", "head", "largest step"}
    assert verdicts(report)["attention"] == "skip" and "Nothing ran on a GPU" in report
    assert re.search(r"[\d.]+ GiB at the trainer's peak; [\d,]+ tokens/s", report)
    assert "the first of 2 ranks" in report and not (tmp_path / "run").exists()


def test_a_check_that_crashes_or_hangs_hides_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner.tempfile, "tempdir", str(tmp_path))
    doctor = runner.Doctor()
    doctor.check_in_subprocess("crash", None, "os:_exit", 3)
    doctor.check_in_subprocess("raise", None, "math:sqrt", -1)
    doctor.check_in_subprocess("fine", None, "os.path:expanduser", "~/notes")
    monkeypatch.setattr(runner, "_SECONDS", 0.1)
    doctor.check_in_subprocess("hang", None, "time:sleep", 600)
    report = capsys.readouterr().out
    assert verdicts(report) == {"crash": "FAIL", "raise": "FAIL", "fine": "ok", "hang": "FAIL"}
    assert "process died" in report and "ValueError" in report and "did not end" in report
    assert "~/notes" in report and os.path.expanduser("~/notes") not in report


@pytest.mark.slow
def test_a_bad_config_is_refused_before_any_check(tmp_path):
    result = tiny.open_rl("doctor", tiny.write_run(tmp_path, "unused"), "optim.lrr=1", status=1)
    assert "optim.lrr" in result.stderr and not result.stdout
