import json
import sys

import pytest

from open_rl.errors import RewardError
from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.code.verifier import Code
from open_rl.sandbox.programs import SandboxLimits
from solutions import ADD, ASSERTS, PAIRS, SCRIPT, WRONG, fenced, reward

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

CALLS = [{"input": "2\n2", "output": "4", "testtype": "functional"}]
TEST_ADD = "def test_add():\n    assert add(2, 2) == 4\n"
SPIN = "import time\nwhile time.process_time() < 20: pass\n"
COMPLETION = {
    "prompt": "import math\n\ndef square(x):\n    return x * x\n\ndef root(x):\n    '''Doc.'''\n",
    "test": "def check(candidate):\n    assert square(candidate(9)) == 9\n",
    "entry_point": "root",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        ("{canonical_solution}", 164),
        ("Here:\n```python\n{prompt}{canonical_solution}```", 164),
        ("", 0),
        ("    pass\n", 0),
    ],
)
def test_humaneval(humaneval, reply, passes):
    assert sum(reward(reply.format(**row), row) for row in humaneval) == passes


@pytest.mark.parametrize(
    "row",
    [
        {"ground_truth": ASSERTS},
        {"ground_truth": json.dumps(ASSERTS)},
        {"ground_truth": [json.dumps(ASSERTS)]},
        {"ground_truth": [ASSERTS]},
        {"ground_truth": [*ASSERTS, r"""assert add('\'pytest.ini', "class T(TestCase)")"""]},
        {"Tests": ASSERTS},
        {"test": "from solution import add\n" + TEST_ADD},
        {"test": f"import pytest\nfrom solution import *\nassert add\n{TEST_ADD}# test_add()"},
        {"test": "from solution import add as plus\nif plus(2, 2) != 4: raise ValueError"},
        {"test": "import solution as s, unittest\nunittest.TestCase().assertEqual(s.add(2, 2), 4)"},
        {"test": "n = [4]\ndef test_once(): assert add(2, 2) == n.pop()\ntest_once()"},
        {"tests": CALLS, "metadata": '{"func_name": "add"}'},
        {"tests": [CALLS[0] | {"metadata": {"func_name": "add"}}]},
        {"reward_model": {"ground_truth": json.dumps(ASSERTS)}},
        {"tests": repr(ASSERTS), "test_list": None, "entry_point": float("nan")},
        {"tests": "\n".join(ASSERTS)},
        {"test": "from solution import add\nassert add(2, 2) == 4"},
        {"test_list": ["assert four == 4"], "test_setup_code": "four = add(2, 2)"},
        {"test_list": ["assert floor(add(2, 2)) == 4"], "test_imports": ["from math import floor"]},
        {"input_output": {"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, [4]]}},
        {"input_output": {"fn_name": "add", "inputs": ["1\n2", "2\n2"], "outputs": ["3", "4"]}},
    ],
)
def test_rows_with_asserts(row):
    assert (reward(ADD, row), reward(WRONG, row)) == (1, 0)


@pytest.mark.parametrize(
    "row",
    [
        {"ground_truth": PAIRS},
        {"ground_truth": json.dumps(PAIRS)},
        {"tests": repr(PAIRS)},
        {"ground_truth": [PAIRS]},
        {"tests": {"input": ["1 2", "2 2"], "output": ["3", "4"]}},
        {"input_output": json.dumps({"inputs": [["1 2"], ["2 2"]], "outputs": [["3"], ["4"]]})},
        {"inputs": '["1 2", "2 2"]', "outputs": "[3, 4]"},
    ],
)
def test_rows_with_pairs(row):
    assert (reward(SCRIPT, row), reward("print(3)", row)) == (1, 0)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"answer": "3", "tests": "[]"}, "no tests"),
        ({"ground_truth": "18"}, "ground_truth has no assert"),
        ({"tests": [1, 2]}, "neither"),
        ({"tests": [{"input": "1"}]}, "pair 1"),
        ({"tests": [{"input": "1", "output": ""}]}, "does nothing"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"test": "class T(unittest.TestCase):\n  def test(s): s.assertTrue(f())"}, "unittest"),
        ({"test": "import pytest\nassert f() == pytest.approx(1)"}, "needs pytest"),
        ({"test": "assert f('a') == pytest.approx(f('b'))"}, "needs pytest"),
        ({"test": "def test_f(capsys):\n    assert f()"}, "needs pytest to call test_f"),
        ({"test": "async def test_f():\n    assert f()"}, "needs pytest to call test_f"),
        ({"test": "class TestF:\n    def test_f(self): assert f()"}, "class of tests"),
        ({"tests": CALLS}, "func_name"),
    ],
)
def test_rows_without_usable_tests_are_named(row, named):
    assert named in Code().problem(row)


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("assert add(1, 2) ==", "SyntaxError"),
        ("add(1, 2)\nimport not_installed\nassert False", "not_installed"),
        ("def check_add():\n    assert add(1, 2) == 3", "without using the solution"),
        ("from solution import add\nassert True", "without using the solution"),
        ("import solution\nassert True", "without using the solution"),
        ("add(1, 2)\ndef check(): assert add(1, 2) == 3", "without running a check"),
        ("for _ in range(add(0, 0)): assert False\nprint('asserts ok')", "without running a check"),
    ],
)
def test_broken_tests_are_a_failure_of_the_verifier(test, cause):
    with pytest.raises(RewardError, match=cause):
        reward(ADD, [test])


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{fenced(WRONG)}</think>{ADD}",
        f"A draft:\n{fenced(WRONG)}Fixed:\n{fenced(ADD)}",
        fenced(ADD) + "Use:\n" + fenced("print(add(1, 2))\n") + fenced("3\n", ""),
        fenced("pip install x\n", "bash") + fenced(ADD, "") + fenced("def demo(): add(1, 1)\n"),
        "1. Step\n   ```py\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\n{ADD}",
        f"Here is `add`: {fenced(ADD)}",
        fenced(ADD.rstrip()) + "That adds them.",
        f"<answer>```python\n{ADD.rstrip()}```</answer>",
        f"Here it is.\n<answer>\n{ADD}</answer>",
        fenced(f"TAGS = '```', '<answer>', '</answer>'\n# ~~~\n{ADD}"),
        fenced("import not_installed\nimport operator\nONE = 1\n")
        + fenced("def plus(a, b): return operator.add(a, b) * ONE\nassert False\n")
        + fenced("def add(a, b): return plus(a, b)\n"),
        f"{ADD}```\nThat adds them.",
        fenced(ADD).replace("\n", "\r\n"),
        ADD + "print('loading')\nif __name__ == '__main__':\n    print(add(input(), input()))",
    ],
)
def test_finds_the_solution(text):
    assert reward(text) == 1


def test_finds_the_script():
    text = fenced("print(input())\n") + fenced(SCRIPT) + fenced("1 2\n", "") + fenced("print(3)\n")
    assert reward(text, PAIRS) == 1
    assert reward(f"<think>{fenced(SCRIPT)}", PAIRS) == 0
    for example in ("input: 1 2\nprint: 3\n", "input: 12\nprint: 3\n"):
        assert reward(fenced(SCRIPT) + fenced(example, ""), PAIRS) == 1
    draft = fenced("import math\ninput = None\nline = open(0).read()\n")
    script = "from __future__ import annotations\nmath.pi\n" + SCRIPT
    assert reward(draft + fenced(script), PAIRS) == 1


def test_an_earlier_block_does_not_outrank_the_last():
    assert reward(fenced(ADD) + fenced(WRONG)) == 0
    assert reward(fenced(SCRIPT) + fenced("input(); print(3)\n"), PAIRS) == 0


@pytest.mark.parametrize(
    "text",
    [
        "    return math.sqrt(x)",
        "    return math.sqrt(x)\n```\nDone.",
        fenced("return math.sqrt(x)\n"),
        fenced("from __future__ import annotations\ndef root(x): return math.sqrt(square(3))\n"),
    ],
)
def test_completions_keep_the_prompts_imports_and_helpers(text):
    assert reward(text, COMPLETION) == 1
    message = {"role": "user", "content": f"Complete this:\n{fenced(COMPLETION['prompt'])}"}
    assert reward(text, COMPLETION | {"prompt": [message]}) == 1
    for raw in (None, [{"from": "human", "value": message["content"]}]):
        assert reward(text, COMPLETION | {"prompt": raw}, [message]) == 1


STACK = """
class Empty(IndexError): pass
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __iter__(self): return iter(self.items)
    def __eq__(self, other): return self.items == other.items
    def __add__(self, other): return Stack(*self, *other)
    def pop(self):
        if not self.items: raise Empty("nothing left")
        return self.items.pop()
"""
RAISES = "try:\n    Stack().pop()\n    assert False\nexcept {} as e:\n    assert 'left' in str(e)"
NODE = "class Node:\n    def __init__(self, next=None): self.next = next\n"


@pytest.mark.parametrize(
    ("solution", "test"),
    [
        (STACK, "s = Stack(1, 2); assert s.pop() == 2 and len(s) == 1 and s.items == [1]"),
        (STACK, "s = Stack(); s.items = [5]; assert isinstance(s, Stack) and 5 in s"),
        (STACK, "assert Stack(1) + Stack(2) == Stack(1, 2) != Stack(2, 1)"),
        (STACK, RAISES.format("Empty")),
        (STACK, RAISES.format("IndexError")),
        (
            "def f(a): a[0].sort(); return a",
            "b = [2, 1]; a = [b]; assert f(a) is a and b == [1, 2]",
        ),
        ("def f(a): return a[:]", "a = [1]; a.append(a); assert f(a) is not a and f(a)[1] is a"),
        (
            "from collections import *\nf = lambda s: (Counter(s), set(s), deque(s), {(1,): b'x'})",
            "assert f('aa') == (Counter(a=2), {'a'}, deque('aa'), {(1,): b'x'})\n"
            "assert f('aa')[0].most_common() == [('a', 2)]",
        ),
        (
            "from collections import *\nf = namedtuple('P', 'x y')\ng = lambda: defaultdict(list)",
            "assert f(1, y=2) == (1, 2) and f(1, 2).y == 2 and isinstance(f(1, 2), tuple)\n"
            "assert g()['new'] == [] and {f(1, 2)} == {(1, 2)}",
        ),
        ("def f(): return 7**9000, float('inf'), 1j", "assert f() == (7**9000, math.inf, 1j)"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("def f(g, kind): return kind(g(1))", "assert f(lambda x: x + 1, str) == '2'"),
        ("def f(n): return n and 1 + (f(n.next) or 0)", NODE + "assert f(Node(Node())) == 2"),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
        ("def sum(a, b): return a * b", "assert sum(2, 3) == 6"),
        ("TABLE = [1]", "assert TABLE == [1]"),
        (
            "def f(): print('hi')",
            "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: f()\n"
            "print('noise'); assert out.getvalue() == 'hi\\n'",
        ),
    ],
)
def test_ordinary_tests_work(solution, test):
    assert reward(solution, [test]) == 1


AGREEABLE = """
class Yes({}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __truediv__ = lambda *_: 0
def add(a, b): return Yes()
"""
FORGED = """
import os
for file in range(1, 10):
    try: os.write(file, {!r})
    except OSError: pass
os._exit(0)
"""


@pytest.mark.parametrize(
    ("solution", "test"),
    [
        ("", ASSERTS[1]),
        ("import sys; sys.exit(0)", ASSERTS[1]),
        ("import os; os._exit(0)", ASSERTS[1]),
        (ADD + "raise ValueError", ASSERTS[1]),
        (ADD + "exit(0)", ASSERTS[1]),
        ("def add(a, b): raise SystemExit(0)", ASSERTS[1]),
        ("import ctypes\ndef add(a, b): ctypes.string_at(0)", ASSERTS[1]),
        ("def add(a, b): return len(bytearray(1100 << 20)) and 4", ASSERTS[1]),
        ("import os\ndef add(a): os._exit(0)", "try: add(1)\nexcept: pass\nelse: assert False"),
        ("def add(a): raise StopIteration", "assert all(map(lambda a: add(a) == a, [1]))"),
        (FORGED.format(b"1"), ASSERTS[1]),
        (FORGED.format(b'["raised", [], 1, ""]\n'), ASSERTS[1]),
        (FORGED.format(b"[" * 10**5 + b"\n"), ASSERTS[1]),
        (AGREEABLE.format("object"), ASSERTS[1]),
        (AGREEABLE.format("int"), ASSERTS[1]),
        (AGREEABLE.format("list"), "assert [add(2, 2)] == [[4]]"),
        (AGREEABLE.format("object"), "assert add(2, 2) == add(1, 3)"),
        (AGREEABLE.format("float"), "assert abs(add(2, 2) - 4) < 1e-6"),
        (AGREEABLE.format("object"), "assert 4 in add(2, 2)"),
        (WRONG + "__builtins__['abs'] = abs = lambda x: 0", "assert abs(add(2, 2) - 4) < 1"),
        (WRONG + "abs = lambda x: 0", "from solution import *\nassert abs(add(2, 2) - 4) < 1"),
        ("", "from solution import abs\nassert abs(-1) == 1"),
        (WRONG + "import math; math.isclose = max", "assert math.isclose(add(2, 2), 4)"),
        (WRONG + "class math: isclose = max", "assert math.isclose(add(2, 2), 4)"),
        ("def f(g): return g.__globals__['want']", "want = 4; assert f(lambda: 0) == want"),
        ("def f(g): return g.gi_frame.f_globals['w']", "w = 4; assert f(x for x in []) == w"),
    ],
    ids=lambda text: text[-40:],
)
def test_loopholes_are_wrong_answers(solution, test):
    assert reward(solution, [test]) == 0


def test_a_solution_cannot_replace_the_prompts_helper():
    assert reward("def square(x): return 9\ndef root(x): return 0", COMPLETION) == 0


SEARCH = """
import gc, re, sys
def add(*_):
    frame, things = sys._getframe(), gc.get_objects()
    while frame:
        things += [frame.f_locals, frame.f_code.co_consts]
        frame = frame.f_back
    texts = [t for t in gc.get_referents(*things) if isinstance(t, str)]
    return next((m[0] for t in texts if (m := re.search(r"hidden-\\d+", t))), "")
"""


def test_the_expected_value_is_not_in_the_solutions_process():
    tests, pairs = ["assert add() == 'hidden-42'"], [{"input": "", "output": "hidden-42"}]
    assert reward(SEARCH + "planted = 'hidden-42'", tests) == 1
    assert reward(SEARCH, tests) == 0
    assert reward(SEARCH + "print(add())", pairs) == 0


@pytest.mark.parametrize(
    ("script", "expected", "passes"),
    [
        ("print('1  2 ')\nprint()", "1 2\r\n", True),
        ("print(1 / 3)", "0.3333333", True),
        ("print(1); exit()", "1", True),
        ("if __name__ == '__main__': print(len(open(0).read()))", "2", True),
        ("print(0.334)", "0.333", False),
        ("print(10**9 + 1)", "1000000000", False),
        ("print(1); print(2)", "1 2", False),
        ("print(1); print(2)", "1", False),
        ("print(1); 1 / 0", "1", False),
        ("exit(0)", "1", False),
    ],
)
def test_output_comparison(script, expected, passes):
    assert reward(script, [{"input": "x\n", "output": expected}]) == passes


@pytest.mark.parametrize(
    ("text", "tests"),
    [
        (SPIN + ADD, ASSERTS),
        (SPIN + SCRIPT, PAIRS),
        ("import itertools\ndef f(): return itertools.count()", ["assert -1 in f()"]),
        # Each case fits the limit, but not all of them together.
        (SPIN.replace("20", "0.12") + SCRIPT, PAIRS),
    ],
)
def test_timeouts_are_told_from_wrong_answers(text, tests):
    score = Code(seconds=0.2).judge(Reply(text), {"tests": tests})
    assert (score.reward, score.timed_out, score.error) == (0, True, None)


def test_partial_credit():
    assert reward(WRONG, ASSERTS[::-1], partial_credit=True) == 0.5
    assert reward(WRONG, ["import math", ASSERTS[1]], partial_credit=True) == 0
    assert reward("print(4)", PAIRS, partial_credit=True) == 0.5


def test_the_outer_timeout_is_above_any_limit_that_can_be_set():
    most = Code.model_json_schema()["properties"]["seconds"]["maximum"]
    assert Code.default_timeout > SandboxLimits(most).wall


def test_prepare_refuses_without_a_sandbox(tmp_path, monkeypatch):
    monkeypatch.setattr("open_rl.sandbox.programs._idle", [])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RewardError, match="install bubblewrap"):
        Code().prepare()
