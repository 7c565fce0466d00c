import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_rl.data.rows import reference_answers
from open_rl.errors import RewardError
from open_rl.rewards.math import Math
from open_rl.rewards.verifier import Reply


def reward(verifier, text, answer=None, prompt="", **columns):
    return verifier.judge(Reply(text, prompt), {"answer": answer, **columns}).reward


def cases(by_answer):
    return [(text, answer) for answer, texts in by_answer.items() for text in texts]


RIGHT = {
    "18": [
        "So she makes $18 a day.",
        "She makes 9 * 2 = $<<9*2=18>>18 every day.",
        "She sells 9 eggs at $2 each, for **$18**.",
        "9 eggs * $2/egg = $18/day",
        r"\boxed{\$18}",
        r"\boxed{\$18.00}",
        r"$\boxed{18 \text{ dollars per day}}$",
        r"\boxed{\text{18 dollars}}",
        r"\boxed{\text{Janet makes } \$18}",
        r"\boxed{\mathbf{18}}",
        r"\boxed{18\,\mathrm{cm}^2}",
        r"\boxed{18 \text{ m/s}}",
        r"\boxed{18 \frac{\text{km}}{\text{h}}}",
        r"\boxed{18^\circ}",
        r"\boxed{18^{\circ}\text{C}}",
        r"\boxed{18\%}",
        r"\boxed{18kg}",
        r"\boxed{x = 18}",
        r"\boxed{9 \times 2 = 18}",
        r"\fbox{18}",
        "The area is 18 m^2.",
        "The area is 18 cm².",
        "It is 18°F",
        "It costs €18.",
        "It is 18!",
        "It costs US$18.",
        "x -> 18",
        '{"answer": "18"}',
        r"\boxed{\boxed{18}}",
        r"\boxed{18 \text{ boys and girls}}",
        "He came 18th.",
        "答案是18个。",
        "<answer>18</answer>",
        "The answer is 18, since 9 eggs sell for $2 each.",
        "Answer: 18\nThat is 9 eggs at 2 dollars.",
        "**Final Answer:** Janet makes $18 every day.",
        r"Final Answer: The final answer is $18$. I hope it is correct.",
        "### Final Answer:\n9 eggs \u00d7 $2 = $18",
        "**Final Answer:** 2 friends pay $18 in total.",
        "**Final Answer:** 18 dollars for 9 eggs.",
        "The answer is 18 students scored 90.",
        r"\boxed{18 \text{ days to finish}}",
        r"\boxed{18 \text{ times as many}}",
        r"\boxed{18 \text{ more apples than Tom}}",
        r"\boxed{18 \text{ third graders}}",
        r"\boxed{?} + 3 = 21 so \boxed{18}",
        r"\boxed{\phantom{2}} + 3 = 21 so \boxed{18}",
        r"\boxed{\textbf{(C) } 18}",
        r"\boxed{\boldsymbol{18}}",
        r"\boxed{\color{red}{18}}",
        r"\textcolor{red}{\boxed{18}}",
    ],
    "42": [
        "12 + 30 = 42.",
        "The answer is 6 boxes * 7 eggs = 42 eggs.",
        "The sum of 12 and 30 is 42",
        "That is 12 + 30, or 42.",
        "The total is 42 (12 + 30).",
        "The total is 42 fruits (12 apples and 30 pears).",
        "It is 42, not 41.",
        "It is not 41 or 43, it is 42.",
        "After day 3, 42 remain.",
        "3 * 4 = 12, 12 + 30 = 42",
        "3 * 4 = 12\n12 + 30 = 42",
        "Apples: 12\nPears: 30\nTotal: 42",
        "- apples: 12\n- in all:\n- 42",
        "12 + 30\n= 42",
        "Answer: 3 * 4 = 12. Then 12 + 30 = 42.",
        "Answer: 12 apples and 30 pears make 42.",
        "Answer:\n1. Take 12.\n2. Add 30 to get 42.",
        "If the answer is 41, one is left. So the answer is 42.",
        "2x = 84, or x = 42.",
        "With 3 or more boxes he pays 42.",
        r"So $42$ is the value of $x$.",
        r"\[ \text{Total} = 12 + 30 = 42 \text{ apples} \]",
        "\\[\\begin{aligned} x &= 12 + 30 \\\\ &= 42 \\end{aligned}\\]",
        r"$\gcd(84, 126) = 42$",
        r"\( 125 / 3 \approx 42 \)",
        r"\boxed{42} and again \boxed{42.0}",
        r"I put it in \boxed{}: \boxed{42}",
        r"Dividing by 2, \boxed{42}. Check: 42 - 30 = 12.",
        r"x = -1 or x = 42. It is positive, so \boxed{42}.",
        r"<think>\boxed{41}, no</think>\boxed{42}",
        r"\boxed{\frac{84}{2}}",
        r"\boxed{\sqrt{1764}}",
    ],
    "5": ["#### Step 1\nIt is 5.", "#### 1.\nIt is 5.", "He is a 5-year-old.", "At 5:00 pm"],
    "-3": ["It is \u22123.", "x = - 3", "He has -$3.", r"\boxed{-\$3}", "negative 3", "#### -3"],
    "1000": ["3 + 4 = 7\n#### 1,000", r"\boxed{1{,}000}", r"\boxed{1,\!000}", r"\boxed{1\,000}"],
    "1024": [r"\boxed{2^{10}}", "It is 2^10.", "2**10", r"\boxed{1.024 \times 10^3}"],
    "1,000": ["It is 1000.", "It is 1 000."],
    "1800000": ["It is $1.8 million.", r"\boxed{1.8 \text{ million dollars}}"],
    "2.5": ["It takes 2 1/2 hours.", r"\boxed{2\frac{1}{2}}", "2½", r"\boxed{\dfrac52}"],
    "25": ["It is 25%, or 1/4.", "25 percent"],
    r"50\%": ["0.5", "50", "50%", r"\boxed{\frac{1}{2}}"],
    r"\frac{1}{2}": [r"\boxed{0.5}", "1/2 or 0.5", ".5", r"So \frac{2}{4}", r"\boxed{2^{-1}}"],
    r"\frac{1}{3}": ["0.333333", r"$\frac{1}{3} \approx 0.33$", r"\boxed{\frac13}, or about 0.33"],
    r"0.\overline{3}": [r"\boxed{\frac13}", r"\boxed{0.\overline{3}}", "0.333333"],
    "-7/6": [r"\boxed{-1.1\overline{6}}"],
    "(12,102)": [r"\boxed{(12, 102)}", r"\boxed{(12,102)}"],
    "(2,251,252)": [r"\boxed{(2, 251, 252)}"],
    r"\{1,100\}": [r"\boxed{\{100, 1\}}"],
    r"\text{even}": [r"It is either even or odd, and we find it is \boxed{\text{even}}"],
    "east": [r"She's actually facing \boxed{\text{east}}", r"It is actually \boxed{east}"],
    "1.414214": [r"\boxed{\sqrt{2}}"],
    r"Thus we get $\boxed{2\sqrt{2}}$.": [
        r"\boxed{\sqrt{8}}",
        "It is 2√2.",
        "It is 2*sqrt(2).",
        r"\boxed{2\sqrt2 \text{ cm}}",
        r"The side is $s = 2\sqrt{2} \approx 2.83$.",
    ],
    "1e-05": [r"\boxed{0.00001}", r"\boxed{10^{-5}}"],
    "0.75": [r"\boxed{.75}", r"\boxed{\frac{3}4}"],
    "The answer is 5.": ["5"],
    "March 5": ["It is March 5.", r"\boxed{\text{March } 5}"],
    "070": [r"\boxed{70}"],
    "1\xa0200": ["It is 1200."],
    "1\uff18.": ["It is 18."],
    r"5 \text{ cm}": ["5", "5 centimetres"],
    r"4\pi": [r"\boxed{4 \pi \text{ square units}}", "The area is 4π.", "4pi"],
    "x^2 + 2x + 1": [r"\boxed{(x+1)^2}", "We get x^2 + 2x + 1.", r"So $f(x) = 1 + 2x + x^2$."],
    "y = 2x + 1": [r"\boxed{y = 1 + 2x}", "The line is $2x - y = -1$."],
    "ab": [r"\boxed{ba}"],
    "3 + 4i": [r"\boxed{4\mathrm{i} + 3}"],
    "3, 4": [r"\boxed{4, 3}", r"\boxed{3} and \boxed{4}", "x = 3 or x = 4", "They are 3 and 4."],
    r"\pm 2": [r"\boxed{2, -2}", r"\boxed{x = 2 \text{ or } x = -2}"],
    r"\{1, 2, 3\}": [r"\boxed{\{3, 2, 1\}}", "The roots are $1$, $2$, and $3$."],
    "(1, 2)": [r"\boxed{\left( 1,2 \right)}", "The point is (1, 2).", r"\boxed{(x, y) = (1, 2)}"],
    r"(-\infty, 3]": [r"\boxed{(-\infty,3]}", "It is (-∞, 3]."],
    r"x \le 3": [r"\boxed{3 \geq x}", "x <= 3"],
    r"\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}": [r"\boxed{\begin{pmatrix}1\\\frac12\end{pmatrix}}"],
    "silent": [r"\boxed{\text{Silent}}", "The word is silent.", r"\boxed{silent}"],
    r"\text{(B)}": [r"\boxed{B}", r"\boxed{\textbf{(B)}}", "The answer is B."],
    r"\text{4:30 p.m.}": [r"\boxed{4:30 \text{ p.m.}}"],
}
HEDGES = [
    r"\boxed{3} or \boxed{4}",
    "\\boxed{3}\n\nWait, that was a mistake. After redoing the sum:\n\n\\boxed{4}",
    r"\boxed{3 or 4}",
    r"\boxed{3 \text{ or } 4}",
    r"\boxed{3 \text{ or 4}}",
    r"\boxed{\text{3 or 4}}",
    r"\boxed{3 \text{ (or 4)}}",
    r"\boxed{3, 4}",
    r"\boxed{3,4}",
    r"\boxed{3 \quad 4}",
    r"\boxed{\{3, 4\}}",
    r"\boxed{x = 3, x = 4}",
    r"\boxed{1 + 2 = 3 \text{ or } 2 + 2 = 4}",
    r"\boxed{3} or 4",
    r"$\boxed{3} \text{ or } 4$",
    r"Either 3 or $\boxed{4}$",
    r"\boxed{3}. Or maybe it is 4.",
    r"\boxed{3}. The final answer is 4.",
    "\\boxed{3}\n#### 4",
    "The answer is 3 or 4",
    "The answer is $3$ or $4$.",
    "The answer is 3 (or 4).",
    "The answer is 3, 4.",
    "The answer is 3. The answer is 4.",
    "The answer is 3, but it could also be 4.",
    "Answer: 3 or 4",
    "either 3 or 4",
    "3 apples or 4 apples",
    "$3 or $4",
    "x = 3 or x = 4",
    "1 + 2 = 3, or perhaps 4",
    "It is between 3 and 4 metres.",
    "It is 3-4.",
    "The answer is 3 to 4.",
    "3, 4",
    "1 2 3 4",
    "3; 4",
    "3\n4",
    "- 3\n- 4",
    "Candidates: 1, 2, 3, 4",
    "It is 1, 2, 3, 4 apples",
    "#### 3\n#### 4",
    "#### 3 or 4",
]
WRONG = {
    "3": [
        "The answer is -3",
        "The answer is - 3",
        "\u22123",
        r"\boxed{-3}",
        r"-\boxed{3}",
        "I do not know.",
        "",
        r"<think>\boxed{3}</think>It is 4.",
        "<think>It might be 3",
        "The answer is not 3.",
        r"\boxed{\text{not } 3}",
        r"\boxed{3 \text{ or more}}",
        r"\boxed{x > 3}",
        "x >= 3",
        "x ≠ 3",
        r"\boxed{\pm 3}",
        r"\boxed{3x}",
        r"\boxed{3\pi}",
        r"\boxed{3 pi}",
        r"\boxed{3!}",
        r"\boxed{3 \text{ million}}",
        r"\boxed{3 \text{ hours } 30 \text{ minutes}}",
        r"\boxed{3 \approx 4}",
        r"\boxed{3/0}",
        r"\boxed{3 \text{ to four days}}",
        r"\boxed{3 \text{ more than twenty}}",
        r"\boxed{3 \text{ times x}}",
        r"\boxed{3 \text{ times ten}}",
        r"\boxed{3 \text{ fifths of it}}",
        r"\boxed{3 \text{ days to finish or more}}",
        r"\boxed{\text{more than } 3}",
        r"\boxed{\phantom{3}}",
        r"\boxed{\textbf{(A) } 3 \textbf{(B) } 4}",
        "It is 1/3.",
        "It is 0.3",
        r"\boxed{.3}",
        "It is 3.0001",
        "It is √3",
        "2³",
        *HEDGES,
    ],
    "4": HEDGES,
    "-3": ["#### 3"],
    "(1,100)": [r"\boxed{1100}", r"\boxed{1,\!100}"],
    r"\{1,100\}": [r"\boxed{1100}"],
    "1100": [r"\boxed{(1,100)}", r"\boxed{\{1,100\}}"],
    r"0.\overline{3}": ["0.3"],
    "even": [r"odd or \boxed{even}", r"It is odd, or maybe it is $\boxed{\text{even}}$"],
    "391": [
        "17 * 23",
        "17 x 23",
        r"\boxed{17 \cdot 23}",
        r"\boxed{(17)(23)}",
        r"\boxed{17/23^{-1}}",
    ],
    "42": [r"\boxed{12 + 30}", r"\boxed{12\frac{30}{1}}", r"\boxed{12 30}", r"$42 = 12 + 30$"],
    "30": ["12 + 30", "12 apples + 30"],
    "10": [r"\boxed{\binom{5}{2}}", r"\boxed{\sum_{k=1}^4 k}", r"\boxed{\frac{12 + 8}{2}}"],
    "0": ["0.0000001", r"\boxed{10^{-30}}"],
    "1e-7": ["0.0000002", r"\boxed{10^{-8}}"],
    "2^{-100}": [r"\boxed{2^{-101}}"],
    r"50\%": ["0.5%", "5000"],
    r"\frac{1}{3}": ["0.33"],
    "2t": [r"\boxed{2}", r"\boxed{2s}"],
    "5m": [r"\boxed{5}"],
    "March 5": [r"\boxed{April 5}", r"\boxed{Charm 5}", "5"],
    "3ab": [r"\boxed{3}"],
    r"\sqrt{2}": [r"\boxed{\sqrt{2}} or \boxed{\sqrt{3}}", r"$\sqrt{3}$ or $\sqrt{2}$"],
    "3, 4": [r"\boxed{3}", r"\boxed{3, 4, 5}", r"\boxed{34}"],
    "(1, 2)": [r"\boxed{(2, 1)}", r"\boxed{(1, 2)} or \boxed{(2, 1)}"],
    "silent": [r"\boxed{listen}", "It is not silent.", "It is listen or it is silent."],
    "no": [r"\boxed{on}", r"\boxed{yes} \boxed{no}", r"\boxed{no} or yes"],
}


@pytest.mark.parametrize(("text", "answer"), cases(RIGHT))
def test_math_accepts(text, answer):
    assert reward(Math(), text, answer) == 1


@pytest.mark.parametrize(("text", "answer"), cases(WRONG))
def test_math_rejects(text, answer):
    assert reward(Math(), text, answer) == 0


@pytest.mark.parametrize(
    ("question", "text", "answer", "expected"),
    [
        ("What is 84 / 2?", r"\boxed{\frac{84}{2}}", "42", 0),
        ("What is $2^{10}$?", "2^10", "1024", 0),
        (r"Simplify $\dfrac{6}{8}$.", "6/8", "3/4", 0),
        (r"Write $0.\overline{3}$ as a fraction.", r"\boxed{0.\overline{3}}", "1/3", 0),
        (r"Write $0.\overline{3}$ as a fraction.", r"\boxed{\frac13}", "1/3", 1),
        ("What is 184/2 - 50?", "84/2", "42", 1),
        ("Which is more, 1/2 or 1/3?", "1/2", "0.5", 1),
    ],
)
def test_math_does_not_take_the_question_for_its_answer(question, text, answer, expected):
    assert reward(Math(), text, answer, [{"role": "user", "content": question}]) == expected


def test_math_takes_any_accepted_answer_but_not_a_hedge_between_them():
    texts = ["3", "4", "5", "3 or 4"]
    assert [reward(Math(), text, [3, 4]) for text in texts] == [1, 1, 0, 0]


def test_math_abstains_on_a_reference_that_it_cannot_read():
    with pytest.raises(RewardError, match="cannot be read"):
        reward(Math(), r"\boxed{3}", "3 +* 4")
    assert reward(Math(), r"\boxed{3}", ["3 +* 4", "3"]) == 1


def test_math_accepts_every_gsm8k_solution_and_no_neighbouring_number(gsm8k):
    for row in map(json.loads, (gsm8k / "test.jsonl").read_text().splitlines()):
        (answer,) = reference_answers(row)
        number = int(answer.replace(",", ""))
        assert reward(Math(), row["answer"], row["answer"], row["question"]) == 1, row
        assert reward(Math(), row["answer"], number + 1) == 0, row
        assert reward(Math(), row["answer"], -number) == (number == 0), row


@given(st.fractions(-50, 50, max_denominator=8), st.fractions(-50, 50, max_denominator=8))
def test_math_on_plain_numbers_is_exact(a, b):
    whole, top = divmod(abs(a.numerator), a.denominator)
    mixed = rf"{'-' * (a < 0)}{whole}" + rf"\frac{{{top}}}{{{a.denominator}}}" * (top > 0)
    for text in (f"It is {a}.", rf"\boxed{{{mixed}}}", f"It is {float(a):.8f}"):
        assert reward(Math(), text, str(a)) == 1
        assert reward(Math(), text, str(b)) == (a == b)


def test_math_tells_the_bases_of_numbers_apart():
    replies = ["\\boxed{52_{8}}", "\\boxed{52_9}"]
    assert [Math().judge(Reply(text), {"answer": "52_8"}).reward for text in replies] == [1, 0]
