"""A label is the same however a table stores it: as a number, a float, a truth value or a numbered class."""

import pandas as pd
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Sequence, Value

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_log
from tiltyard.data.answers.labels import read_labels
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.scoring.metrics import METRICS, set_f1


def classes(numbers, names=("refund", "manual")):
    dataset = Dataset.from_dict({"text": [f"ticket {index}" for index in range(len(numbers))], "label": numbers})
    return dataset.cast_column("label", ClassLabel(names=list(names)))


def answers(source):
    return [row.answer for row in read_rows(source, ReadSettings(), ReadReport())]


@pytest.mark.parametrize("name", ["label", "exact", "contains", "f1"])
def test_whole_numbers_and_truth_values_compare_by_value(name):
    metric, _ = METRICS[name]
    for first, second in [("1.0", "1"), ("-2", "-2.00"), ("True", "1"), ("0.0", "false"), ("TRUE", "true")]:
        assert metric(first, second) == metric(second, first) == 1
    for first, second in [("2.1", "2.10"), ("007", "7"), ("10", "1.0"), ("true", "0"), ("true", "2")]:
        assert metric(first, second) < 1


def test_floats_and_whole_numbers_are_one_set_of_labels():
    assert read_labels("auto", ["1.0", "0.0"] * 9 + ["1", "0"] * 8) == ("0.0", "1.0")
    assert read_labels("auto", ["2.1", "2.10", "007", "7"]) == ("007", "2.1", "2.10", "7")
    assert set_f1("[1.0, 2.0]", "[2, 1]") == 1


def test_a_king_whose_column_pandas_made_floats_is_right(tmp_path):
    labels = [index % 3 for index in range(30)]
    columns = {"text": list(map(str, range(30))), "label": labels, "new": [0] * 30, "old": [None, *labels[1:]]}
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
    assert "1.0" in (tmp_path / "log.csv").read_text()
    result = tiltyard.duel("column:new", "column:old", tmp_path / "log.csv", tmp_path / "duel", metric="label")
    assert (result.verdict, result.king) == ("no-go", 1)


def test_a_class_label_column_is_read_as_names_wherever_it_is_stored(tmp_path):
    dataset = classes([1, 0, -1])
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    sources = [
        dataset,
        dataset.with_format("numpy"),
        dataset.to_iterable_dataset(),
        DatasetDict(train=dataset),
        tmp_path / "rows.parquet",
        pq.read_table(tmp_path / "rows.parquet"),
        tmp_path / "saved",
    ]
    for source in sources:
        assert answers(source) == ["manual", "refund", ""]
    assert answers(dataset.cast_column("label", Value("int64"))) == ["1", "0", "-1"]


def test_a_list_of_classes_is_read_as_names(tmp_path):
    features = Features(text=Value("string"), labels=Sequence(ClassLabel(names=["late", "damaged"])))
    dataset = Dataset.from_dict({"text": ["a", "b"], "labels": [[1, 0], []]}, features)
    assert answers(dataset) == ['["damaged", "late"]', "[]"]
    logged = dataset.add_column("new", [[], [1]]).add_column("old", [[0, 1], []])
    result = tiltyard.duel("column:new", "column:old", logged, tmp_path, metric="set-f1")
    assert (result.challenger, result.king) == (0, 1)


def test_a_side_may_answer_with_the_number_of_a_class(tmp_path):
    dataset = classes([0, 1] * 4).add_column("old", [0.0, 1.0] * 4)
    (tmp_path / "model.py").write_text("def pick(messages):\n    return '1'\n")
    result = tiltyard.duel(f"{tmp_path / 'model.py'}:pick", "column:old", dataset, tmp_path / "duel", metric="label")
    assert (result.challenger, result.king) == (0.5, 1)
    assert {outcome["output"] for outcome in read_log(tmp_path / "duel/king.jsonl")} == {"refund", "manual"}


def test_hidden_labels_are_an_error_before_training(llama, tmp_path):
    with pytest.raises(TiltyardError, match="No row of --eval-data has a label"):
        tiltyard.sft(llama, classes([0, 1] * 4), tmp_path / "run", labels="auto", eval_data=classes([-1] * 12))
    assert not list(tmp_path.rglob("*.safetensors"))
