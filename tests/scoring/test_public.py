"""The metrics against other people's implementations, on public data. docs/metrics.md lists where they differ."""

import gzip
import json
import re
from itertools import islice

import math_verify
import pytest

from tiltyard.scoring.math_metric import math_matches
from tiltyard.scoring.metrics import best_of, exact, f1


def rows(path, count):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in islice(lines, count)]


@pytest.fixture(scope="module")
def squad():
    """SQuAD's two scores, as TorchMetrics computes them."""
    theirs = pytest.importorskip("torchmetrics.functional.text").squad

    def scores(answer, references):
        found = theirs({"prediction_text": answer, "id": "0"}, {"answers": {"text": references}, "id": "0"})
        return float(found["exact_match"]) / 100, float(found["f1"]) / 100

    return scores


@pytest.fixture(scope="module")
def passages(shared):
    """Each of Dolly's answers that has a passage, with that passage's first sentences as the references."""
    found = [row for row in rows(shared / "dolly/dolly.jsonl.gz", 2000) if row["context"]]
    return [
        [row["response"], *row["context"].split(". ")[:3]]
        for row in found
        if (row["context"] + row["response"]).isascii()
    ]


def test_f1_is_squads_but_for_articles_and_punctuation_inside_words(squad, passages):
    ours, theirs = [], []
    for texts in passages:
        answer, *references = (re.sub(r"(?i)\b(an?|the)\b|(?<=\w)[^\w\s]+(?=\w)|_", " ", text) for text in texts)
        ours.append(best_of(f1, answer, json.dumps(references), references))
        theirs.append(squad(answer, references)[1])
    assert ours == pytest.approx(theirs, abs=1e-6) and len(set(ours)) > 100


def test_exact_is_squads_but_for_articles_punctuation_and_case(squad, passages):
    ours, theirs = [], []
    for texts in passages:
        answer, *references = (re.sub(r"\b(an?|the)\b|[\W_]", " ", text.lower()) for text in texts)
        ours.append(best_of(exact, answer, json.dumps(references), references))
        theirs.append(squad(answer, references)[0])
    assert ours == theirs and set(ours) == {0, 1}


def test_the_differences_from_squad_are_the_documented_ones(squad):
    pairs = [("the Nile", "Nile"), ("nile.", "Nile"), ("3.5", "35")]
    assert [squad(answer, [reference]) for answer, reference in pairs] == [(1, 1)] * 3
    assert [(exact(*pair), f1(*pair)) for pair in pairs] == [(0, 2 / 3), (0, 1), (0, 0)]


@pytest.mark.parametrize(("name", "column"), [("gsm8k", "answer"), ("math500", "solution")])
def test_math_agrees_with_math_verify(shared, name, column):
    """Each solution against its own answer, and against the one before."""
    found = rows(shared / name / "test.jsonl", 60)
    golds = [row["answer"].rpartition("#### ")[2] for row in found]
    pairs = [(row[column], golds[at - back]) for at, row in enumerate(found) for back in (0, 1)]
    parse = math_verify.parse
    theirs = [math_verify.verify(parse(f"${gold}$"), parse(solution)) for solution, gold in pairs]
    assert [math_matches(*pair) for pair in pairs] == theirs and 60 <= sum(theirs) < 70
