"""Whole multi-turn runs, with real samplers."""

from importlib.util import find_spec

import pytest

import reference
import tiny
from open_rl import Episode
from paths import ROOT

pytestmark = pytest.mark.slow
VLLM = "vllm" if find_spec("vllm") else pytest.param("vllm", marks=pytest.mark.skip("needs vLLM"))
COUNTING = """
import open_rl
class Counting(open_rl.Env):
    def step(self, reply):
        return open_rl.Feedback("more digits <end> please", sum(map(str.isdigit, reply)) / 9)
"""


@pytest.mark.parametrize("backend", ["embedded", VLLM])
def test_later_turns_and_forks_agree_with_trainer_and_transformers(backend, tiny_model, tmp_path):
    """The model has two stop tokens and its template one, so some episodes fork."""
    (tmp_path / "env.py").write_text(COUNTING)
    config = tiny.write_run(
        tmp_path,
        tiny_model("olmo2"),
        steps=3,
        reward=[],
        env=f"{tmp_path / 'env.py'}:Counting",
        data={"eval": None},
        rollout={"max_tokens": 190, "max_turns": 3, "max_staleness": 0, "temperature": 2},
        actor={"backend": backend},
        trainer={"precision": "float32"},
    )
    tiny.open_rl("train", config)
    metrics = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")
    for line in metrics:
        assert line["parity/logprob_gap_max"] < 1e-3 and line["optim/grad_norm"] > 0
        assert line["episode/turns"] > 1.5 and 0 < line["episode/forks"] < line["episode/turns"] - 1
        assert line["tokens/trained"] == line["tokens/sampled"]
    saved = tiny.read_jsonl(tmp_path / "run/rollouts/step_000001.jsonl")
    model = reference.load(tiny_model("olmo2"))
    prompts = {record["group"]: record["prompt_ids"] for record in saved if not record["sample"]}
    for record in saved:
        assert tiny.undocumented(record) == []
        for one in [{"prompt_ids": prompts[record["group"]]} | record, *record["forks"]]:
            fields = map(one.get, ("prompt_ids", "reply_ids", "logprobs", "tool_mask"))
            assert reference.gap(model, Episode(*fields), 2) < 1e-3
    assert tiny.undocumented(metrics[0]) == []
    assert {"episode/turns", "episode/tool_calls", "episode/tool_errors"} < metrics[-1].keys()


@pytest.mark.soak
def test_the_tool_use_recipe_learns_to_call_the_calculator(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    tiny.open_rl("train", "configs/sft.yaml", f"run_dir={tmp_path / 'sft'}", "data.eval=null")
    settings = [f"model={tmp_path / 'sft' / 'hf'}", f"run_dir={tmp_path}", "data.eval.limit=16"]
    settings += ["rollout.max_staleness=0", "trainer.precision=float32", "actor.backend=embedded"]
    tiny.open_rl("train", "configs/tool_use.yaml", "steps=4", *settings)
    before, *steps = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert steps[-1]["eval/test/reward"] >= before["eval/test/reward"] + 0.25
    assert steps[-1]["eval/test/episode/tool_calls"] >= 0.5
    assert max(line["parity/logprob_gap_max"] for line in steps) < 1e-3
    assert tiny.undocumented(steps[-1]) == []
