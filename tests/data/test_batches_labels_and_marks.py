"""The batch API's files, files of labels, answers that are marked bad, and images of more than 8 bits."""

import io

import numpy as np
import openpyxl
import pytest
import tiny
from PIL import Image

from tiltyard import TiltyardError
from tiltyard.data.answers.labels import read_labels
from tiltyard.data.corpus.passages import read_passages
from tiltyard.data.images.image_ref import BadImage, ImageRef
from tiltyard.data.rows.feedback import BadAnswers
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.distilling.settings import DistillSettings
from tiltyard.methods.distilling.teacher_data import read_prompts


def request(custom_id, text=None):
    body = {"model": "large", "messages": [{"role": "user", "content": text or f"ask {custom_id}"}]}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def response(custom_id, status=200):
    choice = {"message": {"role": "assistant", "content": f"say {custom_id}"}, "finish_reason": "stop"}
    body = {"choices": [choice]} if status == 200 else {"error": {"message": "No."}}
    return {"id": "r", "custom_id": custom_id, "response": {"status_code": status, "body": body}, "error": None}


def texts(source, dropped=None):
    rows = read_rows(source, ReadSettings(), dropped or ReadReport())
    return [[message["content"] for message in row.messages] for row in rows]


def test_a_batch_is_joined_by_id_and_what_failed_is_counted(tmp_path):
    expired = {"id": "r", "custom_id": "d", "response": None, "error": {"code": "batch_expired"}}
    tiny.write_rows(tmp_path / "errors.jsonl", [response("b", 500), response("c", 400), expired])
    tiny.write_rows(tmp_path / "input.jsonl", list(map(request, "abcde")))
    tiny.write_rows(tmp_path / "output.jsonl", list(map(response, "zba")))
    dropped = ReadReport()
    assert texts(tmp_path, dropped) == [["ask a", "say a"], ["ask b", "say b"]]
    assert dropped.counts == {
        "whose logged call failed, was refused or was cut short": 2,
        "whose batch request has no response": 1,
        "whose batch response has no request": 1,
    }
    assert texts(tmp_path / "input.jsonl") == [[f"ask {custom_id}"] for custom_id in "abcde"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([response("a")], "row 1: this is a batch's output"),
        ([request("a"), request("a", "other"), response("a")], "row 2: the custom_id 'a' is also at data, row 1"),
        ([request("a"), response("a"), response("b") | {"custom_id": "a"}], "row 3: the custom_id 'a'"),
        ([request("a") | {"body": {"input": "Embed this."}}], "row 1: only batch requests to /v1/chat"),
    ],
)
def test_a_batch_that_cannot_be_joined_is_refused(rows, message):
    with pytest.raises(TiltyardError, match=message):
        texts(rows)


LABELS = ("refund", "late, damaged", "other")
TABLE = 'label,description\nrefund,Money back\n"late, damaged","Two\nlines"\nother,\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TABLE),
        ("a.txt", TABLE),
        ("a.csv", "sep=,\nOur labels,\n,\n" + TABLE),
        ("a.csv", "id;Intent;notes\n1;refund;a\n2;late, damaged;b\n3;other;c"),
        ("a.tsv", "name\tlabel_text\na\trefund\nb\tlate, damaged\nc\tother"),
        ("a.csv", 'sep=,\nOur labels\n\n"Label"\n"refund"\n"late, damaged"\n"other"'),
        ("a.csv", "```csv\n# Exported today\n# By us\nlabel\nrefund\nlate, damaged\nother\n```"),
        ("a.csv", "label\nrefund\nlate, damaged\nother"),
        ("a.csv", 'refund,\n"late, damaged",\nother,'),
        ("a.txt", "refund\nlate, damaged\nother"),
        ("a.jsonl", '{"label": "refund", "id": 1}\n{"label": "late, damaged"}\n{"label": "other"}'),
    ],
)
def test_a_table_or_a_list_of_labels_gives_the_labels_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_labels(tmp_path / name, []) == LABELS


@pytest.mark.parametrize("rows", [[["About", "Label"], *(["x", one] for one in LABELS)], [[one] for one in LABELS]])
def test_a_sheet_of_labels(tmp_path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read_labels(tmp_path / "a.xlsx", []) == LABELS


def test_a_label_may_be_a_headers_word_and_columns_need_a_header(tmp_path):
    labels = ("name", "category", "class, advanced", "1,000")
    (tmp_path / "a.txt").write_text("\n".join(labels))
    assert read_labels(tmp_path / "a.txt", []) == labels
    (tmp_path / "a.csv").write_text("refund,Money back\nlate,Not there\n")
    with pytest.raises(TiltyardError, match="line 1: this has several columns, and none is called `label`"):
        read_labels(tmp_path / "a.csv", [])


def answered(**columns):
    """Four rows, with the given cells in each further column."""
    rows = [{"prompt": f"ask {at}", "completion": f"say {at}"} for at in range(4)]
    return [row | {name: cells[at] for name, cells in columns.items()} for at, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("records", "bad"),
    [
        (answered(label=[True, False, None, False]), 2),
        (answered(label=[1, 0, 1, 1]), 1),
        (answered(thumbs=["up", "Thumbs down", "", "\U0001f44e"]), 2),
        (answered(label=[0, 1, 2, 0]), 0),
        (answered(label=["negative", "positive"] * 2), 0),
        (answered(label=[0, 1] * 2, completion=["ham", "spam"] * 2), 0),
        ([{"text": "a", "label": 0}, {"text": "b", "label": "no"}], 0),
        ([{"text": "a", "label": 0, "label_text": "ham"}], 0),
        ([{"text": "a", "label": "refund", "thumbs": "down"}], 1),
    ],
)
def test_a_thumb_down_is_told_from_a_class(records, bad):
    dropped = ReadReport()
    rows = read_rows(records, ReadSettings(), dropped)
    assert len(list(BadAnswers(rows).without(rows, dropped))) == len(records) - bad
    assert dropped.counts.total() == bad


def test_pretraining_and_distilling_do_not_learn_a_bad_answer(llama, tmp_path):
    records = answered(label=[True, False, False, True])
    passages = read_passages(records, ReadSettings(), ReadReport())
    assert [passage.text for passage in passages] == ["ask 0\nsay 0", "ask 3\nsay 3"]
    settings = DistillSettings.parse({"model": llama, "teacher": str(llama), "data": records, "out": tmp_path})
    rows, _ = read_prompts(settings, ReadReport())
    assert [row.answer for row in rows] == ["say 0", "", "", "say 3"]


def tiff(values, dtype):
    Image.fromarray(np.array([values], dtype)).save(file := io.BytesIO(), "tiff")
    return file.getvalue()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 0.2, 0.902], "f4"),
        *(([0, 51, 230], dtype) for dtype in ("f4", "i4")),
        *(([0, 51 * 257, 230 * 257], dtype) for dtype in ("f4", "i4", "<u2", ">u2")),
    ],
)
def test_an_image_of_any_depth_is_the_image_in_8_bits(values, dtype):
    assert ImageRef.read(tiff(values, dtype)) == ImageRef.read(tiff([0, 51, 230], "u1"))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([-1, 1], "f4"), ([0, np.nan], "f4"), ([0, 1.5], "f4"), ([0, 2**20], "i4"), ([0, 200], "<u2")],
)
def test_an_image_with_no_clear_white_is_refused(values, dtype):
    with pytest.raises(BadImage, match="not clear which is white"):
        ImageRef.read(tiff(values, dtype))
