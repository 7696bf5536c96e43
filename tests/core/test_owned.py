"""Inputs are never replaced, however they are spelt, and a stored run is never taken for more than it is."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from commands import FIXTURE
from released import jobs

import tiltyard
from tiltyard import TiltyardError, chess
from tiltyard.core import safe_files
from tiltyard.core.filenames import WRITTEN_FILES
from tiltyard.core.storage import write_text

pytestmark = pytest.mark.usefixtures("no_charts")
QUICK = {"max_steps": 1, "holdout": 0, "cpu": True}
ASKED = {"overwrite": True, "metric": "f1", "answer_column": "reference"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored", symlinks=True))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def spelt(path, how):
    if how in ("link", "hard link"):
        (os.symlink if how == "link" else os.link)(Path(path).resolve(), "other-name.jsonl")
    return {"plain": path, "round": f"model/../{path}", "glob": f"{path[:-2]}*"}.get(how, "other-name.jsonl")


@pytest.mark.parametrize("how", ["plain", "round", "glob", "link", "hard link"])
@pytest.mark.parametrize("command", ["sft", "duel", "predict"])
def test_an_earlier_result_that_is_now_the_input_is_kept(command, how):
    jobs.predict("asked.jsonl")
    path, run = {
        "sft": ("sft/holdout.jsonl", lambda data: tiltyard.sft("model", data, "sft", overwrite=True, **QUICK)),
        "duel": ("duel/items.jsonl", lambda data: tiltyard.duel("model", "other", data, "duel", **ASKED)),
        "predict": (
            "asked.jsonl",
            lambda data: tiltyard.predict("model", data, "asked.jsonl", limit=1, overwrite=True),
        ),
    }[command]
    data, before = spelt(path, how), files(".")
    with pytest.raises(TiltyardError, match="is an input of this command"):
        run(data)
    assert files(".") == before


def test_a_review_that_is_trained_on_survives_an_overwrite_of_the_run_that_holds_it():
    write_text(Path("sft/duel/review/references.jsonl"), '{"prompt": "Say yes", "answer": "yes"}\n')
    before = files("sft/duel/review")
    tiltyard.sft("model", "rows.jsonl", "sft", reviewed="sft", overwrite=True, **QUICK)
    assert files("sft/duel/review") == before


def test_a_new_run_keeps_other_runs_in_folders_named_like_those_of_a_race():
    for folder in ("new/encoder", "new/candidates/first"):
        shutil.copytree("sft", folder)
    before = files("new")
    tiltyard.sft("model", "rows.jsonl", "new", **QUICK)
    assert before.items() <= files("new").items()


def test_a_race_keeps_the_holdout_that_it_is_given_as_data():
    rows = [{"text": f"{text} {end}", "label": text[0]} for text in ("an owl", "the fig") for end in "uvwxyz"]
    tiltyard.auto(rows, "new", holdout=6, minutes=1e-6)
    before = files(".")
    with pytest.raises(TiltyardError, match="is an input of this command"):
        tiltyard.auto("new/holdout.jsonl", "new", holdout=0, minutes=1e-6, overwrite=True)
    assert files(".") == before
    tiltyard.sft("model", "rows.jsonl", "new", overwrite=True, **QUICK)
    assert not Path("new/candidates").exists()


@pytest.mark.parametrize("start", ["pretrain", "pretrain/checkpoints/base"])
def test_the_starting_model_survives_an_overwrite_of_the_folder_that_holds_it(start):
    shutil.copytree("model", "pretrain/checkpoints/base")
    before = files(start)
    if start == "pretrain":
        with pytest.raises(TiltyardError, match="--out"):
            tiltyard.sft(start, "rows.jsonl", "pretrain", overwrite=True, **QUICK)
    else:
        assert tiltyard.sft(start, "rows.jsonl", "pretrain", overwrite=True, **QUICK).steps == 1
    assert files(start) == before


def test_overwriting_a_run_of_format_1_removes_its_files_and_no_others():
    mine = [Path("sft", name) for name in ("tokenizer_notes.md", "checkpoints/notes", "duel/notes", "model.py")]
    for path in mine:
        path.write_text("Mine.")
    tiltyard.sft("model", "rows.jsonl", "sft", overwrite=True, **QUICK)
    tiltyard.sft("model", "rows.jsonl", "fresh", **QUICK)
    left, fresh = ({path.relative_to(out) for path in files(out) if path.name[0] != "."} for out in ("sft", "fresh"))
    assert left - fresh == {path.relative_to("sft") for path in mine}


def test_a_file_put_into_a_run_that_failed_at_once_survives_the_next_attempt(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(TypeError):
        patched.setattr("tiltyard.training.job.train", None)
        tiltyard.sft("model", "rows.jsonl", "new", **QUICK)
    Path("new/holdout.jsonl").write_text("Mine.")
    assert tiltyard.sft("model", "rows.jsonl", "new", lr=0.5, **QUICK).steps == 1
    assert Path("new/holdout.jsonl").read_text() == "Mine."


def test_an_edited_holdout_is_neither_replaced_nor_duelled_on():
    options = QUICK | {"holdout": 4}
    tiltyard.sft("model", "rows.jsonl", "new", **options)
    Path("new/holdout.jsonl").write_text("{}\n")
    with pytest.raises(TiltyardError, match=r"holdout\.jsonl, which has changed since Tiltyard wrote it"):
        tiltyard.sft("model", "rows.jsonl", "new", **options)
    assert Path("new/holdout.jsonl").read_text() == "{}\n"


def test_a_run_inside_its_data_folder_is_not_read_as_data(capsys):
    Path("rows").mkdir()
    shutil.copy("rows.jsonl", "rows")
    for steps in (1, 2):
        tiltyard.sft("model", "rows", "rows/run", **QUICK | {"holdout": 4, "max_steps": steps})
    assert capsys.readouterr().err.count("Training on 20 rows") == 2


def test_a_dry_run_writes_and_publishes_nothing(monkeypatch):
    monkeypatch.setattr("tiltyard.exporting.hub.publish", None)
    monkeypatch.setattr("tiltyard.exporting.hub.HfApi", None)
    before = files(".")
    assert tiltyard.dry_run(tiltyard.sft, "model", "rows.jsonl", "new", push_to_hub="me/model", **QUICK).steps == 1
    with pytest.raises(TiltyardError, match="A dry run needs something that trains"):
        tiltyard.dry_run(tiltyard.export, "sft", "new", push_to_hub="me/model")
    assert files(".") == before


def test_an_adapter_notices_that_its_base_was_replaced():
    tiltyard.sft("model", "rows.jsonl", "new", **QUICK)
    tiltyard.export("new", "export", drift=False)
    assert not any("weights" in note for note in tiltyard.check("export", "model").notes)
    shutil.copy("other/model.safetensors", "model")
    for use in (lambda: tiltyard.export("new", "again"), lambda: tiltyard.predict("new", "rows.jsonl", "a.csv")):
        with pytest.raises(TiltyardError, match="is no longer the model that the adapter"):
            use()
    assert any("weights" in note for note in tiltyard.check("export", "model").notes)


@pytest.mark.parametrize("path", ["sft/run.json", "sft/lineage.json", "sft/duel/duel.json"])
def test_a_record_that_lacks_any_key_gives_a_result_or_names_itself(path):
    shutil.copytree("sft", "kept")
    for key in (whole := json.loads(Path(path).read_text())):
        shutil.rmtree("sft")
        shutil.copytree("kept", "sft")
        Path(path).write_text(json.dumps({name: whole[name] for name in whole if name != key}, indent=1))
        for use in (lambda: tiltyard.write_report("sft"), lambda: jobs.TRAINING["sft"]("sft", 3)):
            try:
                use()
            except TiltyardError as error:
                assert "sft" in str(error)


def test_another_interval_of_evaluation_is_the_same_run(capsys):
    tiltyard.sft("model", "rows.jsonl", "sft", max_steps=4, holdout=8, eval_steps=1, **jobs.ADAPTER, **jobs.STEADY)
    assert "Resuming after step 3 of 4" in capsys.readouterr().err


def test_the_pictures_of_a_format_1_match_are_still_its_own():
    chess.duel("chess", "chess", "match", pairs=1)
    for record in list(Path("match").rglob(WRITTEN_FILES)):
        record.unlink()
    for options in ({}, {"seed": 7, "overwrite": True}):
        assert chess.duel("chess", "chess", "match", pairs=1, **options).n == 1


def test_an_error_names_a_tokenizer_that_is_longer_than_the_embeddings():
    (tokenizer := tiny.make_tokenizer()).add_tokens(["<ship>"])
    tokenizer.save_pretrained("model")
    with pytest.raises(TiltyardError, match="embedding"):
        tiltyard.sft("model", [{"text": "A <ship> sails."}], "new", **QUICK)


def test_a_folder_of_ours_goes_with_the_folder_inside_it():
    for name in ("outer/config.json", "outer/inner/config.json"):
        Path(name).parent.mkdir()
        write_text(Path(name), "{}")
    safe_files.remove(Path("outer"))
    assert not Path("outer").exists()


def test_an_installed_folder_is_not_ours_once_a_file_of_the_same_name_holds_other_bytes(tmp_path):
    def install(text):
        with safe_files.scratch(tmp_path) as staging:
            (staging / "data").mkdir()
            (staging / "data/file-000.parquet").write_text(text)
            safe_files.install(staging, tmp_path)

    install("first")
    install("again")
    (tmp_path / "data/file-000.parquet").write_text("users")
    with pytest.raises(TiltyardError, match="has changed since Tiltyard wrote it"):
        install("third")
    assert (tmp_path / "data/file-000.parquet").read_text() == "users"
