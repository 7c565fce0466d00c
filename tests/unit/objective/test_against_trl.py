"""On one batch, the presets give the gradients of TRL's GRPOTrainer."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

import reference
import tiny
from open_rl.objective.advantages import select
from open_rl.rollout.step_batches import StepPacker
from open_rl.types import Group, Score, Task
from trainers import build, copy_weights

SAMPLES, MAX_TOKENS, TEMPERATURE = 4, 24, 0.8
# TRL is given the sampler's logprobs as the old ones, and has no cap on the ratio.
UNCAPPED = {"ratio_to": "sampler", "max_importance_weight": None}
SAME = {
    "grpo": ({"name": "grpo", "kl_coef": 0.3, **UNCAPPED}, {"loss_type": "grpo", "beta": 0.3}),
    "dapo": (UNCAPPED, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ({"name": "dr_grpo", **UNCAPPED}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "cispo": ({"name": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": ({"name": "sapo"}, {"loss_type": "sapo"}),
    "gspo": (
        {"name": "gspo", "minibatches": 1, **UNCAPPED},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"}
        | {"epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "batch-scaled": (
        {"advantages": "batch_normalised", "entropy_coef": 0.1, **UNCAPPED}
        | {"kl_coef": 0.3, "kl_estimator": "weighted_k3"},
        {"loss_type": "dapo", "epsilon_high": 0.28, "scale_rewards": "batch", "entropy_coef": 0.1}
        | {"beta": 0.3, "use_bias_correction_kl": True},
    ),
}


def scattered(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.mark.parametrize("name", SAME)
def test_gradients_match(name, tiny_model, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    folder, (objective, settings) = tiny_model("qwen2"), SAME[name]
    rows = [{"prompt": text} for text in ("one?", "a longer prompt?", "3+4?")]
    arguments = GRPOConfig(
        output_dir=str(tmp_path),
        num_generations=SAMPLES,
        per_device_train_batch_size=len(rows) * SAMPLES,
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **{"use_bias_correction_kl": False} | settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = GRPOTrainer(
        str(folder), scattered, arguments, Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    rollout = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS, "drop_equal_rewards": False}
    module = build(folder, objective=objective, rollout=rollout)

    # TRL samples, scores and finds its own advantages. Then both policies leave the sampler's.
    batch = trainer._generate_and_score_completions([r for r in rows for _ in range(SAMPLES)])
    sampler, episodes = reference.load(folder), []
    batch["old_per_token_logps"] = torch.zeros(batch["completion_ids"].shape)
    for row, old in enumerate(batch["old_per_token_logps"]):
        prompt, reply = (
            batch[f"{part}_ids"][row][batch[f"{part}_mask"][row].bool()].tolist()
            for part in ("prompt", "completion")
        )
        episode = tiny.episode(
            prompt, reply, np.zeros(len(reply)), score=Score(*scattered([reply]))
        )
        old[: len(reply)] = reference.logprobs(sampler, episode.sequences[0], TEMPERATURE).detach()
        episode.sequences[0].logprobs[:] = old[: len(reply)].numpy()
        episodes.append(episode)
    torch.manual_seed(0)
    for parameter in module.model.parameters():
        parameter.data += 0.025 * torch.randn_like(parameter)
    copy_weights(module, trainer.model)

    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    groups = [Group(Task("", "", {}), episodes[i : i + SAMPLES]) for i in range(0, 12, SAMPLES)]
    assert all(select(group, module.config.objective, True) for group in groups)
    (ours,) = StepPacker(module.config.objective, 64).step_batches(groups, ranks=1)
    metrics = module.accumulate_gradients(ours)
    assert (
        len({len(episode.sequences[0].reply_ids) for episode in episodes}) > 2
        and len(ours["packs"]) > 2
    )
    assert metrics.get("loss/clip_fraction", 1) > 0
    # TRL adds 1e-4 to a standard deviation, and we add 1e-6.
    assert metrics["loss/total"] == pytest.approx(loss.item(), rel=3e-4, abs=1e-5)
    reference.assert_same_gradients(reference.gradients_of(module.model), trainer.model, 3e-4)
