import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from open_rl import make_plan
from open_rl.config import DataConfig, DataSource
from open_rl.data.rows import parse_columns, parse_prompt, reference_answers
from open_rl.data.sources import read_rows
from open_rl.errors import ConfigError, DataError

ROWS = [{"question": 'one, "two"; 3?', "answer": "007"}, {"question": "a\nb?", "answer": "1.50"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'question,answer\n"one, ""two""; 3?",007\n"a\nb?",1.50\n'
USER = [{"role": "user", "content": "q"}]


def parsed(row, **options):
    columns = parse_columns(row)
    return parse_prompt(columns, DataConfig(**options)), reference_answers(columns)


def read(path, **options):
    return [parsed(row) for _, row in read_rows(DataSource(path=str(path), **options), "train")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", "My problems, 2026\n\n" + CSV.replace("question,answer", "Question, ANSWER ")),
        ("a.csv", 'sep=;\nquestion;answer;\n"one, ""two""; 3?";007;\n"a\nb?";1.50;\n'),
        ("a.tsv", 'question\tanswer\none, "two"; 3?\t007\n"a\nb?"\t1.50\n'),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == [parsed(row) for row in ROWS]


def test_parquet_gzip_and_dataset_repositories(tmp_path):
    expected = [parsed(row) for row in ROWS]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    assert read(tmp_path / "a.jsonl.gz") == expected
    # Laid out as on the Hub, and read by the same call.
    repository = tmp_path / "repository"
    (repository / "main").mkdir(parents=True)
    for split, rows in {"train": ROWS, "test": ROWS[1:]}.items():
        pq.write_table(pa.Table.from_pylist(rows), repository / "main" / f"{split}.parquet")
    (repository / "README.md").write_text(
        "---\nconfigs:\n- {config_name: main, data_dir: main}\n---"
    )
    assert read(repository / "main" / "train.parquet") == read(repository) == expected
    assert read(repository, subset="main", split="test") == expected[1:]
    assert read(repository, limit=1) == expected[:1]
    with pytest.raises(DataError, match=r"split .dev.*test"):
        read(repository, split="dev")


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"messages": USER, "ground_truth": "5", "dataset": "gsm8k"}, USER, ["5"]),
        (
            {"messages": [*USER, {"role": "assistant", "content": "5"}], "ground_truth": ["5"]},
            USER,
            ["5"],
        ),
        ({"messages": json.dumps(USER), "ground_truth": 0}, USER, ["0"]),
        ({"prompt": [{**USER[0], "name": None}], "solution": "x"}, USER, ["x"]),
        ({"prompt": USER, "reward_model": {"ground_truth": "34"}}, USER, ["34"]),
        ({"prompt": repr(USER), "answer": 1}, USER, ["1"]),
        ({"prompt": json.dumps(USER, indent=1), "answer": 1}, USER, ["1"]),
        (
            {"conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "5"}]},
            USER,
            [],
        ),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}]}, USER, []),
        (
            {"problem": "q", "solution": "\\boxed{2}\n#### Check\n1"},
            USER,
            ["\\boxed{2}\n#### Check\n1"],
        ),
        ({"prompt": "q", "answer": 5.0}, "q", ["5"]),
        ({"question": "q", "answer": "9 + 9 = <<9+9=18>>18\n#### 18"}, USER, ["18"]),
        ({"problem": "q", "solution": "long", "answer": "\\frac12"}, USER, ["\\frac12"]),
        ({"problem": "q", "answer": float("nan")}, USER, []),
    ],
)
def test_row_forms(row, prompt, answers):
    assert parsed(row) == (prompt, answers)


def test_plain_prompts_can_be_wrapped():
    assert parsed({"prompt": "q"}, wrap_prompts=True)[0] == USER
    assert parsed({"prompt": "q"}, system_prompt="s")[0] == [
        {"role": "system", "content": "s"},
        *USER,
    ]


@pytest.fixture
def plan(tiny_model, tmp_path):
    def plan(content, name="a.jsonl", *, data=(), **sections):
        text = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(text)
        data = {"train": str(tmp_path / name), **dict(data)}
        return make_plan(
            tiny.config(tiny_model(), data=data, rollout={"max_tokens": 200}, **sections)
        )

    return plan


def test_bos_appears_once_however_the_prompt_is_given(plan):
    prefilled = [*USER, {"role": "assistant", "content": "so"}]
    rows = [{"prompt": prompt, "answer": 1} for prompt in ("q", "<bos>q", USER, prefilled)]
    result = plan("\n".join(map(json.dumps, rows)))
    texts = [result.model.tokenizer.decode(task.prompt_ids) for task in result.train]
    assert texts == ["<bos>q", "<bos>q", "<bos>u:q<end>\na:", "<bos>u:q<end>\na:so"]


def test_every_bad_row_is_named_in_one_pass(plan):
    lines = [
        '{"question": "fine", "answer": 1}',
        "",
        '{"question": "cut',
        '{"text": "q"}',
        '{"question": "q"}',
        '{"messages": [{"role": "robot", "content": "q"}], "answer": 1}',
        '"words"',
        json.dumps({"question": "x" * 100, "answer": 1}),
        '{"question": "\\ud800", "answer": 1}',
        '{"question": ' + "[" * 100_000,
    ]
    with pytest.raises(DataError) as error:
        plan("\n".join(lines))
    assert dict(
        re.findall(r"a\.jsonl, line (\d+): (\w+ \w+)", str(error.value).replace("[0]", ""))
    ) == {
        "3": "not valid",
        "4": "no prompt",
        "5": "no answer",
        "6": "messages has",
        "7": "expected an",
        "8": "the prompt",
        "9": "the text",
        "10": "nested too",
    }
    assert "has 107 tokens, but replies of 200 leave 56" in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "\n[\n{,}]", "line 3"),
        ("a.csv", "input,output\nq,1\n", "found no header"),
        ("a.csv", "question,answer\nq,1,000\n", "line 2: 3 cells under 2 columns"),
        ("a.csv", 'question,answer\n"q,1\nr,2\n', "line 2: not valid CSV"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "same name"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:10] + b"\xff" * 9, "decompressing"),
        (
            "a.csv",
            "question,answer,dataset\nq,1,gsm8k\nq,{},ifeval\n",
            "line 3: its dataset, ifeval",
        ),
        ("a.csv", "question;answer\nq;3,25\n", "line 2: the comma in 3,25"),
        ("a.xlsx", "", "unknown file type"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(plan, name, content, message):
    with pytest.raises(DataError, match=rf"{name}.*{message}"):
        plan(content, name)


def test_long_prompts_can_be_left_out_of_training_but_not_of_evaluation(plan, tmp_path):
    text = JSONL + json.dumps({"question": "x" * 100, "answer": 1})
    result = plan(text, data={"skip_long_prompts": True})
    assert (len(result.train), len(result.skipped[0].rows)) == (2, 1)
    with pytest.raises(DataError, match="line 3: the prompt has 107"):
        plan(text, data={"skip_long_prompts": True, "eval": str(tmp_path / "a.jsonl")})
    with pytest.raises(ConfigError, match=r"trainer\.pack_length"):
        plan(JSONL, trainer={"pack_length": 200})
