"""Several labels for one text, the whole way: held to transformers' pipeline and to scikit-learn's F1."""

import json
from itertools import product
from random import Random

import numpy as np
import pytest
from generation.test_labels import encoder
from loopback import serving
from serving.conftest import served  # noqa: F401
from sklearn.metrics import f1_score
from transformers import pipeline

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.scoring.metrics import set_f1

pytestmark = pytest.mark.usefixtures("no_charts")

WORDS = {"add": "sum", "ask": "What", "say": "Say"}


def tagged(count, start=0):
    """Each label has a word of its own. Rows come with every set of labels, the empty one too, in any order."""
    rows = []
    for number in range(start, start + count):
        random = Random(number)
        labels = random.sample(sorted(WORDS), random.randrange(4))
        rows.append({"text": " ".join([f"{number} is", *(WORDS[label] for label in labels)]), "labels": labels})
    return rows


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def trained(start, tmp_path_factory):
    return tiltyard.sft(start, tagged(300), tmp_path_factory.mktemp("run"), lr=3e-3, epochs=6, holdout=40)


def test_an_encoder_learns_sets_and_answers_as_the_pipeline_does(trained, tmp_path):
    assert (trained.duel.metric, trained.duel.challenger > 0.95) == ("micro-f1", True)
    rows = tagged(24, start=300)
    answers = read_log(tiltyard.predict(trained.out, rows, tmp_path / "answers.jsonl").out)
    stock = pipeline("text-classification", str(trained.out), top_k=None)([row["text"] for row in rows])
    for answer, scores in zip(answers, stock, strict=True):
        assert answer["prediction"] == sorted(score["label"] for score in scores if score["score"] > 0.5)
        assert answer["confidence"] == pytest.approx(np.prod([max(s["score"], 1 - s["score"]) for s in scores]), 1e-2)
    assert {len(answer["prediction"]) for answer in answers} == {0, 1, 2, 3}


def test_it_is_served_as_a_list_or_in_the_clients_format(trained, served):  # noqa: F811
    ask = served(trained.out).chat.completions.create
    text = next(row["text"] for row in tagged(99, start=100) if row["labels"] == ["say", "add"])
    messages = [{"role": "user", "content": text}]
    assert ask(model="any", messages=messages).choices[0].message.content == '["add", "say"]'
    schema = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}}
    reply = ask(model="any", messages=messages, response_format=wanted)
    assert json.loads(reply.choices[0].message.content) == {"tags": ["add", "say"]}


def test_a_language_model_writes_only_lists_of_its_labels(llama, tmp_path):
    tiltyard.sft(llama, tagged(24), tmp_path / "run", labels="auto", max_steps=8, lr=1e-2, holdout=0)
    answers = read_log(tiltyard.predict(tmp_path / "run", tagged(8), tmp_path / "a.jsonl", temperature=1).out)
    finished = [answer["prediction"] for answer in answers if not answer["cut_short"]]
    assert finished and all(isinstance(labels, list) and set(labels) <= set(WORDS) for labels in finished)


def test_an_endpoint_teaches_lists_for_texts_that_have_none(start, tmp_path):
    rows = tagged(30)
    truths = {row["text"]: row["labels"] for row in rows}
    texts = [{"text": text} for text in truths]
    with serving(lambda request: {"labels": truths[request["messages"][-1]["content"]]}) as server:
        options = {"labels": list(WORDS), "task": "multi-label", "max_steps": 2, "holdout": 5}
        result = tiltyard.distill(f"{server.url}#paid", start, texts, tmp_path, **options)
    asked = server.requests[0]["response_format"]["json_schema"]["schema"]["properties"]["labels"]
    assert asked["items"]["enum"] == list(WORDS)
    assert (result.calls, result.agreement.metric) == (30, "set-f1")
    assert json.loads((tmp_path / "config.json").read_text())["problem_type"] == "multi_label_classification"


def test_set_f1_is_scikit_learns_for_every_pair_of_sets():
    for given, true in product(product([0, 1], repeat=3), repeat=2):
        answer = json.dumps([label.upper() for label, has in zip(WORDS, given, strict=True) if has][::-1])
        reference = json.dumps([label for label, has in zip(WORDS, true, strict=True) if has])
        assert set_f1(answer, reference) == f1_score([true], [given], average="samples", zero_division=1)
    assert set_f1("add", '["add"]') is None


def test_task_label_makes_each_list_a_class(start, tmp_path):
    rows = tagged(20)
    tiltyard.sft(start, rows, tmp_path, task="label", max_steps=1, holdout=0)
    classes = json.loads((tmp_path / "config.json").read_text())["label2id"]
    assert set(classes) == {json.dumps(row["labels"]) for row in rows}


def test_a_function_may_return_its_tags_and_a_column_may_join_them(tmp_path):
    rules = f"def tags(messages): return {{tag for tag, word in {WORDS}.items() if word in messages[-1]['content']}}"
    (tmp_path / "rules.py").write_text(rules)
    rows = [row | {"logged": ", ".join(row["labels"]) or "[]"} for row in tagged(30)]
    result = tiltyard.duel(f"{tmp_path}/rules.py:tags", "column:logged", rows, tmp_path / "duel")
    assert (result.metric, result.challenger, result.king) == ("micro-f1", 1, 1)
