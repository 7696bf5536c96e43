"""A full disk gives one line, and the same command then succeeds."""

import errno
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
from core.test_decoys import WRITERS, changed, command, files, seed, stored  # noqa: F401 (two are fixtures)
from full_disk import read_only, room_for
from huggingface_hub import constants
from transformers import BertConfig, BertModel

import tiltyard
from tiltyard import TiltyardError, chess
from tiltyard.core.disk import CannotWrite, writing
from tiltyard.core.filenames import WRITTEN_FILES
from tiltyard.core.storage import append_log, read_log
from tiltyard.exporting.gguf import write_gguf
from tiltyard.models.locate import locate
from tiltyard.training.tracking import open_event_file

QUICK = {"max_steps": 1, "holdout": 0, "cpu": True}
ONE_LINE = r"\ACannot write to [^\n]*: File too large\. Free some space[^\n]*\Z"
# To keep the suite quick: each of these writes through the same code as a command that is tested.
LEFT_OUT = (
    *("dpo", "kto", "reward", "grpo", "tune", "auto", "chess train", "chess duel", "robot train", "robot collect"),
    *(
        "agent sft",
        "agent rl",
        "agent export",
        "agent policy",
        "agent chain-pack",
        "agent chain-gold",
        "agent dpo-pack",
    ),
)
# These hold how long the work took.
TIMED = ("run.json", "report.html", "usage.jsonl", "progress.jsonl", "tune.json", "ledger.json", "teacher.jsonl")


def results(out):
    """The contents of every file, less the times."""
    found = {}
    for path, content in files(out).items():
        if path.name == "metrics.jsonl":
            found[path] = [(row["step"], row["loss"]) for row in read_log(path)]
        elif path.name == "duel.json":
            found[path] = {key: json.loads(content)["result"][key] for key in ("verdict", "n", "difference")}
        else:
            found[path] = None if path.name in TIMED else content
    return found


@pytest.mark.parametrize("command", [name for name in WRITERS if name not in LEFT_OUT], indirect=True)
def test_a_command_stops_with_one_line_and_then_ends_as_an_unbroken_one(command, capsys):  # noqa: F811
    run, out = command
    mine = [out / "notes.txt", out / "checkpoints/mine.pt"]
    seed(mine)
    run()
    expected = results(out)
    sizes = sorted(len(content) for path, content in files(out).items() if content and path not in mine)
    shutil.rmtree(out)
    seed(mine)
    before = files()
    for room in (0, sizes[len(sizes) // 2] // 2, sizes[-1] * 9 // 10):
        with pytest.raises(TiltyardError, match=ONE_LINE), room_for(room):
            run()
    run()
    assert results(out) == expected
    assert changed(before) == []


def test_a_gguf_file_whose_last_byte_does_not_fit_is_not_shipped(monkeypatch):
    """numpy's `tofile` loses the end of a file without an error."""
    whole = tiltyard.export("sft", "whole", gguf=True, drift=False).gguf.read_bytes()

    def write_with_little_room(*given):  # The weights that it reads are a larger file than the one that it writes.
        with room_for(room):
            return write_gguf(*given)

    monkeypatch.setattr("tiltyard.exporting.export.write_gguf", write_with_little_room)
    for room in (100, len(whole) // 2, len(whole) - 1):  # noqa: B007
        with pytest.raises(TiltyardError, match=ONE_LINE):
            tiltyard.export("sft", "again/whole", gguf=True, drift=False)
        assert [path.name for path in Path("again/whole").iterdir()] == [".lock"]
    room = len(whole)
    assert tiltyard.export("sft", "again/whole", gguf=True, drift=False).gguf.read_bytes() == whole


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"], ids=["torch.save", "encoder"])
def test_a_last_save_that_does_not_fit_leaves_the_model_before_it(name):
    def run():
        if name == "pytorch_model.bin":
            chess.train("games.txt", "new", width=32, layers=1, heads=1, mlp=8, weights="bin", batch_size=2, **QUICK)
        else:
            tiltyard.sft("encoder", [{"text": f"Say {at}", "label": "ab"[at % 2]} for at in range(8)], "new", **QUICK)

    tokenizer = tiny.make_tokenizer(None)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained("encoder")
    tokenizer.save_pretrained("encoder")
    run()
    whole = Path("new", name).read_bytes()
    with pytest.raises(TiltyardError, match=ONE_LINE), room_for(len(whole) - 1):
        run()  # It resumes after its last step, and saves the model again.
    assert Path("new", name).read_bytes() == whole
    run()
    assert Path("new", name).read_bytes() == whole


def test_the_command_line_prints_the_one_line(cli):
    with room_for(2000):
        code, _, said = cli("export", "--adapter", "sft", "--out", "new")
    assert code == 1
    assert said.endswith("\nError: Cannot write to new: File too large. Free some space, then repeat the command.\n")


def test_a_library_that_writes_to_a_full_temporary_folder_gives_one_line(monkeypatch):
    options = {"config": "model", "max_seq_len": 16, "cache_dir": "corpora", **QUICK}
    tiltyard.pretrain("rows.jsonl", "first", **options)
    with pytest.raises(TiltyardError, match=ONE_LINE), room_for(2000):
        tiltyard.pretrain("rows.jsonl", "new", **options)
    monkeypatch.setattr(tempfile, "tempdir", None)
    with pytest.raises(TiltyardError, match="set TMPDIR"), room_for(0):
        tiltyard.pretrain("rows.jsonl", "new", **options)


def test_tensorboard_reads_each_step_once_after_a_step_that_did_not_fit():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log = open_event_file(Path("board"), 0)
    with pytest.raises(TiltyardError, match=ONE_LINE), room_for(300):
        for step in range(1, 99):
            log({"step": step, "loss": 9.0})
    open_event_file(Path("board"), 2)({"step": 3, "loss": 0.5})
    events = accumulator.EventAccumulator("board").Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 9.0), (2, 9.0), (3, 0.5)]


def test_a_read_only_out_is_named():
    with pytest.raises(TiltyardError, match="Cannot write to new: Read-only file system"), read_only("new"):
        tiltyard.sft("model", "rows.jsonl", "new", **QUICK)


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied", "rows.jsonl"),
        FileNotFoundError(errno.ENOENT, "No such file", "missing"),
        TiltyardError("rows.jsonl, line 3: 'No space left on device (os error 28)' is not a label."),
    ],
)
def test_other_errors_are_not_taken_for_a_full_disk(error):
    with pytest.raises(type(error)) as raised, writing("new"):
        raise error
    assert raised.value is error


def test_the_error_can_be_sent_to_another_rank():
    assert str(pickle.loads(pickle.dumps(CannotWrite("Full.")))) == "Full."


CLAIM = b'\n{"name": "run.json", "kind": "record", "proof": null}'


@pytest.mark.parametrize("left", [b"", b'{"format_ver', CLAIM, b'{"format_version": 1, "li' + CLAIM + CLAIM[:9]])
@pytest.mark.parametrize("out", ["new", "sft"])
def test_a_folder_whose_record_was_begun_on_a_full_disk_is_used(out, left):
    """These are what release 0.1.0 left, in a new folder or in one of format 1."""
    seed([Path(out, "notes.txt")])
    Path(out, WRITTEN_FILES).write_bytes(left)
    for _ in range(2):
        assert tiltyard.sft("model", "rows.jsonl", out, overwrite=True, **QUICK).steps == 1
    assert Path(out, "notes.txt").exists()


@pytest.mark.parametrize("content", [b'{"format_version": 2, "lists": "more"}', b"\nMy own notes.\n"])
def test_a_record_that_is_newer_or_foreign_is_still_refused(content):
    Path("sft", WRITTEN_FILES).write_bytes(content)
    with pytest.raises(TiltyardError, match="is damaged, or is from a newer"):
        append_log(Path("sft/log.jsonl"), {"n": 1})
    assert Path("sft", WRITTEN_FILES).read_bytes() == content


@pytest.mark.parametrize("earlier", [0, 2])
def test_an_append_that_fails_at_any_byte_is_undone(earlier):
    row = {"request": "é" * 200}
    line = (json.dumps(row, ensure_ascii=False) + "\n").encode()
    log = Path("new/log.jsonl")
    log.parent.mkdir()
    for _ in range(earlier):
        append_log(log, row)
    for room in range(earlier * len(line), (earlier + 1) * len(line), 7):
        with pytest.raises(TiltyardError, match=ONE_LINE), room_for(room):
            append_log(log, row)
        assert (log.read_bytes() if log.exists() else b"") == line * earlier
    append_log(log, row)
    assert log.read_bytes() == line * (earlier + 1)


def test_a_line_that_an_earlier_process_left_cut_is_not_joined_to_the_next():
    Path("old").mkdir()
    append_log(Path("old/log.jsonl"), {"n": 1})
    with Path("old/log.jsonl").open("ab") as file:
        file.write(b'{"n": ')
    log = Path("old").rename("new") / "log.jsonl"
    append_log(log, {"n": 2})
    assert read_log(log) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC])
@pytest.mark.parametrize("cached", ["nothing", "all but the weights", "everything"])
def test_a_hub_model_that_cannot_be_cached_names_the_cause(number, cached, monkeypatch):
    hub = Path("hub").absolute()

    def download(*_, local_files_only=False, **__):
        if not local_files_only:
            raise OSError(number, os.strerror(number), str(hub / "models--own--tiny"))
        if cached == "nothing":
            raise FileNotFoundError("It is not in the cache.")
        return "model"

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub))
    monkeypatch.setattr("tiltyard.models.locate.snapshot_download", download)
    if cached == "everything":
        assert locate("own/tiny").folder == Path("model")
        return
    Path("model/model.safetensors").unlink()
    with pytest.raises(TiltyardError, match=f"the cache cannot be written: {os.strerror(number)} at .*hub.*HF_HOME"):
        locate("own/tiny")
