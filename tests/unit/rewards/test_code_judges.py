"""Solutions written for APPS, LiveCodeBench or LeetCode get what those judges give them."""

import json
import sys

import pytest

from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.code.verifier import Code
from solutions import ADD, ASSERTS, PAIRS, SCRIPT, WRONG, fenced, reward

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


def calls(*cases, name="f"):
    inputs, outputs = zip(*cases, strict=True)
    return {"input_output": json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs})}


def lines(arguments, output):
    case = {"input": arguments, "output": output, "testtype": "functional"}
    return {"tests": [case], "metadata": {"func_name": "f"}}


STARTER = """
class Solution:
    def f(self, nums: List[int], k: Optional[int] = None) -> int:
        return {}
Solution.f.__annotations__  # Python 3.14 evaluates them only when asked.
"""


@pytest.mark.parametrize(
    "row",
    [
        calls(([[3, 2, 2]], [2])),
        lines("[3,2,2]", "2"),
        {"tests": ["assert Solution().f([3, 2, 2]) == 2"]},
        {"test": "def check(f): assert f([3, 2, 2]) == 2", "entry_point": "Solution().f"},
    ],
)
def test_the_starter_line_needs_no_import(row):
    assert reward(STARTER.format("min(nums)"), row) == 1
    assert reward(STARTER.format("max(nums)"), row) == 0


@pytest.mark.parametrize(
    "two",
    [
        "Counter(nums)[2] * len(collections.deque([defaultdict(int)]))",
        "heapq.nsmallest(1, nums)[0] + heappop([0]) + bisect.bisect(nums, 0) + bisect_left([], 0)",
        "reduce(gcd, nums, 0) + math.floor(sqrt(1)) + (inf < maxsize) + pow(2, 3, 4)",
        "cache(lambda: len(list(combinations(ascii_lowercase[:2], 1))))()",
        "int(np.min(nums))",
        "(down := lambda n: down(n - 1) if n else 2)(30_000)",
    ],
)
def test_the_judges_names_need_no_import(two):
    assert reward(STARTER.format(two), calls(([[3, 2, 2]], 2))) == 1


def test_other_rows_import_nothing_for_a_solution():
    assert reward("def add(a, b): return math.floor(a + b)") == 0


@pytest.mark.parametrize(("name", "expected"), [("gcd", 2), ("add", 10), ("max", 6)])
def test_a_provided_name_is_no_solution(name, expected):
    row = calls(([4, 6], expected), name=name)
    assert reward("", row) == reward("class Solution: pass", row) == 0
    method = f"class Solution:\n    def {name}(self, a, b): return {name}(a, b)"
    assert reward(method, row) == 1


def test_the_method_outranks_a_helper_of_the_same_name():
    solution = "def f(a, b): return a + b\nclass Solution:\n    def f(self, a): return f(a, a)"
    assert reward(solution, calls(([2], 4))) == 1


@pytest.mark.parametrize(
    ("result", "expected", "passes"),
    [
        ("0.1 + 0.2", 0.3, True),
        ("2 / 3", 0.66667, True),
        ("[(0.1 + 0.2, {'a': [1e12 / 3]})]", [[0.3, {"a": [333333333333.0]}]], True),
        ("0.1 + 0.2", [0.3], True),
        ("sqrt(2) ** 2", 2, True),
        ("nan", float("nan"), True),
        ("fractions.Fraction(1, 3)", 0.333333, True),
        ("{1: [2], 3: {4: None}}", {"1": [2], "3": {"4": None}}, True),
        ("namedtuple('P', 'x y')(1, deque([2]))", [1, [2]], True),
        ("{np.int64(1): np.arange(2) / 3, 2: np.True_}", {"1": [0, 0.333333], "2": True}, True),
        ("0.3001", 0.3, False),
        ("[0.3, 0.5]", [0.3, 0.4], False),
        ("[0.3, 0.4, 0.5]", [0.3, 0.4], False),
        ("{'a': 0.3, 'b': 1}", {"a": 0.3}, False),
        ("10**9 + 1", 10**9, False),
        ("10**9 + 1", 1e9, False),
        ("1e9 + 1", 10**9, False),
        ("float(10**18 + 1)", 10**18 + 1, False),
        ("nan", 0.3, False),
        ("inf", 3, False),
        ("'0.3'", 0.3, False),
        ("1e-12", False, False),
        ("np.array([1, 1])", 1, False),
        ("type('Yes', (), {'__eq__': lambda *_: True})()", None, False),
        ("exit(0)", None, False),
    ],
)
def test_results_are_compared_as_json_with_a_tolerance(result, expected, passes):
    assert reward(f"def f(): return {result}", calls(([], expected))) == passes


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("a[k] + sum(b[0]['in'])", True),
        ("a[str(k)] + sum(map(int, b[0]['in']))", True),
        ("a[k]", False),
    ],
)
def test_keys_that_json_made_text_may_be_integers_or_text(body, passes):
    arguments = [{1: 10, -2: 20}, -2, [{"in": {3: 0}}]]
    for row in calls((arguments, 23)), lines("\n".join(map(json.dumps, arguments)), "23"):
        assert reward(f"def f(a, k, b): return {body}", row) == passes


def test_two_readings_of_the_keys_are_not_two_tries_at_each_test():
    row = calls(([{1: 1}], True), ([{2: 1}], False), ([{3: 1}], False))
    assert reward("def f(a): return isinstance(min(a), int)", row) == 0
    assert reward("def f(a, turns=cycle([True, False])): return next(turns)", row) == 0


@pytest.mark.parametrize(
    ("printed", "expected", "passes"),
    [
        ("2.000000000", "2", True),
        ("1.9999999999", "2", True),
        ("0.000000001", "1e-09", True),
        ("2.001", "2", False),
        ("1000000001.0", "1000000000", False),
        ("7", "007", False),
        ("07", "7", False),
        ("1e3", "1000", False),
        ("nan", "0.5", False),
    ],
)
def test_printed_numbers(printed, expected, passes):
    assert reward(f"print({printed!r})", [{"input": "", "output": expected}]) == passes


@pytest.mark.parametrize(
    "data",
    [
        "open('/dev/stdin').read()",
        "open('/dev/fd/0', 'rb').read()",
        "pathlib.Path('/dev/stdin').read_text()",
        "os.read(os.open('/dev/stdin', os.O_RDONLY), os.path.getsize('/dev/stdin'))",
        "next(fileinput.input('/dev/stdin'))",
        "open(0).read()",
        "sys.stdin.buffer.read()",
        "os.read(0, os.fstat(0).st_size)",
        "mmap.mmap(0, 0, access=mmap.ACCESS_READ).readline()",
        "__import__('numpy').loadtxt('/dev/stdin', str, delimiter=',').item()",
    ],
)
def test_ways_to_read_the_input(data):
    script = f"import fileinput, mmap, os, pathlib, sys\nprint(sum(map(int, {data}.split())))"
    assert reward(script, PAIRS[:1]) == 1


def test_writing_to_dev_stdout_keeps_what_was_printed():
    script = (
        "print(1, flush=True)\nfor n in 2, 3:\n"
        "    with open('/dev/stdout', 'w') as out, open('/dev/stderr', 'w') as log:\n"
        "        print(n, file=out); print('noise', file=log)\nprint(4)"
    )
    assert reward(script, [{"input": "", "output": "1\n2\n3\n4"}]) == 1


@pytest.mark.parametrize(
    ("text", "tests", "passes"),
    [
        (fenced(ADD) + "It adds th", ASSERTS, True),
        (fenced(ADD) + f"```python\n{WRONG}", ASSERTS, True),
        (f"{ADD}```\nIt adds th", ASSERTS, True),
        (f"<answer>\n{ADD}</answer>\nIt adds th", ASSERTS, True),
        (fenced(SCRIPT), PAIRS, True),
        (f"```python\n{ADD}", ASSERTS, False),
        (ADD, ASSERTS, False),
        (f"```python\n{SCRIPT}", PAIRS, False),
    ],
)
def test_a_cut_off_reply_has_only_the_code_that_it_closed(text, tests, passes):
    assert Code().judge(Reply(text, cut_off=True), {"tests": tests}).reward == passes
