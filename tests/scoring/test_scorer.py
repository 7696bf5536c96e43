"""Any reward can decide a duel, and any metric can train."""

from types import SimpleNamespace

import pytest
import tiny

import tiltyard
from tiltyard.contestants.contestant import Answer
from tiltyard.core.storage import read_log
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row
from tiltyard.scoring import metrics
from tiltyard.scoring.resolve import find_scorer
from tiltyard.scoring.rewards import REWARDS

OWN = """
def size(answer, reference):
    return len(answer) - len(reference)

def size_of_row(answer, reference, row, **_):
    return len(answer) - len(row["answer"])

def oddly_named(completions, reference):
    return len(completions) - len(reference)

def sizes(completions, answer, **_):
    return [len(one) - len(other) for one, other in zip(completions, answer)]

async def later(completions, answer):
    return sizes(completions, answer)

def made():
    return sizes

def wordy(messages):
    return "<think>Hm.</think> It is " + messages[-1]["content"].split()[2]

def terse(messages):
    return "7"

def lonely(answer):
    return 1
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda name: f"{tmp_path}/own.py:{name}"


@pytest.mark.parametrize("name", ["size", "size_of_row", "oddly_named", "sizes", "later", "made"])
def test_every_way_to_write_a_scorer_gives_a_duel_the_same_scores(own, tmp_path, name):
    tiltyard.duel(own("wordy"), own("terse"), tiny.sums(8), tmp_path / "duel", metric=own(name))
    scores = [row["score"] for row in read_log(tmp_path / "duel/king.jsonl")]
    assert scores == [1 - len(row["answer"]) for row in tiny.sums(8)]


@pytest.mark.parametrize(("name", "expected"), [("think_format", (1, 0)), ("correctness", (2 / 8, 1 / 8))])
def test_a_built_in_reward_decides_a_duel(own, tmp_path, name, expected):
    result = tiltyard.duel(own("wordy"), own("terse"), tiny.sums(8), tmp_path / "duel", metric=name)
    assert (result.challenger, result.king) == expected


def test_a_reward_in_a_duel_reads_the_tokens_that_were_sampled(llama, tmp_path):
    """The text of these random tokens would encode to others."""
    tiltyard.duel(llama, llama, tiny.sums(4), tmp_path, metric="tiny:low_tokens", max_new_tokens=9)
    answers = tiltyard.sample(tiltyard.load(llama), tiny.sums(4), max_new_tokens=9)
    scores = [row["score"] for row in sorted(read_log(tmp_path / "king.jsonl"), key=lambda row: row["id"])]
    assert scores == tiny.low_tokens([one.ids for one in answers])


def test_a_function_of_neither_shape_is_refused(own, tmp_path):
    with pytest.raises(tiltyard.TiltyardError, match=r"function of \(answer, reference\)"):
        tiltyard.duel(own("wordy"), own("terse"), tiny.sums(), tmp_path / "duel", metric=own("lonely"))


def test_metrics_train_and_an_answer_that_cannot_be_read_earns_nothing(llama, own, tmp_path):
    config = tiny.grpo_config(llama, tmp_path / "run") | {"rewards": {"functions": ["f1", "number", own("size")]}}
    config["data"]["provider"] = [{"prompt": "Say nothing", "answer": "no number"}, *tiny.sums(4)]
    tiltyard.grpo(config, ["grpo.log_completions=true"])
    lines = read_log(tmp_path / "run/completions.jsonl")
    for line in lines:
        said = line["completion"], line["reference"]
        expected = {"f1": metrics.f1(*said), "number": metrics.number(*said) or 0, "size": len(said[0]) - len(said[1])}
        assert line["rewards"] == expected
    assert len(lines) == 16 and any(metrics.number(line["completion"], "1") is None for line in lines)
    assert min(tiny.column(tmp_path / "run", "grad_norm")) > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in [*metrics.METRICS, *REWARDS]),
        *(("repetition", {"max_penalty": x}) for x in ("-3", 0.5)),
    ],
)
def test_a_built_in_scorer_spans_its_bounds(name, options):
    right, wrong = ("[7]", "[8]") if name == "set-f1" else ("7", "8")
    scorer = find_scorer(name, 50, options=options)
    row = Row(messages=[{"role": "user"}, {"role": "assistant", "content": right}])
    said = [("", [1]), (wrong, [1] * 5000), (f"<think>Hm.</think>{right}", [1, 2, 3])]
    answers = [Answer(0, text, branch=Branch.of([0], ids)) for text, ids in said]
    scores = scorer.score([SimpleNamespace(row=row, answers=[answer]) for answer in answers])
    known = [score for score in scores if score is not None]
    assert (min(known), max(known)) == pytest.approx(scorer.bounds, abs=1e-3)
