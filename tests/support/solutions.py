"""Small programs with their tests, and the reward that the code verifier gives a reply."""

from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.code.verifier import Code

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 3\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
SCRIPT = "print(sum(map(int, input().split())))\n"
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2\n", "output": "4\n"}]


def reward(text, tests=ASSERTS, prompt="", **options):
    row = tests if isinstance(tests, dict) else {"tests": tests}
    verifier = Code(**options)
    assert verifier.problem(row) is None
    score = verifier.judge(Reply(text, prompt or row.get("prompt", "")), row)
    assert not score.timed_out
    return score.reward


def fenced(code, tag="python"):
    return f"```{tag}\n{code}```\n"
