"""Where rows can come from: globs, folders and the Hub, under their own column names or others."""

import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from mock_hub import mock_hub
from open_rl.config import DataConfig, DataSource
from open_rl.data.hub import pin_revision
from open_rl.data.rows import parse_columns, parse_prompt, reference_answers
from open_rl.data.sources import read_rows
from open_rl.errors import DataError


def rows_of(*answers):
    return [{"question": "q", "answer": answer} for answer in answers]


def encoded(suffix, *answers):
    if suffix == "csv":
        return "".join(
            f"{line}\n" for line in ["question,answer", *map("q,{}".format, answers)]
        ).encode()
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows_of(*answers)).encode()
    pq.write_table(pa.Table.from_pylist(rows_of(*answers)), file := io.BytesIO())
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def answers(path, default_split="train", **keys):
    source = DataSource(path=str(path), **keys)
    return [row["answer"] for _, row in read_rows(source, default_split)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path) as hub:
        yield hub


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        ("csv", ["007", "1.50", "12345678901234567890123"]),
        ("csv", ["None", "NA", "true"]),
        ("jsonl", ["2020-01-02", "2021-03-04", "2022-05-06"]),
        ("jsonl", [2**53 + 1, 0.5, 7]),
    ],
)
def test_a_folder_reads_like_its_files(suffix, values, tmp_path):
    write(tmp_path, {f"train.{suffix}": encoded(suffix, *values)})
    write(tmp_path, {f"test.{suffix}": encoded(suffix, values[0])})
    assert repr(answers(tmp_path)) == repr(values)
    assert answers(tmp_path, "test") == values[:1]
    assert answers(tmp_path, split="train[1:]+test") == values[1:] + values[:1]
    with pytest.raises(DataError, match=r"no split 'dev'.*train, test"):
        answers(tmp_path, split="dev")


def test_a_glob_reads_its_files_in_order_of_name(tmp_path):
    files = {"b/train-1.csv": encoded("csv", "2"), "a/train-0.jsonl": encoded("jsonl", "1")}
    write(tmp_path, files | {"a/test[1].parquet": encoded("parquet", "3")})
    assert answers(tmp_path / "*" / "train-*") == ["1", "2"]
    assert answers(tmp_path / "**") == ["3", "1", "2"]
    assert answers(tmp_path / "**", limit=2) == ["3", "1"]
    assert answers(tmp_path / "a" / "test[1].parquet") == ["3"]
    with pytest.raises(DataError, match=r"\*\.json: no file matches"):
        answers(tmp_path / "*.json")
    with pytest.raises(DataError, match="`revision` is for data on the Hub"):
        answers(tmp_path / "a", revision="main")


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("data/test-*.parquet", "test"),
        ("aime/**/*.jsonl", "aime"),
        ("*.jsonl", "data"),
        ("hf://datasets/org/sums@v1.0", "sums"),
        ("hf://datasets/org/sums@v1.0/dev.jsonl.gz", "dev"),
    ],
)
def test_a_source_has_a_name_that_suits_a_metric(path, label):
    assert DataSource(path=path).label == label


def test_folders_that_save_to_disk_wrote(tmp_path):
    train, test = (datasets.Dataset.from_list(rows_of(*a)) for a in (["007", "2", "3"], ["4"]))
    train.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    assert answers(tmp_path / "one", "test") == answers(tmp_path / "both") == ["007", "2", "3"]
    assert answers(tmp_path / "both", "test") == answers(tmp_path / "both" / "test") == ["4"]
    with pytest.raises(DataError, match="has no splits"):
        answers(tmp_path / "one", split="test")
    with pytest.raises(DataError, match=r"no split 'dev'.*train, test"):
        answers(tmp_path / "both", split="dev")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_hub_dataset_is_read_at_its_revision(suffix, hub, monkeypatch):
    old = hub.commit({f"data/train.{suffix}": encoded(suffix, "007")})
    pinned = pin_revision(DataSource(path="org/sums"))
    assert pinned.revision == old
    hub.branches["v1"] = old
    new = hub.commit({f"data/train.{suffix}": encoded(suffix, "008")})
    assert pin_revision(pinned) == pinned
    assert answers("org/sums", revision=old) == answers("hf://datasets/org/sums@v1") == ["007"]
    assert answers("org/sums") == answers("hf://datasets/org/sums/data") == ["008"]

    go_offline(monkeypatch)
    assert pin_revision(DataSource(path="org/sums")).revision == new
    assert answers("org/sums") == ["008"]
    with pytest.raises(DataError, match=f"at revision {'1' * 40}"):  # Not another cached copy.
        answers("org/sums", revision="1" * 40)


def test_a_hub_dataset_card_says_which_files_make_a_subset(hub):
    card = "---\nconfigs:\n"
    for name in ("easy", "hard"):
        card += f"- {{config_name: {name}, data_files: [{{split: test, path: {name}/*.jsonl}}]}}\n"
    files = {"easy/a.jsonl": encoded("jsonl", "1"), "hard/a.jsonl": encoded("jsonl", "2020-01-02")}
    hub.commit(files | {"README.md": f"{card}---\n".encode()})
    assert answers("org/sums", "test", subset="easy") == ["1"]
    assert answers("org/sums", "test", subset="hard") == ["2020-01-02"]
    with pytest.raises(DataError, match=r"(?s)easy.*hard"):
        answers("org/sums", "test")


def test_hub_files_and_globs(hub, monkeypatch):
    files = {"a.csv": encoded("csv", "007"), "more/b.csv": encoded("csv", "2")}
    old = hub.commit(files | {"more/deep/c.csv": encoded("csv", "3")}, "refs/pr/1")
    hub.commit({"a.csv": encoded("csv", "new")})
    root = "hf://datasets/org/sums"
    assert pin_revision(DataSource(path=f"{root}@refs/pr/1/a.csv")).revision == old
    for _ in ("online", "offline"):
        assert answers(f"{root}/a.csv") == ["new"]
        assert answers(f"{root}/a.csv", revision=old) == ["007"]
        assert answers(f"{root}@refs/pr/1/**/*.csv") == ["007", "2", "3"]
        assert answers(f"{root}@{old}/more/*.csv") == ["2"]
        ((origin, _),) = read_rows(DataSource(path=f"{root}/*.csv"), "train")
        assert origin == f"{root}/a.csv, line 2"
        go_offline(monkeypatch)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "org/other"}, "org/other: not a local file or folder"),
        ({"path": "org/sums", "revision": "v9"}, "(?s)at revision v9.*Revision Not Found"),
        ({"path": "hf://datasets/org/sums/b.csv"}, "(?s)b.csv: .*Entry Not Found"),
        ({"path": "hf://datasets/org/sums/*.json"}, "no file matches"),
        ({"path": "hf://org/sums/a.csv"}, "write hf://datasets/ORG/NAME/FILE"),
        ({"path": "hf://datasets/org/sums@v1/a.csv", "revision": "v2"}, "give only one"),
    ],
    ids=range(6),
)
def test_what_the_hub_lacks_is_named(keys, message, hub):
    hub.commit({"a.csv": encoded("csv", "1")})
    with pytest.raises(DataError, match=message):
        answers(**keys)


def test_local_sources_are_not_pinned(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org" / "sums").mkdir(parents=True)
    for path in ("org/sums", "org/missing.jsonl", "org/*", "seeds:0-9", "/missing", "./missing"):
        assert pin_revision(DataSource(path=path)) == DataSource(path=path)


USER = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("row", "columns", "prompt", "accepted"),
    [
        ({"text": "q", "label": 7}, {"prompt": "text", "answer": "label"}, "q", ["7"]),
        ({"prompt": "q"}, {"question": "prompt"}, USER, []),
        ({"Messages": "no", "text": "q"}, {"question": "text"}, USER, []),
        ({"prompt": "q", "ground_truth": 1, "label": 7}, {"answer": "label"}, "q", ["7"]),
        ({"prompt": "q", "solution": 1, "label": ""}, {"answer": "label"}, "q", []),
        ({"prompt": "q", "extra": {"gold": [1, 2]}}, {"answer": "extra.gold"}, "q", ["1", "2"]),
        (
            {"question": "7", "answer": "q"},
            {"question": "answer", "answer": "question"},
            USER,
            ["7"],
        ),
        ({"prompt": "q", "answer": 1, "solution": 2}, {"answer": None}, "q", ["2"]),
    ],
)
def test_columns_choose_what_is_read(row, columns, prompt, accepted, tmp_path):
    write(tmp_path, {"a.jsonl": json.dumps(row).encode()})
    ((_, read),) = read_rows(DataSource(path=str(tmp_path / "a.jsonl"), columns=columns), "train")
    read = parse_columns(read)
    assert (parse_prompt(read, DataConfig()), reference_answers(read)) == (prompt, accepted)


def test_columns_find_a_csv_header_and_a_missing_one_is_named(tmp_path):
    write(tmp_path, {"a.csv": b"My sums\ntext;label\nq;007\nr;3,25\n"})
    path, columns = str(tmp_path / "a.csv"), {"question": "text", "answer": "label"}
    (_, good), (_, bad) = read_rows(DataSource(path=path, columns=columns), "train")
    assert good == {"text": "q", "label": "007", "question": "q", "answer": "007"}
    assert "the comma in 3,25" in str(bad)
    (_, bad), _ = read_rows(DataSource(path=path, columns=columns | {"answer": "gold"}), "train")
    assert "reads answer from gold, which this row lacks (its columns are text, label)" in str(bad)
