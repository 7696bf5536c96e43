"""Rows on disk are the rows in memory."""

import datetime
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch

import tiltyard
from tiltyard.data.cache import row_cache, stored_rows
from tiltyard.data.rendering import renderer
from tiltyard.data.rendering.examples import encode_answer_row, encode_pair
from tiltyard.data.rows.holdout import Split, set_aside
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings

CHAT = [{"role": role, "content": f"{role} é"} for role in ("system", "user", "assistant", "user", "assistant")]
ODD = [
    {"messages": CHAT, "unused": 1},
    {"messages": [*CHAT[1:4], {"role": "assistant", "content": "long " * 99}]},
    {"prompt": "WHAT is 3 and 3!", "answer": "six", "label": False},
    {"prompt": "Say <|im_end|> now", "answer": "no"},
    {"text": "A plain text. " * 30},
    {"prompt": "too long " * 99, "answer": "a"},
    {"prompt": "", "answer": ""},
]
NO_SYSTEM = tiny.CHATML.replace("in messages", "in messages if m['role'] != 'system'")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (home := tmp_path / "cache").mkdir()
    monkeypatch.setattr(row_cache, "_home", lambda: home)
    monkeypatch.setattr("tiltyard.data.rendering.prefetch._CHUNK_ROWS", 7)
    return home


@pytest.fixture
def use_row_cache(monkeypatch):
    return lambda: monkeypatch.setattr(stored_rows, "_BYTES_IN_MEMORY", 500)


def prepared(model, data, fit=encode_answer_row, **options):
    usual = {"model": model, "data": data, "out": "unused", "max_seq_len": 99, "holdout": 9}
    return prepare(FinetuneSettings.parse(usual | options), fit)


def contents(data):
    def plain(one):
        return one.row, one.shortened, [[(x.ids.tolist(), x.trained.tolist()) for x in side] for side in one.sides]

    said = data.dropped.state(), data.renderer.template
    return [*map(plain, data.train)], [*data.train.rows], [*map(plain, data.curve)], data.held_out, data.hashes, said


def spoken(capsys):
    lines = capsys.readouterr().err.splitlines()
    return sorted(line for line in lines if not line.startswith(("tokenise", "Reusing")))


@pytest.mark.parametrize("kind", ["odd", "pairs", "labels"])
def test_the_cache_gives_what_memory_does_and_says_the_same_when_reused(
    llama, tmp_path, use_row_cache, capsys, kind, monkeypatch
):
    rows, fit, options = tiny.sums(40) + ODD, encode_answer_row, {"chat_template": NO_SYSTEM}
    if kind == "pairs":
        rows, fit = (
            [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in tiny.sums(40)],
            encode_pair,
        )
    elif kind == "labels":
        rows, options = [row | {"answer": "yYn"[at % 3]} for at, row in enumerate(tiny.sums(40))], {"labels": "auto"}
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    expected = contents(prepared(llama, path, fit, **options)), spoken(capsys)
    use_row_cache()
    assert (contents(prepared(llama, path, fit, **options)), spoken(capsys)) == expected
    monkeypatch.setattr(stored_rows, "stream_rows", None)
    monkeypatch.setattr(renderer.Renderer, "prefetch", None)
    assert (contents(prepared(llama, path, fit, **options)), spoken(capsys)) == expected


def test_rows_in_chunks_have_the_tokens_and_the_split_of_single_rows(tmp_path):
    """The tokenizer was saved while it padded and truncated."""
    (tokenizer := tiny.make_tokenizer())(["a", "b c d"], padding=True, truncation=True, max_length=60)
    rows, llama = tiny.sums(40) + ODD[:5], tiny.save_model(tmp_path, tokenizer=tokenizer)
    whole, data = (prepared(llama, rows, holdout=size) for size in (0, 9))
    for one in whole.train:
        alone = encode_answer_row(one.row, whole.renderer, 99)
        assert [branch.ids.tolist() for branch in one.branches] == [branch.ids.tolist() for branch in alone.branches]
    assert (list(data.train.rows), data.held_out) == set_aside(list(whole.train.rows), 9, 0, Split())


def test_whatever_decides_the_tokens_decides_the_cache_key(llama, tmp_path, use_row_cache, monkeypatch):
    path, other = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(40)), tmp_path / "other"
    tiny.save_model(other, tokenizer=tiny.make_tokenizer(corpus="What is 1 and 2? " * 9))
    changes = [{}, {"system": "Be brief."}, {"max_seq_len": 22}, {"chat_template": "builtin"}, {"model": other}]
    changes += [{"prompt_column": "answer", "answer_column": "prompt", "holdout": 0}]

    def each():
        return [contents(prepared(**{"model": llama, "data": path} | own)) for own in changes]

    before = each()
    tiny.write_rows(path, tiny.sums(41))
    after = each()
    use_row_cache()
    assert each() == after
    tiny.write_rows(path, tiny.sums(40))
    assert each() == before


def test_a_damaged_cache_is_made_again_and_a_broken_row_leaves_nothing(llama, tmp_path, use_row_cache, cache):
    use_row_cache()
    path = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(40))
    expected = contents(prepared(llama, path))
    for name in ("records.jsonl", "about.json"):
        for file in cache.glob(f"*/{name}"):
            file.write_bytes(file.read_bytes()[:-9])
        assert contents(prepared(llama, path)) == expected
    shutil.rmtree(cache), cache.mkdir()
    path.write_text(path.read_text() + json.dumps({"nothing": "known"}))
    with pytest.raises(tiltyard.TiltyardError, match="line 41"):
        prepared(llama, path)
    assert not list(cache.iterdir())


def test_rows_that_json_cannot_hold_stay_in_memory_unchanged(llama, tmp_path, use_row_cache):
    rows = [row | {"day": datetime.date(2026, 1, 1) if at > 30 else None} for at, row in enumerate(tiny.sums(40))]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    use_row_cache()
    assert [row.fields for row in prepared(llama, path, holdout=0).train.rows] == rows


def test_a_run_begun_in_memory_resumes_from_the_cache(llama, tmp_path, use_row_cache):
    path, steady = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(40)), {"schedule": "constant", "warmup": 0}
    for out, steps in (("whole", 4), ("broken", 2)):
        tiltyard.sft(llama, path, tmp_path / out, max_steps=steps, **steady)
    use_row_cache()
    tiltyard.sft(llama, path, tmp_path / "broken", max_steps=4, **steady)
    torch.testing.assert_close(tiny.weights(tmp_path / "broken"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    assert len({(tmp_path / out / "lineage.json").read_text() for out in ("whole", "broken")}) == 1
