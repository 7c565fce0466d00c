"""A null GPU computes nothing, so every numerical check must run to its end and then fail."""

import re

import pytest

import null_gpu
import shapes
import tiny


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_doctor_is_not_fooled(tmp_path):
    config = tiny.write_run(tmp_path, shapes.folder("smol135m"))
    env = null_gpu.environment("4090", 2, TMPDIR=str(tmp_path))
    report = null_gpu.run(env, *tiny.OPEN_RL, "doctor", config, status=1).stdout
    print(report)
    lines = re.findall(r"(?m)^(ok|FAIL|skip) +(.+?) +\d+ s  (.*)", report)
    failures = {name: detail for status, name, detail in lines if status == "FAIL"}
    causes = {
        "learning": "held-out reward went from",
        "weights by IPC": "vLLM's worst logprob gap",
        "weights by NCCL": "vLLM's worst logprob gap",
        "attention": "relative error against SDPA",
        "head": "relative error against float32",
    }
    assert failures.keys() == causes.keys()
    assert all(cause in failures[name] for name, cause in causes.items())
    passed = {name: detail for status, name, detail in lines if status == "ok"}
    assert passed.keys() - {"sandbox"} == {"driver", "card", "compiler", "largest step"}
    peak, planned = map(float, re.findall(r"([\d.]+) (?:GiB|planned)", passed["largest step"]))
    assert 2 < peak <= planned

    # The weights were checked in float32, where vLLM's attention is a Triton kernel. By default
    # that would multiply in TF32.
    kernels = list((null_gpu.CACHE / "triton").glob("*/kernel_unified_attention*.ptx"))
    assert kernels and not any("tf32" in kernel.read_text() for kernel in kernels)
