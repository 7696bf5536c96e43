"""What a run adds to a classifier: few rows, an operating point, "none of these", and the labels that it doubts."""

import json
from random import Random

import numpy as np
import pytest
import tiny
import torch
from loopback import serving
from safetensors.torch import load_file
from serving.conftest import served  # noqa: F401
from sklearn.metrics import precision_recall_curve
from transformers import pipeline

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_log
from tiltyard.report.classes import Classes, LabelPrediction
from tiltyard.report.precision_recall import PrecisionRecall
from tiltyard.targets.familiarity import Familiarity, upper_bound

pytestmark = pytest.mark.usefixtures("no_charts")

LETTERS = {"billing": "abc", "delivery": "klm", "fraud": "xyz"}
FOREIGN = "9090 7878 9090 7878"


def tickets(count, seed=0, labels=tuple(LETTERS), strays=0):
    """Each label's texts have letters of their own, and `strays` of any label's."""
    random = Random(seed)
    rows = []
    for number in range(count):
        label = labels[number % len(labels)]
        letters = random.choices(LETTERS[label], k=12 - strays) + random.choices("abcklmxyz", k=strays)
        rows.append({"text": " ".join(random.sample(letters, 12)), "label": label})
    return rows


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("start"))


def predictions(model, texts, folder):
    return read_log(tiltyard.predict(model, [{"text": text} for text in texts], folder / "answers.jsonl").out)


def stock_answers(model, texts):
    return pipeline("text-classification", str(model))(texts)


def test_few_rows_all_fit_a_frozen_encoder_that_says_none_as_the_pipeline_does(start, tmp_path):
    out = tiltyard.sft(start, tickets(60), tmp_path / "run", holdout=0, none_label="other").out
    record = json.loads((out / "run.json").read_text())
    assert (record["settings"]["frozen"], record["rows"]) == (True, 60)
    assert record["temperature"] != 1

    rows = tickets(150, seed=1)
    texts = [row["text"] for row in rows]
    *answers, foreign, blank = predictions(out, [*texts, FOREIGN, " ?"], tmp_path)
    assert [(answer["prediction"], answer["unfamiliar"]) for answer in (foreign, blank)] == [("other", True)] * 2
    assert sum(answer["unfamiliar"] for answer in answers) <= 6
    assert 3 < sum(answer["prediction"] == "other" for answer in answers) < 35
    for row, answer, stock in zip(rows, answers, stock_answers(out, texts), strict=True):
        assert answer["prediction"] in (row["label"], "other")
        if not answer["unfamiliar"]:
            assert (answer["prediction"], answer["confidence"]) == (stock["label"], pytest.approx(stock["score"], 1e-2))

    with pytest.raises(TiltyardError, match="holds a different run"):
        tiltyard.sft(start, tickets(60), out, holdout=0, none_label="other", epochs=2)


def test_a_fine_tuned_encoder_marks_a_foreign_text_and_lists_flipped_labels(start, served, tmp_path):  # noqa: F811
    rows = tickets(240)
    flipped = rows[::20]
    for row in flipped:
        row["label"] = "fraud" if row["label"] != "fraud" else "billing"
    out = tiltyard.sft(start, rows, tmp_path / "run", holdout=0, max_steps=3).out

    doubted = read_log(out / "doubted.jsonl")[:9]
    assert {row["text"] for row in doubted} <= {row["text"] for row in flipped}
    assert all(row["text"][0] in LETTERS[row["suggested"]] for row in doubted)
    assert doubted[0]["text"] in (out / "report.html").read_text()

    exported = tiltyard.export(model=out, out=tmp_path / "export").out
    familiar, foreign = predictions(exported, [rows[1]["text"], FOREIGN], tmp_path)
    assert (familiar["unfamiliar"], foreign["unfamiliar"]) == (False, True)
    assert foreign["prediction"] in LETTERS

    with serving(lambda _: "fraud") as big:
        ask = served(exported, fallback=f"{big.url}#big", min_confidence=0).chat.completions.create
        replies = [ask(model="any", messages=[{"role": "user", "content": row["text"]}]) for row in (familiar, foreign)]
    assert [reply.answered_by for reply in replies] == ["model", "fallback"]


def test_a_recall_goal_is_met_on_the_holdout_and_is_in_the_saved_weights(start, tmp_path, capsys):
    labels = ("billing",) * 5 + ("fraud",)
    held_out = tickets(300, seed=1, labels=labels, strays=9)
    options = {"eval_data": held_out, "frozen": True, "recall": "Fraud=0.9", "king_shots": 60}
    out = tiltyard.sft(start, tickets(360, labels=labels, strays=9), tmp_path / "run", **options).out

    frauds = [row["text"] for row in held_out if row["label"] == "fraud"]
    recall = np.mean([answer["label"] == "fraud" for answer in stock_answers(out, frauds)])
    assert 0.8 <= recall < 1
    assert f"its recall is {recall:.1%}" in capsys.readouterr().err
    assert 'id="precision-recall"' in (out / "report.html").read_text()


def test_a_language_model_keeps_its_operating_point(llama, tmp_path):
    rows = tickets(210, labels=("billing", "billing", "fraud"))
    options = {"labels": "auto", "holdout": 0, "max_steps": 1, "lr": 0}
    found = []
    for goal in (0.2, 0.8):
        out = tiltyard.sft(llama, rows, tmp_path / str(goal), recall=f"fraud={goal}", **options).out
        answers = predictions(out, [row["text"] for row in rows[2::3]], out)
        found.append(np.mean([answer["prediction"] == "fraud" for answer in answers]))
    assert found[0] < 0.5 < found[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recall": "fraud"}, "such as fraud=0.9"),
        ({"recall": "fraud=90"}, "such as fraud=0.9"),
        ({"precision_of": "frod=0.9"}, "--precision-of: 'frod' is not among the labels"),
        ({"recall": "fraud=0.9", "precision_of": "fraud=0.9"}, "Leave one out"),
        ({"recall": "fraud=0.9", "epochs": 1}, "need 200 rows"),
    ],
)
def test_a_goal_that_cannot_be_set_fails_before_training(start, tmp_path, options, message):
    with pytest.raises(TiltyardError, match=message):
        tiltyard.sft(start, tickets(30), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_curve_of_two_labels_is_scikit_learns():
    generator = np.random.default_rng(0)
    is_rare = generator.random(200) < 0.2
    probabilities = generator.binomial(16, np.where(is_rare, 0.6, 0.3)) / 16
    given = [
        LabelPrediction(
            "", "rare" if truth else "ok", "rare" if probability > 0.5 else "ok", max(probability, 1 - probability)
        )
        for truth, probability in zip(is_rare, probabilities, strict=True)
    ]
    curve = PrecisionRecall.of(Classes(given))
    precisions, recalls, _ = precision_recall_curve(is_rare, probabilities)
    assert curve.label == "rare"
    assert curve.points == list(zip(recalls[-2::-1], precisions[-2::-1], strict=True))


@pytest.mark.parametrize("count", [25, 300])
def test_one_new_value_in_a_hundred_exceeds_the_bound(count):
    generator = torch.Generator().manual_seed(0)
    bounds = torch.tensor([upper_bound(torch.randn(count, generator=generator), 0.01) for _ in range(400)])
    assert 0.007 < torch.special.ndtr(-bounds).mean() < 0.012


def test_a_damaged_familiarity_file_is_named(tmp_path):
    (tmp_path / "familiarity.safetensors").write_bytes(b"cut")
    with pytest.raises(TiltyardError, match=r"familiarity\.safetensors is damaged"):
        Familiarity.load(tmp_path)


def test_fine_tuning_on_wrong_labels_ends_on_the_line_back_to_its_start(start, tmp_path):
    rows = tickets(400, strays=2)
    draw = Random(0)
    for row in rows[::2]:
        row["label"] = draw.choice(list(LETTERS))
    out = tiltyard.sft(start, rows, tmp_path / "run", holdout=0, lr=3e-3, epochs=20, save_steps=0, eval_steps=0).out
    share = json.loads((out / "run.json").read_text())["share_of_change_kept"]
    assert share < 1

    def weight(file):
        name = "encoder.layer.0.intermediate.dense.weight"
        return next(tensor for key, tensor in load_file(file).items() if key.endswith(name) and "optimizer" not in key)

    first, saved = (weight(folder / "model.safetensors") for folder in (start, out))
    last = weight(next(out.glob("checkpoints/*/state.safetensors")))
    assert not torch.allclose(first, last, atol=1e-2)
    assert torch.allclose(saved, first + share * (last - first), atol=1e-6)
