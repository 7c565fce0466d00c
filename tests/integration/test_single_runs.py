"""Short runs that each show one feature at work from the config to the run folder."""

import json
import re
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

import tiny
from conversations import FORGETFUL, SUPERVISED, conversation
from open_rl.storage.run_dir import RunDir
from open_rl.storage.saved_rollouts import step_file

pytestmark = pytest.mark.slow
SPLITS = {"train": slice(24), "eval": slice(24, None)}


def test_an_sft_run_learns_resumes_on_two_ranks_and_exports_its_template(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    (base / "generation_config.json").unlink()  # Now only the template knows of <end>.
    (tmp_path / "template.jinja").write_text(FORGETFUL)
    rows = [{"messages": conversation(f"say {i}", "hello", "and?", "bye")} for i in range(30)]
    files = {n: tiny.write_jsonl(tmp_path / f"{n}.json", rows[s]) for n, s in SPLITS.items()}
    config = tiny.write_run(
        tmp_path,
        base,
        **SUPERVISED,
        steps=12,
        data=files,
        chat={"template": str(tmp_path / "template.jinja")},
        sft={"conversations_per_step": 5},
        trainer={"pack_length": 64},
        optim={"name": "sgd", "lr": 0.3},
    )
    assert "step 12/12  loss " in tiny.open_rl("train", config).stdout
    whole, halves = tmp_path / "run", tmp_path / "halves"
    first, *_, last = tiny.read_jsonl(whole / "metrics.jsonl")
    assert last["eval/eval/loss"] < first["eval/eval/loss"] / 4 and last["data/epochs"] == 2.5
    assert tiny.undocumented(last) == []
    alone = json.loads(tiny.open_rl("eval", config, f"model={whole / 'hf'}").stdout)
    assert alone == {"eval/eval/loss": pytest.approx(last["eval/eval/loss"])}
    assert AutoTokenizer.from_pretrained(whole / "hf").chat_template == FORGETFUL
    assert GenerationConfig.from_pretrained(whole / "hf").eos_token_id == [
        tiny.EOS,
        tiny.END_OF_TURN,
    ]

    tiny.open_rl("train", config, f"run_dir={halves}", "steps=7")
    tiny.open_rl("-m", "open_rl", "train", config, f"run_dir={halves}", launcher=tiny.torchrun(2))
    ours, theirs = (load_file(run / "hf" / "model.safetensors") for run in (halves, whole))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_run_draws_by_weight_and_logs_each_dataset(tiny_model, tmp_path):
    train = [{"path": str(tmp_path / f"{name}.jsonl")} for name in ("train", "test")]
    train = [train[0] | {"weight": 1}, train[1] | {"weight": 3, "name": "small"}]
    rollout = {"drop_equal_rewards": False, "max_staleness": 0}
    config = tiny.write_run(tmp_path, tiny_model(), steps=1, data={"train": train}, rollout=rollout)
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write("{}\n" * 25)
    tiny.open_rl("train", config, "data.skip_bad_rows=true")
    assert (tmp_path / "run" / "logs" / "skipped-rows.log").read_text().count("no prompt") == 25
    line = tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    saved = tiny.read_jsonl(tmp_path / "run" / "rollouts" / "step_000001.jsonl")
    assert Counter(record["dataset"] for record in saved) == {"train": 8, "small": 24}
    small = [record["reward"] for record in saved if "test.jsonl" in record["origin"]]
    assert line["dataset/small/reward"] == pytest.approx(np.mean(small))


def test_a_trained_run_is_reported_without_torch(tiny_model, tmp_path, page, show):
    tiny.open_rl("train", tiny.write_run(tmp_path, tiny_model(), steps=2))
    run, traced = RunDir(tmp_path / "run"), [sys.executable, "-X", "importtime", "-m", "open_rl"]
    imports = tiny.open_rl("report", run.path, launcher=traced).stderr
    assert not re.search(r"\| +(torch|transformers)$", imports, re.MULTILINE)
    saved = tiny.read_jsonl(step_file(run.rollouts, 2))[:8]
    show(run, f"open=2.{saved[0]['group']}.0")
    expect(page.locator("summary", has_text="?")).to_have_count(4)
    expect(page.get_by_text("no gaps")).to_have_count(0)
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    replies = [tokenizer.decode(sample["reply_ids"], False) for sample in saved]
    assert page.locator("article .text").all_text_contents() == replies
    assert saved[0]["prompt"][0]["content"] in page.inner_text(".prompt")
    page.select_option("[name=set]", "eval/test")
    expect(page.locator("#count")).to_have_text("80 of 80 rollouts")
