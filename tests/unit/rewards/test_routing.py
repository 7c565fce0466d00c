"""Which verifier judges a row, in a run and under `open-rl score`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

import tiny
from open_rl import make_plan
from open_rl.cli import main
from open_rl.errors import ConfigError, DataError, RewardError

ADD = "```python\ndef add(a, b):\n    return a + b\n```"
TESTS = ["assert add(1, 2) == 3"]


@pytest.fixture
def score(tmp_path, capfd):
    def score(rows, *options, status=0, as_csv=False):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        if as_csv:
            pd.DataFrame(rows).to_csv(file := str(tmp_path / "rows.csv"), index=False)
        assert main(["score", file, "--json", *options]) == status
        out, error = capfd.readouterr()
        lines = [json.loads(line) for line in out.splitlines()]
        assert all(line.keys() == {"reward"} for line in lines)
        return [line["reward"] for line in lines], error

    return score


@pytest.mark.slow
def test_a_rows_dataset_picks_its_verifier(score):
    rows = [
        {"dataset": "gsm8k", "ground_truth": "3", "completion": "It is 3."},
        {"dataset": "MATH", "ground_truth": "3", "completion": "\\boxed{-3}"},
        {"dataset": ["math"], "ground_truth": ["\\frac12"], "completion": "0.5"},
        {"dataset": "code", "ground_truth": TESTS, "completion": ADD},
        {"dataset": ["code"], "ground_truth": [json.dumps(TESTS)], "completion": ADD},
        {"dataset": ["code"], "ground_truth": TESTS, "completion": "import os; os._exit(0)"},
        {"dataset": "choice", "answer": "B", "completion": [{"role": "assistant", "content": "B"}]},
        {"dataset": ["math", "exact"], "ground_truth": ["3", "It is 3"], "completion": "It is 3"},
    ]
    rewards = [1, 0, 1, 1, 1, 0, 1, 2]
    assert score(rows)[0] == score(rows, as_csv=True)[0] == rewards
    assert score(rows[:2], "--reward", "auto", "--reward", "math")[0] == [1, 0]


@pytest.mark.slow
def test_a_row_can_say_that_its_reply_was_cut_off(score):
    flags = [{"truncated": True}, {"truncated": False}, {}, {"truncated": True, "limit": "turns"}]
    rows = [{"dataset": "math", "answer": 18, "completion": "It is 18"} | flag for flag in flags]
    assert score(rows)[0] == score(rows, as_csv=True)[0] == [0, 1, 1, 1]
    assert "line 1: `truncated` must be" in score([rows[0] | {"truncated": "?"}], status=1)[1]


@pytest.mark.slow
def test_wrong_answers_timeouts_and_failures_are_counted_apart(score):
    rows = [{"tests": TESTS, "completion": text} for text in (ADD, "1 / 0", "", "while 1: pass")]
    rows.append({"tests": ["import absent_module\nassert add(1, 2)"], "completion": ADD})
    rewards, summary = score(rows, "--reward", "{name: code, options: {seconds: 0.3}}")
    assert rewards == [1, 0, 0, 0, None]
    assert "mean reward 0.25: 2 wrong, 1 timed out, 1 failed, 1 abstained" in summary
    assert "rows.jsonl, line 5: (failed, abstained) code: " in summary


def test_a_listed_dataset_goes_to_its_reward_whose_prints_stay_out_of_the_json(score, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, bonus):\n print('hi')\n return [bonus]")
    mine = {"name": f"{tmp_path}/mine.py:f", "datasets": "IFEval", "options": {"bonus": 7}}
    rows = [{"dataset": name, "answer": 3, "completion": "3"} for name in ("ifeval", "gsm8k")]
    assert score(rows, "--reward", "auto", "--reward", json.dumps(mine))[0] == [7, 1]


def test_a_row_that_cannot_be_scored_is_named_before_any_is(score):
    good = {"dataset": "math", "answer": 3, "completion": "3"}
    rows = [good, good | {"dataset": "gsm8"}, good | {"dataset": None}, good | {"completion": None}]
    rewards, error = score([*rows, good | {"dataset": "code"}], status=1)
    assert rewards == [] and "line 1" not in error
    for cause in [
        "line 2: no verifier is known for its dataset, gsm8; did you mean gsm8k?",
        "line 3: it has no `dataset`",
        "line 4: it has no `completion`",
        "line 5: ",
    ]:
        assert cause in error


@pytest.mark.slow
def test_the_judge_and_the_shape_rewards_run_in_their_workers(score):
    class Grader(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = self.rfile.read(int(self.headers["Content-Length"]))
            verdict = "Score: 8" if b"Paris" in asked else "No idea."
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            choice = {"message": {"content": verdict}, "finish_reason": "stop"}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    rows = [
        {"prompt": "Where? <think>", "completion": text, "completion_ids": [5] * 9}
        for text in ("Hm.</think>Paris", "Hm.</think>Rome")
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        judge = json.dumps({"name": "judge", "options": {"url": url, "model": "m"}})
        overlong = "{name: overlong, options: {max_tokens: 10}}"
        rewards, _ = score(rows, "--reward", judge, "--reward", "format", "--reward", overlong)
        server.shutdown()
    assert rewards == [pytest.approx(0.8 + 1 - 0.5), None]


@pytest.mark.slow
def test_every_gsm8k_solution_passes(gsm8k, score):
    rows = [row | {"completion": row["answer"]} for row in tiny.read_jsonl(gsm8k / "test.jsonl")]
    assert score(rows, "--reward", "math")[0] == [1] * 1319


@pytest.mark.slow
def test_every_humaneval_solution_passes_and_no_empty_body(humaneval, score):
    both = [
        row | {"completion": text} for row in humaneval for text in (row["canonical_solution"], "")
    ]
    assert score(both, "--reward", "code")[0] == [1, 0] * 164
    assert score(both, "--reward", "code", as_csv=True)[0] == [1, 0] * 164


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        ([], DataError, "line 2: no verifier is known for its dataset, poetry"),
        ({"name": "math", "datasets": "gsm8k"}, DataError, "line 2: no reward lists its dataset"),
        (["math", "code"], DataError, "line 1: "),
        (["math", {"name": "format", "datasets": "poety"}], DataError, "did you mean poetry"),
        (["auto", "format"], DataError, "poetry"),
        ({"name": "format", "options": {"patern": "a"}}, ConfigError, "did you mean pattern"),
        ("judge", ConfigError, "url: this key is required"),
        ("codes", RewardError, "did you mean code"),
    ],
)
def test_a_reward_that_would_not_judge_is_an_error_before_training(
    reward, error, message, tiny_model, tmp_path
):
    rows = [{"question": "q", "answer": 1, "dataset": name} for name in ("gsm8k", "poetry")]
    data = {"train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(error, match=message):
        make_plan(tiny.config(tiny_model(), data=data, reward=reward, rollout={"max_tokens": 8}))


def test_a_reward_for_an_eval_set_alone_is_tried_on_its_longer_prompt(tiny_model, tmp_path):
    short = {"question": "q", "answer": "a", "dataset": "exact"}
    long = {"question": "which of these is right?", "answer": "B", "dataset": "choice"}
    data = {"train": [short], "eval": [long]}
    data = {key: tiny.write_jsonl(tmp_path / f"{key}.jsonl", rows) for key, rows in data.items()}
    plan = make_plan(tiny.config(tiny_model(), data=data, reward="auto", rollout={"max_tokens": 8}))
    assert len(plan.rewards) == 2
    assert plan.train_limits.prompt_tokens < plan.eval_limits.prompt_tokens
