"""What each metric makes of an answer as people and models really write one."""

import unicodedata
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard.contestants.contestant import Answer
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.scoring.numbers import final_number
from tiltyard.scoring.resolve import find_scorer

WORDS, SUMS = ("exact", "contains", "f1"), ("number", "math", "correctness")


def score(name, reply, reference):
    [row] = read_rows([{"prompt": "Well?", "answer": reference}], ReadSettings(), ReadReport())
    scorer = find_scorer(name, 9)
    assert scorer.usable(row)
    return scorer.score([SimpleNamespace(row=row, answers=[Answer(0, reply)])])[0] or 0


@pytest.mark.parametrize(
    ("reply", "reference", "right"),
    [
        (unicodedata.normalize("NFD", "Việt 한국"), "Việt 한국", 1),
        ("\uff21\uff22 \ufb01n", "AB fin", 1),
        ("\ufeffco\u00adop\u200f", "coop", 1),
        ("मेल", "माल", 0),
        ("கடல்", "கட", 0),
        ("กิน", "กัน", 0),
        ("كَتَبَ", "كُتُب", 0),
        ("cafe\u0301", "cafe", 0),
        ("5²", "52", 0),
        ("4¼", "41/4", 0),
        ("Not Bern. <ANSWER>\nOslo\n</ANSWER> So much for the <answer> tag.", "Oslo", 1),
        ("Oslo? <answer>Bern</answer>", "<answer>Oslo</answer>", 0),
        ("<answer>Bern</answer> No: <answer>Oslo</answer>", "Oslo", 1),
        ("So <answer>Oslo", "Oslo", 1),
        ("Oslo</answer> and on", "Oslo", 1),
        ("<think><answer>Oslo</answer></think>Bern", "Oslo", 0),
        ("Bombay", ["Mumbai", "Bombay"], 1),
        ("Bombay", '["Mumbai", "Bombay"]', 1),
        ("Bombay", "['Mumbai', 'Bombay']", 1),
        ("Bombay", {"text": ["Mumbai", "Bombay"], "answer_start": [0, 9]}, 1),
        ('["Mumbai","Bombay"]', ["Mumbai", "Bombay"], 1),
        ("Pune", ["Mumbai", "", None], 0),
        ("", ["Mumbai", ""], 0),
        ("1948", [1947, 1948], 1),
        ("[4, 5]", "[4, 5]", 1),
    ],
)
def test_the_metrics_on_words_read_alike(reply, reference, right):
    assert [score(name, reply, reference) for name in WORDS] == [right] * 3


@pytest.mark.parametrize(
    ("name", "reply", "reference", "right"),
    [
        ("f1", "Mumbai Bombay", ["Mumbai", "Bombay"], 2 / 3),
        ("f1", "東京都", "京都", 0.8),
        ("f1", "İzmir", "izmir", 1),
        ("exact", "4", "[4, 5]", 0),
        ("contains", "答案是42个", "42", 1),
        ("contains", "서울입니다", "서울", 1),
        ("contains", "120, 1.12, 12,5 and 12½", "12", 0),
        ("contains", "120 or 12.", "12", 1),
        ("contains", "kếp", "kế", 0),
        ("json", '"a"', ["a", "b"], 0),
        ("json", '<answer>```json\n["e\\u0301"]\n```</answer>', ["é"], 1),
        ("json", '{"a": "<answer>1</answer>", "b": 2}', {"a": "<answer>1</answer>", "b": 3}, 0),
        ("answered", "Well. <answer> </answer>", "", 0),
        ("number", "\\boxed{\\frac{2,000}{8}}", "250", 1),
        ("number", "5", "[5, 6]", 1),
        ("math", "4", "[4, 5]", 0),
        ("math", "\\boxed{[4,5)}", "[4, 5]", 0),
        ("math", "So \\boxed{[4,5]}", "[4, 5]", 1),
        ("math", "So \\boxed{[4,5]}", [4, 5], 1),
        ("math", "<answer>\\sqrt{18}</answer>", "3\\sqrt{2}", 1),
        ("math", "<answer>It is $\\sqrt{18}$.</answer>", "3√2", 1),
        ("math", "<answer>(3, 4)</answer>", "<answer>(3,4)</answer>", 1),
        ("math", "<answer>(3, 4)</answer>", "4", 0),
        ("math", "<answer>x+4</answer>", "4", 0),
        ("math", "<answer>x² + 1</answer>", "1+x^2", 1),
    ],
)
def test_what_is_particular_to_one_metric(name, reply, reference, right):
    assert score(name, reply, reference) == right


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("She needs 2 3/4 cups.", "2.75", "3/4"),
        ("2.75", "2 3/4", "1 3/4"),
        ("2.75", "2¾", "2"),
        ("The answer is 2 ¾", "11/4", "2"),
        ("2³\u2044₄", "2.75", "23/4"),
        ("\u22122 3/4", "-2.75", "-1.25"),
        ("\\boxed{2\\tfrac34}", "2.75", "23/4"),
        ("So $-2\\,\\frac{3}{4}$", "-2.75", "-1.5"),
        ("\\boxed{\\dfrac{3}{-4}}", "-0.75", "4"),
        ("\\boxed{-\\frac{-3}{4}}", "0.75", "-0.75"),
        ("⅛", "0.125", "8"),
        ("\\boxed{12\\,345}", "12345", "12"),
        ("\\boxed{12,\\!345}", "12345", "12"),
        ("It is 12\u202f345.", "12345", "345"),
        ("It is 2 000 000.", "2000000", "0"),
        ("<answer> 12 345 </answer>", "12345", "345"),
        ("So \\boxed{12 345}", "12345", "12"),
        ("Rs 12,34,567", "1234567", "567"),
        ("CHF 12'345", "12345", "345"),
        ("It falls to \u20137", "-7", "7"),
        ("Try 100 200", "200", "100200"),
        ("3²", "9", "32"),
        ("3 \u00d7 10⁻²", "0.03", "3"),
        ("The area is 7 m².", "7", "2"),
        ("\uff14\uff12", "42", "4"),
        ("\\boxed{3} <answer>2 + 2 = 4</answer> 5", "<answer>4</answer> of 9", "3"),
        ("It is 0.5", ["7", "1/2", "n/a"], ["7", "5"]),
        ("7", [7, 8.5], [6, 8.5]),
    ],
)
def test_the_metrics_on_numbers_read_alike(reply, right, wrong):
    assert [(score(name, reply, right), score(name, reply, wrong)) for name in SUMS] == [(1, 0)] * 3


@given(st.integers(1, 10**6), st.fractions(0, 1, max_denominator=99).filter(lambda x: x % 1), st.sampled_from([1, -1]))
def test_a_mixed_number_is_the_sum_of_its_parts(whole, part, sign):
    top, bottom = part.as_integer_ratio()
    for text in (f"{sign * whole:,} {top}/{bottom}", f"\\boxed{{{sign * whole}\\frac{{{top}}}{{{bottom}}}}}"):
        assert final_number(text) == sign * (whole + Fraction(top, bottom))


PIECES = [*"01 /^{}[]'\",.-½²⁻é\u0301ि\n", "\\frac", "<answer>", "</answer>", "9" * 5000, ",000" * 2000]


@given(*[st.lists(st.sampled_from(PIECES), max_size=12).map("".join)] * 2)
def test_any_text_scores_within_bounds_and_the_same_in_either_unicode_form(reply, reference):
    for name in (*WORDS, "number", "json"):
        [only] = {score(name, unicodedata.normalize(form, reply), [reference, "1"]) for form in ("NFC", "NFD")}
        assert 0 <= only <= 1
