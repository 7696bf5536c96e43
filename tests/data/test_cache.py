"""A cached copy of the user's text goes once it is stale, and never while it is in use or with a foreign file."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
from commands import FIXTURE
from full_disk import read_only, room_for
from huggingface_hub import constants

from tiltyard import TiltyardError
from tiltyard.data.cache import entries as cache
from tiltyard.data.cache import stored_rows
from tiltyard.data.cache.row_cache import sweep_row_caches
from tiltyard.data.corpus import corpus
from tiltyard.data.corpus.corpus import Corpus
from tiltyard.data.corpus.passages import Passage
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings

SECRET = "a private sentence"
ROWS = [{"prompt": f"{SECRET} {at}", "answer": str(at)} for at in range(30)]
TOKENIZER = tiny.make_tokenizer(None)
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(stored_rows, "_BYTES_IN_MEMORY", 500)
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    tiny.write_rows(Path("other.jsonl"), tiny.sums(2))
    return tmp_path / "assets/tiltyard"


@pytest.fixture(params=["rows", "corpora"])
def use(request, llama):
    """A function that reads a file through one of the caches. It returns the tokens, and what holds the entry."""

    def rows(path="rows.jsonl"):
        data = prepare(
            FinetuneSettings.parse({"model": llama, "data": path, "out": "out", "holdout": 0}), encode_answer_row
        )
        return [one.branches[0].ids.tolist() for one in data.train], data

    def corpora(path="rows.jsonl"):
        read = Corpus(path, ReadSettings(), 0, 0, None)
        return [read.tokenizer(300).to_str(), read.tokens(TOKENIZER).tolist()], read

    return {"rows": rows, "corpora": corpora}[request.param]


def copies(home):
    """The entries that hold the text."""
    return {path.parent for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("reason", ["deleted", "edited", "unused", "another reader"])
def test_a_stale_copy_stays_while_it_is_in_use_and_then_goes(use, home, reason, monkeypatch):
    holder = use()[1]
    entries = copies(home)
    in_use = {lease.parent for lease in home.rglob(".tiltyard-lease-*")}
    if reason == "deleted":
        Path("rows.jsonl").unlink()
    elif reason == "edited":
        Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("private", "public!"))
    elif reason == "unused":
        age(home, 31 * DAY)
    else:
        monkeypatch.setattr(cache, "reader_hash", lambda: "newer")
    use("other.jsonl")
    assert copies(home) == in_use != set()
    del holder
    gc.collect()
    use("other.jsonl")
    assert not any(entry.exists() for entry in entries)


def test_a_copy_that_is_current_is_kept_and_each_use_renews_it(use, home, capsys, monkeypatch):
    use()
    Path("rows.jsonl").touch()
    for _ in range(2):
        gc.collect()
        for manifest in home.rglob(cache.MANIFEST):
            os.utime(manifest, (manifest.stat().st_mtime - 20 * DAY,) * 2)
        use("other.jsonl")
        capsys.readouterr()
        use()
        assert "Reusing the tokens" in capsys.readouterr().err


def test_only_the_code_that_reads_data_decides_the_key(tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(cache.__file__).parents[2], tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(cache, "__file__", str(package / "data/cache/entries.py"))

    def changes_it(name):
        before = cache.reader_hash.__wrapped__()
        (package / name).write_text((package / name).read_text() + "\n# An edit.\n")
        return cache.reader_hash.__wrapped__() != before

    assert all(list(package.glob(pattern)) for pattern in cache._READING_CODE)
    assert all(map(changes_it, ["core/text.py", "data/files/sources.py", "targets/label.py"]))
    assert not any(map(changes_it, ["__init__.py", "serving/app.py", "training/loop.py"]))


def test_a_corpus_that_a_new_reader_reads_otherwise_is_tokenised_again(monkeypatch, capsys):
    def text():
        return TOKENIZER.decode(Corpus("rows.jsonl", ReadSettings(), 0, 0, None).tokens(TOKENIZER).tolist())

    def garbled(*given):
        return (Passage(one.text.replace("private", "privatA")) for one in read(*given))

    read = corpus.read_passages
    monkeypatch.setattr(corpus, "_SAMPLE_BYTES", 1)
    with monkeypatch.context() as old:
        old.setattr(corpus, "reader_hash", lambda: "older")
        old.setattr(corpus, "read_passages", garbled)
        assert SECRET not in text()
    assert text().count(SECRET) == len(ROWS)
    monkeypatch.setattr(corpus, "reader_hash", lambda: "newer, and it reads the same")
    assert text().count(SECRET) == len(ROWS)
    assert capsys.readouterr().err.count("Reusing the tokens") == 1


def first_release_entries(home):
    """A row cache, a killed writer's and a corpus, as release 0.1.0 left them."""
    whole, unfinished = home / "rows/0123456789abcdef", home / "rows/partial-k_2x9abc"
    for folder in (whole, unfinished):
        folder.mkdir(parents=True)
        (folder / "records.jsonl").write_text(SECRET)
        (folder / "numbers.bin").touch()
    (whole / "about.json").write_text(json.dumps({"format_version": 1, "sizes": {"records.jsonl": len(SECRET)}}))
    whole.with_suffix(".lock").touch()
    shutil.copytree(FIXTURE / "corpora", home / "corpora")
    return whole, unfinished, *(home / "corpora").iterdir()


def test_the_first_releases_copies_go_but_for_one_that_it_may_still_be_writing(use, home):
    whole, unfinished, tokens = first_release_entries(home)
    use("other.jsonl")
    assert [path.exists() for path in (whole, whole.with_suffix(".lock"), tokens, unfinished)] == [0, 0, 0, 1]
    age(unfinished, 2 * 3600)
    use("other.jsonl")
    assert not unfinished.exists()


def test_foreign_files_in_the_cache_are_kept(use, home, tmp_path):
    whole, _, tokens = first_release_entries(home)
    linked = shutil.copytree(whole, tmp_path / "linked")
    (home / "rows/aaaaaaaaaaaaaaaa").symlink_to(linked)
    mine = [whole / "notes.txt", tokens / "tokens-mine.bin", home / "rows/bbbbbbbbbbbbbbbb.lock"]
    mine += [home / "rows/cccccccccccccccc/records.jsonl", home / "corpora/dddddddddddddddd/survey.json"]
    mine += [home / "rows/partial-mine/records.jsonl", home / "rows/partial-mine/numbers.bin"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("Mine.")
    age(home, 99 * DAY)
    use("other.jsonl")
    assert [path.read_text() for path in mine] == ["Mine."] * len(mine)
    assert (linked / "records.jsonl").exists()
    assert [*whole.iterdir(), *tokens.iterdir()] == mine[:2]


def test_what_another_process_is_writing_goes_only_once_it_is_killed(home):
    program = (
        "from tiltyard.data.cache.row_cache import CacheWriter\n"
        f"writer = CacheWriter(); writer.add({SECRET.encode()} * 999); print(flush=True); input()"
    )
    environment = os.environ | {"HF_ASSETS_CACHE": str(home.parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as writer:
        writer.stdout.readline()
        age(home, 99 * DAY)
        sweep_row_caches()
        assert len(copies(home)) == 1
        writer.kill()
    sweep_row_caches()
    assert list((home / "rows").iterdir()) == []


@pytest.mark.parametrize("holds", ["everything", "no tokens", "nothing"])
def test_a_read_only_cache_gives_what_it_holds_and_the_rest_is_made(use, home, holds, capsys):
    expected = use()[0]
    if holds == "nothing":
        shutil.rmtree(home.parent)
    for tokens in [*home.glob("*/*/tokens-*"), *home.glob("*/*/numbers.bin")] if holds == "no tokens" else ():
        if tokens.stat().st_size:
            tokens.unlink()
    capsys.readouterr()
    with read_only(home.parent):
        assert use()[0] == expected
    said = capsys.readouterr().err
    assert ("Reusing the tokens" in said) == (holds == "everything")
    assert said.count("the cache cannot be written: Read-only file system") == (holds != "everything")


def test_a_cache_that_fills_gives_one_line_and_keeps_nothing_half_written(use, home):
    expected = use()[0]
    sizes = {path.stat().st_size for path in home.glob("*/*/[!.]*")}
    for room in sorted(size - 1 for size in sizes if size > 500):
        shutil.rmtree(home)
        with pytest.raises(TiltyardError, match=r"^Cannot write to \S*assets\S*: File too large"), room_for(room):
            use()
        assert not list(home.rglob("*partial*"))
        assert use()[0] == expected
