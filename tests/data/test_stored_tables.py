"""Tables as pandas, Excel and `datasets` store them. Each library's own writer makes the file."""

import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict
from openpyxl.chart import BarChart, Reference
from pyarrow import parquet

from tiltyard import TiltyardError
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings

PAIRS = [("Tea?", "yes"), ("Café?", "no"), ("Milk?", "a little")]
FRAME = pd.DataFrame(PAIRS, columns=["prompt", "answer"])


def read(source, dropped=None, **options):
    rows = read_rows(source, ReadSettings(**options), dropped or ReadReport())
    return [row.text or tuple(message["content"] for message in row.messages) for row in rows]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_every_json_that_pandas_writes_has_a_row_for_each_index(tmp_path, orient, indent):
    FRAME.to_json(tmp_path / "a.json", orient=orient, indent=indent)
    assert read(tmp_path / "a.json") == PAIRS


def test_an_object_of_lists_is_a_table_unless_they_differ_in_length(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(FRAME.to_dict("list")))
    assert read(tmp_path / "a.json") == read(FRAME.to_dict("list")) == PAIRS
    with pytest.raises(TiltyardError, match="prompt has 2, answer has 1"):
        read({"prompt": ["a", "b"], "answer": ["c"]})


def test_a_data_frame_is_read_with_its_missing_cells_and_arrays():
    assert read(FRAME) == read(FRAME.set_index("prompt")) == read(pa.Table.from_pandas(FRAME)) == PAIRS
    gaps = pd.DataFrame({"prompt": ["a", "b"], "answer": pd.array(["c", pd.NA]), "context": [np.nan, pd.NaT]})
    assert read(gaps) == read(gaps.to_dict("records")) == [("a", "c"), ("b", "")]
    chat = np.array([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    assert read(pd.DataFrame({"messages": [chat]})) == read([{"messages": chat}]) == [("a", "b")]


def test_the_nulls_that_arrow_adds_to_calls_and_schemas_are_left_out(tmp_path):
    def row(name, key):
        call = {"type": "function", "function": {"name": name, "arguments": {key: "x"}}}
        schema = {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "s"}}}}}
        said = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": said, "tools": [schema]}

    def seen(source):
        return [(one.messages, one.tools) for one in read_rows(source, ReadSettings(), ReadReport())]

    rows = [row("lock", "door"), row("brew", "bean")]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    Dataset.from_list(rows).to_json(tmp_path / "a.jsonl")
    for source in (tmp_path / "a.parquet", Dataset.from_list(rows), pd.read_parquet(tmp_path / "a.parquet")):
        assert seen(source) == [(one["messages"], one["tools"]) for one in rows]
    assert seen(tmp_path / "a.jsonl") == seen(rows)


def test_saved_data_sets_give_their_train_split_and_name_the_rest(tmp_path, capsys):
    both = DatasetDict(train=Dataset.from_pandas(FRAME[:2]), test=Dataset.from_pandas(FRAME[2:]))
    both.save_to_disk(tmp_path / "both")
    assert read(tmp_path / "both/train") == PAIRS[:2]
    for source in (tmp_path / "both", both):
        capsys.readouterr()
        assert (read(source), read(source, split="test")) == (PAIRS[:2], PAIRS[2:])
        assert "the train split is read, which leaves out test" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", [("train.csv", "Test.csv"), ("train/a.csv", "test/a.csv"), ("x_train.csv", "dev.csv")]
)
def test_a_folder_of_splits_never_trains_on_the_held_out_one(tmp_path, capsys, names):
    for name, part in zip(names, (FRAME[:2], FRAME[2:]), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        part.to_csv(tmp_path / name, index=False)
    assert read(tmp_path) == read(tmp_path, split="train") == PAIRS[:2]
    assert f"leaves out {names[1]}" in capsys.readouterr().err
    with pytest.raises(TiltyardError, match="has no split named 'extra'"):
        read(tmp_path, split="extra")


def test_a_row_of_data_is_never_taken_as_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("english,french\ncat,chat\nquestion,question\nanswer,réponse\ndog,chien\n")
    with pytest.raises(TiltyardError, match="line 2: no known layout has the columns english, french"):
        read(tmp_path / "a.csv")


def test_excels_unicode_text_is_a_table(tmp_path):
    FRAME.to_csv(tmp_path / "a.txt", sep="\t", index=False, encoding="utf-16")
    assert read(tmp_path / "a.txt") == PAIRS


def test_a_quote_that_joins_the_rows_of_a_tsv_is_named(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"Big\tpipe\nBolt\tM8\nWidth 2"\twide\n')
    with pytest.raises(TiltyardError, match=r"a\.tsv, line 2: a quote joins lines"):
        read(tmp_path / "a.tsv")


def test_hidden_sheets_and_notes_are_counted_and_charts_ignored(tmp_path):
    header = ("prompt", "answer")
    book = workbook(Notes=[["Question"], ["Ask in English."]], Rows=[header, *PAIRS], Old=[header, ("Tea?", "no")])
    book["Old"].sheet_state = "hidden"
    (chart := BarChart()).add_data(Reference(book["Rows"], 2, 1, 2, 3))
    book.create_chartsheet().add_chart(chart)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", dropped := ReadReport()) == PAIRS
    assert dropped.counts == {"in a sheet that is hidden": 2, "in a sheet that is not part of the table": 2}


def test_a_formula_with_no_stored_value_is_an_error(tmp_path):
    workbook(Rows=[("prompt", "answer"), ("1+1?", "=1+1")]).save(tmp_path / "a.xlsx")
    with pytest.raises(TiltyardError, match=r"sheet Rows, line 2: the formula =1\+1 has no stored value"):
        read(tmp_path / "a.xlsx")


def test_an_empty_fill_style_is_harmless(tmp_path):
    workbook(Rows=[("prompt", "answer"), *PAIRS]).save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as clean, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as odd:
        for name in clean.namelist():
            odd.writestr(name, clean.read(name).replace(b"</fills>", b"<fill/></fills>"))
    with pytest.raises(TypeError):
        openpyxl.load_workbook(tmp_path / "b.xlsx")
    assert read(tmp_path / "b.xlsx") == PAIRS


@pytest.mark.parametrize("column", ["answer", "note"])
def test_half_a_character_breaks_its_row_whichever_column_holds_it(tmp_path, column):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "answer": "b", column: "\ud83d"}))
    with pytest.raises(TiltyardError, match="line 1: the text holds half of a character"):
        read(tmp_path / "a.jsonl")


def test_a_text_beside_a_label_is_a_prompt_and_its_answer(tmp_path):
    (tmp_path / "a.csv").write_text("text,category\nWhere is my card?,card_arrival\n")
    assert read(tmp_path / "a.csv") == [("Where is my card?", "card_arrival")]
    assert read(tmp_path / "a.csv", text_column="text") == ["Where is my card?"]


def test_unused_columns_are_named_once(capsys):
    read([{"text": "a", "topic": "cards", "empty": ""}, {"text": "b", "topic": "fees", "id": 7}])
    assert capsys.readouterr().err.count("the model is not shown these columns: topic, id. If one holds the") == 1
