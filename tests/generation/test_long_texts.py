"""An encoder reads all of a long text, says so where it does not, and keeps a head that it was saved with."""

from itertools import cycle

import pytest
import tiny
import torch
from generation.test_labels import encoder as save_encoder
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.engine.encoder.probe import with_fast_path
from tiltyard.models.encoder import Encoder
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate
from tiltyard.models.windows import split

pytestmark = pytest.mark.usefixtures("no_charts")

TEXTS = [[3, *range(5, 5 + length), 2] for length in (200, 4, 62, 63)]


def opened(folder, labels=None):
    return Encoder(locate(folder), choose_hardware(cpu=True), False, labels)


def classifier(folder, labels, **config):
    """Save a classifier as another program would, with a head that reads the first token."""
    start = AutoConfig.from_pretrained(save_encoder(folder), id2label=dict(enumerate(labels)), **config)
    start.initializer_range = 0.3
    AutoModelForSequenceClassification.from_config(start).save_pretrained(folder)
    return folder


def predictions(model, rows, out, **options):
    return read_log(tiltyard.predict(model, rows, out.with_suffix(".jsonl"), **options).out)


@given(st.integers(2, 2000), st.integers(8, 600))
def test_each_token_is_the_own_of_one_window(count, length):
    windows = split(list(range(count)), length)
    assert [token for window in windows for token in window.ids[window.own]] == list(range(count))
    assert all(len(ids) <= length and (ids[0], ids[-1]) == (0, count - 1) for ids, _ in windows)
    assert (len(windows) == 1) == (count <= length)


@pytest.mark.parametrize("fast", [False, True])
@torch.no_grad()
def test_a_long_text_gets_the_mean_of_the_stock_models_logits_for_its_windows(tmp_path, fast):
    trained = opened(save_encoder(tmp_path / "start"), labels=("a", "b"))
    trained.save(tiny.make_tokenizer(None), 1.0, tmp_path / "saved")
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    expected = [torch.cat([stock(torch.tensor([ids])).logits for ids, _ in split(text, 64)]).mean(0) for text in TEXTS]
    for encoder in (trained, opened(tmp_path / "saved")):
        encoder = with_fast_path(encoder) if fast else encoder
        torch.testing.assert_close(encoder(TEXTS), torch.stack(expected), atol=1e-3, rtol=0)
        torch.testing.assert_close(encoder.head(encoder.head_inputs(TEXTS)), encoder(TEXTS))
    states = [stock.base_model(torch.tensor([ids]))[0][0, own] for text in TEXTS for ids, own in split(text, 64)]
    torch.testing.assert_close(encoder.states(TEXTS), torch.cat(states), atol=1e-4, rtol=0)


def test_windows_that_are_computed_again_repeat_their_dropout(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.models.windows._GROUP_TOKENS", 128)
    encoder = with_fast_path(opened(save_encoder(tmp_path), labels=("a", "b")), training=True).train()

    def gradients():
        torch.manual_seed(0)
        encoder.zero_grad(set_to_none=False)
        encoder(TEXTS).square().sum().backward()
        return [weight.grad.clone() for weight in encoder.parameters()]

    recomputed = gradients()
    monkeypatch.setattr("tiltyard.models.windows.checkpoint", lambda function, *args, **_: function(*args))
    torch.testing.assert_close(recomputed, gradients())


def test_the_end_of_a_text_is_learnt_and_a_truncated_one_is_marked(tmp_path):
    def rows(numbers):
        names = [f"{chr(97 + at % 26)}{chr(97 + at // 26)}" for at in numbers]
        labelled = zip(names, cycle(["yes", "sum"]))
        return [{"text": name + " the word" * 40 + f" {label}" * 30, "label": label} for name, label in labelled]

    start = save_encoder(tmp_path / "start")
    whole = tiltyard.sft(start, rows(range(24)), tmp_path / "whole", holdout=0, epochs=6, lr=2e-3).out
    cut = tiltyard.sft(start, rows(range(24)), tmp_path / "cut", holdout=0, max_steps=1, max_seq_len=32).out
    test = [*rows(range(24, 64)), {"text": "yes", "label": "yes"}]
    answers = predictions(whole, test[:-1], tmp_path / "a")
    assert all(row["prediction"] == row["label"] and "truncated" not in row for row in answers)

    # A model keeps the limit that it was trained with, and so does transformers.
    answers = predictions(cut, test, tmp_path / "b")
    assert [row["truncated"] for row in answers] == [True] * 40 + [False]
    stock = pipeline("text-classification", str(cut))(test[0]["text"], truncation=True)[0]
    assert answers[0]["confidence"] == pytest.approx(stock["score"], abs=1e-4)

    def hindrance(**options):
        tiltyard.duel(whole, cut, test, out=tmp_path / "duel", overwrite=True, **options)
        return "hindered on 40 of 41 items (text truncated)" in (tmp_path / "duel" / "duel.json").read_text()

    assert not hindrance()
    assert hindrance(max_seq_len=32)


@pytest.mark.parametrize("labels", [("bad", "good"), ("good", "bad"), ("GOOD", "BAD")])
def test_a_head_is_kept_whatever_the_order_or_case_of_its_labels(tmp_path, labels):
    start = classifier(tmp_path / "start", labels)
    rows = [{"text": "yes", "label": "good"}, {"text": "no", "label": "bad"}] * 2
    trained = tiltyard.sft(start, rows, tmp_path / "run", holdout=0, max_steps=1, lr=1e-9).out
    expected = pipeline("text-classification", str(start))([row["text"] for row in rows])
    for row, before in zip(predictions(trained, rows, tmp_path / "p"), expected, strict=True):
        assert (row["prediction"], row["confidence"]) == (before["label"].lower(), pytest.approx(before["score"], 1e-4))


def test_a_head_for_several_labels_is_read_as_the_pipeline_reads_it_before_and_after_training(tmp_path):
    start = classifier(tmp_path / "start", ["late", "lost", "wrong"], problem_type="multi_label_classification")
    rows = [{"text": text, "label": label} for text, label in [("yes", "late"), ("no", "lost"), ("sum", "wrong")]]
    scores = pipeline("text-classification", str(start), top_k=None)("yes")[0]
    (answer,) = predictions(start, [{"text": "yes"}], tmp_path / "a")
    assert set(answer["prediction"]) == {score["label"] for score in scores if score["score"] > 0.5}

    trained = tiltyard.sft(start, rows, tmp_path / "run", holdout=0, max_steps=1, task="label").out
    (best,) = pipeline("text-classification", str(trained))("yes")
    (answer,) = predictions(trained, [{"text": "yes"}], tmp_path / "b")
    assert (answer["prediction"], answer["confidence"]) == (best["label"], pytest.approx(best["score"], 1e-4))
