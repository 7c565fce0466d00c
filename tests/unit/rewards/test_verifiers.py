import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from open_rl.errors import RewardError
from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.choice.verifier import Choice
from open_rl.rewards.verifiers.math.verifier import Math
from open_rl.rewards.verifiers.shape import Format, Overlong
from open_rl.rewards.verifiers.text import F1, Exact


def reward(verifier, text, answer=None, prompt="", **columns):
    return verifier.judge(Reply(text, prompt), {"answer": answer, **columns}).reward


def cases(by_answer):
    return [(text, answer) for answer, texts in by_answer.items() for text in texts]


def test_imports_and_plain_numbers_load_no_heavy_library():
    program = """if True:
        import sys
        from open_rl.rewards.verifiers import judge
        from open_rl.rewards.verifiers.math import verifier as math
        from open_rl.rewards.verifiers import shape
        from open_rl.rewards.verifiers import text
        from open_rl.rewards.verifiers import base as verifier
        reply = verifier.Reply("9 * 2 = $18, or 18.0")
        assert math.Math().judge(reply, {"answer": "18"}).reward == 1
        assert not {"sympy", "math_verify", "aiohttp"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "junk", ["\\boxed{", "{", "(", "$1 ", "\\(", "1", "1,", "1 or ", "1+", " ", "\n", "A ", "<<"]
)
def test_a_long_reply_of_junk_is_simply_wrong(junk):
    text = junk * (50_000 // len(junk))
    for verifier, answer in [(Math(), "7"), (Math(), "x + 7"), (Choice(), "C"), (F1(), "Paris")]:
        assert reward(verifier, text, answer) == 0
    assert Math().judge(Reply(text, cut_off=True), {"answer": "east"}).reward == 0


@pytest.mark.parametrize("verifier", [Exact(), F1()])
def test_a_text_that_was_cut_off_is_no_answer(verifier):
    replies = [Reply("Paris", cut_off=cut_off) for cut_off in (False, True)]
    assert [verifier.judge(reply, {"answer": "Paris"}).reward for reply in replies] == [1, 0]


def test_exact():
    replies = [" Paris\n", "<think>hm</think>Rome", "paris", "Paris.", "<think>Paris"]
    assert [reward(Exact(), text, ["Paris", "Rome"]) for text in replies] == [1, 1, 0, 0, 0]


PICKS = {
    "B": [
        "B",
        "b",
        "(B)",
        "(b)",
        "**B**",
        "B.",
        "Answer: B",
        "**Answer:** B",
        "answer: b",
        r"\boxed{B}",
        r"$\boxed{\text{(B)}}$",
        r"\boxed{\textbf{B. Paris}}",
        "<answer>B</answer>",
        "B. Paris",
        "B) Vitamin C",
        "B. John F. Kennedy",
        "B. E. coli",
        "Option B",
        "I think it is B.",
        "A good guess is B",
        "I'd go with B, because A is a river.",
        "It is B, not C.",
        "A is wrong, and C is incorrect. That leaves B.",
        "The answer is B, and C is a trap.",
        "The answer is B. A capital is needed.",
        "The correct answer is:\n\n**B. Paris**",
        "B is correct. C was never a capital.",
        "A. Rome: no\nB. Paris: yes\nC. Oslo: no\n\nThe answer is B.",
        "Answer:\nA. Rome: no\nB. Paris: yes\n\nB",
        "Answer: B\nA. is in Italy\nC. is in Norway",
        r"The answer is B, so \boxed{B}",
        "<think>A or C</think>B",
        "答案是B。",
        "A. London - wrong\nB. Paris - correct\nC. Rome - wrong\n\n"
        "The correct answer is:\n\nB. Paris",
        "The correct answer is:\n\n**B. Paris**\n\nA. London is in England\nC. Rome is in Italy",
        "Answer:\n\nA. Rome: no\n\nB. Paris: yes\n\nThe answer is B.",
        "The answer is B, not A or C.",
        "Answer: B. Vitamin A or D deficiency",
        "The incorrect answer is A. The correct answer is B.",
    ],
    "A": [
        "A",
        "A. Rome",
        "The answer is A because it fits.",
        "A is correct",
        "I pick (A)",
        "Option A best describes it.",
        "The answer is option A which says London",
        "Option A matches. Option B does not.",
    ],
    "I": ["I", "Answer: I", "I think the answer is (I)."],
    None: [
        "",
        "A cat sat there.",
        "A French city.",
        "I do not know.",
        "I'm unsure.",
        "The answer is a city.",
        "Answer: A city in France",
        "Answer: I cannot tell",
        "<think>B",
        "Not B.",
        "B is wrong.",
        "A or B",
        "A, B",
        "A B C D",
        "AB",
        "A/B",
        "A\nB",
        "(A) (B)",
        "A. Rome\nB. Paris",
        "A. Rome B. Paris",
        "(A) Rome (B) Paris",
        "Answer:\nA. Rome\nB. Paris",
        "The answer is A or B.",
        "The answer is (A) and (B).",
        "The answer is A) Rome or B) Paris",
        "Answer: B. Or maybe C.",
        "Answer: A\nAnswer: B",
        "A and B are correct.",
        "A or B is correct.",
        "It could be A. It could be B.",
        r"\boxed{A} or \boxed{B}",
        r"\boxed{A, B}",
        "The incorrect answer is B",
        "Answer:\nB. Paris\nA. Rome",
        "Answer:\n\nA. Rome\n\nB. Paris",
        "Answer: B.\n\n(Or maybe C.)",
        "The answer is B, if not A or C.",
        "The answer is B, not A or C, or maybe D.",
        "Answer: A) Vitamin A or B) Vitamin D",
    ],
}


@pytest.mark.parametrize(("text", "letter"), cases(PICKS))
def test_choice_reads_one_letter(text, letter):
    passing = [answer for answer in "ABCDEFI" if reward(Choice(), text, answer)]
    assert passing == ([letter] if letter else [])


CITIES = ["Rome", "Paris", "Oslo"]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"answer": "(b)"}, {}),
        ({"answer": "B. Paris", "choices": CITIES}, {}),
        ({"answer": 1, "choices": CITIES}, {}),
        ({"answer": "2", "choices": CITIES}, {"first_index": 1}),
        ({"answer": "paris", "Options": json.dumps(CITIES)}, {}),
        ({"answer": "Paris", "CHOICES": repr(CITIES)}, {}),
        ({"answer": "Paris", "options": ["A) Rome", "B) Paris"]}, {}),
        ({"answer": "Paris", "options": {"b": "Paris", "a": "Rome"}}, {}),
        ({"answer": "B", "choices": {"text": CITIES, "label": ["A", "B", "C"]}}, {}),
        ({"answerKey": "B", "choices": {"text": CITIES, "label": ["A", "B", "C"]}}, {}),
        ({"answerKey": "2", "choices": {"text": CITIES, "label": ["1", "2", "3"]}}, {}),
        ({"answer": "E. coli", "choices": ["a", "E. coli", "c", "d", "e"]}, {}),
        ({"answer": 1, "choices": [1, 2, 3]}, {"reference": "index"}),
        ({"answer": 2, "choices": [1, 2, 3]}, {"reference": "text"}),
    ],
)
def test_choice_reads_the_reference(row, options):
    choice = Choice(**options)
    assert choice.problem(row) is None
    assert [choice.judge(Reply(text), row).reward for text in "ABC"] == [0, 1, 0]


def test_choice_takes_the_text_of_an_option_for_its_letter():
    texts = ["Paris.", "Rome", "Rome or Paris"]
    assert [reward(Choice(), text, "B", choices=CITIES) for text in texts] == [1, 0, 0]
    assert reward(Choice(), "Vitamin C", "A", choices=["Vitamin C", "Iron", "Zinc"]) == 1


def test_choice_reads_the_text_of_an_option_in_a_box_or_a_tag():
    right = [r"\boxed{Paris}", r"So $\boxed{\text{Paris}}$.", "<answer>\nParis\n</answer>"]
    wrong = [r"\boxed{Rome}", r"\boxed{Paris} or \boxed{Rome}", r"\boxed{Paris or Rome}"]
    assert [reward(Choice(), t, "B", choices=CITIES) for t in right + wrong] == [1] * 3 + [0] * 3


def test_choice_reads_the_numbers_of_numbered_options():
    row = {"answerKey": "2", "choices": {"text": CITIES, "label": ["1", "2", "3"]}}
    texts = ["2", "The answer is (2).", "2. Paris", "1", "Answer: 2 or 3", "2.5"]
    assert [reward(Choice(), text, **row) for text in texts] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "no answer"),
        ({"answer": 1}, "needs a `choices`"),
        ({"answer": 1, "choices": [1, 2, 3]}, "could be option A or B"),
        ({"answer": "A", "choices": ["O", "A"]}, "could be option A or B"),
        ({"answer": "x", "choices": ["x", "x"]}, "could be option A or B"),
        ({"answer": 3, "choices": CITIES}, "`first_index` is 0"),
        ({"answer": "D", "choices": CITIES}, "one of the 3 options"),
        ({"answer": "A", "choices": "Rome, Paris"}, "must be a list"),
        ({"answer": "A", "choices": {"text": 3}}, "must be"),
        ({"answer": 1, "choices": {"text": CITIES, "label": [1, 2, 3]}}, "must be labelled"),
    ],
)
def test_choice_names_a_reference_that_it_cannot_place(row, message):
    assert message in Choice().problem(row)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("tower of London", "Eiffel Tower", 0.4),
        ("Paris Paris Paris", "Paris", 0.5),
        ("Rome", ["Paris", "old Rome"], 2 / 3),
        ("Rome", "['Paris', 'Rome']", 1),
        ("<think>Paris</think>Rome", "Paris", 0),
        ("", "The", 0),
        ("a", "A", 1),
        ("-3", "3", 0),
        ("3.5", "35", 0),
        ("1,000", "1000", 1),
        ("«МОСКВА»", "Москва", 1),  # noqa: RUF001
        ("北京。", "北京市", 0.8),
        ("दिल", "दाल", 0),
        ("cafe\u0301", "café", 1),
    ],
)
def test_f1(text, answer, expected):
    assert reward(F1(), text, answer) == pytest.approx(expected)


def test_f1_reads_squad_rows_and_names_an_answer_without_words():
    row = {"Answers": {"text": ["Denver Broncos"], "answer_start": [3]}}
    assert (F1().problem(row), F1().judge(Reply("Broncos"), row).reward) == (None, 2 / 3)
    assert "no words" in F1().problem({"answer": "?!"})
    assert "no answer" in F1().problem({})


@pytest.mark.parametrize(
    ("text", "required", "optional"),
    [
        ("\n<think>hm</think>\n3", 1, 1),
        ("3", 0, 1),
        (" ", 0, 0),
        ("<think>hm</think> ", 0, 0),
        ("<think>hm", 0, 0),
        ("hm</think>3", 0, 0),
        ("So <think>hm</think>3", 0, 0),
        ("<think><think>hm</think>3", 0, 0),
        ("<think>a</think>3<think>b</think>3", 0, 0),
    ],
)
def test_format(text, required, optional):
    assert reward(Format(), text) == required
    assert reward(Format(require_reasoning=False), text) == optional


def test_format_matches_its_pattern_against_the_whole_answer():
    verifier = Format(pattern="<answer>.+</answer>")
    answers = ["\n<answer>3\n4</answer>\n", "<answer>3</answer> or 4", "3"]
    assert [reward(verifier, f"<think>hm</think>{answer}") for answer in answers] == [1, 0, 0]
    with pytest.raises(ValidationError, match="not a regular expression"):
        Format(pattern="(")


@pytest.mark.parametrize(
    ("options", "penalties"),
    [
        ({}, {0: 0, 80: 0, 85: -0.25, 100: -1, 120: -1}),
        ({"buffer": 50}, {50: 0, 75: -0.5}),
        ({"buffer": 500}, {0: 0, 50: -0.5}),
        ({"max_tokens": 50}, {40: 0, 45: -0.5, 60: -1}),
    ],
)
def test_overlong(options, penalties):
    replies = {n: Reply("", tokens=n, max_tokens=100) for n in penalties}
    assert {n: Overlong(**options).judge(replies[n], {}).reward for n in replies} == penalties


def test_overlong_says_which_length_it_lacks():
    with pytest.raises(RewardError, match="length of the reply"):
        Overlong().judge(Reply("", max_tokens=9), {})
    with pytest.raises(RewardError, match="set its `max_tokens`"):
        Overlong().judge(Reply("", tokens=9), {})


def test_only_verifiers_of_the_answer_need_a_reference():
    verifiers = [Math(), Exact(), Choice(), F1(), Format(), Overlong()]
    needs = [True] * 4 + [False] * 2
    assert [verifier.problem({}) is not None for verifier in verifiers] == needs
    assert [verifier.judges_answer for verifier in verifiers] == needs
