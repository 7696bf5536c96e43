"""Training on scores and on pairs of texts, and what the saved models give."""

import random
import shutil

import pytest
import tiny
import torch
from scipy.stats import pearsonr
from transformers import BertConfig, BertModel, BertTokenizer, pipeline

import tiltyard
from tiltyard.core.filenames import AGREEMENT
from tiltyard.core.storage import read_log
from tiltyard.models.modeling_bi_encoder import split_pairs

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
        out = tiltyard.sft(bert, rows, tmp_path / name, holdout=0, lr=3e-5, epochs=1).out
        texts = [{"text": row["text"]} for row in rows[:10]]
        ours = predictions(out, texts, tmp_path / f"{name}.jsonl")
        stock = pipeline("text-classification", str(out))([row["text"] for row in texts])
        assert ours == pytest.approx([one["score"] for one in stock], abs=1e-4 * unit)
        found.append([(score - origin) / unit for score in ours])
    assert found[0] == pytest.approx(found[1], abs=0.01)
    assert sum(abs(score - number % 5) for number, score in enumerate(found[0])) / 10 < 0.8  # A constant has 1.2.
    assert read_log(tmp_path / "large.jsonl")[0].keys() == {"text", "prediction", "cut_short"}

    again = tiltyard.sft(out, rows, tmp_path / "again", holdout=0, lr=1e-9, max_steps=1).out
    assert predictions(again, texts, tmp_path / "again.jsonl") == pytest.approx(ours, abs=0.01 * unit)
    rescaled = tiltyard.sft(out, reviews(), tmp_path / "rescaled", holdout=0, lr=1e-9, max_steps=1).out
    assert predictions(rescaled, texts, tmp_path / "rescaled.jsonl") == pytest.approx([1, 2, 3, 4, 5] * 2, abs=1)


def test_a_teachers_numbers_are_distilled_as_scores_and_never_asked_for_twice(bert, tmp_path):
    (tmp_path / "rule.py").write_text("def rate(messages):\n    return len(messages[-1]['content']) / 7\n")
    texts = [{"text": row["text"]} for row in reviews(40)]
    arguments = (f"{tmp_path / 'rule.py'}:rate", bert, texts, tmp_path / "run")
    first = tiltyard.distill(*arguments, holdout=10, max_steps=1)
    again = tiltyard.distill(*arguments, holdout=10, max_steps=1)
    errors = [abs(float(row["student"]) - float(row["teacher"])) for row in read_log(first.out / AGREEMENT)]
    assert (first.agreement.metric, first.agreement.score) == ("mae", pytest.approx(sum(errors) / 10))
    assert (first.calls, again.calls) == (40, 0)


def overlaps(count):
    """Pairs of texts whose score is the number of words that they share, which even an untrained cosine shows."""
    generator = random.Random(0)
    rows = []
    for number in range(count):
        words = generator.sample(THINGS, 8)
        shared = number % 5
        second = words[:shared] + words[4 + shared :]
        rows.append({"text": " ".join(words[:4]), "text_pair": " ".join(second), "score": shared})
    return rows


@pytest.mark.parametrize("answer", ["score", "label", "labels"])
def test_two_texts_are_read_as_the_pipeline_reads_a_pair(bert, tmp_path, answer):
    forms = {"score": float, "label": str, "labels": lambda number: [f"tag{number % 2}", f"other{number % 3}"]}
    texts = [{"text": THINGS[number % 7], "text_pair": row["text"]} for number, row in enumerate(reviews(40))]
    rows = [row | {answer: forms[answer](number % 5)} for number, row in enumerate(texts)]
    out = tiltyard.sft(bert, rows, tmp_path / "run", holdout=0, lr=1e-3, max_steps=2).out
    ours = read_log(tiltyard.predict(out, texts[:5], tmp_path / "out.jsonl").out)
    for row, ranked in zip(ours, pipeline("text-classification", str(out), top_k=None)(texts[:5]), strict=True):
        if answer == "labels":
            assert set(row["prediction"]) == {one["label"] for one in ranked if one["score"] > 0.5}
        else:
            assert row.get("confidence", row["prediction"]) == pytest.approx(ranked[0]["score"], abs=1e-4)
    with pytest.raises(tiltyard.TiltyardError, match="trained on two"):
        tiltyard.predict(out, [{"text": "good"}], tmp_path / "one.jsonl")


@pytest.mark.parametrize(("count", "options"), [(60, {}), (240, {"lr": 0.3, "max_steps": 3})], ids=["few", "ruined"])
def test_a_job_of_similarity_never_ends_below_the_untrained_cosine(bert, tmp_path, monkeypatch, count, options):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr("tiltyard.methods.supervised.pair_reading._ROWS_FOR_CROSS_ENCODER", 100)
    bert = shutil.copytree(bert, tmp_path / "start")
    (bert / "modules.json").write_text("[]")
    rows = overlaps(count + 100)
    out = tiltyard.sft(bert, rows[100:], tmp_path / "run", holdout=0, **options).out
    texts = [{"text": row["text"], "text_pair": row["text_pair"] + " good" * (row["score"] % 2)} for row in rows[:100]]
    ours = predictions(out, texts, tmp_path / "out.jsonl")

    embed = pipeline("feature-extraction", str(bert), return_tensors=True)
    cosines = [torch.cosine_similarity(*(embed(text).mean(1) for text in row.values())).item() for row in texts]
    truths = [row["score"] for row in rows[:100]]
    assert pearsonr(ours, truths)[0] > pearsonr(cosines, truths)[0] - 0.02 > 0.5
    stock = pipeline("text-classification", str(out), trust_remote_code=True)(texts[:6], batch_size=6)
    assert ours[:6] == pytest.approx([one["score"] for one in stock], abs=1e-3)
    if count == 60:
        graph = tiltyard.export(out, tmp_path / "export", onnx=True, int8=False).out / "model.onnx"
        assert predictions(graph, texts, tmp_path / "graph.jsonl") == pytest.approx(ours, abs=1e-3)


def test_a_pair_is_split_as_the_tokenizers_of_bert_and_roberta_would():
    ids = torch.tensor([[1, 5, 6, 2, 7, 2, 0], [1, 5, 2, 2, 7, 8, 2]])
    first_mask, second_ids, second_mask = split_pairs(ids, (ids > 0).long())
    assert (ids * first_mask).tolist() == [[1, 5, 6, 2, 0, 0, 0], [1, 5, 2, 0, 0, 0, 0]]
    assert (second_ids * second_mask).tolist() == [[1, 7, 2, 0, 0, 0, 0], [1, 7, 8, 2, 0, 0, 0]]


def test_a_language_model_answers_with_a_number_on_the_scale(llama, tmp_path):
    out = tiltyard.sft(llama, reviews(20), tmp_path / "run", holdout=0, max_steps=1).out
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
    if body == "encoder":  # Its rewards are on no scale, so the king of a run on scores gets a linear head.
        assert tiltyard.sft(out, reviews(), tmp_path / "scores", holdout=20, max_steps=1).duel.king < 1
