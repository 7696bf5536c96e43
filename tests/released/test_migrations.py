"""The rules of the migration that the stored fixtures do not reach when they are opened unchanged."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import trajectories
from pydantic import create_model
from released import jobs, jobs_baec5b2

import tiltyard
from tiltyard import agent
from tiltyard.agent.profile import load_profile
from tiltyard.contestants.settings import AnswerSettings, EnvironmentSettings
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.files import old_robot_stores
from tiltyard.core.migrations.runs import comparable_settings
from tiltyard.core.settings import Settings
from tiltyard.core.storage import read_log, read_record, write_record
from tiltyard.environments.factory import EnvironmentFactory
from tiltyard.training.run import open_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
# For each release: its fixture, a run in it, that run's data, and the call that trains it.
RUNS = {
    "0c775cb": ("stored-v1", "sft", "rows.jsonl", jobs.TRAINING["sft"]),
    "baec5b2": ("stored-baec5b2", "kto", "marked.jsonl", jobs_baec5b2.TRAINING["kto"]),
}


@pytest.fixture
def enter(tmp_path, monkeypatch, offline):
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")  # Drawing is most of the time.
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name, symlinks=True))


def drop_last_row(path):
    tiny.write_rows(Path(path), read_log(Path(path))[:-1])


@pytest.mark.parametrize("release", RUNS)
def test_a_record_is_upgraded_in_memory_and_the_releases_are_told_apart(release, enter):
    fixture, run, _, _ = RUNS[release]
    enter(fixture)
    path = Path(run, "run.json")
    stored = path.read_bytes()
    record = read_record(path)
    tiltyard.write_report(run)
    assert (json.loads(stored)["format_version"], record["format_version"]) == (1, 2)
    assert record["written_by"] == release
    assert path.read_bytes() == stored


@pytest.mark.parametrize(
    ("name", "of_baec5b2"), [("tiltyard:Database", "7d11cc8c7b50e023"), ("tiltyard.agent:Repair", "b461dd3fe76e849e")]
)
def test_a_built_in_environment_keeps_the_hash_that_stored_duels_hold(name, of_baec5b2):
    assert EnvironmentFactory(EnvironmentSettings(environment=name)).identity == [of_baec5b2]


def test_each_kind_of_record_has_its_own_version(tmp_path):
    write_record(tmp_path / "run.json", {})
    assert read_record(tmp_path / "run.json") == {"format_version": 2}
    shutil.copy(tmp_path / "run.json", tmp_path / "ledger.json")
    with pytest.raises(tiltyard.TiltyardError, match="newer Tiltyard"):
        read_record(tmp_path / "ledger.json")


def test_a_key_in_an_old_command_is_gone_once_the_record_is_read(tmp_path):
    command = "tiltyard duel --limit 4 --environment-kwargs.token decoy-1234567"
    (tmp_path / "duel.json").write_text(json.dumps({"format_version": 1, "command": command}))
    assert read_record(tmp_path / "duel.json")["command"] == command.replace("decoy-1234567", "HIDDEN")


def test_a_hidden_value_matches_any_other_only_in_an_old_run():
    stored = {"kwargs": {"api_key": "HIDDEN", "bonus": 1}}
    current = {"kwargs": {"api_key": "new", "bonus": 2}}
    old = {"settings": stored, "written_by": "baec5b2"}
    assert comparable_settings(old, current) == {"kwargs": {"api_key": "new", "bonus": 1}}
    assert comparable_settings({"settings": stored}, current) == stored


@pytest.mark.parametrize("release", RUNS)
def test_an_old_run_whose_rows_differ_resumes_once_and_never_gets_a_verdict(release, enter, capsys):
    fixture, run, data, train = RUNS[release]
    enter(fixture)
    drop_last_row(data)
    assert Path(run, "duel/duel.json").exists()
    assert train(run, 4).verdict is None
    printed = capsys.readouterr().err
    assert "Resuming after step 3 of 4" in printed
    assert printed.count("is now read differently") == 1
    assert not Path(run, "duel/duel.json").exists()
    assert not Path(run, "holdout.jsonl").exists()

    assert train(run, 5).verdict is None
    drop_last_row(data)
    with pytest.raises(tiltyard.TiltyardError, match="the data changed"):
        train(run, 6)


def test_a_run_that_has_changed_rows_remembers_the_prompts_that_it_had_trained_on(enter):
    enter("stored-v1")
    before = set(read_record(Path("sft/lineage.json"))["prompts"].split())
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"Say {word}", "answer": word} for word in "abcdefghijklmnop"])
    jobs.TRAINING["sft"]("sft", 3)
    assert before < set(read_record(Path("sft/lineage.json"))["prompts"].split())
    assert Path("sft/duel/duel.json").exists()  # The weights are still those that it was about.


def test_an_old_run_is_refused_other_files(enter):
    enter("stored-v1")
    drop_last_row(shutil.copy("rows.jsonl", "other.jsonl"))
    with pytest.raises(tiltyard.TiltyardError, match="the data changed"):
        tiltyard.sft("model", "other.jsonl", "sft", max_steps=4, holdout=8, **jobs.ADAPTER, **jobs.STEADY)


def test_an_old_duel_is_not_reused_for_other_settings(enter):
    enter("stored-v1")
    options = jobs.SAMPLED | {"top_k": 5}
    with pytest.raises(tiltyard.TiltyardError, match="holds a duel with another"):
        tiltyard.duel("other", "model", "rows.jsonl", "duel", metric="plugins.py:size", limit=6, samples=2, **options)


def test_a_duels_hash_holds_its_defaults_however_they_are_typed(llama, tmp_path, capsys):
    tiltyard.duel(llama, llama, tiny.sums(2), tmp_path)
    tiltyard.duel(llama, llama, tiny.sums(2), tmp_path, temperature=0.0, top_p=1.0)
    assert capsys.readouterr().err.count("Reusing 2 finished") == 2
    later = create_model("Later", __base__=AnswerSettings, max_new_tokens=(int, 512))
    assert later().identity() == AnswerSettings(max_new_tokens=512).identity() != AnswerSettings().identity()


def test_the_first_releases_pack_and_trajectories_may_be_replaced(enter, tmp_path):
    enter("stored-v1")
    [pack] = Path("space/packs").glob("*.jsonl")
    traces = trajectories.write_trajectories(tmp_path / "made", 20)
    agent.import_traces(traces, overwrite=True, **jobs.SPACE)
    before = pack.read_bytes()
    assert agent.pack(max_examples=4, overwrite=True, **jobs.SPACE).out.name == pack.name
    assert pack.read_bytes() != before


def test_a_robot_store_is_the_first_releases_only_if_it_says_so_and_holds_nothing_else(tmp_path):
    stores = [tmp_path / name for name in ("ours.zarr", "unmarked.zarr", "annotated.zarr")]
    for store in stores:
        store.mkdir()
        (store / ".zattrs").write_text(json.dumps({"format_version": 1, "tasks": ["reach"]}))
    (tmp_path / "unmarked.zarr/.zattrs").write_text("{}")
    (tmp_path / "annotated.zarr/notes.txt").write_text("Mine.")
    instructions = tmp_path / "instructions.json"
    instructions.write_text('["reach"]')
    assert list(old_robot_stores(stores, json.dumps)) == [stores[0], instructions]
    instructions.write_text("Edited.")
    assert list(old_robot_stores(stores, json.dumps)) == [stores[0]]


def release_with(**added):
    section = create_model("Section", __base__=Settings, old=(int, 1), **added)
    return create_model("Config", __base__=Settings, section=(section, ...))


def test_a_run_that_lacks_a_setting_is_compared_with_its_default(tmp_path):
    def resume(kind, **section):
        with open_run(tmp_path, "kind", kind(section=section), {}, ["section.free"], False) as run:
            run.update(step=1)

    resume(release_with())
    later = release_with(new=(int, 2))
    with pytest.raises(tiltyard.TiltyardError, match=r"section\.new was 2 and is now 3"):
        resume(later, new=3)
    resume(later)


def test_a_profiles_hash_does_not_change_as_it_is_used():
    profile = load_profile("open")
    before = digest(profile)
    assert profile.any_marker
    assert digest(profile) == before
