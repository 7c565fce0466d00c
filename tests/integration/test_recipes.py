"""Each recipe as it ships, with stand-ins for what it downloads. The rows are made up."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
from huggingface_hub import HfApi

import scripted
from open_rl import load_config, make_plan
from open_rl.data import sources
from open_rl.model import source
from paths import ROOT

RECIPES = ["gsm8k", "qwen3_4b_dapo_math", "qwen3_4b_python_agent", "olmo3_7b_math_code"]
needs_sandbox = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
OLMO3_7B = {
    "model_type": "olmo3",
    "vocab_size": 100278,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 65536,
    "sliding_window": 4096,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 8,
    "rope_theta": 500000,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
}
# Each one's config, chat template and EOS.
MODELS = {
    "Qwen/Qwen3-4B-Base": (
        QWEN3_4B | {"max_position_embeddings": 32768},
        "qwen3_v2",
        "<|endoftext|>",
    ),
    "Qwen/Qwen3-4B-Instruct-2507": (
        QWEN3_4B | {"max_position_embeddings": 262144},
        "qwen3_instruct_2507",
        "<|im_end|>",
    ),
    "allenai/Olmo-3-7B-Instruct-DPO": (OLMO3_7B, "olmo3_instruct_v2", "<|endoftext|>"),
}


def user(text):
    return [{"role": "user", "content": text}]


def dapo_row(problem, answer):
    return {
        "prompt": problem,
        "solution": answer,
        "source_prompt": user(f"{problem} End with a line that starts with Answer:"),
        "reward_model": {"ground_truth": answer},
        "messages": user(problem),
        "ground_truth": answer,
        "dataset": "math",
    }


def acecoder_row(problem, *tests):
    return {"messages": user(problem), "ground_truth": list(tests), "dataset": "code"}


TOO_LONG = "1 + " * 1000
# By the arguments of `load_dataset`: path, subset and split.
DATASETS = {
    ("openai/gsm8k", "main", "train"): [
        {
            "question": "A crate holds 40 pears. How many do 30 crates hold?",
            "answer": "They hold 40*30=<<40*30=1200>>1200 pears.\n#### 1,200",
        }
    ],
    ("openai/gsm8k", "main", "test"): [
        {"question": "Ida eats 2 of her 9 figs. How many are left?", "answer": "9-2=7\n#### 7"}
    ],
    ("hamishivi/DAPO-Math-17k-Processed_filtered", None, "train"): [
        dapo_row("Find the sum of the primes below $30$.", "129"),
        dapo_row(f"Find {TOO_LONG}1.", "1001"),
    ],
    ("hamishivi/rlvr_acecoder_filtered_filtered", None, "train"): [
        acecoder_row(
            "Write a function `stem(name)` that drops the last suffix of a file's name.",
            "assert stem('a.tar.gz') == 'a.tar'",
            "assert stem('pytest.ini') == 'pytest'",
        )
    ],
    ("MathArena/aime_2025", None, "train"): [
        {"problem_idx": 1, "problem": "Find the number of divisors of $2^{69}$.", "answer": 70}
    ],
}


def config_of(recipe):
    return load_config(ROOT / "configs" / f"{recipe}.yaml")


@pytest.fixture
def plan_of(request, monkeypatch, tmp_path):
    """OLMo 2's files are the real ones, and lend OLMo 3 their vocabulary."""
    real_download = source.snapshot_download

    def download(name, **options):
        if name == OLMO2:
            return real_download(name, **options)
        (settings, template, eos), real = MODELS[name], request.getfixturevalue("real_tokenizers")
        vocabulary = real / "qwen3" if "Qwen" in name else Path(download(OLMO2, **options))
        (tmp_path / "tokenizer.json").symlink_to(vocabulary / "tokenizer.json")
        (tmp_path / "chat_template.jinja").symlink_to(real / "templates" / f"{template}.jinja")
        tokenizer = json.loads((vocabulary / "tokenizer_config.json").read_text())
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"eos_token": eos}))
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return tmp_path

    def load_dataset(path, name, split, **_):
        return datasets.Dataset.from_list(DATASETS[path, name, split])

    monkeypatch.setattr(source, "snapshot_download", download)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(HfApi, "resolve_revision", lambda *_, **__: Mock(resolved="0" * 40))
    monkeypatch.setattr(sources, "_hub_text_files", lambda *_: {})
    return lambda recipe: make_plan(config_of(recipe))


def run_cases(plan, *cases):
    """Each case is a task, and then the turns of a reply to it."""
    tasks, scripts = [task for task, *_ in cases], [turns for _, *turns in cases]
    # Some of the tasks are held out, and their prompts may be longer than any that is trained.
    longest = max(plan.train_limits.prompt_tokens, plan.eval_limits.prompt_tokens)
    limits = replace(plan.train_limits, prompt_tokens=longest)
    return scripted.episodes(replace(plan, train=tasks, train_limits=limits), *scripts)


def rewards(episodes):
    return [episode.score.reward for episode in episodes]


def shown(plan, task):
    return plan.model.tokenizer.decode(task.prompt_ids)


@pytest.mark.slow
def test_gsm8k_rewards_the_final_number(plan_of):
    plan = plan_of("gsm8k")
    pears, figs = plan.tasks
    assert shown(plan, figs).endswith("How many are left?\n<|assistant|>\n")
    episodes = run_cases(
        plan,
        (pears, "They hold 40 * 30 = 1200 pears."),
        (pears, "They hold 40 + 30 = 70 pears."),
        (figs, "The answer is 7."),
        (figs, "The answer is 9."),
    )
    assert rewards(episodes) == [1, 0, 1, 0]


@pytest.mark.slow
def test_the_base_model_is_asked_for_a_box_and_stops_at_either_end_token(plan_of):
    plan = plan_of("qwen3_4b_dapo_math")
    primes, aime = plan.tasks
    assert [row.too_long for row in plan.skipped[0].rows] == [True]
    for task in plan.tasks:
        assert "\\boxed{}" in shown(plan, task)
        assert shown(plan, task).endswith("$.<|im_end|>\n<|im_start|>assistant\n")
    assert plan.model.tokenizer.decode(plan.model.stop_ids) == "<|endoftext|><|im_end|>"
    episodes = run_cases(
        plan,
        (primes, r"The 10 primes add up to $\boxed{129}$."),
        (primes, r"The 10 primes add up to $\boxed{130}$."),
        (primes, "There are 10 primes.\nAnswer: 129"),  # As DAPO's own prompts ask.
        (primes, "It is near 129.\nAnswer: 130"),
        (aime, r"\boxed{070}"),
        (aime, r"\boxed{69}"),
    )
    assert rewards(episodes) == [1, 0, 1, 0, 1, 0]


@pytest.mark.slow
@needs_sandbox
def test_the_agent_runs_python_and_is_judged_by_its_last_turn(plan_of):
    plan = plan_of("qwen3_4b_python_agent")
    primes, aime = plan.tasks
    assert '"name": "python"' in shown(plan, aime) and "\\boxed{}" in shown(plan, aime)
    code = "sum(n for n in range(2, 30) if all(n % d for d in range(2, n)))"
    call = json.dumps({"name": "python", "arguments": {"code": code}})
    call = f"<tool_call>\n{call}\n</tool_call>"
    episodes = run_cases(plan, (primes, call, r"\boxed{129}"), (primes, call, r"\boxed{130}"))
    assert rewards(episodes) == [1, 0]
    reply = plan.model.tokenizer.decode(episodes[0].sequences[0].reply_ids)
    assert "<tool_response>\n129\n</tool_response>" in reply


@pytest.mark.slow
@needs_sandbox
def test_each_row_of_the_mix_is_judged_by_its_own_verifier_alone(plan_of):
    plan = plan_of("olmo3_7b_math_code")
    primes, stem, aime = plan.tasks
    assert "block of Python" in shown(plan, stem) and "\\boxed{}" in shown(plan, aime)
    episodes = run_cases(
        plan,
        (primes, r"\boxed{129}"),
        (primes, r"\boxed{130}"),
        (stem, "Here:\n```python\ndef stem(name):\n    return name.rpartition('.')[0]\n```"),
        (stem, "Here:\n```python\ndef stem(name):\n    return name.partition('.')[0]\n```"),
        (aime, r"\boxed{70}"),
        (aime, r"\boxed{69}"),
    )
    assert [episode.score.parts for episode in episodes] == [
        {name: reward} for name in ("math", "code", "math") for reward in (1, 0)
    ]
    assert rewards(episodes) == [1, 0] * 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_bad_row_does_not_stop_a_recipe(recipe):
    assert config_of(recipe).data.skip_bad_rows


def test_the_dapo_recipe_has_open_instructs_settings():
    config = config_of("qwen3_4b_dapo_math")
    rollout, objective, evaluation = config.rollout, config.objective, config.eval
    assert (config.model, config.steps) == ("Qwen/Qwen3-4B-Base", 1000)
    assert (rollout.prompts_per_step, rollout.samples_per_prompt) == (8, 16)
    assert (config.data.max_prompt_tokens, rollout.max_tokens) == (2048, 8192)
    assert config.trainer.pack_length == 10240
    assert (config.optim.lr, config.optim.schedule) == (1e-6, "constant")
    assert (config.optim.warmup_steps, objective.kl_coef) == (0, 0)
    assert (objective.clip_low, objective.clip_high) == (0.2, 0.272)
    assert (objective.advantages, objective.normaliser) == ("centred", "token")
    assert (objective.max_importance_weight, rollout.max_staleness) == (2, 4)
    assert rollout.drop_equal_rewards and rollout.refill > 0
    assert (config.resources.ranks, config.resources.actors) == (4, 4)
    assert [source.label for source in config.data.eval] == ["aime_2025"]
    assert (evaluation.every, evaluation.samples_per_prompt, evaluation.top_p) == (100, 32, 0.95)


@pytest.mark.parametrize(("recipe", "gpus"), list(zip(RECIPES[1:], [8, 8, 32], strict=True)))
def test_a_recipe_fills_its_gpus(recipe, gpus):
    resources = config_of(recipe).resources
    assert resources.nodes * resources.gpus_per_node == gpus
    assert resources.ranks + resources.actors * resources.tensor_parallel == gpus


@pytest.mark.parametrize(
    ("recipe", "launcher", "command"),
    [
        *((recipe, "", ["train"]) for recipe in RECIPES[:3]),
        ("olmo3_7b_math_code", "", ["launch", "slurm"]),
        ("olmo3_7b_math_code", "beaker", ["launch", "beaker"]),
    ],
)
def test_a_script_passes_its_arguments_on_as_text(recipe, launcher, command, tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (program := root / ".venv" / "bin" / "open-rl").parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    program.chmod(0o755)
    given = ["run_dir=a 'b' \"c\"", "wandb.name=$(echo x)\n*"]
    printed = subprocess.check_output(
        [root / "scripts" / "train" / f"{recipe}.sh", *given],
        env=os.environ | {"LAUNCHER": launcher},
        text=True,
    )
    *words, config, first, second, _ = printed.replace("resources.gpus_per_node=1\0", "").split(
        "\0"
    )
    assert (words, [first, second]) == (command, given)
    assert Path(config).resolve() == root.resolve() / "configs" / f"{recipe}.yaml"
