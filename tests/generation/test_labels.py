"""A label's probability is held to the stock forward pass of every label, and an encoder to plain transformers."""

import csv
import json

import numpy as np
import pytest
import tiny
import torch
from loopback import serving
from sklearn.metrics import f1_score
from torchmetrics.functional.classification import multiclass_calibration_error
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, pipeline

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.answers.labels import label_key, read_labels
from tiltyard.data.rows.row import Row
from tiltyard.report.classes import Classes, LabelPrediction
from tiltyard.targets.choose import saved_target
from tiltyard.targets.label import Label, LabelHead

pytestmark = pytest.mark.usefixtures("no_charts")

KINDS = {"sum_up": "What is the sum", "say": "Say the word", "say_yes": "yes or no"}
MANY = [f"{first} {second}" for first in ("one", "two", "yes", "no", "Say") for second in ("word", "sum", "three!")]


def tickets(count, start=0):
    pairs = [*KINDS.items()] * (start + count)
    return [{"text": f"{text} {at}", "category": label} for at, (label, text) in enumerate(pairs)][start:][:count]


def encoder(folder, kind="bert"):
    tokenizer = tiny.make_tokenizer(None)
    sizes = tiny.SMALL | {"vocab_size": len(tokenizer), "pad_token_id": 0, "max_position_embeddings": 64}
    sizes |= {"hidden_dim": 48} if kind == "distilbert" else {"bos_token_id": 3, "eos_token_id": 2}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    options = {"labels": "auto", "holdout": 30, "full": True, "lr": 3e-3, "epochs": 2}
    return tiltyard.sft(llama, tickets(270), tmp_path_factory.mktemp("run"), **options)


def stock_probabilities(folder, side, rows):
    network, renderer = AutoModelForCausalLM.from_pretrained(folder), side.renderer
    answered = ([*row.messages, {"role": "assistant", "content": one}] for row in rows for one in side.target.labels)
    with torch.no_grad():
        sums = [tiny.plain_logprobs(network, renderer.branches(Row(messages=one))[0]).sum() for one in answered]
    return (torch.stack(sums).view(len(rows), -1) / side.target.temperature).softmax(-1)


@pytest.mark.parametrize("labels", [list(KINDS), [*KINDS, *MANY]], ids=["few", "many"])
@pytest.mark.parametrize("model", ["llama", "hybrid", "trained"])
def test_a_label_and_its_confidence_are_those_of_scoring_every_label(models, trained, model, labels):
    folder = trained.out if model == "trained" else models(model)
    side = open_contestant(folder, "model", AnswerSettings(), target=Label(tuple(labels)))
    rows = [Row(messages=[{"role": "user", "content": row["text"]}]) for row in tickets(3, 900)]
    answers, (confidence, best) = list(side.answer(rows, [0] * 3)), stock_probabilities(folder, side, rows).max(-1)
    assert [one.text for one in answers] == [labels[at] for at in best]
    assert [one.confidence for one in answers] == pytest.approx(
        confidence.tolist(), abs=0.02 if model == "trained" else 1e-4
    )


def test_labels_are_saved_with_the_model_and_kept_by_every_command(trained, tmp_path):
    assert (trained.duel.metric, trained.duel.challenger, trained.duel.figures["king"]["not a label"]) == (
        "label",
        1,
        0,
    )
    assert "The king is the starting model, with 32 worked examples." in trained.duel.summary
    tiltyard.export(trained.out, tmp_path / "export", drift=False)
    for model in (trained.out, tmp_path / "export"):
        out = tiltyard.predict(model, [{"text": "Say the word 7"}, {"text": "?"}], tmp_path / f"{model.name}.csv").out
        rows = list(csv.DictReader(out.read_text().splitlines()))
        assert rows[0]["prediction"] == "say" and rows[1]["prediction"] in KINDS
        (reply,) = tiltyard.chat(model).ask("Say the word 7")
        assert (reply.text, reply.confidence) == ("say", pytest.approx(float(rows[0]["confidence"]), abs=1e-4))
    free = tiltyard.predict(trained.out, [{"text": "?"}], tmp_path / "free.jsonl", labels="none", max_new_tokens=2)
    assert "confidence" not in read_log(free.out)[0]


def test_calibration_rows_neither_train_nor_duel(trained):
    record = read_record(trained.out / "run.json")
    assert (record["rows"], record["held_out"]) == (270 - 30 - 24, 30)
    assert saved_target(trained.out).temperature != 1


def test_the_fitted_temperature_undoes_overconfidence_and_never_claims_certainty():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 5)
    truths = torch.multinomial(logits.softmax(-1), 1)[:, 0]
    assert LabelHead(()).calibrate(3 * logits, truths) == pytest.approx(3, rel=0.03)
    sure = torch.tensor([[4.0, 0]] * 98)
    assert (sure / LabelHead(()).calibrate(sure, torch.zeros(98).long())).softmax(-1)[0, 0] == pytest.approx(
        0.99, abs=1e-4
    )


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "distilbert"])
def test_an_encoder_learns_and_plain_transformers_gives_the_same_probabilities(tmp_path, kind):
    start, rows = encoder(tmp_path / "start", kind), [*tickets(3, 900), {"text": "no " * 20}]
    result = tiltyard.sft(start, tickets(270), tmp_path / "run", holdout=30, lr=2e-3, epochs=3)
    assert result.duel.challenger == 1 and result.duel.king > 0.5  # The king is the nearest mean of the examples.
    ours = read_log(tiltyard.predict(result.out, rows, tmp_path / "a.jsonl").out)
    theirs = pipeline("text-classification", str(result.out), device="cpu")([row["text"] for row in rows])
    assert [(one["prediction"], pytest.approx(one["confidence"], abs=1e-4)) for one in ours] == [
        (one["label"], one["score"]) for one in theirs
    ]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_the_saved_averaging_layer_computes_what_training_did(tmp_path, kind):
    options = {"holdout": 0, "lr": 2e-3, "max_steps": 4, "eval_data": tickets(9, 900)}
    first = tiltyard.sft(encoder(tmp_path / "start", kind), tickets(30), tmp_path / "run", **options).out
    classify = pipeline("text-classification", str(first), device="cpu", top_k=None)
    found = [
        {one["label"]: one["score"] for one in classify([row["text"]])[0]}[row["category"]] for row in tickets(9, 900)
    ]
    loss = tiny.column(first, "eval_loss")[-1]
    # The averaging layer keeps a thousandth of the first token's own state, which a fitted head's weights magnify.
    assert -np.log(found).mean() == pytest.approx(loss, abs=1e-2)
    again = tiltyard.sft(first, tickets(30), tmp_path / "again", **options).out
    assert read_record(again / "run.json")["before"]["eval_loss"] == pytest.approx(loss, abs=1e-5)


def test_a_resumed_encoder_equals_an_unbroken_one(tmp_path):
    start, options = encoder(tmp_path / "start"), {"holdout": 0, "schedule": "constant", "warmup": 0}
    for name, steps in (("whole", 7), ("broken", 3), ("broken", 7)):
        tiltyard.sft(start, tickets(30), tmp_path / name, max_steps=steps, **options)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


def test_what_an_encoder_cannot_do_is_said(tmp_path, llama):
    start, rows = encoder(tmp_path / "start"), tickets(9)
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    for attempt, message in [
        (lambda: tiltyard.sft(start, rows, tmp_path / "a", lora_r=4), "Leave out --lora-r"),
        (lambda: tiltyard.dpo(start, pairs, tmp_path / "a"), "is an encoder"),
        (lambda: tiltyard.predict(start, rows, tmp_path / "a.csv"), "no classification head"),
        (
            lambda: tiltyard.sft(llama, rows, tmp_path / "a", labels=["say", "sum up"]),
            "row 3: the answer 'say_yes' is not",
        ),
    ]:
        with pytest.raises(TiltyardError, match=message):
            attempt()


def test_an_endpoint_is_bound_to_the_labels_where_it_allows_that(trained, tmp_path):
    def reply(request):
        allowed = request["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"]
        assert sorted(allowed) == sorted(KINDS)
        asked = request["messages"][-1]["content"]
        return {"label": "say"} if "Say" in asked else '"Sum up."' if "sum" in asked else "I cannot tell."

    with serving(reply) as server:
        result = tiltyard.duel(trained.out, f"{server.url}#big", tickets(9, 900), tmp_path)
    assert (result.metric, result.king, result.figures["king"]["not a label"]) == ("label", 2 / 3, 1 / 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"refund\nC++\nC\n"),
        ("a.txt", " refund \r\n\r\nC++\r\nC\r\nRefund".encode("utf-16")),
        ("a.csv", "Label\nrefund\nC++\nC".encode("utf-8-sig")),
        ("a.JSON", json.dumps(["refund", "C++", "C"], indent=1).encode()),
        ("a.txt", b'["refund", "C++", "C"]'),
    ],
)
def test_a_file_of_labels_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name, []) == ("refund", "C++", "C")


def test_spellings_of_one_label_agree_and_different_labels_do_not():
    assert len({*map(label_key, ["card_arrival", "Card arrival.", '"card-arrival"', "**CARD ARRIVAL**"])}) == 1
    assert len({*map(label_key, ["A", "A-", "A+", "1.5", "15", "1-5", "1 5", "-1", "1", ".", "*"])}) == 11


def test_macro_f1_and_calibration_error_are_the_librarys():
    torch.manual_seed(0)
    odds, truths = (2 * torch.randn(500, 6)).softmax(-1), torch.randint(6, (500,))
    picks = [
        LabelPrediction("", str(int(truth)), str(int(row.argmax())), row.max().item())
        for truth, row in zip(truths, odds, strict=True)
    ]
    found = Classes(picks).figures()
    assert found["macro-F1"] == pytest.approx(f1_score(truths, odds.argmax(-1), average="macro"))
    unseen = Classes([one._replace(truth=min(one.truth, "4")) for one in picks]).figures()["macro-F1"]
    assert unseen == pytest.approx(f1_score(truths.clamp(max=4), odds.argmax(-1), labels=range(5), average="macro"))
    assert found["calibration error"] == pytest.approx(multiclass_calibration_error(odds, truths, 6).item(), abs=1e-5)
    sure = odds.amax(-1) >= (point := Classes(picks).coverage()[99])[0]
    assert point[1:] == pytest.approx(
        (sure.float().mean().item(), (odds.argmax(-1) == truths)[sure].float().mean().item())
    )


def test_an_encoder_whose_weights_do_not_fit_its_config_is_refused(tmp_path):
    config = encoder(tmp_path / "start") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 40}))
    with pytest.raises(TiltyardError, match=r"no weights that fit bert\.encoder"):
        tiltyard.sft(config.parent, tickets(30), tmp_path / "run")


def test_a_bare_encoder_is_the_king_though_its_training_rows_repeat(tmp_path):
    result = tiltyard.sft(encoder(tmp_path / "start"), tickets(30) * 2, tmp_path / "run", max_steps=1, holdout=6)
    assert (result.duel.n, read_record(result.out / "duel/duel.json")["settings"]["king_shots"]) == (3, 27)
