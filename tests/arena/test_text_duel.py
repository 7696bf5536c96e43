import csv
import json
import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.scoring import metrics


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "score"),
    [
        (metrics.exact, " Yes  sir\n", "Yes sir", 1),
        (metrics.exact, "yes", "Yes", 0),
        (metrics.exact, "<think>hm</think>Yes", "Yes", 1),
        (metrics.contains, "It is PARIS.", "Paris", 1),
        (metrics.contains, "120 or 1.12 or 12.5", "12", 0),
        (metrics.contains, "<think>maybe 41, or 42", "42", 0),
        (metrics.f1, "a red fox", "The red fox ran", 4 / 7),
        (metrics.number, "So 3 + 4 = 7.", "3+4\n#### 7.0", 1),
        (metrics.number, "It costs $1,250.", "1250", 1),
        (metrics.number, "The answer is 18. " + "She has 3 left. " * 40, "18", 1),
        (metrics.number, "pages 3-5", "5", 1),
        (metrics.number, "-5", "5", 0),
        (metrics.number, "\\boxed{\\frac{1}{2}}", "0.5", 1),
        (metrics.number, "I cannot say.", "5", None),
        (metrics.same_json, '```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', 1),
        (metrics.same_json, '{"a": true}', '{"a": 1}', 0),
        (metrics.same_json, '{"a": ', '{"a": 1}', None),
    ],
)
def test_metrics(metric, answer, reference, score):
    assert metric(answer, reference) == score


@pytest.mark.parametrize("metric", ["loss", "f1"])
def test_a_model_never_beats_itself(llama, tmp_path, metric):
    result = tiltyard.duel(
        llama, llama, tiny.sums(), tmp_path, metric=metric, temperature=1, samples=2, max_new_tokens=8
    )
    assert (result.verdict, result.n, result.difference) == ("inconclusive", 24, 0)
    assert read_log(tmp_path / "king.jsonl") == read_log(tmp_path / "challenger.jsonl")


def test_loss_is_in_bits_per_byte_under_each_sides_own_tokenizer(llama, tmp_path):
    other, text = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(corpus="zz")), "The sum is é"
    result = tiltyard.duel(llama, other, [{"text": text}], tmp_path / "duel")
    for folder, found in ((llama, result.challenger), (other, result.king)):
        ids = torch.tensor([[2, *AutoTokenizer.from_pretrained(folder).encode(text), 2]])
        nats = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        assert found == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)


def test_prompts_from_training_are_counted_through_an_export(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(10), tmp_path / "run", holdout=0)
    tiltyard.export(tmp_path / "run", tmp_path / "export", drift=False)
    result = tiltyard.duel(tmp_path / "export", llama, tiny.sums(15), tmp_path / "duel", metric="loss")
    assert result.n == 5 and "Left out: 10 items that the challenger was trained on." in result.summary


def test_a_users_function_is_a_metric_and_short_answers_are_reported(llama, tmp_path):
    (tmp_path / "mine.py").write_text("def size(answer, reference, row):\n    return len(row['prompt'])\n")
    rows = [{"prompt": "abc"}, {"prompt": "abcde"}]
    result = tiltyard.duel(llama, llama, rows, tmp_path / "duel", metric=f"{tmp_path}/mine.py:size", max_new_tokens=2)
    assert (result.challenger, result.flags["king"]) == (4, {"cut short": 2})


def test_predict_writes_generates_answers_in_order_and_keeps_formulas_as_text(llama, tmp_path):
    rows = [{"prompt": "=1+1", "id": 1}, {"prompt": "", "id": 2}, {"prompt": "What is the sum?", "id": 3}]
    result = tiltyard.predict(llama, rows, tmp_path / "a.jsonl", max_new_tokens=5)
    assert (result.rows, result.cut_short, result.unanswered) == (3, 2, 1)
    written = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().split("\n")[:-1]]
    assert [row["id"] for row in written] == [1, 2, 3]
    tokenizer, model = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama)
    for row in written[::2]:
        ask = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(ask, add_generation_prompt=True, return_tensors="pt")
        assert row["prediction"] == tokenizer.decode(model.generate(**inputs, max_new_tokens=5)[0, -5:])
    with pytest.raises(tiltyard.TiltyardError, match="--overwrite"):
        tiltyard.predict(llama, rows, tmp_path / "a.jsonl")
    tiltyard.predict(llama, rows, tmp_path / "a.csv", max_new_tokens=1)
    with (tmp_path / "a.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["prompt"] == "'=1+1"


def test_a_duel_never_writes_over_its_own_data(llama, tmp_path):
    before = (data := tiny.write_rows(tmp_path / "items.jsonl", tiny.sums(2))).read_text()
    with pytest.raises(tiltyard.TiltyardError, match="is an input of this command"):
        tiltyard.duel(llama, llama, data, tmp_path, overwrite=True)
    assert data.read_text() == before


def test_a_block_that_the_template_opened_is_no_answer_until_it_closes(llama, tmp_path):
    (opening := tmp_path / "opens.jinja").write_text(tiny.CHATML + "{% if add_generation_prompt %}<think>{% endif %}")
    rows, options = [{"prompt": row["prompt"]} for row in tiny.sums(4)], {"metric": "answered", "max_new_tokens": 4}
    assert tiltyard.duel(llama, llama, rows, tmp_path / "plain", **options).king == 1
    assert tiltyard.duel(llama, llama, rows, tmp_path / "open", chat_template=str(opening), **options).king == 0
