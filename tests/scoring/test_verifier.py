import json

import pytest

from tiltyard.scoring.math_metric import math_matches, math_reference


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("It is \\boxed{1,250}." + " And so on." * 50, "#### 1250", 1),
        ("The total is $1,250.00.", "#### 1,250", 1),
        ("\\boxed{0.5}", "so \\boxed{\\frac{1}{2}}", 1),
        ("\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        ("<think>maybe 12</think> 13", "12", 0),
        ("I cannot say.", "12", None),
    ],
)
def test_answers_are_compared_as_numbers_wherever_they_stand(answer, reference, expected):
    assert math_matches(answer, reference) == expected


def test_a_comparison_that_would_never_end_is_a_miss():
    assert not math_matches("\\boxed{9^{9^{9^{9}}}}", "\\boxed{\\sqrt{2}}", 1)


def test_gsm8k_solutions_match_their_own_answers_alone(shared):
    solutions = [json.loads(line)["answer"] for line in (shared / "gsm8k/test.jsonl").read_text().splitlines()]
    answers = [int(text.split("#### ")[1].replace(",", "")) for text in solutions]
    for at, solution in enumerate(solutions):
        assert math_matches(solution, str(answers[at])) == math_matches(solution, solution) == 1
        assert math_matches(solution, solutions[at - 1]) == (answers[at] == answers[at - 1])


def test_math_500_solutions_match_their_own_answers_alone(shared):
    rows = [json.loads(line) for line in (shared / "math500/test.jsonl").read_text().splitlines()]
    assert sum(math_matches(row["solution"], row["answer"]) == 1 for row in rows) >= 490
    crossed = [(row["solution"], rows[at - 1]["answer"]) for at, row in enumerate(rows)]
    assert [
        pair for pair in crossed if math_reference(pair[0]).removeprefix("x=") != pair[1] and math_matches(*pair)
    ] == []
