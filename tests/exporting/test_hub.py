"""Uploads go through the real client to a stand-in Hub on loopback."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest
import tiny
from hub_server import TOKEN
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

import tiltyard


def test_a_run_is_uploaded_privately_with_its_settings_and_verdict_and_none_of_its_data(hub, llama, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/secrets.py").write_text("mine")
    options = {"full": True, "max_steps": 2, "holdout": 8, "lr": 3e-4, "system": "```\n<img src=x>"}
    result = tiltyard.sft(llama, tiny.sums(), tmp_path / "run", push_to_hub="model", **options)
    assert hub.private is True
    assert sorted(hub.files) == [
        *("README.md", "chat_template.jinja", "config.json", "generation_config.json", "lineage.json"),
        *("model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    ]
    card = ModelCard(hub.files.pop("README.md").decode())
    assert hub.files == {name: (result.out / name).read_bytes() for name in hub.files}
    assert result.duel.summary in " ".join(card.text.split())
    assert (card.data.library_name, json.loads(card.text.partition("## Training")[2])["settings"]["lr"]) == (
        "transformers",
        3e-4,
    )
    assert all(line.startswith("    ") for line in card.text.splitlines() if "<img" in line)
    assert str(tmp_path.parent) not in card.text
    assert not any(TOKEN.encode() in file.read_bytes() for file in result.out.rglob("*") if file.is_file())


def test_a_failed_upload_loses_nothing_and_names_the_command_that_retries_it(hub, llama, tmp_path, cli):
    verdict = tiltyard.sft(llama, tiny.sums(), tmp_path / "my run", max_steps=1, holdout=8).verdict
    hub.full = True
    words = ["--adapter", tmp_path / "my run", "--out", tmp_path / "out", "--gguf", "--push-to-hub", "me/model"]
    code, _, said = cli("export", *words, "--public")
    assert (code, hub.files) == (1, {})
    assert "quota is used up" in said
    AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    hub.full = False
    code, out, _ = cli(*shlex.split(said.partition("To try again: tiltyard")[2]), "--json")
    assert (code, json.loads(out), hub.private) == (0, {"url": f"{hub.url}/me/model"}, False)
    assert hub.files["model-F16.gguf"] == (tmp_path / "out/model-F16.gguf").read_bytes()
    assert f"{verdict}: " in hub.files["README.md"].decode()


def test_a_public_repository_is_written_only_on_request_and_keeps_no_stale_model(hub, llama):
    hub.private, hub.files = False, {"adapter_config.json": b"old", "notes.txt": b"kept"}
    with pytest.raises(tiltyard.TiltyardError, match="is public"):
        tiltyard.publish(llama, "me/model")
    assert len(hub.files) == 2
    tiltyard.publish(llama, "me/model", public=True)
    assert hub.files.keys() & {"adapter_config.json", "notes.txt", "config.json"} == {"notes.txt", "config.json"}


def test_a_folder_with_no_model_creates_no_repository(hub, tmp_path, cli):
    code, _, said = cli("publish", tmp_path, "--repo", "me/model")
    assert (code, "holds no weights" in said, hub.private) == (1, True, None)


def test_the_job_script_installs_this_version_from_a_wheel_and_never_by_name():
    script = (Path(__file__).parents[2] / "examples/hf_job.py").read_text()
    block = script.partition("# /// script\n")[2].partition("# ///\n")[0]
    wheel = f"tiltyard @ file:///wheels/tiltyard-{tiltyard.__version__}-py3-none-any.whl"
    assert tomllib.loads("\n".join(line[2:] for line in block.splitlines()))["dependencies"] == [wheel]


def test_a_robots_policy_is_uploaded_whole(hub, tmp_path):
    stores, robot = pytest.importorskip("robot.stores"), pytest.importorskip("tiltyard.robot")
    stores.train(stores.write(tmp_path / "train.zarr", stores.arrays()), tmp_path / "run", push_to_hub="model")
    (tmp_path / "fetched").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "fetched" / name).write_bytes(content)
    assert robot.Policy.load(tmp_path / "fetched") and hub.private


def test_a_no_go_stops_the_upload_of_a_run_and_of_its_export(hub, llama, tmp_path, cli):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"old": row["answer"]} for row in tiny.sums()])
    duel = ["--king", "column:old", "--metric", "exact", "--holdout", 12, "--max-new-tokens", 2]
    training = ["sft", "--model", llama, "--data", data, "--out", tmp_path / "my run", "--max-steps", 1, *duel]
    for words in (training, ["export", "--adapter", tmp_path / "my run", "--out", tmp_path / "out"]):
        code, _, said = cli(*words, "--push-to-hub", "me/model")
        assert (code, "verdict is no-go" in said, hub.private, hub.files) == (0, True, None, {})
    assert cli(*shlex.split(said.partition("all the same: tiltyard")[2]))[0] == 0
    assert hub.files["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert "no-go: " in hub.files["README.md"].decode()


def test_large_drift_stops_the_upload_of_an_export(hub, llama, tmp_path, monkeypatch, capsys):
    run = tiltyard.sft(llama, tiny.sums(), tmp_path / "run", max_steps=1, holdout=0).out
    monkeypatch.setattr("tiltyard.exporting.export._LARGE_DRIFT", -1)
    tiltyard.export(run, tmp_path / "out", push_to_hub="me/model")
    assert (hub.private, hub.files) == (None, {})
    assert f"tiltyard publish {tmp_path / 'out'} --repo me/model" in capsys.readouterr().err
