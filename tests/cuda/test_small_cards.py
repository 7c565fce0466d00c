"""Whole runs at real shapes, with default settings, on the cards that most people own."""

import shutil

import pytest
import yaml

import null_gpu
import shapes
import tiny
from paths import ROOT

CONFIGS = ROOT / "configs"


def rollout_of(config):
    return {"rollout": yaml.safe_load((CONFIGS / config).read_text())["rollout"]}


@pytest.mark.soak  # Each takes minutes, and writes up to 25 GB of checkpoints and exports.
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("shape", "card", "sections"),
    [
        ("smol135m", "4060", rollout_of("quickstart.yaml")),
        ("qwen3-0.6b", "4080", {}),
        ("olmo2-1b", "4090", rollout_of("gsm8k.yaml")),
        ("qwen3-4b", "3090", {"lora": {}}),
    ],
)
def test_a_run_ends_within_the_cards_memory(shape, card, sections, tmp_path):
    config = tiny.write_run(tmp_path, shapes.with_zero_weights(shape), steps=2)
    settings = yaml.safe_load(config.read_text()) | {"rollout": {}, "eval": {}} | sections
    config.write_text(yaml.safe_dump(settings))
    env, run_dir = null_gpu.environment(card), tmp_path / "run"
    try:
        output = null_gpu.run(env, *tiny.OPEN_RL, "train", config).stdout
        assert "Finished 2 steps" in output and "Replacing an actor" not in output
        assert list((run_dir / "hf").glob("*.safetensors"))
    finally:
        for large in ("checkpoints", "hf"):
            shutil.rmtree(run_dir / large, ignore_errors=True)
    peaks = [peak.bytes for peak in null_gpu.process_peaks(env)]
    print(output, [f"{peak / 2**30:.2f} GiB" for peak in peaks])
    # Even if the trainer's peak and the actor's came together, they would fit, with room for the
    # kernels and CUDA graphs that take no memory on a null GPU.
    assert sum(peaks) + 0.6 * 2**30 <= null_gpu.CARDS[card].memory_bytes
