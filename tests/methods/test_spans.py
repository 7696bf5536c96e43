"""Spans from training to the report: exact offsets, transformers' own answers, a public F1, and every contestant."""

import itertools
import json
import random

import loopback
import numpy as np
import pytest
import tiny
import torch
from nervaluate import Evaluator
from serving.conftest import served  # noqa: F401
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForTokenClassification, PreTrainedTokenizerFast, pipeline

import tiltyard
from tiltyard.core.storage import read_log
from tiltyard.data.rows.row import as_prompt
from tiltyard.data.spans.span import Span
from tiltyard.data.spans.tags import bio_tags, token_spans
from tiltyard.methods.supervised.span_augmentation import SpanAugmenter
from tiltyard.models.modeling_tagger import best_tags
from tiltyard.targets.spans import Spans
from tiltyard.targets.tag_probabilities import TagProbabilities

pytestmark = pytest.mark.usefixtures("no_charts")

FIRST_NAMES = ["Ada", "Bob", "Eve", "Zed", "Kim", "Max"]
VERBS = ["met us in", "is in", "went to", "was near", "says yes to", "sums one and two in"]


def letters(count=60, seed=0):
    """Texts with a person and a place. The first names come back, and the rest of each name is new."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        person = f"{draw.choice(FIRST_NAMES)} {''.join(draw.choices('QXJ', k=4))}"
        place = "#" + "".join(draw.choices("123456789", k=draw.randint(2, 5)))
        text = f"{person} {draw.choice(VERBS)} {place}."
        spans = [[0, len(person), "PER"], [len(text) - len(place) - 1, len(text) - 1, "LOC"]]
        rows.append({"text": text, "spans": spans})
    return rows


def triples(spans, label="label"):
    return [[span["start"], span["end"], span[label]] for span in spans]


def predictions(model, rows, out, **options):
    return [row["prediction"] for row in read_log(tiltyard.predict(model, rows, out, **options).out)]


def asked(text):
    return as_prompt([{"role": "user", "content": text}])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("start"), initializer_range=0.02)


@pytest.fixture(scope="module")
def trained(start, tmp_path_factory):
    return tiltyard.sft(start, letters(230), tmp_path_factory.mktemp("run"), holdout=30, lr=3e-3, epochs=5)


def test_an_encoder_learns_spans_and_beats_the_list_of_names(trained, tmp_path):
    assert (trained.duel.verdict, trained.duel.metric) == ("go", "span-f1"), trained.duel.summary
    assert 0.5 < trained.duel.king < 0.9  # It knows the places by their shape, and few of the people.
    rows = letters(10, seed=1)
    found = predictions(trained.out, [{"text": row["text"]} for row in rows], tmp_path / "out.jsonl")
    assert [triples(spans) for spans in found] == [row["spans"] for row in rows]
    assert found[0][0] | {"confidence": 1} == {
        "start": 0,
        "end": 8,
        "label": "PER",
        "text": rows[0]["text"][:8],
        "confidence": 1,
    }


def test_the_pipeline_gives_the_same_spans_even_where_single_tags_disagree(start, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    out = tiltyard.sft(start, letters(8), tmp_path / "run", holdout=0, lr=1e-6, max_steps=1).out
    texts = ["WhatQXJ12", "answerBob77.sum", "Z"]
    ours = [triples(spans) for spans in predictions(out, [{"text": text} for text in texts], tmp_path / "out.jsonl")]

    def stock(**options):
        tagger = pipeline("token-classification", str(out), aggregation_strategy="simple", **options)
        return [triples(spans, "entity_group") for spans in tagger(texts, batch_size=3)]

    assert ours == stock(trust_remote_code=True)
    assert ours != stock()


def tokenizer_of(kind, text):
    core = Tokenizer({"wordpiece": models.WordPiece(), "bytes": models.BPE(), "pieces": models.Unigram()}[kind])
    marks = {"special_tokens": ["[UNK]", "[CLS]", "[SEP]"], "vocab_size": 300, "show_progress": False}
    if kind == "wordpiece":
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**marks)
    elif kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **marks)
    else:
        core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **marks)
    core.train_from_iterator(text, trainer)
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=core, cls_token="[CLS]", sep_token="[SEP]")


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "pieces"])
def test_true_tags_give_back_the_exact_offsets(kind):
    text = "  Zoe\u0308 İnan  🙂 saw [SEP] \ufb01ne café, 在北京的 🎉\n\tNew\nYork Ada Ada "
    quotes = ["Zoe\u0308 İnan", "🙂", "\ufb01ne café", "北京", "New\nYork"]
    spans = [Span(text.index(quote), text.index(quote) + len(quote), "X") for quote in quotes]
    spans += [Span(len(text) - 8, len(text) - 5, "X"), Span(len(text) - 4, len(text) - 1, "X")]
    head = Spans(("X",)).head().with_tokenizer(tokenizer_of(kind, [*text, "saw", "Ada", "New", "York"]))
    _, truths = head.tagged(text, spans)
    logits = 20.0 * torch.nn.functional.one_hot(torch.tensor(truths).clamp(min=0), 3)
    assert triples(json.loads(head.decode(logits, asked(text)).answer)) == [list(span[:3]) for span in spans]


def test_decoding_and_confidence_equal_a_count_over_every_valid_sequence():
    tags = bio_tags("AB")
    logits = np.random.default_rng(0).normal(size=(5, 5)) * 2
    weights = {}
    for path in itertools.product(range(5), repeat=5):
        names = [tags[number] for number in path]
        if all(tag[0] != "I" or before[2:] == tag[2:] for before, tag in zip(["O", *names], names, strict=False)):
            weights[path] = np.exp(logits[range(5), path].sum())
    total = sum(weights.values())
    best = max(weights, key=weights.get)
    assert best_tags(logits, tags) == list(best) != logits.argmax(1).tolist()

    probabilities = TagProbabilities(logits, tags)
    assert np.exp(probabilities.log_of_sequence(best)) == pytest.approx(weights[best] / total)
    for span in (Span(0, 1, "A"), Span(1, 4, "B"), Span(3, 5, "A")):
        having = sum(weight for path, weight in weights.items() if span in token_spans([tags[at] for at in path]))
        assert probabilities.of_span(span) == pytest.approx(having / total)


def test_every_part_of_a_long_text_is_searched_by_the_model_and_its_graph(trained, tmp_path):
    text = " ".join(row["text"] for row in letters(40, seed=2))
    rows = [{"text": text}, {"text": "Ada QXJQ is in #123."}]
    found = predictions(trained.out, rows, tmp_path / "out.jsonl")
    assert all(span["text"] == text[span["start"] : span["end"]] for span in found[0])
    assert {10 * span["start"] // len(text) for span in found[0]} == set(range(10))

    out = tiltyard.export(trained.out, tmp_path / "export", onnx=True, int8=False).out
    assert triples(predictions(out / "model.onnx", rows, tmp_path / "graph.jsonl")[1]) == triples(found[1])
    assert (out / "modeling_tagger.py").is_file()


def test_a_resumed_run_equals_an_unbroken_one_and_overlaps_are_counted(start, tmp_path, capsys):
    rows = [*letters(12), {"text": "Ada 12", "spans": [[0, 6, "PER"], [4, 6, "LOC"]]}]
    options = {"holdout": 0, "batch_size": 4, "schedule": "constant", "warmup": 0}
    whole = tiltyard.sft(start, rows, tmp_path / "whole", max_steps=4, **options).out
    assert "does not learn 1 span that a longer one overlaps (first: data, row 13)" in capsys.readouterr().err
    for steps in (2, 4):
        tiltyard.sft(start, rows, tmp_path / "parts", max_steps=steps, **options)
    torch.testing.assert_close(tiny.weights(tmp_path / "parts"), tiny.weights(whole))


def test_another_program_s_tagger_is_read_by_each_word_s_first_token(tmp_path):
    tags = dict(enumerate(["O", "I-PER", "B-PER", "I-LOC"]))
    folder = tiny.save_encoder(tmp_path / "model", auto_class=AutoModelForTokenClassification, id2label=tags)
    text = "Zed QXJQ Kim Bob 12345 Eve"
    tokenizer_of("wordpiece", list(text) + [f"x{letter}" for letter in text]).save_pretrained(folder)
    (ours,) = predictions(folder, [{"text": text}], tmp_path / "out.jsonl")
    stock = pipeline("token-classification", str(folder), aggregation_strategy="first")(text)
    assert triples(ours) == triples(stock, "entity_group") != []


def test_span_f1_equals_nervaluate_s_and_the_report_marks_spans_as_text(tmp_path):
    draw = random.Random(0)
    rows = letters(40)
    for row in rows:
        row["text"] += " <b>bold</b>"
        (_, end, _), place = row["spans"]
        extra = [len(row["text"]) - 11, len(row["text"]), "PER"]
        row["new"] = draw.choice([row["spans"], [[0, end, "LOC"], place], [*row["spans"], extra]])
        row["old"] = draw.choice([[], [[0, 3, "PER"], place], [place]])
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path / "duel")

    def stock(column):
        def listed(name):
            return [[{"start": a, "end": b - 1, "label": label} for a, b, label in row[name]] for row in rows]

        return Evaluator(listed("spans"), listed(column), tags=["PER", "LOC"], loader="dict").evaluate()

    assert result.challenger == pytest.approx(stock("new")["overall"]["strict"].f1)
    assert result.king == pytest.approx(stock("old")["overall"]["strict"].f1)
    page = (tmp_path / "duel" / "report.html").read_text()
    assert '<mark class="wrong">&lt;b&gt;bold&lt;/b&gt;<small>✗ PER' in page
    assert "<b>bold" not in page

    recall = tiltyard.duel("column:new", "column:old", rows, tmp_path / "duel", metric="recall:loc")
    assert recall.king == pytest.approx(sum(bool(row["old"]) for row in rows) / len(rows))


def test_a_king_with_other_names_for_the_types_gives_no_go(tmp_path):
    rows = [row | {"new": row["spans"], "old": [row["spans"][0], [*row["spans"][1][:2], "GPE"]]} for row in letters()]
    result = tiltyard.duel("column:new", "column:old", rows, tmp_path / "duel")
    assert result.verdict == "inconclusive"
    assert any("'GPE'" in check.sentence for check in result.checks if not check.passed)


def test_a_normalised_answer_keeps_the_offsets_of_a_repeated_string():
    target = Spans(("LOC",))
    row = asked("Paris left Paris")
    for spans in ([[11, 16, "LOC"]], [[0, 5, "LOC"], [11, 16, "LOC"]]):
        answer = target.normalise(json.dumps(spans), row)
        assert triples(target.value(answer, row)) == spans
        assert ("start" in answer) == (len(spans) == 1)


def test_a_varied_text_keeps_each_span_on_a_name_of_its_type():
    rows = [(row["text"], [Span(*span) for span in row["spans"]]) for row in letters(6)]
    names = {(text[span.start : span.end], span.label) for text, spans in rows for span in spans}
    augmenter = SpanAugmenter(rows, tiny.make_tokenizer())
    steps = [augmenter.variants(rows, seed) for seed in range(20)]
    for variants in steps:
        marked = [(text[span.start : span.end], span.label) for text, spans in variants for span in spans]
        assert [label for _, label in marked] == ["PER", "LOC"] * 6
        assert set(marked) <= names
    assert {len(variants) for variants in steps} == {1, 6}


def test_a_tagger_that_is_trained_further_keeps_the_types_that_it_knows(trained, tmp_path):
    rows = [row | {"spans": row["spans"][:1]} for row in letters(3, seed=4)]
    out = tiltyard.sft(trained.out, rows, tmp_path / "run", holdout=0, lr=1e-7, max_steps=1).out
    found = predictions(out, rows, tmp_path / "out.jsonl")
    assert [triples(spans)[:1] for spans in found] == [row["spans"] for row in rows]


def test_a_teacher_s_logged_quotes_show_the_task_and_agreement_counts_spans(trained, tmp_path):
    rows = []
    for row in letters(12, seed=5):
        quotes = [{"text": row["text"][start:end], "type": label} for start, end, label in row["spans"]]
        rows.append({"text": row["text"], "old": json.dumps(quotes)})
    result = tiltyard.distill("column:old", trained.out, rows, tmp_path, holdout=4, lr=1e-7, max_steps=1)
    assert (result.agreement.metric, result.agreement.score) == ("span-f1", 1)


def test_few_rows_still_train_the_whole_encoder_and_a_label_s_threshold_is_refused(start, tmp_path):
    tiltyard.sft(start, letters(4), tmp_path / "run", holdout=0)
    name = "encoder.layer.0.output.dense.weight"
    assert not torch.equal(tiny.weights(tmp_path / "run")[f"bert.{name}"], tiny.weights(start)[name])
    with pytest.raises(tiltyard.TiltyardError, match="is for labels and tags"):
        tiltyard.sft(start, letters(4), tmp_path / "other", recall="PER=0.9")


def test_a_frozen_encoder_learns_only_its_head(start, tmp_path):
    tuned = tiny.weights(tiltyard.sft(start, letters(10), tmp_path, holdout=0, frozen=True).out)
    assert all(
        torch.equal(tuned[f"bert.{name}"], one) for name, one in tiny.weights(start).items() if "pool" not in name
    )
    (found,) = predictions(tmp_path, letters(1), tmp_path / "out.jsonl")
    assert {span["label"] for span in found} == {"PER", "LOC"}


def test_an_endpoint_quotes_spans_as_a_teacher_and_a_king(start, tmp_path):
    rows = letters(24)
    true = {row["text"]: row["spans"] for row in rows}

    def reply(request):
        text = request["messages"][-1]["content"]
        spans = [{"text": text[start:end], "label": label} for start, end, label in true[text]]
        return {"spans": spans + [{"text": "Nobody", "label": "PER"}] * (text == rows[0]["text"])}

    with loopback.serving(reply) as server:
        teacher = f"{server.url}#big"
        texts = [{"text": row["text"]} for row in rows[:20]]
        result = tiltyard.distill(teacher, start, texts, tmp_path / "run", task="spans", eval_data=rows[20:], epochs=1)
    assert result.duel.king == 1
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["rows"] == 19
    assert "was no list of spans in the text" in record["dropped"][0]
    assert set(json.loads((tmp_path / "run" / "config.json").read_text())["label2id"]) == set(bio_tags(["LOC", "PER"]))


def test_a_served_encoder_answers_with_offsets_and_can_be_a_duel_s_endpoint(trained, served, tmp_path):  # noqa: F811
    client = served(trained.out)
    rows = letters(4, seed=3)
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": rows[0]["text"]}])
    assert triples(json.loads(reply.choices[0].message.content)) == rows[0]["spans"]
    result = tiltyard.duel(trained.out, f"{client.base_url}#m", rows, tmp_path / "duel")
    assert result.king == result.challenger == 1


def test_a_language_model_quotes_spans_and_its_clients_get_offsets(llama, served, tmp_path):  # noqa: F811
    rows = [{"text": "Say the word", "spans": [[4, 7, "X"]]}] * 2
    out = tiltyard.sft(llama, rows, tmp_path / "run", holdout=0, full=True, lr=1e-2, epochs=40, warmup=0).out
    expected = [{"start": 4, "end": 7, "label": "X", "text": "the", "confidence": None}]
    assert predictions(out, rows[:1], tmp_path / "out.jsonl") == [expected]
    messages = [{"role": "user", "content": "Say the word"}]
    chunks = served(out).chat.completions.create(model="m", messages=messages, stream=True)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == expected


def test_inspect_shows_the_tokens_of_each_span(start):
    result = tiltyard.inspect(start, [{"text": "Q.XJ", "spans": [[2, 4, "PER"]]}])
    assert result.summary == "1 text with spans of 1 type."
    assert result.shown[0].spans == [("[CLS] Q . ", False), ("PER: X J", True), (" [SEP]", False)]


def test_the_list_of_names_takes_the_longest_and_leaves_out_common_words(tmp_path):
    shots = [
        {"text": "New York in May", "spans": [[0, 8, "LOC"], [12, 15, "PER"]]},
        {"text": "York has 12-34", "spans": [[0, 4, "PER"], [9, 14, "ID"]]},
        {"text": "It may or may not", "spans": []},
    ]
    spans = [[8, 16, "LOC"], [18, 22, "PER"], [27, 32, "ID"]]
    rows = [{"text": "You may NEW YORK, york and 56-78 Yorkshire", "spans": spans, "new": spans}]
    tiltyard.duel("column:new", "names", rows, tmp_path / "duel", shots_data=shots)
    assert triples(json.loads(read_log(tmp_path / "duel" / "king.jsonl")[0]["output"])) == spans
