import io

import pytest
import tiny

import tiltyard
from tiltyard.cli.main import main
from tiltyard.data.rows.holdout import holdout_size, set_aside
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings

ASK, SAY = {"role": "user", "content": "Q\n\nC"}, {"role": "assistant", "content": "A"}


def read(*records, **options):
    return read_rows(list(records), ReadSettings(**options), ReadReport())


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q\n\nC", "completion": "A"},
        {"Question": "Q\n\nC", "Answer": "A"},
        {"prompt": [ASK], "completion": [SAY]},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A", "category": "qa"},
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Q\n\nC"}]}, SAY]},
    ],
)
def test_every_layout_gives_the_same_conversation(record):
    assert read(record)[0].messages == [ASK, SAY]


def test_a_weight_of_zero_leaves_a_turn_untrained_however_it_is_typed():
    records = [{"messages": [ASK, SAY | {"weight": weight}, ASK, SAY]} for weight in (0, "0", False, 1, "1", None)]
    assert [row.answer_indices for row in read(*records)] == [[3]] * 3 + [[1, 3]] * 3


def test_flags_name_other_columns():
    record = {"text": "Q\n\nC", "label": "A", "body": "B"}
    assert read(record, answer_column="Label")[0].messages == [ASK, SAY]
    assert read(record, text_column="body")[0].text == "B"
    with pytest.raises(tiltyard.TiltyardError, match="Did you mean 'label'"):
        read(record, answer_column="lable")


def test_tool_calls_in_both_spellings_are_one_shape():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    openai = [ASK, {"role": "assistant", "content": None, "tool_calls": [call]}]
    sharegpt = [
        {"from": "human", "value": "Q\n\nC"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
    ]
    one, other = read({"messages": openai}, {"conversations": sharegpt})
    assert one.messages == other.messages
    assert one.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}


def test_equal_prompts_stay_on_one_side_whatever_the_order():
    rows = read(*({"prompt": ("Q {}", "q  {}")[at % 2].format(at // 2), "answer": at} for at in range(60)))
    kept, held = set_aside(rows, 10, seed=0)
    assert len(held) == 10
    assert not {row.prompt_key for row in kept} & {row.prompt_key for row in held}
    assert set_aside(rows[::-1], 10, seed=0)[1] == held[::-1]
    assert [holdout_size(value, 60) for value in (None, 0, 0.25, 7)] == [6, 0, 15, 7]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("chat_formats/alpaca.json", 1100),
        ("chat_formats/openai_messages.jsonl", 449),
        ("chat_formats/openai_tools.jsonl", 86),
        ("chat_formats/sharegpt.json", 500),
        ("chat_formats/sharegpt_tools.json", 274),
        ("gsm8k/test.jsonl", 1319),
        ("preference/alpaca_chosen_rejected.json", 1100),
        ("preference/orca_openai_dpo.jsonl", 284),
        ("preference/orca_pairs.jsonl", 284),
    ],
)
def test_real_files_read_with_no_flags(shared, llama, name, rows):
    result = tiltyard.inspect(llama, shared / name)
    assert result.rows + result.dropped == rows
    assert result.rows > 0.6 * rows  # This tokenizer takes a token for almost every byte, so some rows are too long.
    assert 0 < result.trained_tokens < result.tokens


def test_dolly_reads_with_no_flags(shared):
    rows = read_rows(shared / "dolly/dolly.jsonl.gz", ReadSettings(), ReadReport())
    assert len(rows) == 15_000
    assert all(
        row.prompt[0]["content"].endswith(row.fields["context"].strip() and row.fields["context"]) for row in rows
    )


def test_inspect_prints_any_text_to_an_ascii_terminal(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": "é"}])
    assert main(["inspect", "--model", str(llama), "--data", str(data)]) == 0
    assert rb"[[\xe9<|im_end|>]]" in terminal.buffer.getvalue()


@pytest.mark.parametrize("more", [{"ground_truth": "42"}, {"answer": None}])
def test_worked_examples_in_a_prompt_are_not_its_answer(more):
    shots = [ASK, SAY, {"role": "user", "content": "17+25?"}]
    [row] = read({"prompt": shots} | more)
    assert (row.prompt, row.answer) == (shots, "")
    with pytest.raises(tiltyard.TiltyardError, match="ends with the assistant's turn"):
        read({"prompt": [ASK, SAY], "answer": "42"})


def test_a_column_named_as_the_answer_stays_out_of_the_prompt():
    [row] = read({"input": "hello", "output": "bonjour"}, prompt_column="output", answer_column="input")
    assert (row.prompt[0]["content"], row.answer) == ("bonjour", "hello")
