import re

import pytest
import yaml

import tiny
from open_rl import load_config
from open_rl.config.file import config_keys, dump_config
from open_rl.errors import ConfigError
from paths import ROOT

WHOLE = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct    # a Hub name or a folder
run_dir: runs/gsm8k
steps: 200
seed: 0
data: {train: gsm8k/train.jsonl, eval: gsm8k/test.jsonl}
reward: math
rollout: {prompts_per_step: 8, samples_per_prompt: 16, max_tokens: 512, max_staleness: 4}
optim: {lr: 1e-6}
eval: {every: 50}
checkpoint: {every: 50, keep: 3}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=WHOLE, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "c.yaml", overrides)

    return load


def test_a_whole_config_loads_and_survives_being_saved(load):
    config = load("wandb.project=p", "reward=[math, {name: 'r.py:f', weight: -0.5}]")
    assert config.optim.lr == 1e-6
    assert [source.label for source in config.data.eval] == ["test"]
    assert load(text=dump_config(config)) == config


def test_a_config_saved_on_windows_is_the_same(load):
    assert load(text=WHOLE.replace("\n", "\r\n\r\n"), encoding="utf-8-sig") == load()


def test_overrides_take_the_type_of_their_key(load):
    config = load("run_dir=007", "optim.lr=3e-5", "wandb.name=a: b=c", "eval.every=null")
    assert (config.run_dir, config.optim.lr, config.wandb.name) == ("007", 3e-5, "a: b=c")
    assert config.eval.every is None
    assert load("rollout.drop_equal_rewards=false").rollout.drop_equal_rewards is False


def test_overrides_reach_into_short_forms_and_lists(load):
    config = load("reward.weight=-1", "data.eval.limit=5")
    assert (config.reward[0].name, config.reward[0].weight) == ("math", -1)
    assert (config.data.eval[0].path, config.data.eval[0].limit) == ("gsm8k/test.jsonl", 5)
    assert load("reward.0.weight=-1").reward == load("reward=[math]", "reward.weight=-1").reward
    assert load("reward=[math, exact]", "reward.1.weight=2").reward[1].weight == 2


def test_a_config_cannot_grow_past_its_limits_by_aliases_or_overrides(load):
    def repeated(form, times):
        lines = [f"a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}" for n in range(times)]
        return "\n".join([f"{WHOLE}a0: &a0 {{k: 1}}", *lines])

    for text in (repeated("[*]", 600), f"{WHOLE}chat: &loop {{options: *loop}}"):
        with pytest.raises(ConfigError, match="nested deeper than 16"):
            load(text=text)
    for form in ("[" + "*, " * 30 + "]", "{<<: [" + "*, " * 30 + "]}"):
        with pytest.raises(ConfigError, match="counting its aliases"):
            load(text=repeated(form, 7))
    for override in ("a." * 2000 + "a=1", "chat.options.a=" + "[" * 600 + "]" * 600):
        with pytest.raises(ConfigError, match="nested deeper than 16"):
            load(override)
    assert load(text=f"{WHOLE}chat: {{options: {{a: &a [1], b: *a}}}}").chat.options["b"] == [1]


def test_eval_sets_can_be_named(load):
    sets = load("data.eval={easy: a.csv, hard: {path: org/b, split: val}}").data.eval
    assert [(s.label, s.path) for s in sets] == [("easy", "a.csv"), ("hard", "org/b")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.max_token=5", "rollout.max_token: unknown key; did you mean max_tokens?"),
        ("Steps=5", "Steps: unknown key; did you mean steps?"),
        ("lr=1", "lr: unknown key; did you mean optim.lr?"),
        ("data.train.splt=a", "data.train.0.splt: unknown key; did you mean split?"),
        ("epochs=2", "epochs: unknown key; a run's length is `steps`, and one pass"),
        ("sft.num_train_epochs=2", "a run's length is `steps`"),
        ("objective.epoch=2", "did you mean epochs?"),
        ("top_p=0.9", "training samples without it"),
        ("eval.steps=5", "set by `every`"),
        ("rollout.max_steps=5", "an episode has rollout.max_turns"),
        ("objective.eps=0.2", "the clipping range is objective.clip_low"),
        ("data.max_tokens=9", "prompts have data.max_prompt_tokens"),
        ("rollout.min_tokens=9", "replies have no least length"),
        ("checkpoint.keep_last=2", "`keep` counts the latest"),
        ("steps=0", "steps: Input should be greater than 0"),
        ("optim.lr=nan", "optim.lr: Input should be a finite number"),
        ("objective=ppo", "objective.name: 'ppo' is unknown; choose from dapo, grpo"),
        (
            "objective={ratio_to: sampler, max_importance_weight: 1.1}",
            "must be above 1 + clip_high",
        ),
        ("rollout.samples_per_prompt=1", "a reply needs another to be compared with"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("rollout.top_p=0.9", "top_p: unknown key; it makes the sampler's distribution differ"),
        ("rollout.top_k=50", "top_k: unknown key; it makes"),
        ("rollout.repetition_penalty=1.1", "repetition_penalty: unknown key; it makes"),
        ("actor.vllm_args=[--override_generation_config, x]", "--override-generation-config is"),
        ("data.eval=[a/test.csv, b/test.csv]", "two entries are called 'test'"),
        ("data.eval={../up: a.csv}", "data.eval.0.name"),
        ("data.train=[{path: a.csv, weight: 2}, b.csv]", "give every source one"),
        ("data.eval.weight=2", "an eval set takes no weight"),
        ("objective=sft", "objective sft samples nothing, so it takes no `reward`"),
        ("sft.conversations_per_step=3", "needs `objective: sft`"),
        ("reward=[math, {name: math, datasets: gsm8k}]", "cover the same rows"),
        ("steps", "an override is key=value"),
    ],
)
def test_a_bad_setting_is_named(load, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.vllm_args=[--hf-token=hf_secret]", "--hf-token"),
        ("reward.options.api_key=hf_secret", "api_key would be saved"),
        ("env.options={servers: [{X-API-Key: hf_secret}]}", "X-API-Key would be saved"),
        ("env.options.url=https://host/v1?api_key=hf_secret", "url would be saved"),
        ("env.options=token:hf_secret", "env.options"),
        ("env.options={server: {url: 'http://me:hf_secret@host'}}", "url would be saved"),
    ],
)
def test_a_refused_secret_is_not_repeated(load, override, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(override)
    assert "hf_secret" not in str(error.value)


def test_an_option_is_json_or_text(load):
    options = (
        load("reward.options={tol: 1e-3}", "reward.options.pattern=[A-D] #1").reward[0].options
    )
    assert options == {"tol": 0.001, "pattern": "[A-D] #1"}
    config = load("chat.options.enable_thinking=false", "env=a.py:B", "env.options.size=3")
    assert (config.chat.options, config.env.options) == ({"enable_thinking": False}, {"size": 3})
    assert config.env.name == "a.py:B"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE + "steps: 5\n", "line 11: steps is set twice"),
        (WHOLE + "\tseed: 1\n", "line 11"),
        ("model: m\nreward: math\n", "data: this key is required"),
        ("", "expected lines of"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("#" * 300_000, "at most 256 KiB"),
        ("model: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(load, text, message):
    with pytest.raises(ConfigError, match=rf"c\.yaml(.|\n)*{message}"):
        load(text=text)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert load_config(path).data.train


def test_the_reference_lists_every_key():
    page = (ROOT / "docs" / "configuration.md").read_text()
    documented = set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE))
    keys = {key.replace("data.eval.", "data.train.") for key in config_keys()}
    sections = {key.rpartition(".")[0] for key in keys}
    assert keys - sections <= documented <= keys


def test_the_reference_gives_the_real_defaults():
    page = (ROOT / "docs" / "configuration.md").read_text()
    stated = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE))
    switched_on = {name: {} for name in ("lora", "curriculum", "wandb")} | {"teacher": "t"}
    settings = tiny.config(**switched_on, optim={"lr": 1e-6}).model_dump(mode="json")
    settings["reward"] = settings["reward"][0]
    checked = 0
    for key, cell in stated.items():
        section, _, name = key.rpartition(".")
        default = settings.get(section, settings).get(name)
        if (
            default in (None, [], {})
            or key in ("teacher.model", "lora.targets")
            or cell == "required"
            or key == "reward"
        ):
            continue  # The page describes these in words.
        value = yaml.safe_load(re.sub(r"`|,(?=\d)| s$|;.*", "", cell))
        assert (float(value) if isinstance(default, float) else value) == default, key
        checked += 1
    assert checked > 60
