"""Training on scores and on pairs of texts, and what the saved models give."""

import random

import pytest
import tiny
import torch
from transformers import BertConfig, BertModel, BertTokenizer, pipeline

import tiltyard
from tiltyard.core.storage import read_log

WORDS = ["awful", "poor", "fair", "good", "great"]
THINGS = [f"thing{number}" for number in range(40)]


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("tiltyard.arena.duel.write_report", lambda *_: None)
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *THINGS]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = tiny.SMALL | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return folder


def reviews(count=100, unit=1.0, origin=1.0):
    """Texts whose first word gives their score."""
    generator = random.Random(0)
    return [
        {"text": " ".join([WORDS[number % 5], *generator.sample(THINGS, 2)]), "score": origin + unit * (number % 5)}
        for number in range(count)
    ]


def predictions(model, rows, out):
    return [row["prediction"] for row in read_log(tiltyard.predict(model, rows, out).out)]


def test_any_scale_trains_alike_and_the_pipeline_gives_the_same_numbers(bert, tmp_path):
    found = []
    for name, unit, origin in (("small", 1e-4, 0), ("large", 5e4, -3e5)):
        rows = reviews(unit=unit, origin=origin)
        out = tiltyard.sft(bert, rows, tmp_path / name, holdout=0, lr=1e-3, epochs=4, answer_column="score").out
        texts = [{"text": row["text"]} for row in rows[:10]]
        ours = predictions(out, texts, tmp_path / f"{name}.jsonl")
        stock = pipeline("text-classification", str(out))([row["text"] for row in texts])
        assert ours == pytest.approx([one["score"] for one in stock], abs=1e-4 * unit)
        found.append([(score - origin) / unit for score in ours])
    assert found[0] == pytest.approx(found[1], abs=0.01)
    assert sum(abs(score - number % 5) for number, score in enumerate(found[0])) / 10 < 0.8  # A constant has 1.2.
    assert read_log(tmp_path / "large.jsonl")[0].keys() == {"text", "prediction", "cut_short"}

    again = tiltyard.sft(out, rows, tmp_path / "again", holdout=0, lr=1e-7, max_steps=1, answer_column="score").out
    assert predictions(again, texts, tmp_path / "again.jsonl") == pytest.approx(ours, abs=0.5 * unit)


def test_a_language_model_answers_with_a_number_on_the_scale(llama, tmp_path):
    out = tiltyard.sft(llama, reviews(20), tmp_path / "run", holdout=0, max_steps=1, answer_column="score").out
    result = tiltyard.predict(out, reviews(4), tmp_path / "out.jsonl", max_new_tokens=4)
    assert all(1 <= row["prediction"] <= 5 for row in read_log(result.out))


@pytest.mark.parametrize("body", ["encoder", "decoder"])
def test_a_reward_model_predicts_the_score_of_an_answer(bert, llama, tmp_path, body):
    pairs = [{"prompt": thing, "chosen": "good", "rejected": "poor"} for thing in THINGS[:8]]
    out = tiltyard.reward(bert if body == "encoder" else llama, pairs, tmp_path / "run", holdout=0, lr=0.01).out
    stock = pipeline("text-classification", str(out))
    if body == "encoder":
        expected = [stock({"text": "thing9", "text_pair": word})["score"] for word in WORDS]
    else:
        chats = [[{"role": "user", "content": "thing9"}, {"role": "assistant", "content": word}] for word in WORDS]
        expected = [stock(stock.tokenizer.apply_chat_template(chat, tokenize=False))[0]["score"] for chat in chats]
    layouts = {
        "answers": [{"prompt": "thing9", "response": word} for word in WORDS],
        "pairs": [{"text": "thing9", "text_pair": word, "score": 0.5} for word in WORDS],
    }
    for name, rows in layouts.items():
        assert predictions(out, rows, tmp_path / f"{name}.jsonl") == pytest.approx(expected, abs=1e-4)
