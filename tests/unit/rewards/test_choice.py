"""A reply may pick an option by its text, and a cut-off reply picks only what it closed."""

import pytest

from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.choice.verifier import Choice

CITIES = ("Rome", "Paris", "Oslo")
NESTED = ("York", "New York", "New York City")
NUMBERS = ("3", "-3", "12", "3.5")
BLOOD = ("O", "A", "B", "AB")
LETTERED = ("Vitamin C", "Vitamin A", "Iron", "Both A and B")
YES_NO = ("Yes", "No")

PICKS = {
    CITIES: {
        "B": [
            "The answer is Paris.",
            "the answer is paris",
            "**Answer:** *Paris*",
            "Final answer:\n\nParis",
            'The correct option is "Paris".',
            "The answer is Paris, not Rome.",
            "The answer is Paris, not Rome or Oslo.",
            "The answer is Paris because Rome is in Italy.",
            "The answer is Paris (B).",
            "The answer is Paris, or option B.",
            "It is not Rome, so the answer is Paris.",
            "If the answer is Rome, it is in Italy. The answer is Paris.",
            "A. Rome: no\nB. Paris: yes\nC. Oslo: no\n\nThe answer is Paris.",
            "Paris is correct. Oslo was never French.",
            "The capital of France is Paris.",
            "Paris is the capital of France.",
            "I think it's Paris!",
            "Rome is wrong, and it isn't Oslo. It must be Paris.",
            "The answer is B. Unlike Rome or Oslo, it is French.",
            "The answer is B. Rome is in Italy.",
            "Answer: B (Paris)",
            "The answer is B. Rome, which is in Italy, is no French city.",
            "Answer: Paris\n\nRome: in Italy\nOslo: in Norway",
            "The answer is definitely Paris.",
            "The answer is obviously Paris.",
            "#### Paris",
            "Answer: The capital is Paris.",
            "The capital is Paris. It has 20 districts.",
            "The answer is not Rome but Paris.",
            "Paris is correct because Rome is in Italy.",
        ],
        None: [
            "The answer is Paris or Rome.",
            "The answer is Paris or Lyon.",
            "The answer is Paris, Rome, Oslo.",
            "The answer is Paris and Rome.",
            "The answer is Paris/Rome.",
            "The answer is Paris. Or maybe Rome.",
            "The answer is Paris, but it could be Oslo.",
            "The answer is Paris. The answer is Rome.",
            "The answer is Rome I think. The answer is Paris.",
            "The answer is Paris or A.",
            "The answer is Paris (A).",
            "The answer is Paris (option A).",
            "The answer is B or Rome.",
            "The answer is A. Paris",
            "Answer: C\nThe answer is Paris.",
            "The answer is not Paris.",
            "The answer isn't Paris.",
            "I don't think the answer is Paris.",
            "The incorrect answer is Paris.",
            "The answer is Paris, which is wrong.",
            "Paris is not the answer.",
            "Paris is the wrong answer.",
            "B is the wrong answer.",
            "Anything but Paris.",
            "The answer is Paris as well as Rome.",
            "The answer is Paris. Rome. Oslo.",
            "The answer is Paris. No wait, it's Rome.",
            "Is it Paris?",
            "The answer is Paris Hilton.",
            "The answer is Parisian.",
            "I once flew to Paris.",
            "The largest city is Paris. The answer is Lyon.",
            r"The largest city is Paris. So \boxed{Lyon}",
            "It is Paris. It is Rome.",
            "Rome or Paris is correct.",
            "Rome, Paris is correct.",
            "Paris is correct. Rome is also correct.",
            "Paris is correct, and so is Rome.",
            "Rome\nParis\nOslo",
            "Answer:\nParis\nRome\nOslo",
            "<think>The answer is Paris.",
            "The answer is \ue084.",
        ],
    },
    NESTED: {
        "A": ["The answer is York."],
        "B": ["The answer is New York."],
        "C": ["The answer is New York City."],
        None: ["The answer is New York or York.", "The answer is Yorkshire."],
    },
    NUMBERS: {
        "A": [
            "The answer is 3.",
            "The answer is $3$",
            "Answer: A\n\n12. It is the least.",
            "Of 12 or so, A is correct.",
        ],
        "B": ["The answer is -3.", "The answer is \u22123"],
        "C": ["3 * 4 = 12, so the answer is 12.", "2 * 6 = 12. That is all."],
        "D": ["The answer is 3.5."],
        None: [
            "The answer is 3.55",
            "The answer is 3,000.",
            "The answer is 3/4.",
            "The answer is 3 million.",
            "The answer is 3 - 1.",
            "The answer is at least 12.",
            "The answer is 3, 12",
            "The answer is 1.",
            "Step 3: think.",
            "The answer is 18. Note that 2 * 6 = 12.",
            "First, 2 * 6 = 12. Then add 6 to get 18.",
            r"x = 12, so \boxed{18 eggs}",
        ],
    },
    BLOOD: {
        "A": ["The answer is O.", "The answer is A."],
        "B": ["The answer is B.", "B. A"],
        "D": ["The answer is AB."],
    },
    LETTERED: {
        "A": ["The answer is Vitamin C.", "A. Vitamin C", "It is vitamin C."],
        "B": ["The answer is Vitamin A."],
        "D": ["The answer is both A and B."],
        None: ["The answer is Vitamin A or C.", "A vitamin C tablet fell."],
    },
    YES_NO: {
        "A": ["The answer is yes.", "Yes, because it floats."],
        "B": ["The answer is no.", "No, it sinks."],
        None: ["I have no idea.", "Yes and no.", "The answer is no longer known."],
    },
    ("the Sun", "a comet"): {"A": ["The answer is Sun."], "B": ["The answer is the comet."]},
    ("AA", "Aa", "aa"): {"B": ["The answer is Aa."], None: ["The answer is aA."]},
    (r"$\frac{1}{2}$", "$x^{2}$"): {"A": [r"The answer is \(\frac{1}{2}\)."]},
    ("Rome", "Paris", "Paris"): {"B": ["B. Paris"], None: ["The answer is Paris."]},
}


def passing(text, options, cut_off=False):
    choice, reply = Choice(reference="letter"), Reply(text, cut_off=cut_off)
    rows = ({"choices": list(options), "answer": letter} for letter in "ABCD"[: len(options)])
    return "".join(row["answer"] for row in rows if choice.judge(reply, row).reward) or None


@pytest.mark.parametrize(
    ("options", "text", "letter"),
    [(o, text, letter) for o, picks in PICKS.items() for letter in picks for text in picks[letter]],
)
def test_the_text_of_an_option_picks_it(options, text, letter):
    assert passing(text, options) == letter


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The answer is A", None),
        ("A", None),
        ("Paris", None),
        ("The answer is Paris", None),
        (r"\boxed{B", None),
        ("<answer>B", None),
        (r"\boxed{B} or \boxed{", None),
        ("The answer is (B), C", None),
        ("The answer is B. Or maybe", None),
        ("A. Rome is in Italy.\nB", None),
        ("Consider option A. It is", None),
        ("(A) Rome is in", None),
        ("The answer is B.", "B"),
        ("The answer is (B)", "B"),
        ("The answer is B because the", "B"),
        ("The answer is Paris. It lies on", "B"),
        ("B\n\nIt lies on", "B"),
        (r"So \boxed{\text{B}}", "B"),
        ("<answer>Paris</answer> and th", "B"),
        ("Answer: B\nAnswer: A", "B"),
    ],
)
def test_a_cut_off_reply_has_only_the_answer_that_it_closed(text, letter):
    assert passing(text, CITIES, cut_off=True) == letter


def test_a_full_stop_after_a_digit_closes_nothing():
    assert passing("The answer is 3.", NUMBERS, cut_off=True) is None
    row = {"answerKey": "2", "choices": {"text": list(CITIES), "label": ["1", "2", "3"]}}
    replies = [Reply(text, cut_off=True) for text in ("The answer is 2.", "The answer is 2. It")]
    assert [Choice().judge(reply, row).reward for reply in replies] == [0, 1]
