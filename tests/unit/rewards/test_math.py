import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_rl.data.rows import reference_answers
from open_rl.errors import RewardError
from open_rl.rewards.verifiers.base import Reply
from open_rl.rewards.verifiers.math.verifier import Math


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


COLUMN = r"y=c_1e^t\begin{bmatrix}1\\%d\end{bmatrix}"
# For each reference, the boxed answers that pass and then those that score 0.
BOXED = {
    "x^2-2x+5=0": (["2x^2 - 4x + 10 = 0", "x^2 + 5 = 2x"], ["x^2+1=0", "x^2-2x+6=0", "0", "0=0"]),
    "x^2+1=0": (["x^2 = -1"], ["0=1", "x^2+2=0", "x = x", "y^2+1=0"]),
    r"\cos(0)=1": ([r"\cos 0 = 1"], ["2+2=5", "2+2=4", "1=1", r"\cos(0)=2"]),
    r"\sin^2 x + \cos^2 x = 1": ([r"\cos^2 x + \sin^2 x = 1"], ["x = x", "x + 1 = 1 + x"]),
    "e^x = -1": ([], ["e^x = -2", "x^2 = -1"]),
    r"y = \frac{1}{x}": (["xy = 1", "1/x", "y(x) = x^{-1}"], ["xy = 2", r"z = \frac{1}{x}"]),
    "y'' + 2y' = 0": (["2y' + y'' = 0"], ["3y = 0", "y'' + 3y' = 0", "y' + 2y'' = 0"]),
    "x = 1, y = 2": (["y = 2, x = 1", "(1, 2)", "(x, y) = (1, 2)"], ["x = 2, y = 1", "x = 1"]),
    "3:30": (["03:30", r"3:30 \text{ pm}"], ["4:40", "1:10", "0.1", "3:03", "330"]),
    r"4:30 \text{ p.m.}": (["4:30", "4:30 PM"], [r"4:30 \text{ a.m.}", "2:15 pm"]),
    "3:4": (["6:8", r"\frac34"], ["4:3"]),
    "1:2:3": (["1 : 2 : 3"], ["1:3:2"]),
    COLUMN % 2: ([r"y = c_1 \begin{pmatrix} e^t \\ 2e^t \end{pmatrix}"], [COLUMN % 5]),
    r"\begin{pmatrix}1&2\end{pmatrix}": ([], [r"\begin{pmatrix}1\\2\end{pmatrix}", "1"]),
    "90 minutes": (["90", "90 min", r"90\text{ minutes}"], ["90 hours", r"90\,\mathrm{s}"]),
    r"5 \text{ cm}^2": (["5 square centimetres", "5 cm^2"], ["5 cm", r"5\text{ m}^2", "5 cm^3"]),
    "60 miles per hour": (["60 mph", "60 mi/h"], ["60 km/h", "60 miles per minute"]),
    r"20^\circ\text{C}": (["20", "20 degrees Celsius", "20°"], ["20°F", "20 K"]),
    r"\$5": (["5", "5 dollars"], ["5 cents"]),
    r"2\sqrt{3} \text{ m}": ([r"\sqrt{12}", r"2\sqrt3 \text{ metres}"], [r"2\sqrt3 \text{ ft}"]),
    "18": (["18 N", "18 J", "18 MW", r"18 N \cdot m", r"18\,\Omega"], ["18N", "18 x", "18 xy"]),
    "12345": ([r"12,\! 345", r"12,\!345", "12{,}345"], ["12, 345"]),
    "(0, 7.5)": (["0<x<7.5", r"x \in (0, \frac{15}{2})"], [r"0 \le x<7.5", "x<7.5", "(0, 7.5]"]),
    r"(-\infty, 1) \cup [2, \infty)": ([r"x<1 \text{ or } x \ge 2"], ["x<1 or x>2", "x<1"]),
    "(-1, 1)": (["1 > t > -1"], ["x^2 < 1", "-1 + 1"]),
    "x > 3": ([r"(3, \infty)", "3 < x"], ["3", "x < 3", r"x \ge 3", "-x > -3", "x = 3"]),
    "g(x)=3": ([r"g(x)=3 \text{ for all } x", r"g(x)=3, \forall x"], ["g(x)=3 for all x>1"]),
    "1": ([r"\frac3{3}"], [r"\frac3{4}"]),
    r"\{x \mid 1<x<4\}": (["(1, 4)", "1 < x < 4"], [r"\{x \mid 1<x<5\}", "[1, 4]", "7"]),
    r"\frac{a+b}c": ([r"\frac{b+a}{c}", r"\frac ac + \frac bc"], [r"\frac{a-b}c", "7"]),
    r"m_{\max}=n^2-1": (["(n-1)(n+1)", r"m_{\text{max}} = n^2 - 1"], [r"m_{\max}=n^2-2", "7"]),
    r"y=3e^{-t}\sin t": ([r"\frac{3\sin(t)}{e^t}"], [r"y=4e^{-t}\sin t", r"y=3e^{-t}\cos t", "7"]),
    r"x \equiv 3 \pmod{4}": ([r"x\equiv3\pmod{4}"], [r"x \equiv 1 \pmod{4}", "7", "3 +* 4"]),
    "2^{2009} - 1": (["2 \\cdot 2^{2008} - 1"], ["2^{2009} - 2", "2^{2009}", "9^{9^{9^9}}"]),
    r"\lfloor n/7 \rfloor": ([r"\lfloor \frac{n}{7} \rfloor"], [r"\lfloor n/8 \rfloor", "n/7"]),
    r"\frac{1 \pm \sqrt5}{2}": ([r"\frac{1-\sqrt5}2, \frac{1+\sqrt5}2"], [r"\frac{1+\sqrt5}2"]),
    r"\frac{2x+1}{x+1}": ([r"1+\frac{1}{1+\frac1x}"], [r"1+\frac{1}{1+\frac2x}"]),
    "2 R": (["R + R"], ["2"]),
    r"m + n - \gcd(m, n)": ([r"n + m - \operatorname{gcd}(n, m)"], ["m + n - 1"]),
    r"1 \le |z| \le 2": ([r"[-2, -1] \cup [1, 2]"], ["[1, 2]"]),
    r"50\%": ([r"50 \text{ percent}"], [r"0.5 \text{ percent}"]),
    "0<f(x)<1": (["(0, 1)"], ["(0, 2)"]),
    "(1, 7)": (["1 < g(t) < 7"], ["x < 9^{9^9}", "x > x^{99} + x^7 - 3"]),
    "x + 7": ([], ["(9^{99999})^{99999}", "((9^{999})^{999})^{999}", r"\sqrt{9^{9999}+1}"]),
    "f(x)=x+1, f(x)=-1": ([r"f(x)=-1 \text{ or } f(x)=1+x"], ["f(x)=-1"]),
    r"\{0, 1\}": ([r"A \cap B = \{1, 0\}"], [r"A \cap B = \{1\}"]),
    r"\mathbb{R} \setminus \{1\}": ([r"(-\infty, 1) \cup (1, \infty)"], [r"(1, \infty)"]),
    r"\sum_{k=1}^{10} k": (["55"], ["56", r"\sum_{k=1}^{11} k"]),
    r"\sum_{n=1}^\infty 3nx^n": (
        [r"3 \sum_{k=1}^\infty x^k k"],
        [r"\sum_{n=2}^\infty 3nx^n", r"\sum_{n=1}^\infty 3x^n", "3nx^n"],
    ),
    r"2:00 \text{ p.m.}": ([r"2:00 \text{ PM}", "2 pm"], [r"2:00 \text{ AM}", "2:30 pm"]),
    "|x|": ([r"\sqrt{x^2}"], ["x"]),
    "R + r": (["r + R"], ["2r"]),
    r"\ln x + C": ([r"c + \ln(x)", r"C + \ln x"], [r"\ln x"]),
    "(1, 10^{-8})": (["(1, 0.00000001)"], ["(1, 10^{-9})", "(1, 0)"]),
    "0.12345678": (["0.123457"], ["0.12345679"]),
}


@pytest.mark.parametrize("answer", BOXED)
def test_math_compares_a_box_with_the_reference(answer):
    right, wrong = BOXED[answer]
    scores = {text: reward(Math(), rf"\boxed{{{text}}}", answer) for text in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


# Each reply with the one answer that it gives, if any. It is tried against every number in it.
READINGS = {
    r"\boxed{17}. I slipped: it is \boxed{18}.": "18",
    "\\boxed{3}\n\nWait, that was a mistake. After redoing the sum:\n\n\\boxed{4}": "4",
    r"\boxed{17}. Actually, it is \boxed{18}.": "18",
    r"\boxed{17}. No, \boxed{18}.": "18",
    r"\boxed{17}. Wait, 9 * 2 is more. The answer is 18.": "18",
    "The answer is 17. Sorry, the answer is 18.": "18",
    r"\boxed{9} eggs, so \boxed{18}": "18",
    r"She sells \boxed{9} eggs and makes \boxed{18} dollars.": "18",
    "Step 1: \\boxed{9}\nStep 2: \\boxed{18}": "18",
    "$\\boxed{9}$\n\n$9 \\times 2 = \\boxed{18}$": "18",
    r"\boxed{17} or \boxed{18}? Checking gives \boxed{18}.": "18",
    r"It takes 1.5 hours, or \boxed{90} minutes.": "90",
    r"That is 1.5 dozen, or \boxed{18}.": "18",
    r"\boxed{17} apples or \boxed{18} pears": None,
    r"It takes \boxed{90} minutes, or 1.5 hours.": "90",
    r"That is 3 boxes, or $\boxed{36}$ eggs.": "36",
    "#### 36\nI checked it in 2 ways.": "36",
    "#### 36\n\nQuestion: Tom has 5 pens.": "36",
    "<answer>36</answer> I checked it in 2 ways.": "36",
    r"\boxed{18}. If she had 10 eggs, the answer would be 20.": "18",
    "#### 36.\nI checked it in 2 ways.": "36",
    "\\boxed{36}\n#### 2: A check\nIt fits.": "36",
    "So 200,000-130,000=70000": "70000",
    "It takes 18 or 19 minutes.": None,
    r"It takes 17 min or \boxed{18} minutes.": None,
    "The terms add up to 18.": "18",
    "She needs at least 18 boxes.": "18",
    r"So she buys at least \boxed{18} boxes.": "18",
    "The answer is at least 18.": None,
    "9 * 2 = 18. The answer is more than 18.": None,
    r"The answer is at most $\boxed{18}$.": None,
    "It is under 18.": None,
    "#### at least 18": None,
    "The answer is above 18.": None,
    "The answer is greater than or equal to 18.": None,
    r"The answer is smaller than \boxed{18}.": None,
    "The answer is 18 at most.": None,
    r"\boxed{\text{under } 18}": None,
    r"\boxed{17} or, if we round up, \boxed{18}": None,
    r"\boxed{9} + \boxed{9} = \boxed{18}": "18",
    r"\boxed{18 \mathrm{~m} / \mathrm{s}}": "18",
    "The answer is 18 or more.": None,
    r"\boxed{18} or fewer": None,
    r"\boxed{\text{at least } 18}": None,
    r"The answer is not \boxed{18}.": None,
    r"\boxed{17} \boxed{18}": None,
    r"\boxed{16}, \boxed{17} and \boxed{18}": None,
    "- $\\boxed{17}$\n- $\\boxed{18}$": None,
    "1. \\boxed{17}\n2. \\boxed{18}": None,
    "Option 1: \\boxed{17}\nOption 2: \\boxed{18}": None,
    r"The answer is \boxed{17}. The answer is \boxed{18}.": None,
    r"x = \boxed{17}, x = \boxed{18}": None,
    r"\boxed{17} apples or \boxed{18} apples": None,
    r"\boxed{17} if it is odd and we round it down, or \boxed{18}": None,
    r"\boxed{17}. Another possibility is \boxed{18}.": None,
    r"It could be \boxed{17}, but it might also be \boxed{18}.": None,
    r"\boxed{18}. Actually it is 17.": None,
}
CUT_OFF = {
    "The answer is 18": None,
    "The answer is 18.": None,
    "The answer is 18,": None,
    "The answer is 18 ": None,
    "The answer is 18 thou": None,
    "#### 18": None,
    "<answer>18": None,
    "9 * 2 = 18. Then she spends": None,
    r"9 * 2 = 18, so \boxed{18": None,
    r"\boxed{18} or maybe": None,
    "The answer is 18, or 1": None,
    r"\boxed{18}": "18",
    r"\boxed{18}. Let me check: 9 * 2 = 1": "18",
    r"\boxed{18}. So the answer is 1": "18",
    "The answer is 18. To see why, take 9": "18",
    "#### 18\n": "18",
    "<answer>18</answer>": "18",
}


@pytest.mark.parametrize(("readings", "cut_off"), [(READINGS, False), (CUT_OFF, True)])
def test_math_reads_one_answer_at_most(readings, cut_off):
    def passing(text):
        numbers = set(re.findall(r"\d+(?:\.\d+)?", text))
        reply = Reply(text, cut_off=cut_off)
        return ", ".join(n for n in numbers if Math().judge(reply, {"answer": n}).reward) or None

    assert {text: passing(text) for text in readings} == readings


@pytest.mark.parametrize(
    ("answer", "text", "finished", "cut_off"),
    [
        ("x + 1", "The answer is x + 1", 1, 0),
        ("x + 1", r"\boxed{1 + x}, because", 1, 1),
        ("east", "She faces west. No, it is east", 1, 0),
        ("east", "The answer is east", 1, 0),
        ("east", "The answer is east. I checked it twice", 1, 1),
        ("east", r"\boxed{west}. I slipped: it is \boxed{east}", 1, 1),
        ("90 minutes", "The answer is 90 hours. That", 0, 0),
        ("90 minutes", r"\boxed{90} hours", 0, 0),
        ("90 minutes", r"\boxed{90} in total", 1, 1),
        ("3, 4", r"One root is \boxed{3}. Dividing by 2 leaves \boxed{4}.", 1, 1),
    ],
)
def test_math_reads_formulas_words_and_units_in_prose(answer, text, finished, cut_off):
    scores = [Math().judge(Reply(text, cut_off=cut), {"answer": answer}) for cut in (False, True)]
    assert [score.reward for score in scores] == [finished, cut_off]


# The kinds of reference that published sets have. Each # becomes a digit from 2 to 9.
KINDS = r"""
### | -#.## | \frac{#}{##} | #\frac{1}{#} | ##\% | \$##.## | #,\!### | #.#e-# | 0.0000000# | ##_{9}
#.# \times 10^{-##} | #\sqrt{#} | \frac{#+\sqrt{#}}{#} | #\pi | #-#i | 2^{2###}+# | ##^\circ
## \text{ cm}^2 | #:3# | #:#:# | (#,-#) | (#,#,#) | [-#,#) | (-\infty,-#)\cup(#,\infty) | -#,#
\{-#,#\} | (#,1),(1,#) | #\pm\sqrt{#} | x^2-#x+#0=0 | #x+#y=# | y=#x-# | -#<x\le# | x=#,y=#
\frac{x^2}{#}+\frac{y^2}{#}=1 | f(x)=#x^#+c | (x-#)(x+#) | \frac{n(n+#)}{#} | \log_{#}1#
y=#e^{-#t}\sin #t | y=c_1e^{#t}\begin{bmatrix}#\\#\end{bmatrix} | \binom{#n}{#} | a_{#}=#^n
\begin{pmatrix}#&#\\-#&#\end{pmatrix} | \{x\mid -#<x<#\} | \lceil n/# \rceil+# | y''+#y'=#
x\equiv#\pmod{1#} | \frac{\pi}{#}+#k\pi | \text{March #} | \langle #,# \rangle | \sqrt[#]{1#}
"""


@pytest.mark.parametrize("kind", re.split(r" \| |\n", KINDS.strip()))
def test_math_gives_0_to_a_reference_with_one_digit_changed(kind):
    rng = random.Random(kind)
    for place in [i for i, character in enumerate(kind) if character == "#"]:
        characters = [rng.choice("23456789") if c == "#" else c for c in kind]
        answer = "".join(characters)
        characters[place] = rng.choice([d for d in "23456789" if d != characters[place]])
        assert reward(Math(), rf"\boxed{{{answer}}}", answer) == 1, answer
        assert reward(Math(), rf"\boxed{{{''.join(characters)}}}", answer) == 0, answer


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
