"""What tables make of lists and quotes, and which prompt a row's columns give."""

import csv
import json
import random

import datasets
import numpy as np
import pandas as pd
import pytest

from open_rl.config import DataConfig, DataSource
from open_rl.data.cells import decoded
from open_rl.data.rows import parse_columns, parse_demonstration, parse_prompt, reference_answers
from open_rl.data.sources import read_rows
from open_rl.errors import DataError
from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.choice.verifier import Choice


def user(text):
    return {"role": "user", "content": text}


def read(path):
    return [row for _, row in read_rows(DataSource(path=str(path)), "train")]


def prompt_of(row, **options):
    return parse_prompt(parse_columns(row), DataConfig(**options))


@pytest.mark.parametrize(
    "value",
    [
        ["3", "4"],
        ["it's", 'say "a"', "a' 'b", "\\frac{1}{2}", "x\ny", "array(1), dtype=int", "..."],
        [f"answer number {n}" for n in range(30)],
        [3, -4, 100],
        [0.5, 1.0, -2.25],
        [True, False],
        [["a", "b"], ["c"], []],
        [[1, 2], [3]],
        [user("q"), {"role": "assistant", "content": None}],
        {"text": ["x", "y"], "label": ["A", "B"], "start": [1, 2], "score": 0.5},
    ],
    ids=range(10),
)
def test_a_value_survives_the_csv_that_datasets_writes(value, tmp_path):
    datasets.Dataset.from_list([{"question": "q", "value": value}]).to_csv(tmp_path / "a.csv")
    assert decoded(read(tmp_path / "a.csv")[0]["value"]) == value


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        (np.array(["3", "4"]), ["3", "4"]),
        (["3", "4"], ["3", "4"]),
        (list(np.array(["3", "4"])), ["3", "4"]),
        (list(np.array([3, 4])), ["3", "4"]),
        (np.array([3, 14]), ["3", "14"]),
        (np.array([0.5, -1]), ["0.5", "-1"]),
        ("[3, 4]", ["[3, 4]"]),
        ("[3 - 4]", ["[3 - 4]"]),
        ("{1, 2}", ["{1, 2}"]),
        ("['a' is first]", ["['a' is first]"]),
    ],
    ids=range(10),
)
def test_answers_in_the_csv_that_pandas_writes(cell, answers, tmp_path):
    pd.DataFrame([{"question": "q", "answer": cell}]).to_csv(tmp_path / "a.csv")
    assert reference_answers(parse_columns(*read(tmp_path / "a.csv"))) == answers


@pytest.mark.parametrize("kind", [int, str])
def test_a_list_that_numpy_has_shortened_is_refused(kind, tmp_path):
    row = {"question": "q", "answer": np.arange(2000).astype(kind)}
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match="answer is a list that NumPy has shortened"):
        parse_columns(*read(tmp_path / "a.csv"))


def test_a_row_of_verl_survives_csv(tmp_path):
    row = {"prompt": [user("q"), user("r")], "reward_model": {"ground_truth": ["3", "4"]}}
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    (columns,) = read(tmp_path / "a.csv")
    assert (prompt_of(columns), reference_answers(columns)) == (row["prompt"], ["3", "4"])


def test_a_tsv_without_quoting_keeps_its_rows_whatever_their_quotes(tmp_path):
    forms = ["plain", '"opens', 'closes 5"', 'has "one" inside', '"starts" so', 'odd " one']
    rng = random.Random(0)
    for _ in range(300):
        rows = [[rng.choice(forms), rng.choice(["1", '2"'])] for _ in range(rng.randint(1, 6))]
        lines = ["question\tanswer", *map("\t".join, rows)]
        (tmp_path / "a.tsv").write_text("\n".join(lines) + "\n")
        assert [list(row.values()) for row in read(tmp_path / "a.tsv")] == rows, lines


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_quoted_cells_of_several_lines_stay_whole(delimiter, tmp_path):
    texts = [
        "Hello, world\nand again",
        "Take f(x,y)\nand solve",
        "It costs 1,200\nHow much?",
        "so\n#### 1,200",
        "def f():\n\treturn 1",
        'a "b"\n\nc',
        "so\n(1,2)",
    ]
    rows = [row for text in texts for row in ([text, "3"], ["What is it?", text])]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["question", "answer"], *rows])
    assert [list(row.values()) for row in read(tmp_path / "a.csv")] == rows


@pytest.mark.parametrize("table", ["name\tage\nBob\t3\nWho is it?", "a\tb\tc\td\ne\tf"])
def test_a_table_inside_a_cell_of_a_tsv_stays_whole(table, tmp_path):
    rows = [{"id": "1", "question": table, "answer": "Bob"}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert read(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize(
    "lines",
    [
        ['"Opens,1', "fine,2", 'a 5",3'],
        ['"Opens,Paris', "fine,2", 'a 5",3'],
        ['Opens,"1', "fine,2", 'a 5",3'],
        ['"Opens" so,1', "fine,2", 'a 5",3'],
    ],
)
def test_a_stray_quote_in_a_csv_costs_only_its_own_row(lines, tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["question,answer", *lines, '"x, y",4']))
    (origin, bad), *rest = read_rows(DataSource(path=str(tmp_path / "a.csv")), "train")
    assert origin.endswith("line 2") and "check its quotes" in str(bad)
    assert [(origin[-1], *row.values()) for origin, row in rest] == [
        ("3", "fine", "2"),
        ("4", 'a 5"', "3"),
        ("5", "x, y", "4"),
    ]


CITIES = ["Rome", "Paris", "Oslo"]
LINES = "A. Rome\nB. Paris\nC. Oslo"


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": CITIES, "answer": 1},
        {"Options": json.dumps(CITIES), "answer": "B"},
        {"choices": str(np.array(CITIES)), "answer": "Paris"},
        {"choices": {"text": CITIES, "label": list("ABC")}, "answerKey": "B"},
        {"choices": {"text": CITIES, "label": list("123")}, "answerKey": "2"},
        {"choices": {"text": CITIES[::-1], "label": list("CBA")}, "answerKey": "B"},
        {"options": {"b": "Paris", "a": "Rome", "c": "Oslo", "d": None}, "answer": "b"},
        {"options": ["A)Rome", "B) Paris", "C)Oslo"], "answer": "B"},
        {
            "choices": [{"label": k, "text": t} for k, t in zip("ABC", CITIES, strict=True)],
            "answer": "B",
        },
        {"A": "Rome", "B": "Paris", "C": "Oslo", "D": "", "answer": "B"},
        {"option_a": "Rome", "option_b": "Paris", "option_c": "Oslo", "answer": "B"},
        {"choices": [*CITIES, None, ""], "answer": "B"},
        {"options": [{"key": "ABC"[i], "value": t} for i, t in enumerate(CITIES)], "answer": "B"},
    ],
    ids=range(13),
)
def test_the_prompt_shows_the_options_under_the_letters_that_are_judged(columns):
    row = {"question": "Which?", **columns}
    assert prompt_of(row) == [user(f"Which?\n\n{LINES}")]
    assert [Choice().judge(Reply(letter), row).reward for letter in "ABC"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Which?"}, f"Which?\n\n{LINES}\n"),
        ({"prompt": "Q: Which?\nAnswer:"}, f"Q: Which?\n\n{LINES}\n\nAnswer:"),
        ({"prompt": "user: Which?"}, [user(f"Which?\n\n{LINES}")]),
        ({"messages": [user("Hi"), user("Which?")]}, [user("Hi"), user(f"Which?\n\n{LINES}")]),
        ({"question": "Rome, Paris or Oslo?"}, [user(f"Rome, Paris or Oslo?\n\n{LINES}")]),
        (
            {"question": "A. It is. B. It is not. C. Both"},
            [user(f"A. It is. B. It is not. C. Both\n\n{LINES}")],
        ),
    ],
    ids=range(6),
)
def test_where_the_options_go(row, prompt):
    row = row | {"choices": CITIES, "answer": "B"}
    assert prompt_of(row) == prompt_of(row) == prompt  # The row itself is not changed.


def test_a_demonstration_shows_the_options_too():
    row = {"question": "Which?", "choices": CITIES, "answer": "B"}
    assert parse_demonstration(row, DataConfig())[0]["content"] == f"Which?\n\n{LINES}"


@pytest.mark.parametrize(
    ("question", "columns"),
    [
        (f"Which?\n{LINES}", {"choices": CITIES}),
        ("Which? (a) rome (b) paris (c) oslo", {"choices": CITIES}),
        ("Which?\n**A:** Rome\n**B:** Paris\n**C:** Oslo", {"choices": CITIES}),
        (r"Find x. $\textbf{(A)}\ 3 \qquad\textbf{(B)}\ 4$", {"choices": ["$3$", "$4$"]}),
        ("1. Rome 2. Paris 3. Oslo", {"choices": {"text": CITIES, "label": list("123")}}),
        ("Which, (A) or (B)?", {"choices": ["A", "B"]}),
        ("Play.", {"options": {"size": 3}}),
        ("Play.", {"options": "fast"}),
        ("Add them.", {"A": 1, "B": 2}),
        ("Add them.", {"A": 1, "B": 2, "C": 3, "answer": 6}),
    ],
    ids=range(10),
)
def test_options_are_neither_doubled_nor_made_up(question, columns):
    assert prompt_of({"question": question, **columns}) == [user(question)]


SYSTEM, REPLY = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "2"}


@pytest.mark.parametrize(
    "messages",
    [
        [user("What is 1 + 1?")],
        [user("Two\n\nparagraphs.\n")],
        [SYSTEM, user("q")],
        [SYSTEM, user("q"), REPLY, user("And?")],
        [user("Fix this YAML:\nuser: root\nsystem: linux")],
    ],
)
def test_a_conversation_that_dolci_has_flattened_is_a_conversation(messages):
    flat = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    assert (
        prompt_of({"prompt": flat})
        == prompt_of({"prompt": f" {flat}"}, wrap_prompts=True)
        == messages
    )
    with_system = prompt_of({"prompt": flat}, system_prompt=SYSTEM["content"])
    assert with_system == [SYSTEM, *(message for message in messages if message != SYSTEM)]


@pytest.mark.parametrize("text", ["User: q\nAssistant:", "user: q\nassistant:", "system: x = 1"])
def test_a_text_that_is_written_to_be_continued_stays_plain(text):
    assert prompt_of({"prompt": text}) == text


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"context": "It is red. ", "question": "Colour?"}, "It is red.\n\nColour?"),
        ({"Passage": "It is red.", "question": "It is red. Colour?"}, "It is red. Colour?"),
        ({"context": ["It is red.", "Very."], "question": "Hue?"}, "It is red.\n\nVery.\n\nHue?"),
        ({"context": {"id": 7}, "question": "Colour?"}, "Colour?"),
        (
            {"article": "It is red.", "question": "Colour?", "options": ["red", "blue"]},
            "It is red.\n\nColour?\n\nA. red\nB. blue",
        ),
    ],
)
def test_a_question_comes_with_the_passage_that_it_is_about(row, text):
    assert prompt_of(row) == [user(text)]
