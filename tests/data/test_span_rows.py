"""Every layout of spans gives the same text and offsets, and every form of answer the same spans."""

import json

import datasets
import pandas as pd
import pytest
from tiny import write_rows

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.spans.reader import SpanReader
from tiltyard.data.spans.span import text_of
from tiltyard.methods.settings import InspectSettings

TEXT = "Ada Lovelace met 🙂 Zoë in London"
TOKENS = TEXT.split()
SPANS = [(0, 12, "PER"), (19, 22, "PER"), (26, 32, "LOC")]
OBJECTS = [{"start": start, "end": end, "label": label} for start, end, label in SPANS]
BIO = ["B-PER", "I-PER", "O", "O", "B-PER", "O", "B-LOC"]
TAG_NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
NUMBERS = [TAG_NAMES.index(tag) for tag in BIO]
# A browser counts the emoji twice, and a drag of the mouse takes in a space.
REGIONS = [
    {"start": 0, "end": 13, "text": "Ada Lovelace ", "labels": ["PER"]},
    {"start": 20, "end": 23, "text": "Zoë", "labels": ["PER"]},
    {"start": 27, "end": 33, "text": "London", "labels": ["LOC"]},
]
RESULTS = [{"type": "labels", "value": region} for region in REGIONS] + [{"type": "relation"}]
LAYOUTS = {
    "objects": {"text": TEXT, "spans": OBJECTS[::-1] + OBJECTS[:1]},
    "spacy": [TEXT, {"entities": SPANS}],
    "spacy-doc": {"text": TEXT, "ents": OBJECTS, "tokens": [{"id": 0, "start": 0, "end": 3}]},
    "doccano": {"id": 1, "text": TEXT, "label": SPANS},
    "prodigy": {"text": TEXT, "spans": OBJECTS, "tokens": [{"text": "Ada"}], "answer": "accept"},
    "label-studio": {"data": {"body": TEXT}, "annotations": [{"result": []}, {"result": RESULTS}]},
    "label-studio-short": {"text": TEXT, "label": REGIONS, "annotation_id": 3},
    "presidio": {
        "full_text": TEXT,
        "masked": "{{PER}} met 🙂 {{PER}} in the great city of {{LOC}}",
        "spans": [{"entity_type": label, "start_position": start, "end_position": end} for start, end, label in SPANS],
    },
    "quotes": {"text": TEXT, "entities": [{"text": TEXT[start:end], "type": label} for start, end, label in SPANS]},
    "bio": {"tokens": TOKENS, "pos_tags": [1] * 7, "ner_tags": BIO},
    "bioes": {"tokens": TOKENS, "tags": ["B-PER", "E-PER", "O", "O", "S-PER", "O", "U-LOC"]},
    "io": {"words": TOKENS, "labels": ["PER", "PER", "O", "O", "I-PER", "O", "LOC"]},
    "spaced": {"sentence": TEXT, "labels": " ".join(BIO)},
}


def read(source, report=None, **options):
    settings = InspectSettings.parse({"model": "m", "data": source, **options})
    rows = read_rows(source, settings, report or ReadReport())
    return [
        (text_of(row), row.answer and [tuple(span.values())[:3] for span in json.loads(row.answer)]) for row in rows
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_spans(name, tmp_path):
    rows = [LAYOUTS[name]] * 2
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    sources = [rows, tmp_path / "rows.json", write_rows(tmp_path / "rows.jsonl", rows)]
    if name not in ("spacy", "label-studio"):
        pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
        sources.append(tmp_path / "rows.csv")
    for source in sources:
        assert read(source) == [(TEXT, SPANS)] * 2, source


def test_numbered_tags_take_their_names_from_the_file_or_from_labels(tmp_path):
    rows = [{"tokens": TOKENS, "ner_tags": NUMBERS}]
    tags = datasets.List(datasets.ClassLabel(names=TAG_NAMES))
    datasets.Dataset.from_list(rows).cast_column("ner_tags", tags).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == [(TEXT, SPANS)]

    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")  # It prints NumPy's arrays, with no commas.
    (tmp_path / "tags.txt").write_text("\n".join(TAG_NAMES))
    assert read(tmp_path / "rows.csv", labels=str(tmp_path / "tags.txt")) == [(TEXT, SPANS)]
    with pytest.raises(TiltyardError, match=r"rows\.csv, line 2: the tag 1 is a number with no name"):
        read(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.txt", "", "{token}\t{tag}"),
        ("a.tsv", "token\ttag\n", "{token}\t{tag}"),
        ("a.bio", "", "{tag}\t{token}"),
        ("a.csv", "word,tag\n", '"{token}",{tag}'),
        ("a.conll", "-DOCSTART- -X- -X- O\n\n", "{token} NNP B-NP {tag}"),
        ("a.iob2", "# sent_id = 1\n", "{number}\t{token}\t{tag}\t-\t-"),
    ],
)
def test_conll_files(name, head, line, tmp_path):
    lines = [line.format(number=at + 1, token=TOKENS[at], tag=tag) for at, tag in enumerate(BIO)]
    sentence = "\n".join(lines) + "\n\n"
    (tmp_path / name).write_text(head + 2 * sentence)
    assert read(tmp_path / name) == [(TEXT, SPANS)] * 2

    (tmp_path / name).write_text(2 * sentence + "London\n")
    with pytest.raises(TiltyardError, match="line 17: the line does not have"):
        read(tmp_path / name)
    (tmp_path / name).write_text(sentence + sentence.replace("B-LOC", "LOC"))
    with pytest.raises(TiltyardError, match="line 15: 'LOC' is no tag"):
        read(tmp_path / name)


def test_tokens_keep_their_own_text_or_their_script_s_spacing():
    rows = [
        {"text": "Hi, Ada!", "tokens": ["Hi", ",", "Ada", "!"], "ner_tags": ["O", "O", "B-PER", "O"]},
        {"tokens": list("我在北京"), "ner_tags": ["O", "O", "B-LOC", "I-LOC"]},
        {"tokens": ["No", "tags"]},
    ]
    assert read(rows) == [("Hi, Ada!", [(4, 7, "PER")]), ("我在北京", [(2, 4, "LOC")]), ("No tags", "")]


def test_rows_that_an_annotator_turned_down_are_counted():
    rows = [
        {"text": TEXT, "spans": OBJECTS, "answer": "reject"},
        {"data": {"text": TEXT}, "annotations": [{"result": [], "was_cancelled": True}]},
        {"text": "Nobody", "_view_id": "ner_manual", "answer": "accept"},
        {"data": {"text": "Unread"}, "annotations": []},
    ]
    report = ReadReport()
    assert read(rows, report) == [("Nobody", []), ("Unread", "")]
    assert report.counts == {"that an annotator skipped or rejected": 2}


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"text": "Ada", "spans": [[0, 9, "PER"]]}, "from 0 to 9 is empty, or lies outside the text's 3 characters"),
        ({"text": "Ada", "spans": [[-1, 2, "PER"]]}, "from -1 to 2 is empty"),
        ({"text": "Ada", "spans": [{"start": 0, "end": 2, "text": "Ada", "label": "P"}]}, "holds 'Ad', and not 'Ada'"),
        ({"text": "Ada", "spans": [{"start": 0, "end": 3}]}, "is no span"),
        ({"text": "Ada", "spans": [{"text": "Bob", "label": "PER"}]}, "'Bob' is not in the text"),
        ({"text": "Ada", "spans": 7}, "must be a list"),
        ({"tokens": ["Ada", "met"], "ner_tags": ["B-PER"]}, "2 tokens and 1 tags"),
    ],
)
def test_a_bad_span_is_an_error_that_names_its_row(row, fault):
    with pytest.raises(TiltyardError, match=f"row 1: .*{fault}"):
        read([row])


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"text": "Fly to Rome", "intent": "fly", "entities": [[7, 11, "LOC"]]}, "fly"),
        ({"text": "Type zero", "label": "O"}, "O"),
        ({"text": "Lost order", "labels": ["E-mail", "E-commerce"]}, '["E-mail", "E-commerce"]'),
        ({"prompt": "Plan my day", "answer": [[9, 10, "run"]]}, '[[9, 10, "run"]]'),
    ],
)
def test_other_answers_are_not_taken_for_spans(row, answer):
    settings = InspectSettings.parse({"model": "m", "data": [row]})
    assert read_rows([row], settings, ReadReport())[0].answer == answer


@pytest.mark.parametrize(
    "answer",
    [
        '[{"text": "Ada Lovelace","label":"PER"}, {"text": "Zoë","label":"per"}, {"text": "London","label":"LOC"}]',
        'Sure!\n```json\n{"entities": [{"entity": "ada  lovelace", "type": "Person"}, {"entity": "Zoe\u0308", "type": '
        '"Person"}, {"entity": "London", "type": "Location"}]}\n```',
        str([{"word": "zoe", "entity_group": "PER", "start": 19, "end": 22, "score": 0.9}, *OBJECTS[::2]]),
        json.dumps([{"text": TEXT[start:end], "start": start + 2, "end": end, "label": x} for start, end, x in SPANS]),
        json.dumps(SPANS),
        '[["PER", "Ada Lovelace"], ["Zoë", "PER"], ["London", "LOC"]]',
        '{"persons": ["Ada Lovelace", "Zoë"], "location": "London", "ORG": []}',
        '{"Ada Lovelace": "PER", "Zoë": "PER", "London": "LOC"}',
        json.dumps(BIO),
        " ".join(BIO),
        json.dumps(list(zip(TOKENS, BIO, strict=True))),
        "Here they are:\n- **PER**: Ada Lovelace, Zoë\n- **LOC**: London\n- **ORG**: none",
        "Ada Lovelace (PER), Zoë (PER), London (LOC)",
        "1. Ada Lovelace - PER\n2. Zoë - PER\n3. London - LOC",
        "<PER>Ada Lovelace</PER> met 🙂 <PER>Zoë</PER> in <LOC>London</LOC>",
        "[Ada Lovelace](PER) met 🙂 [Zoë](PER) in [London](LOC)",
    ],
)
def test_every_form_of_answer_gives_the_same_spans(answer):
    located = SpanReader(["PER", "LOC", "ORG"]).read(answer, TEXT)
    assert ([span[:3] for span in located.spans], located.missing) == (SPANS, [])


@pytest.mark.parametrize(
    ("text", "quotes", "spans"),
    [
        ("Al told Alan and Al", [["Al", "PER"]], [(0, 2, "PER"), (17, 19, "PER")]),
        ("New York, York", [["York", "LOC"], ["New York", "LOC"]], [(0, 8, "LOC"), (10, 14, "LOC")]),
        ("Paris saw Paris", [["Paris", "PER"], ["Paris", "LOC"]], [(0, 5, "PER"), (10, 15, "LOC")]),
        ("北京在北京", [["北京", "LOC"]], [(0, 2, "LOC"), (3, 5, "LOC")]),
        ("Annas Haus", [["Anna", "PER"]], [(0, 4, "PER")]),
    ],
)
def test_repeated_and_nested_quotes_find_their_places(text, quotes, spans):
    assert [span[:3] for span in SpanReader(["PER", "LOC"]).read(json.dumps(quotes), text).spans] == spans


def test_an_answer_with_no_spans_is_told_from_one_that_cannot_be_read():
    reader = SpanReader(["PER"])
    for nothing in ("[]", '{"spans": []}', "None.", "There are no entities in this text."):
        assert reader.read(nothing, TEXT) == ([], [])
    for unreadable in ("I cannot help with that.", '["Ada Lovelace"]', '[{"text": "Ada", "lab', ""):
        assert reader.read(unreadable, TEXT) is None
