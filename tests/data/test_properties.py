"""Seeded property tests. Writers from the standard library and the stock template are the references."""

import csv
import io
import json
from contextlib import suppress

import openpyxl
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from tiltyard import TiltyardError
from tiltyard.data.rendering.examples import encode_answer_row, encode_pair, uses_tools
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.layouts import ReadReport, read_rows, stream_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, RenderSettings

FORGETFUL = tiny.CHATML.replace("m['content']", "(m['content'] if loop.last else m['content'].split('</think>')[-1])")
TEMPLATES = {"chatml": tiny.CHATML, "bos": "{{ bos_token }}" + tiny.CHATML, "forgetful": FORGETFUL, "builtin": None}
RENDERERS = {
    name: Renderer(tiny.make_tokenizer(template, bos=name == "bos"), RenderSettings())
    for name, template in TEMPLATES.items()
}
WITH_TOOLS = Renderer(tiny.make_tokenizer(), RenderSettings(), uses_tools=True)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)


WORDS = ("\n", " ", "the", " answer", "s", "é", "🙂", "{{ 1 }}", "</think>")
MARKS = ("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<s>", "<|im_", "end|>")
CELLS = made_of("007", "NA", "1e3", "null", " ", "é", "“", ",", ";", "\t", "|", '"', "\n", "\\", "[", "{", "=")
PAIRS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4)


def turns_of(text):
    return st.lists(st.tuples(text, text), min_size=1, max_size=4)


def chat(turns):
    said = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
    return [{"role": role, "content": text} for turn in said for role, text in turn]


def read(source):
    return [row.messages for row in read_rows(source, ReadSettings(), ReadReport())]


def answers(branches):
    """Each run of trained tokens, as (all before it, the run)."""
    for branch in branches:
        flags = [*branch.trained.tolist(), False]
        starts = [at for at in range(1, len(flags)) if flags[at] and not flags[at - 1]]
        yield from ((branch.ids[:at].tolist(), branch.ids[at : flags.index(False, at)].tolist()) for at in starts)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.parametrize("name", RENDERERS)
@given(turns=turns_of(made_of(*WORDS)))
def test_each_answer_is_trained_after_the_prompt_that_the_stock_template_gives(name, turns):
    renderer, messages = RENDERERS[name], chat(turns)
    found = list(answers(renderer.branches(Row(messages=messages))))
    assert [renderer.detokenize(answer) for _, answer in found] == [answer + renderer.terminator for _, answer in turns]
    options = {"chat_template": renderer.template, "add_generation_prompt": True, "return_dict": False}
    stock = [renderer.tokenizer.apply_chat_template(messages[: 2 * at + 1], **options) for at in range(len(turns))]
    assert [prompt for prompt, _ in found] == stock


@pytest.mark.parametrize("name", RENDERERS)
@given(turns=turns_of(made_of(*WORDS[:3], *MARKS)))
def test_a_users_special_tokens_stay_text(name, turns):
    renderer, messages = RENDERERS[name], chat((ask, "a") for ask, _ in turns)[:-1]
    ids, harmless = renderer.prompt(messages), renderer.prompt(chat(("q", "a") for _ in turns)[:-1])
    assert [token for token in ids if token < 4] == [token for token in harmless if token < 4]
    options = {"chat_template": renderer.template, "add_generation_prompt": True, "tokenize": False}
    assert renderer.detokenize(ids) == renderer.tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize("name", ["chatml", "forgetful"])
@given(turns=turns_of(made_of(*WORDS)), limit=st.integers(2, 120))
def test_a_length_limit_keeps_exactly_the_turns_that_fit_whole(name, turns, limit):
    renderer, row = RENDERERS[name], Row(messages=chat(turns))
    fitting = [turn for turn in answers(renderer.branches(row)) if sum(map(len, turn)) <= limit]
    example = encode_answer_row(row, renderer, limit)
    if fitting:
        assert (list(answers(example.branches)), example.shortened) == (fitting, len(fitting) < len(turns))
    else:
        assert example == f"longer than {limit} tokens"


@given(turns_of(CELLS))
def test_every_spelling_of_a_conversation_is_one_conversation(turns):
    messages, (ask, answer) = chat(turns), turns[-1]
    sharegpt = [{"from": ("human", "gpt")[at % 2], "value": one["content"]} for at, one in enumerate(messages)]
    records = [
        *({"messages": messages}, {"Messages ": json.dumps(messages)}, {"conversations": sharegpt}),
        {"prompt": messages[:-1], "completion": answer},
        {"instruction": ask, "input": None, "output": answer, "history": [list(turn) for turn in turns[:-1]]},
        {"chosen": messages, "rejected": [*messages[:-1], {"role": "assistant", "content": "no"}]},
    ]
    assert read(records) == [messages] * len(records)


@given(PAIRS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.sampled_from(["\n", "\r\n"]), st.data())
def test_rows_survive_any_format_encoding_and_line_ending(folder, pairs, encoding, newline, data):
    rows, table = [{"prompt": ask, "answer": answer} for ask, answer in pairs], io.StringIO()
    style = {"delimiter": data.draw(st.sampled_from(",;\t|")), "quoting": data.draw(st.sampled_from([0, 1]))}
    csv.writer(table, lineterminator="\n", **style).writerows([["My rows"], [], ["Prompt", "ANSWER"], *pairs, []])
    texts = {
        "a.csv": table.getvalue(),
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "a.json": json.dumps(
            data.draw(st.sampled_from([rows, {"rows": rows}])), indent=data.draw(st.booleans()) or None
        ),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding=encoding, newline=newline)
        assert read(folder / name) == [chat([pair]) for pair in pairs]


@settings(max_examples=20)
@given(PAIRS)
def test_text_cells_survive_a_sheet(folder, pairs):
    book = openpyxl.Workbook()
    for row, cells in enumerate([("prompt", "answer"), *pairs], 2):
        for column, text in enumerate(cells, 2):
            book.active.cell(row, column, text).data_type = "s"
    book.save(folder / "a.xlsx")
    assert read(folder / "a.xlsx") == [chat([pair]) for pair in pairs]


@settings(max_examples=150)
@given(st.sampled_from(["a.jsonl", "a.json", "a.csv"]), st.data())
def test_a_damaged_file_is_read_or_is_refused_by_name(folder, name, data):
    rows = [{"messages": chat([("é", "b")])}, {"prompt": "c", "answer": 1.5}]
    clean = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps(rows, indent=1)}
    content = clean.get(name, 'prompt,answer\n"é\n",b\nc,d\n').encode()
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(content))] * 2)))
    noise = data.draw(st.binary(max_size=3) | CELLS.map(str.encode))
    (folder / name).write_bytes(content[:start] + noise + content[end:])
    try:
        assert all(isinstance(said["content"], str) for messages in read(folder / name) for said in messages)
    except TiltyardError as error:
        assert str(error).startswith(str(folder / name))


KEYS = "role from content value text type tool_calls function name arguments weight messages reasoning_content"
LEAVES = st.sampled_from([None, True, 0, 2.5, float("nan"), "", "a", "user", "assistant", "tool", "[{", "[]", "\ud800"])
VALUES = st.recursive(
    LEAVES | st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": LEAVES}),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)
COLUMNS = "messages prompt input answer text chosen rejected system history tools"


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(COLUMNS.split()), VALUES, min_size=1, max_size=3))
def test_any_record_is_rendered_counted_or_refused_in_words(record):
    dropped = ReadReport()
    rows = list(stream_rows([record], ReadSettings(skip_bad_rows=True), dropped))
    assert len(rows) + dropped.counts.total() == 1
    for row in rows:
        with suppress(TiltyardError):
            fit = encode_answer_row if row.rejected is None else encode_pair
            example = fit(row, WITH_TOOLS if uses_tools(rows) else RENDERERS["chatml"], 4096)
            assert isinstance(example, str) or all(
                branch.count and not branch.trained[0] for branch in example.branches
            )
