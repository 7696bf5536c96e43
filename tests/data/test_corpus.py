import gzip
import shutil

import numpy as np
import pytest
import tiny
from hypothesis import given, strategies

from tiltyard.core.errors import TiltyardError
from tiltyard.data.corpus import corpus, passages
from tiltyard.data.corpus.bpe import END_OF_TEXT, train_bpe
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.data.corpus.nonce_words import NonceWords
from tiltyard.data.corpus.passages import read_passages
from tiltyard.data.corpus.stutters import with_stutters
from tiltyard.data.corpus.windows import Windows
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.settings import ReadSettings

TOKENIZER = tiny.make_tokenizer(None)
BPE = train_bpe([tiny.CORPUS], 280)
PLAY = "".join(f"Voice {at}:\nThe answer is naïve — {at * 7919} words.  \n\n\n" for at in range(300))


def open_corpus(source, cache, holdout=0, seed=0):
    return Corpus(source, ReadSettings(), holdout, seed, cache)


def documents(source, cache, **options):
    return TOKENIZER.decode(open_corpus(source, cache, **options).tokens(TOKENIZER).tolist()).split(END_OF_TEXT)[1:-1]


@pytest.mark.parametrize(
    "saved",
    [PLAY.encode(), PLAY.replace("\n", "\r\n").encode("utf-8-sig"), PLAY.encode("utf-16"), PLAY.encode("cp1252")],
    ids=["clean", "windows", "utf-16", "cp1252"],
)
def test_a_text_file_read_in_passages_gives_the_tokens_of_the_whole(saved, tmp_path):
    (tmp_path / "play.txt.gz").write_bytes(gzip.compress(saved))
    read = open_corpus(tmp_path / "play.txt.gz", tmp_path)
    assert read.stats.passages > 10
    assert read.tokens(TOKENIZER).tolist() == [0, *TOKENIZER.encode(PLAY), 0]


@given(strategies.text("ab \n", max_size=200))
def test_passages_lose_nothing_and_stay_short(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text("x" + text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "_PASSAGE_CHARS", 8)
        pieces = [passage.text for passage in read_passages(path, ReadSettings(), ReadReport())]
    assert "".join(pieces) == "x" + text
    assert max(map(len, pieces)) <= 16


def test_every_layout_is_a_document_with_one_ending_and_empty_rows_are_counted(tmp_path, capsys):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    rows = [
        {"prompt": "Q", "answer": "🙂" * 3000},
        {"prompt": "Q"},
        {"text": f"T{END_OF_TEXT}"},
        {"text": " "},
        {"messages": talk},
    ]
    assert documents(iter(rows), tmp_path) == ["Q\n" + "🙂" * 3000, "Q", "T", "Hi\nHo"]
    assert "dropped 1 row with no text (first: data, row 4)" in capsys.readouterr().err


@given(strategies.lists(strategies.integers(0, 3), min_size=1, max_size=40), strategies.integers(2, 9))
def test_windows_predict_each_token_once_and_never_from_another_document(tokens, length):
    windows = Windows(np.array([0, *tokens]), length, TOKENIZER)
    rows = list(windows)
    assert [token for row in rows for branch in row for token in branch.ids[branch.trained]] == tokens
    assert all(0 not in branch.ids[1:-1] for row in rows for branch in row)
    assert {sum(branch.count for branch in row) for row in rows[:-1]} <= {length - 1}
    shifted = [windows.shifted(index, shift=sum(tokens) % (length - 1)) for index in range(len(windows))]
    assert sorted(token for row in shifted for branch in row for token in branch.ids[branch.trained]) == sorted(tokens)
    assert max(sum(branch.count for branch in row) for row in shifted) < length


def test_documents_open_with_bos_where_the_tokenizer_adds_one():
    (row,) = Windows(np.array([0, 7, 0, 8, 0]), 9, tiny.make_tokenizer(None, bos=True))
    assert [branch.ids.tolist() for branch in row] == [[3, 7, 0], [3, 8, 0]]


def test_the_cache_follows_content_and_tokenizer_and_mends_itself(tmp_path, capsys):
    path, cache = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "The answer"}]), tmp_path / "cache"
    assert documents(path, cache) == documents(shutil.copy(path, tmp_path / "b.jsonl"), cache) == ["The answer"]
    assert capsys.readouterr().err.count("Reusing the tokens") == 1
    next(cache.glob("*/*.bin")).write_bytes(b"\0\0")
    assert documents(path, cache) == ["The answer"]
    other = tiny.make_tokenizer(None, corpus="zz")
    assert open_corpus(path, cache).tokens(other).tolist() == [0, *other.encode("The answer"), 0]
    assert documents(tiny.write_rows(path, [{"text": "The anSwer"}]), cache) == ["The anSwer"]


@pytest.mark.parametrize("sample_bytes", [2**24, 9000], ids=["whole", "sampled"])
def test_held_out_prompts_reach_neither_the_model_nor_the_tokenizer(sample_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_SAMPLE_BYTES", sample_bytes)
    rows = [{"prompt": f"Q{at % 100}", "answer": f"A{at}"} for at in range(300)]
    read, trained = open_corpus(rows, tmp_path, holdout=12), documents(rows, tmp_path, holdout=12)
    held = [passage.text for passage in read.held_out]
    assert len(held) == 12
    assert sorted(held + trained) == sorted(f"{row['prompt']}\n{row['answer']}" for row in rows)
    assert not {text.split()[0] for text in held} & {text.split()[0] for text in trained + read.stats.sample}
    assert len(read.stats.sample) * 128 <= sample_bytes


def prose(seed, words=60):
    return " ".join(f"w{number}" for number in np.random.default_rng(seed).integers(10**5, size=words))


@pytest.mark.parametrize("sample_bytes", [2**24, 40_000], ids=["whole", "sampled"])
def test_edited_copies_stay_on_one_side_and_boilerplate_joins_nothing(sample_bytes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "_SAMPLE_BYTES", sample_bytes)
    texts = [f"{prose(at)} {prose(999, 30)}" for at in range(80)]
    texts += [text.upper().replace(" ", ", ").replace("W1", "other") for text in texts[:40]]
    rows = [{"text": text} for text in texts]
    held = [texts.index(passage.text) for passage in open_corpus(rows, tmp_path, holdout=12).held_out]
    trained = [texts.index(text) for text in documents(rows, tmp_path, holdout=12)]
    assert len(held) == 12
    assert trained == [at for at in range(120) if at % 80 not in {other % 80 for other in held}]
    assert f"Leaving out {108 - len(trained)} near-duplicates" in capsys.readouterr().err


def test_a_copy_that_is_cut_at_other_places_is_not_trained_on(tmp_path):
    (tmp_path / "twice.txt").write_text(f"{prose(0, 3000)} {prose(1, 70)} {prose(0, 3000)}")
    held = [set(passage.text.split()) for passage in open_corpus(tmp_path / "twice.txt", tmp_path, holdout=6).held_out]
    trained = set(documents(tmp_path / "twice.txt", tmp_path, holdout=6)[0].split())
    assert len(held) >= 3 and len(trained) > 1500
    assert all(len(words & trained) < 0.25 * len(words) for words in held)


def test_a_nonce_word_is_the_same_at_each_use_and_is_trained_only_where_it_can_be_copied():
    nonce_words = NonceWords(np.array([5] * 999), 50, special_ids=[0], rate=1)
    branch = nonce_words.apply(Branch.of([0], [7, 5, 8, 5, 7, 0]), np.random.default_rng(0))
    word = branch.ids[1 : branch.ids.tolist().index(5)].tolist()
    assert len(word) > 1 and branch.ids.tolist() == [0, *word, 5, 8, 5, *word, 0]
    assert branch.ids[branch.trained].tolist() == [5, 8, 5, *word[1:], 0]


def test_a_stutter_says_the_last_tokens_again_and_only_the_text_is_trained():
    text = np.arange(1, 3000)
    branch = with_stutters(Branch.of([0], text), np.random.default_rng(0))
    assert branch.ids[branch.trained].tolist() == text.tolist()
    added = np.flatnonzero(~branch.trained)[1:]
    assert len(added) > 20 and all(branch.ids[at] in branch.ids[max(0, at - 3) : at] for at in added)


@given(strategies.text())
def test_the_tokenizer_spells_any_text(text):
    assert BPE.decode(BPE.encode(text).ids) == text


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", b"a\0b\0", "binary"),
        ("a.txt.gz", gzip.compress(b"words", mtime=0)[:-9], "cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
    ],
)
def test_a_bad_file_is_named(name, content, reason, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TiltyardError, match=f"{name}.*{reason}"):
        open_corpus(tmp_path / name, tmp_path / "cache")
