"""Rows that cannot be used: how they are refused, skipped, counted and listed."""

import json
import random
import re

import pytest

import tiny
from open_rl import cli, make_plan
from open_rl.chat.codec import Codec
from open_rl.config import DataSource
from open_rl.data import files, tasks
from open_rl.data.rows import parse_columns
from open_rl.data.sources import read_rows
from open_rl.errors import ActorError, DataError
from open_rl.system.worker import Worker

GOOD = json.dumps({"question": "q", "answer": 1, "dataset": "exact"})
DEEP = "[" * 600 + "]" * 600
BAD = {
    '{"question": "cut': "not valid JSON",
    '{"question": "q", "answer": ' + "1" * 5000 + "}": "limit",
    '{"answer": 1, "dataset": "exact"}': "no prompt",
    '{"question": "q", "answer": " ", "dataset": "exact"}': "no answer",
    '{"question": "q", "answer": 1, "dataset": "poetry"}': "no verifier is known",
    '{"question": "q", "choices": [5, 6], "answer": "E", "dataset": "choice"}': "one of the 2",
    GOOD.replace('"q"', f'"{"x" * 100}"'): "has 107 tokens",
    GOOD.replace('"q"', f'"q", "notes": {DEEP}'): "notes is nested deeper than 64",
    GOOD.replace("1", f'"{DEEP}"'): "answer is nested deeper than 64",
}


@pytest.fixture
def plan(tiny_model, tmp_path, monkeypatch):
    async def try_episodes(*_):
        """The preflight of the rewards takes a process, and no bad row reaches it."""

    monkeypatch.setattr("open_rl.run.plan.try_episodes", try_episodes)

    def plan(lines, held_out=(), *, objective="dapo", **data):
        for name, rows in {"train": lines, "eval": held_out}.items():
            if rows:
                (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
                data[name] = str(tmp_path / f"{name}.jsonl")
        sections = {"reward": [], "objective": objective, "rollout": {"max_tokens": 200}}
        return make_plan(tiny.config(tiny_model(), data=data, **sections))

    return plan


def test_every_kind_of_bad_row_is_skipped_with_its_cause(plan):
    lines = [*BAD, GOOD, GOOD]
    with pytest.raises(DataError, match=r"data\.skip_bad_rows=true"):
        plan(lines)
    result = plan(lines, skip_bad_rows=True)
    assert [task.origin[-7:] for task in result.train] == ["line 10", "line 11"]
    assert result.source_sizes == [2]
    assert [reward.config.name for reward in result.rewards] == ["exact"]
    (skipped,) = result.skipped
    causes = {int(row.origin.split()[-1]): row.cause for row in skipped.rows}
    assert all(cause in causes[line] for line, cause in enumerate(BAD.values(), 1))
    assert skipped.describe(2).startswith("Leaving out 9 of 11 rows (81.82%) of ")
    assert skipped.describe(2).endswith("... and 7 more")


def test_skipping_long_prompts_skips_nothing_else(plan):
    with pytest.raises(DataError) as error:
        plan([*BAD, GOOD], skip_long_prompts=True)
    assert sorted(re.findall(r"line (\d)", str(error.value))) == list("12345689")


@pytest.mark.parametrize("good", [0, 1])
def test_skipping_never_leaves_a_source_nearly_empty(plan, good):
    with pytest.raises(DataError, match=rf"only {good} of {good + 18} rows can be used"):
        plan([*BAD, *BAD, *[GOOD] * good], skip_bad_rows=True)


def test_an_eval_set_loses_broken_rows_but_not_long_ones(plan):
    result = plan([GOOD], [GOOD, "{}"], skip_bad_rows=True)
    assert len(result.eval["eval"]) == 1
    assert re.match(r"Leaving out 1 of 2 rows .* the eval set", result.skipped[0].describe(1))
    with pytest.raises(DataError, match="line 7: the prompt has 107 tokens"):
        plan([GOOD], [*BAD, GOOD], skip_bad_rows=True)


HUGE = "é" * 501


@pytest.mark.parametrize("objective", ["dapo", "sft"])
@pytest.mark.parametrize(
    "columns",
    [
        {"question": HUGE},
        {"prompt": HUGE},
        {"prompt": [{"role": "user", "content": HUGE[:200]}] * 3},
        {"question": "q", "tools": [{"name": "f", "description": HUGE}]},
    ],
    ids=range(4),
)
def test_a_huge_row_never_reaches_the_tokenizer(plan, columns, objective, monkeypatch):
    def encode(codec, texts, encode=Codec.encode):
        assert "é" not in "".join(texts) and len("".join(texts)) <= 1000
        return encode(codec, texts)

    monkeypatch.setattr(tasks, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(Codec, "encode", encode)
    lines = [json.dumps(columns | {"answer": 1, "dataset": "exact"}), *[GOOD] * 70]
    with pytest.raises(DataError, match=r"line 1: it has about 1,\d+ bytes of text"):
        plan(lines, objective=objective)
    assert len(plan(lines, objective=objective, skip_long_prompts=True).train) == 70


def test_no_value_in_any_column_gives_a_traceback(plan):
    values = [
        None,
        3,
        True,
        "",
        "x",
        "B",
        "user: q",
        "[",
        "['a' 'b']",
        "{1: 2}",
        "{[1]: 2}",
        [],
        {},
    ]
    values += [[None, 1], [{"text": 1}, {"text": []}], {"text": [1, 2], "label": 3}, [[], "a"]]
    values += [{"text": ["a", "b"], "label": [[], {}]}, [{"role": "user", "content": "q"}]]
    names = ["prompt", "messages", "answer", "choices", "A", "B", "reward_model", "tools", "system"]
    rng = random.Random(0)
    rows = [
        json.loads(GOOD)
        | {"dataset": rng.choice(["exact", "choice", "f1", "code"])}
        | {name: rng.choice(values) for name in rng.sample(names, 3)}
        for _ in range(2000)
    ]
    result = plan(list(map(json.dumps, rows)), skip_bad_rows=True)
    assert len(result.train) + len(result.skipped[0].rows) == len(rows)


def test_reading_goes_on_after_a_line_that_is_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * 350}, {"prompt": "q"}])
    (_, bad), good = read_rows(DataSource(path=path), "train")
    assert (str(bad), good) == ("over 100 characters", (f"{path}, line 2", {"prompt": "q"}))


def test_brackets_in_prose_or_in_a_string_are_not_nesting():
    row = {"question": DEEP, "tests": json.dumps([DEEP, *[[1]] * 100])}
    assert parse_columns(row) == row


def test_a_cell_of_escaped_quotes_is_scanned_once():
    row = {"question": "q", "notes": "[" + r"{\"a\": 1}," * 100_000 + "]"}
    assert parse_columns(row) == row


def test_a_call_whose_arguments_cannot_be_pickled_fails_and_the_worker_lives():
    worker = Worker("list", "builtins:list", [7])
    try:
        with pytest.raises(ActorError, match="could not send the arguments of append"):
            worker.submit("append", lambda: None).result(timeout=60)
        assert worker.submit("copy").result(timeout=60) == [7]
    finally:
        worker.stop()


def test_check_lists_the_rows_that_it_skips(plan, tiny_model, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,label\nq,1\nr,\n")
    data = {
        "train": {"path": str(tmp_path / "a.csv"), "columns": {"prompt": "text", "answer": "label"}}
    }
    config = tiny.write_run(tmp_path, tiny_model(), data=data | {"eval": []}, reward="exact")
    assert cli.main(["check", str(config), "data.skip_bad_rows=true"]) == 0
    assert re.search(
        r"Leaving out 1 of 2 rows.*\n.*a.csv, line 3: no answer", capsys.readouterr().out
    )


def test_score_and_mask_take_a_glob_and_columns(tiny_model, tmp_path, capsys):
    for name, reply in {"a": "007", "b": "7"}.items():
        (tmp_path / f"{name}.csv").write_text(f"text,label,output\nq,007,{reply}\n")
    arguments = [str(tmp_path / "*.csv"), "--json", "--columns=completion=output"]
    assert cli.main(["score", *arguments, "--reward=exact", "--columns=answer=label"]) == 0
    assert capsys.readouterr().out == '{"reward": 1.0}\n{"reward": 0.0}\n'
    assert cli.main(["mask", *arguments, f"--model={tiny_model()}", "--columns=question=text"]) == 0
    records = map(json.loads, capsys.readouterr().out.splitlines())
    assert [record["trained_text"] for record in records] == [["007<end>\n"], ["7<end>\n"]]
