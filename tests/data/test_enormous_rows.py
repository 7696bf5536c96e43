"""One enormous row, or a small file that unpacks to one, costs no more than the limits allow."""

import gzip
import io
import json
import random
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pytest
import tiny
from pyarrow import parquet

import tiltyard
from tiltyard import TiltyardError
from tiltyard.data.corpus.passages import Passage
from tiltyard.data.corpus.windows import encode
from tiltyard.data.files import frames, json_files, records, sheets
from tiltyard.data.rendering import batch_tokenizer
from tiltyard.data.rendering.encoder_renderer import EncoderRenderer
from tiltyard.data.rendering.examples import encode_any, render_rows
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings, RenderSettings

pytestmark = pytest.mark.usefixtures("no_charts")
LONG = "the sum of one " * 200_000
ASK, SAY = {"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "yes"}


def read(source, dropped=None, **options):
    return read_rows(source, ReadSettings(**options), dropped or ReadReport())


@pytest.fixture
def tokenizer(monkeypatch):
    """One that fails the test once it has been given a third of LONG."""
    tokenizer = tiny.make_tokenizer()
    original = tokenizer.encode
    given = []

    def counting(*texts, **options):
        given.extend(map(len, texts))
        assert sum(given) < len(LONG) / 3
        return original(*texts, **options)

    monkeypatch.setattr(tokenizer, "encode", counting)
    return tokenizer


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": LONG, "answer": "a"},
        {"prompt": "a", "answer": LONG},
        {"prompt": "a", "chosen": "b", "rejected": LONG},
        {"chosen": LONG, "rejected": "b"},
    ],
    ids=["prompt", "answer", "pair", "pair of texts"],
)
def test_a_row_that_cannot_fit_is_counted_without_being_tokenised(tokenizer, record):
    dropped = ReadReport()
    rows = read([record, {"messages": [ASK, SAY]}])
    examples = render_rows(rows, Renderer(tokenizer, RenderSettings()), 64, dropped, encode_any)
    assert [example.row for example in examples] == rows[1:]
    assert dropped.counts == {"longer than 64 tokens": 1}


def test_turns_before_an_enormous_one_are_kept_and_an_enormous_prompt_overflows(tokenizer):
    renderer = Renderer(tokenizer, RenderSettings())
    long, short = read([{"messages": [ASK, SAY, ASK | {"content": LONG}, SAY]}, {"messages": [ASK, SAY]}])
    example = encode_any(long, renderer, 64)
    assert example.shortened
    assert [branch.ids.tolist() for branch in example.branches] == [renderer.branches(short)[0].ids.tolist()]
    renderer.context = 64
    assert len(renderer.prompt(long.prompt)) > 64


def test_an_encoder_tokenises_only_the_start_of_a_text(tokenizer):
    renderer = EncoderRenderer(tokenizer, 32, text_limit=32)
    assert renderer.prompt([ASK | {"content": LONG}]) == tokenizer.encode(LONG[:1000])[:32]


def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch):
    monkeypatch.setattr(batch_tokenizer, "PIECE_CHARS", 2048)
    monkeypatch.setattr("tiltyard.data.corpus.windows.PIECE_CHARS", 2048)
    tokenizer = tiny.make_tokenizer()
    text = "".join(random.Random(0).choices(["the", " sum", " answer", "'s", "\n\n", "  ", "?", "é", "12"], k=20_000))
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert batch_tokenizer.BatchTokenizer(tokenizer)(text) == whole
    assert [token for part in encode([Passage(text)], tokenizer) for token in part][1:-1] == whole


@pytest.fixture
def small_limits(monkeypatch):
    """The limits at a thousandth of their size, so that a few megabytes stand for gigabytes."""
    for module, names in [
        (records, ["MAX_ROW_CHARS", "WHOLE_FILE_BYTES", "_BLOCK_SIZE"]),
        (json_files, ["MAX_ROW_CHARS", "_BLOCK_CHARS"]),
        (frames, ["MAX_ROW_CHARS", "_MAX_ROW_BYTES"]),
        (sheets, ["_MAX_ROW_XML"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) // 1024)


def write_inflating(path, cell):
    if path.suffix == ".parquet":
        parquet.write_table(pa.table({"text": [cell]}), path, compression="zstd")
    elif path.suffix == ".arrow":
        table = pa.table({"text": ["a", cell, "b"]})
        with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["text", "CELL"])
        book.save(small := io.BytesIO())
        with zipfile.ZipFile(small) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                target.writestr(name, source.read(name).replace(b"CELL", cell.encode()))
    else:
        forms = {
            "a.jsonl.gz": '{"text": "a"}\n{"text": "CELL"}\n',
            "first.jsonl.gz": '{"text": "CELL"}\n{"text": "a"}\n',
            "array.json.gz": '[{"text": "a"}, {"text": "CELL"}]',
            "wrapped.json.gz": '{"data": [{"text": "CELL"}]}',
            "a.csv.gz": "text\nCELL\n",
            "a.txt.gz": "a\nCELL\n",
        }
        path.write_bytes(gzip.compress(forms[path.name].replace("CELL", cell).encode(), 1))


@pytest.mark.parametrize(
    "name",
    [
        "a.jsonl.gz",
        "first.jsonl.gz",
        "array.json.gz",
        "wrapped.json.gz",
        "a.csv.gz",
        "a.txt.gz",
        "a.parquet",
        "a.arrow",
        "a.xlsx",
    ],
)
def test_a_file_that_inflates_gives_the_row_limits_error_without_holding_the_row(tmp_path, small_limits, name):
    import datasets  # noqa: F401 (its import must not count as memory)

    write_inflating(tmp_path / name, "a" * 2**24)
    tracemalloc.start()
    try:
        with pytest.raises(TiltyardError, match=rf"{name}, .*: the row is longer than 16,777,216 characters"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl.gz", "first.jsonl.gz", "a.txt.gz"])
def test_an_enormous_line_can_be_skipped(tmp_path, small_limits, name):
    write_inflating(tmp_path / name, "a" * 2**20)
    dropped = ReadReport()
    assert [row.text for row in read(tmp_path / name, dropped, skip_bad_rows=True)] == ["a"]
    assert dropped.counts.total() == 1


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"data": rows}], ids=["array", "wrapped"])
def test_json_that_is_longer_than_a_block_reads_as_it_does_whole(monkeypatch, wrap, indent):
    rows = [{"text": f"é {at}", "more": [None, True, -at / 8e20, {"a": "\\"}]} for at in range(40)]
    text = json.dumps(wrap(rows), indent=indent)
    whole = list(json_files.read_json(io.StringIO(text), "a.json", {"text"}))
    assert [record.fields for record in whole] == rows
    for size in range(150, 250):
        monkeypatch.setattr(json_files, "_BLOCK_CHARS", size)
        assert list(json_files.read_json(io.StringIO(text), "a.json", {"text"})) == whole


@pytest.mark.parametrize("command", ["predict", "loss", "preference", "reward"])
def test_no_command_tokenises_an_enormous_row_whole(llama, tmp_path, monkeypatch, command):
    given = []
    original = batch_tokenizer.BatchTokenizer._encode_whole
    monkeypatch.setattr(
        batch_tokenizer.BatchTokenizer,
        "_encode_whole",
        lambda self, text: given.append(len(text)) or original(self, text),
    )
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums(4)]
    pairs.append({"prompt": LONG * 4, "chosen": LONG[:99], "rejected": "no"})
    if command == "predict":
        assert tiltyard.predict(llama, pairs, tmp_path / "answers.jsonl", max_new_tokens=1).unanswered == 1
    elif command == "reward":
        tiltyard.reward(llama, pairs, tmp_path, max_steps=1, holdout=0)
        assert "1 row longer than" in json.loads((tmp_path / "run.json").read_text())["dropped"][0]
    else:
        assert tiltyard.duel(llama, llama, pairs, tmp_path, metric=command).n == 4
    assert 0 < sum(given) < 2 * len(LONG)
