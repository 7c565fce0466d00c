"""Supervised fine-tuning, against the loss of transformers."""

import pytest
import torch

import reference
import tiny
from conversations import FORGETFUL, SUPERVISED, conversation
from open_rl import GRPOTrainModule, make_plan, rank_batches
from open_rl.errors import DataError
from open_rl.training.sizing import TrainerSizing


def plan_for(rows, model, folder, **sections):
    data = {"train": tiny.write_jsonl(folder / "rows.jsonl", rows), **sections.pop("data", {})}
    return make_plan(tiny.config(model, data=data, **SUPERVISED, **sections))


def test_the_gradient_is_that_of_transformers_on_each_turn_in_its_context(tiny_model, tmp_path):
    (tmp_path / "template.jinja").write_text(FORGETFUL)
    silent = conversation("a", "wrong", "b", "right")
    silent[1]["train"] = False
    rows = [
        {"messages": conversation("a", "one", "b", "two")},
        {"messages": silent},
        {"prompt": conversation("a", "c", "d"), "completion": conversation("", "three")[1:]},
        {"question": "e", "answer": 4},
        {"prompt": "2 + 2", "completion": " 4"},
    ]
    expected = [
        ("<bos>u:a<end>\na:", "one<end>\n"),
        ("<bos>u:a<end>\na:o<end>\nu:b<end>\na:", "two<end>\n"),
        ("<bos>u:a<end>\na:w<end>\nu:b<end>\na:", "right<end>\n"),
        ("<bos>u:a<end>\na:c<end>\nu:d<end>\na:", "three<end>\n"),
        ("<bos>u:e<end>\na:", "4<end>\n"),
        ("<bos>2 + 2", " 4<eos>"),
    ]
    chat, ignored = {"template": str(tmp_path / "template.jinja")}, {"temperature": 0.5}
    plan = plan_for(rows, tiny_model("olmo3"), tmp_path, chat=chat, rollout=ignored)
    module = GRPOTrainModule(plan.config, plan.model, TrainerSizing())
    (batch,) = rank_batches([task.demonstration for task in plan.train], [1] * 5, 64)
    metrics = module.accumulate_gradients(batch)

    model, total, count = reference.load(tiny_model("olmo3")), 0, 0
    for pair in expected:
        context, turn = plan.model.tokenizer(list(pair), add_special_tokens=False).input_ids
        labels = torch.tensor([[-100] * len(context) + turn])
        total += model(torch.tensor([context + turn]), labels=labels).loss * len(turn)
        count += len(turn)
    (total / count).backward()
    reference.assert_same_gradients(reference.gradients_of(module.model), model)
    assert metrics["loss/total"] == pytest.approx(total.item() / count, abs=1e-5)
    assert metrics["tokens/trained"] == count and len(batch["packs"]) > 1


def test_a_long_conversation_is_refused_or_left_out_and_never_cut(tiny_model, tmp_path):
    rows = [{"messages": conversation("a", "b")}, {"messages": conversation("a", "b" * 300)}]
    with pytest.raises(DataError, match="line 2: the conversation has 310 tokens"):
        plan_for(rows, tiny_model(), tmp_path)
    assert len(plan_for(rows, tiny_model(), tmp_path, data={"skip_long_prompts": True}).train) == 1
