"""Functions, classes and rows may be given from Python where YAML has names.

The functions here are local to their tests, so that workers get them by value, as from a notebook.
"""

import asyncio
import copy
import json
import pickle
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from datasets import Dataset, DatasetDict

import manual_reader
from open_rl import Config, Env, Feedback, load_config, make_plan
from open_rl.cluster.launch.job import freeze
from open_rl.config.file import as_config, dump_config
from open_rl.data.sources import expected_rows, read_rows
from open_rl.errors import ConfigError, DataError, OpenRLError
from open_rl.run.preflight.objective import try_objective
from open_rl.system import user_code

ROWS = [{"question": f"private question {i}?", "answer": str(i)} for i in range(4)]


def settings(train=ROWS, model="unused", **sections):
    rollout = {"samples_per_prompt": 2, "max_tokens": 8}
    return {"model": model, "data": {"train": train}, "rollout": rollout, **sections}


def rows_of(source):
    return [row for _, row in read_rows(source, "train")]


def test_every_kind_of_reward_runs_in_a_worker(tiny_model, tmp_path):
    def note(name, completions):
        (tmp_path / name).touch()
        return [1.0] * len(completions)

    async def waits(completions):
        await asyncio.sleep(0)
        return note("async", completions)

    class Scorer:
        def __call__(self, completions):
            return note("instance", completions)

    rewards = [
        lambda completions: note("lambda", completions),
        {"name": waits, "weight": 2},
        partial(note, "partial"),
        Scorer(),
    ]
    plan = make_plan(Config(**settings(model=tiny_model(), reward=rewards)))
    assert [r.config.label for r in plan.rewards] == ["lambda", "waits", "note", "Scorer"]
    assert {path.name for path in tmp_path.iterdir()} == {"lambda", "async", "partial", "instance"}
    assert [task.origin for task in plan.train] == [f"data.train, row {i}" for i in (1, 2, 3, 4)]


def test_an_env_class_and_a_tool_run_in_a_worker(tmp_path):
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    class Game(Env):
        def __init__(self, file):
            self.file = tmp_path / file

        def reset(self, row):
            self.file.write_text(row["question"])

        def step(self, reply):
            return Feedback("", len(reply))

    env = {"name": Game, "options": {"file": "seen"}}
    model = manual_reader.save_model(tmp_path / "model")
    plan = make_plan(as_config(settings(model=model, env=env, tools=[double])))
    assert (tmp_path / "seen").read_text().startswith("private question")

    async def schemas():
        async with plan.episode_runner() as runner:
            return runner.tools

    assert asyncio.run(schemas())[0]["function"]["description"] == "Double a number."


def test_a_partial_of_an_env_class_is_an_env(tiny_model, tmp_path):
    class Game(Env):
        def __init__(self, file):
            self.file = file

        def step(self, reply):
            self.file.touch()
            return Feedback("", len(reply))

    make_plan(as_config(settings(model=tiny_model(), env=partial(Game, tmp_path / "stepped"))))
    assert (tmp_path / "stepped").exists()


def test_a_refused_tool_does_not_show_its_arguments(tiny_model):
    with pytest.raises(OpenRLError, match="expected a function, not a partial object") as raised:
        make_plan(as_config(settings(model=tiny_model(), tools=[partial(print, "private key")])))
    assert "private key" not in str(raised.value)


def test_a_failing_agent_loop_names_its_line(tiny_model):
    def loop(row):
        return {"reward": row["missing"]}

    line = loop.__code__.co_firstlineno + 1
    with pytest.raises(OpenRLError, match=rf"KeyError: 'missing' \(.*objects.py, line {line}\)"):
        make_plan(as_config(settings(model=tiny_model(), env=loop)))


def test_a_notebooks_cell_counts_as_the_users_code():
    with pytest.raises(ZeroDivisionError) as raised:
        exec(compile("\n1 / 0", "<ipython-input-3>", "exec"))
    error = raised.value.with_traceback(raised.tb.tb_next)
    assert user_code.describe(error).endswith("(<ipython-input-3>, line 2)")


SCRIPT = """
import dataclasses, pathlib, sys
from beside import imported
from open_rl import Config, make_plan
from open_rl.config.file import dump_config

@dataclasses.dataclass
class Note:
    file: str

NOTE = Note("from_main")

def own(completions):
    pathlib.Path(NOTE.file).touch()
    return [0.5] * len(completions)

data, rollout = {"train": [{"question": "why?"}]}, {"max_tokens": 8}
config = Config(model=sys.argv[1], data=data, rollout=rollout, reward=[own, imported])
make_plan(config)
pathlib.Path("config.yaml").write_text(dump_config(config))
"""
BESIDE = """
def imported(completions):
    open("from_beside", "w").close()
    return [1.0] * len(completions)
"""


@pytest.mark.slow
def test_a_script_gives_its_own_functions_and_those_beside_it(tiny_model, tmp_path):
    (scripts := tmp_path / "scripts").mkdir()
    (scripts / "run.py").write_text(SCRIPT)
    (scripts / "beside.py").write_text(BESIDE)
    subprocess.run([sys.executable, scripts / "run.py", tiny_model()], cwd=tmp_path, check=True)
    assert (tmp_path / "from_main").exists() and (tmp_path / "from_beside").exists()
    names = load_config(tmp_path / "config.yaml").object_names
    assert names == ["object:data.train", "object:own", "object:imported"]


def test_the_objectives_functions_may_be_objects(tiny_model, tmp_path):
    def surrogate(ratio, advantages):
        (tmp_path / "surrogate").touch()
        return -ratio * advantages

    def advantages(rewards):
        (tmp_path / "advantages").touch()
        return rewards

    objective = {"surrogate": surrogate, "advantages": advantages}
    config = as_config(settings(model=tiny_model(), reward="exact", objective=objective))
    task = make_plan(config).train[0]
    assert {path.name for path in tmp_path.iterdir()} == {"surrogate", "advantages"}
    assert config.objective.ratio_to == "sampler"
    with pytest.raises(ConfigError, match=r"objective\.\w+: object:\w+ was given from Python"):
        try_objective(Config.model_validate_json(config.model_dump_json()), task, ["exact"])


def test_a_saved_config_has_only_names_and_says_so_when_it_is_run(tmp_path):
    secret = "private key"

    def build():
        return as_config(settings(reward=[lambda: secret, "math", lambda: 2]))

    config, path = build(), tmp_path / "config.yaml"
    assert [reward.label for reward in config.reward] == ["lambda", "math", "lambda_2"]
    sent = pickle.loads(pickle.dumps(config))
    assert [user_code.load(r.name, "", [], ConfigError)() for r in sent.reward[::2]] == [secret, 2]
    assert b"private question" not in pickle.dumps(config)
    path.write_text(dump_config(config))
    shown = (path.read_text(), repr(config), json.dumps(config.model_dump()))
    assert "private" not in "".join(shown) and len(path.read_text()) < 4000
    assert b"private" not in pickle.dumps(config.model_dump(mode="json"))

    saved = load_config(path)
    assert saved.model_dump() == build().model_dump()
    with pytest.raises(DataError, match=r"^data\.train was given from Python"):
        rows_of(saved.data.train[0])
    with pytest.raises(ConfigError, match="reward: object:lambda was given from Python"):
        user_code.load(saved.reward[0].name, "reward", [], ConfigError)
    with pytest.raises(ConfigError, match="was given from Python"):
        freeze(saved)


def test_an_object_that_cannot_be_sent_is_refused_by_its_key():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"reward\.1\.name: <lambda> cannot be sent.*lock"):
        as_config(settings(reward=["math", lambda: lock]))
    with pytest.raises(ConfigError, match=r"env: Expected `key: value` pairs, not Env$"):
        as_config(settings(env=Env()))


def test_overrides_and_copies_keep_objects():
    given = settings(reward=lambda: 7)
    for form in (given, Config(**given), copy.deepcopy(Config(**given))):
        config = as_config(form, ["reward.weight=2", "data.train.limit=3"])
        assert config.reward[0].weight == 2
        assert user_code.load(config.reward[0].name, "", [], ConfigError)() == 7
        assert rows_of(config.data.train[0]) == ROWS[:3]


@pytest.mark.parametrize("build", [as_config, Config.model_validate])
def test_rows_fit_wherever_a_source_does(build):
    table = Dataset.from_list(ROWS)
    train = ["a.jsonl", ROWS, table.with_format("numpy"), {"path": ROWS, "limit": 2, "name": "few"}]
    data = build({"model": "m", "data": {"train": train, "eval": {"a": ROWS, "b": table}}}).data
    assert [source.label for source in data.train] == ["a", "train_1", "train_2", "few"]
    assert list(map(rows_of, data.train[1:] + data.eval)) == [ROWS, ROWS, ROWS[:2], ROWS, ROWS]
    assert list(map(expected_rows, data.train[1:])) == [4, 4, 2]
    assert next(read_rows(data.eval[1], "test"))[0] == "data.eval.b, row 1"
    for given, label in (ROWS, "eval"), (DatasetDict(test=table), "test"):
        [source] = build({"model": "m", "data": {"eval": given}}).data.eval
        assert (source.label, rows_of(source)) == (label, ROWS)


def test_rows_are_told_from_sources(tmp_path):
    def train(given):
        return as_config(settings(given)).data.train

    like_sources = [{"path": "a.jsonl", "name": "a"}]
    assert train(like_sources)[0].path == "a.jsonl"
    assert rows_of(train({"path": like_sources})[0]) == like_sources
    for row in {"path": "a.jsonl", "prompt": "Fix it."}, {"name": "Ada"}:
        assert rows_of(train([row])[0]) == [row]
    with pytest.raises(ConfigError, match="wieght: unknown key; did you mean weight"):
        train([{"path": "a.jsonl", "wieght": 2}])
    (tmp_path / "c.yaml").write_text("{model: m, data: {train: [{file: a.jsonl}]}}")
    with pytest.raises(ConfigError, match="file: unknown key"):
        load_config(tmp_path / "c.yaml")


def test_many_rows_are_neither_counted_as_settings_nor_copied():
    rows = ROWS * 250_000
    assert as_config(settings(rows), ["steps=1"]).data.train[0].path.rows is rows


def test_rows_are_cleaned_and_refused_like_a_files(tiny_model):
    messages = [{"role": "user", "content": "a", "name": "b"}, {"role": "user", "content": "c"}]
    [source] = as_config(settings(Dataset.from_list([{"messages": messages}]))).data.train
    assert rows_of(source) == [{"messages": messages}]
    [source] = as_config(settings([{"a": np.arange(2), "b": (np.int64(1),)}])).data.train
    assert json.dumps(rows_of(source)) == '[{"a": [0, 1], "b": [1]}]'

    endless = {}
    endless["self"] = endless
    rows = [*ROWS, {"answer": "1"}, "text", {"question": "a", "tags": {1}}, endless]
    with pytest.raises(DataError) as raised:
        make_plan(as_config(settings(rows, tiny_model(), reward="exact")))
    causes = ("no prompt", "expected an object", "it holds a value of type set", "it is nested")
    for number, cause in enumerate(causes, 5):
        assert f"data.train, row {number}: {cause}" in str(raised.value)
