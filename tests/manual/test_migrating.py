"""docs/migrating.md names what we and TRL really have."""

import ast
import re
from dataclasses import fields
from functools import reduce
from pathlib import Path

import transformers
import trl
import yaml

import tiny
from open_rl import Config
from open_rl.config.file import config_keys, load_config
from paths import ROOT

PAGE = (ROOT / "docs" / "migrating.md").read_text()
# Read as text, since importing the trainer takes seconds.
TRAINER = (Path(trl.__file__).parent / "trainer" / "grpo_trainer.py").read_text()
HERE, TRL = 0, 1


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def rows(heading):
    _, *lines = (line for line in section(heading).splitlines() if line.startswith("| "))
    assert lines
    return [[quoted(cell) for cell in line.split("|")[1:-1]] for line in lines]


def column(heading, index):
    names = {name for row in rows(heading) for name in row[index]}
    assert names
    return names


def keywords(arguments):
    call = ast.parse(f"call({arguments})", mode="eval").body
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def test_the_version_is_the_installed_one():
    assert trl.__version__.startswith(re.search(r"`GRPOTrainer` in ([\d.]+),", PAGE)[1] + ".")


def test_our_options_exist():
    assert column("Options", HERE) <= set(config_keys())


def test_trl_options_exist():
    (trainer,) = (n for n in ast.parse(TRAINER).body if getattr(n, "name", "") == "GRPOTrainer")
    (init,) = (n for n in trainer.body if getattr(n, "name", "") == "__init__")
    known = {field.name for field in fields(trl.GRPOConfig)} | {a.arg for a in init.args.args}
    lacking = [item for item in PAGE.split("\n- ") if item.startswith("TRL")]
    assert lacking
    assert column("Options", TRL) | set(quoted("".join(lacking))) <= known


def test_our_metrics_are_documented():
    assert not tiny.undocumented(column("Metrics", HERE))


def test_trl_logs_its_metrics():
    inherited = (Path(transformers.__file__).parent / "trainer.py").read_text()
    logged = re.findall(r'_metrics\[[^]]+\]\[f?"([^"]+)"\]', TRAINER)
    logged += re.findall(r'logs\["(\w+)"\] =', inherited)
    known = {re.sub(r"\{\w+\}", "<name>", name) for name in logged}
    assert {name.removeprefix("eval_") for name in column("Metrics", TRL)} <= known


def test_the_defaults_are_the_real_ones():
    ours = Config.model_validate({"model": "any", "data": {}})
    theirs = {field.name: field.default for field in fields(trl.GRPOConfig)}
    for (key,), (default,), settings, _ in rows("Defaults that change a result"):
        assert reduce(getattr, key.split("."), ours) == yaml.safe_load(default), key
        for name, value in keywords(", ".join(settings)).items():
            assert theirs[name] == value, name


def test_the_example_is_the_same_run(tmp_path):
    (block,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "run.yaml").write_text(block)
    ours = load_config(tmp_path / "run.yaml")
    settings = keywords(re.search(r"`GRPOConfig\((.*?)\)`", PAGE, re.DOTALL)[1])
    theirs = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], **settings)
    rollout, objective = ours.rollout, ours.objective
    same = {
        "max_steps": ours.steps * objective.minibatches * objective.epochs,
        "generation_batch_size": rollout.prompts_per_step * rollout.samples_per_prompt,
        "num_generations": rollout.samples_per_prompt,
        "max_completion_length": rollout.max_tokens,
        "temperature": rollout.temperature,
        "loss_type": objective.name,
        "epsilon": objective.clip_low,
        "beta": objective.kl_coef,
        "use_bias_correction_kl": objective.kl_estimator == "weighted_k3",
        "learning_rate": ours.optim.lr,
        "lr_scheduler_type": ours.optim.schedule,
        "weight_decay": ours.optim.weight_decay,
        "max_grad_norm": ours.optim.max_grad_norm,
    }
    assert {name: getattr(theirs, name) for name in same} == same
    assert objective.clip_high == (theirs.epsilon_high or theirs.epsilon)
    assert not (rollout.max_staleness or rollout.drop_equal_rewards)
