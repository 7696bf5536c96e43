import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tiltyard import TiltyardError
from tiltyard.data.files.json_files import read_json
from tiltyard.data.files.sources import for_eval
from tiltyard.data.files.tables import read_delimited
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings

PAIRS = [("Café, or tea; “which”?", "007"), ('Say "hi"\ntwice', "NA"), ("Price?", "2.50")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *pairs])
    return text.getvalue()


def read(source, dropped=None, **options):
    rows = read_rows(source, ReadSettings(**options), dropped or ReadReport())
    return [row.text or tuple(message["content"] for message in row.messages) for row in rows]


SAVED = {
    "clean.jsonl": LINES.encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "windows.JSONL": ("\n" + LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "number.jsonl": LINES.replace('"2.50"', "2.50").encode(),
    "clean.csv": table().encode(),
    "excel.csv": ("sep=;\r\n" + table(";", (" Prompt", "ANSWER "))).encode("windows-1252"),
    "titled.csv": ("Questions,\n,\n\n" + table() + ",\n").encode("utf-8-sig"),
    "typed.csv": 'prompt, answer\n"Café, or tea; “which”?", 007\n"Say ""hi""\ntwice", "NA"\nPrice?, 2.50'.encode(),
    "unicode.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == PAIRS


def test_parquet_sheets_folders_and_globs(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [["My data"], [], ["Prompt", "Answer"], *PAIRS]:
        book.active.append(row)
    book.save(tmp_path / "b.xlsx")
    (tmp_path / "README.md").write_text("About these files")
    assert read(tmp_path) == PAIRS * 2
    assert read(str(tmp_path / "*.parquet")) == PAIRS


def test_a_sheet_is_read_past_its_recorded_size_and_without_excels_escapes(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in [["prompt", "answer"], ["one_x000D_\ntwo", 12], ["three"]]:
        book.active.append(row)
    monkeypatch.setattr(book.active, "calculate_dimension", lambda: "A1:B2")
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [("one\ntwo", "12"), ("three", "")]


def test_only_a_guessed_encoding_is_announced(tmp_path, capsys):
    for name in ("lines.json", "clean.jsonl", "excel.csv"):
        (tmp_path / name).write_bytes(SAVED[name])
        read(tmp_path / name)
        assert ("is read as Windows-1252" in capsys.readouterr().err) == (name == "excel.csv")


WESTERN = [
    *("„Spaß“ in München", "«\xa0Où est l'été\xa0»", "“Não há ação, irmã…”", "ééé, “IRMÃ”", "hola¿qué año?"),
    *("It\u2019s £5, 25°C, ½ m³", "Þýðing á óþýðandi", "blåbær på Ærø", "déjà\xa0€"),
    *("40 m³h", "Nm³h, kWh/m³a, ft³min, x³y", "Umlaute wie äöü und ÄÖÜß", "æøå, åäö, áéíóú, éèê"),
]


@pytest.mark.parametrize("text", WESTERN)
def test_western_text_reads_from_windows_1252_and_is_never_garbled_by_a_stray_byte(tmp_path, text):
    path = tmp_path / "a.csv"
    path.write_bytes(table(pairs=[(text, "a")]).encode("cp1252"))
    assert read(path) == [(text, "a")]
    path.write_bytes(table(pairs=[(text, "a")]).encode() + b"it\x92s,b")
    with pytest.raises(TiltyardError, match=r"a.csv, line 3: the byte 0x92 is not UTF-8"):
        read(path)


@pytest.mark.parametrize(
    "saved",
    [
        *(text.encode() + b"\xff" for text in ("заказ", "注", "\U0001f44d", "moją")),
        *("Где мой заказ".encode("cp1251"), "нет".encode("cp1251"), "Πού είναι".encode("cp1253")),
        *("заказ".encode("cp1251"), "äöü ".encode("cp1252") + "привет".encode("cp1251")),
        *(word.encode("cp1250") for word in ("młody", "była", "szkło")),
        *("przesyłka".encode("cp1250"), "注文はどこですか".encode("shift_jis"), "我的订单在哪里".encode("gbk")),
        *("ještě".encode("cp1250"), "mere şi pere".encode("cp1250"), "müşteri".encode("cp1254")),
        *("你好\uff0c我的".encode("big5"), "beschädigt".encode("mac_roman"), "it\u2019s".encode("mac_roman")),
    ],
)
def test_text_that_would_be_garbled_is_refused_with_its_line(tmp_path, saved):
    (tmp_path / "a.csv").write_bytes(b"prompt,answer\n" + b"plain,a\n" * 300 + saved + b",b\n")
    with pytest.raises(TiltyardError, match=r"a.csv, line 302: the byte 0x.. is not UTF-8"):
        read(tmp_path / "a.csv")


def test_a_streamed_file_names_the_line_of_a_stray_byte(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.data.files.records.WHOLE_FILE_BYTES", 64)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode() * 10_000 + b'{"text": "\xe9"}'))
    with pytest.raises(TiltyardError, match="line 30001: the byte 0xE9 is not UTF-8"):
        read(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize(("apart", "opens", "closes"), [(50, 0, 0), (2, 1, 1), (1, 0, 0), (9, 1, 2)])
def test_two_stray_quotes_are_an_error(tmp_path, separator, apart, opens, closes):
    rows = [[f"question {at}", f"note {at}", "yes" if at % 2 else "no"] for at in range(100)]
    rows[10][opens] = '"' + rows[10][opens]
    rows[10 + apart][closes] += '"'
    (tmp_path / "a.csv").write_text("\n".join(map(separator.join, [["prompt", "note", "answer"], *rows])))
    with pytest.raises(TiltyardError, match=f"line 12: a quote joins lines .* up to line {12 + apart}"):
        read(tmp_path / "a.csv", skip_bad_rows=True)


def test_stray_quotes_far_apart_are_an_error_though_no_answer_repeats(tmp_path):
    lines = [f"question {number},answer {number}" for number in range(100)]
    lines[0] = '"question 0,answer 0'
    lines[50] = 'question 50",answer 50'
    (tmp_path / "a.csv").write_text("\n".join(["prompt,answer", *lines]))
    with pytest.raises(TiltyardError, match=r"line 2: a quote joins lines .* up to line 52"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "pair",
    [
        ("Hello, Bob\nI ordered, and paid\nThanks", "late"),
        ("A poem", "Lines\nRoses are red,\nviolets are blue,\nso, there"),
        ("Add these:\n1,2\n3,4", "10"),
        ("f(a,b)\nreturn", "code"),
        ("2021: $1,200\n2022: $1,400\nWhat is the trend?", "up"),
        ("SELECT a,b\nFROM t,u\nWHERE x", "sql"),
        ("SELECT early,late\nFROM t,u\nWHERE x", "sql"),
        ("name,age\nAda,36\nAlan,41\nGrace,85\nWho is the oldest?", "Grace"),
    ],
)
def test_a_cell_of_several_lines_with_commas_is_one_cell(tmp_path, pair):
    pairs = [("Where is it?", "late"), pair, ("No answer yet", ""), pair]
    (tmp_path / "a.csv").write_text(table(pairs=pairs), newline="")
    assert read(tmp_path / "a.csv") == pairs


@pytest.mark.parametrize(
    ("kept", "held"),
    [
        *((["data.jsonl"], [name]) for name in ("test.jsonl", "valid.jsonl", "dev/a.jsonl", "data_eval.jsonl")),
        (["data.jsonl"], ["holdout.jsonl", "val.jsonl"]),
        (["a.jsonl", "b.jsonl", "c.jsonl", "d.jsonl", "train.jsonl"], ["test.jsonl"]),
        (["a.jsonl", "b.jsonl", "pytest-dev__pytest-1.jsonl", "z.jsonl"], ["sales_test_v2.jsonl"]),
        (["a.md", "b.md", "latest.md", "unit-testing.md"], ["test.txt"]),
        (["blood_test_results.jsonl", "tickets.jsonl"], ["test-00000-of-00001-9f3a5c1e.jsonl"]),
        (["tickets.jsonl"], ["data_test.jsonl", "test/a.jsonl", "testData.jsonl", "test_tickets.jsonl"]),
    ],
)
def test_files_named_for_a_held_out_split_are_left_out_with_a_note(tmp_path, capsys, kept, held):
    for name in kept + held:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    assert read(tmp_path) == kept
    assert f"leaves out {', '.join(held)}" in capsys.readouterr().err
    assert read(str(tmp_path / "**" / "*.*")) == sorted(kept + held)


@pytest.mark.parametrize(
    "name",
    ["blood_test_results.jsonl", "test_drive_bookings.jsonl", "dev_team_chat/a.jsonl", "unit-testing.md"],
)
def test_a_file_that_only_mentions_a_split_is_read_and_never_measured_on(tmp_path, name):
    def write(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)

    write(name)
    write("tickets.jsonl")
    assert read(tmp_path) == sorted([name, "tickets.jsonl"])
    write("test.jsonl")
    split = for_eval(ReadSettings().model_copy(update={"eval_data": tmp_path})).split
    assert read(tmp_path, split=split) == ["test.jsonl"]


def test_the_held_out_file_is_what_a_folder_gives_as_eval_data(tmp_path):
    for name in ("data", "test"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    split = for_eval(ReadSettings().model_copy(update={"eval_data": tmp_path})).split
    assert read(tmp_path, split=split) == ["test"]
    assert read(tmp_path, split="train") == ["data"]


def test_a_hub_data_set_is_asked_for_its_subset_and_split(monkeypatch):
    asked = []
    monkeypatch.setattr("datasets.load_dataset", lambda *names, split, **_: asked.append((*names, split)) or ROWS)
    assert read("someone/sums:main", split="test[:3]") == PAIRS
    assert asked == [("someone/sums", "main", "test[:3]")]


def test_plain_text_is_read_by_paragraph_or_else_by_line(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n\n\nthree\u2028four\n")
    (tmp_path / "b.txt").write_text("one\ntwo\n")
    assert read(tmp_path) == ["one\ntwo", "three\u2028four", "one", "two"]


def test_a_column_may_change_type_from_row_to_row(tmp_path):
    rows = [{"prompt": "a", "answer": "x", "id": None}, {"prompt": 5, "answer": 7, "id": [1]}, {"text": "b\u2028c"}]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    assert read(tmp_path / "a.jsonl") == [("a", "x"), ("5", "7"), "b\u2028c"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "a", ', r"a.jsonl, line 4: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', r"a.json, line 3: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "never closed"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: the row nests more than 64"),
        ("a.jsonl", '{"q": "a", "a": "b"}', "line 1: no known layout has the columns q, a.*--prompt-column"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "line 1: a message has the role 'robot'"),
        ("a.csv", "prompt,answer\na,b\nc,d,e\n", "a.csv, line 3: the row has 3 cells"),
        ("a.csv", 'prompt,answer\na,"b\nc,d\n', "a.csv, line 2: the row cannot be split"),
        ("a.csv", "prompt,answer\na,one line\nand another\n", "a.csv, line 3: the row has no separator"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a", "weight": 0.5}]}', "line 1: .* the weight '0.5'"),
        ("a.txt", "a\n" + "b" * (2**24 + 1), "a.txt, line 2: the row is longer than 16,777,216"),
        ("a.xls", "", "no known format. Save it as"),
        ("a.csv", "", "has no usable rows"),
        ("a.parquet", "PAR1", "cannot be read as .parquet"),
        ("a.jsonl.gz", "plain", "cannot be read as .jsonl"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_names_its_line_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(TiltyardError, match=message):
        read(tmp_path / name)


def test_skipped_rows_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text("{oops\n" + LINES + "7\n")
    assert read(tmp_path / "a.jsonl", dropped := ReadReport(), skip_bad_rows=True) == PAIRS
    assert dropped.counts.total() == 2


CELL = st.text('ab 0,;|"\t\n\u2028é', max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from([None, 1]))
def test_whatever_a_standard_writer_writes_is_read_back(pairs, delimiter, indent):
    rows, known = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs], {"prompt", "answer"}
    cells = read_delimited(io.StringIO(table(delimiter, pairs=pairs), newline=""), "a.csv", known)
    array = read_json(io.StringIO(json.dumps(rows, indent=indent, ensure_ascii=False)), "a.json", known)
    assert [record.fields for record in cells] == [record.fields for record in array] == rows


def test_among_many_cells_of_several_lines_one_may_look_like_rows_by_chance(tmp_path):
    pairs = [(f"Dear shop\nWhere is order {at}?", "late") for at in range(5)]
    pairs.append(("SELECT a,b\nFROM t,u\nWHERE x", "code"))
    path = tmp_path / "a.csv"
    path.write_text(table(pairs=pairs))
    assert read(path) == pairs
    path.write_text(table(pairs=pairs) + '"Where is it?,late\nAnd mine?,late\nThe 12",late\n')
    with pytest.raises(TiltyardError, match="a quote joins lines"):
        read(path)
