"""Mixes of sources, the report on repeated prompts, and tool schemas through Arrow."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from open_rl.cli import main
from open_rl.config import DataSource
from open_rl.data.order import Order
from open_rl.data.sources import read_rows


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 9)), min_size=1, max_size=5))
def test_each_source_gets_its_share_and_repeats_nothing_before_it_runs_out(sources):
    sizes, weights = zip(*sources, strict=True)
    order, starts = Order(sizes, weights, seed=3), np.cumsum([0, *sizes])
    drawn = np.array([order[draw] for draw in range(1500)])
    for size, weight, start in zip(sizes, weights, starts, strict=False):
        mine = (start <= drawn) & (drawn < start + size)
        expected = np.arange(1, 1501) * weight / sum(weights)
        assert np.abs(mine.cumsum() - expected).max() <= len(sizes)
        for epoch in np.split(drawn[mine], range(size, mine.sum(), size)):
            assert len(set(epoch)) == len(epoch)
    assert Order(sizes, weights, seed=3)[1234] == drawn[1234]  # As after a resume.


def test_without_weights_the_sources_are_shuffled_as_one():
    order = Order([3, 7], None, seed=5)
    assert [order[10 + i] for i in range(10)] == list(np.random.default_rng([5, 1]).permutation(10))


def test_check_reports_shares_repeats_and_overlap(tiny_model, tmp_path, capsys):
    def source(name, *questions):
        return tiny.write_jsonl(tmp_path / name, [{"question": q, "answer": 1} for q in questions])

    train = [{"path": source("a.jsonl", "one", "two", "ONE "), "weight": 1}]
    train.append({"path": source("b.jsonl", "three"), "weight": 3})
    data = {"train": train, "eval": source("held.jsonl", "four", "two")}
    assert main(["check", str(tiny.write_run(tmp_path, tiny_model(), data=data))]) == 0
    out = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    assert "train: 1 of 4 prompts repeat an earlier one (a.jsonl, line 3 = a.jsonl, line 1)" in out
    assert "1 of 2 prompts are also trained on (held.jsonl, line 2 = a.jsonl, line 2)" in out
    assert "b.jsonl: 1, 75.0% of the draws" in out


def row(name, properties, arguments):
    function = {"name": name, "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


ROWS = [
    row("find", {"query": {"type": "string", "maxLength": 9}}, {"query": "x"}),
    row("add", {"b": {"type": "integer"}, "a": {"type": "integer", "enum": [1]}}, {"b": 1, "a": 1}),
]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "folder"])
def test_tool_schemas_and_arguments_come_through_unchanged(form, tmp_path):
    (tmp_path / "folder").mkdir()
    path = tiny.write_jsonl(tmp_path / "folder" / "train.jsonl", ROWS)
    if form == "parquet":
        table, path = pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet"
        assert table.to_pylist() != ROWS
        pq.write_table(table, path)
    source = DataSource(path=str(tmp_path / "folder" if form == "folder" else path))
    assert json.dumps([row for _, row in read_rows(source, "train")]) == json.dumps(ROWS)


def test_a_long_check_shows_a_bar_in_a_terminal_and_lines_in_a_file():
    code = (
        "from open_rl.system.terminal import *; list(with_progress(range(200_000), '[b]', 200_000))"
    )

    def stderr(**env):
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True).stderr

    assert stderr().splitlines()[0] == b"Checking [b]: 100,000 rows (50%)"
    assert b"200000/200000" in stderr(FORCE_COLOR="1", TERM="xterm")
