import errno
import json
import shutil

import pytest
import tiny
import torch

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.filenames import WRITTEN_FILES
from tiltyard.core.storage import locked
from tiltyard.engine.model import LanguageModel
from tiltyard.training import checkpoints

STEADY = {"holdout": 0, "schedule": "constant", "warmup": 0, "lr": 1e-3}


def test_a_full_disk_leaves_the_last_checkpoint_to_resume_from(llama, tmp_path, monkeypatch):
    tiltyard.sft(llama, tiny.sums(), tmp_path / "whole", max_steps=4, **STEADY)
    tiltyard.sft(llama, tiny.sums(), tmp_path / "run", max_steps=2, **STEADY)

    def half_written(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(TiltyardError, match=r"No space left.*intact"):
        full.setattr(checkpoints, "save_file", half_written)
        tiltyard.sft(llama, tiny.sums(), tmp_path / "run", max_steps=4, keep_checkpoints=1, **STEADY)
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {WRITTEN_FILES, "step-00000002"}
    tiltyard.sft(llama, tiny.sums(), tmp_path / "run", max_steps=4, **STEADY)
    torch.testing.assert_close(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    assert tiny.column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_a_second_run_on_one_folder_is_refused(llama, tmp_path):
    with locked(tmp_path), pytest.raises(TiltyardError, match="Another process is writing"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, overwrite=True)


def test_a_checkpoint_from_a_newer_release_is_not_taken_for_a_damaged_one(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=2, save_steps=1, **STEADY)
    (tmp_path / "checkpoints/step-00000002/state.json").write_text('{"format_version": 99}')
    with pytest.raises(TiltyardError, match="newer Tiltyard"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=3, **STEADY)


def test_an_unreachable_hub_is_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums())
    code, _, err = cli("sft", "--model", "owner/absent", "--data", data, "--out", tmp_path / "run")
    assert (code, err.count("\n"), "your connection" in err, (tmp_path / "run").exists()) == (1, 1, True, False)


@pytest.mark.parametrize(
    ("room", "error"), [(100, RuntimeError("MPS backend out of memory (9 GiB)")), (0, torch.OutOfMemoryError)]
)
def test_running_out_of_memory_shrinks_the_micro_batch_and_repeats_the_step(
    llama, tmp_path, monkeypatch, capsys, room, error
):
    tiltyard.sft(llama, tiny.sums(), tmp_path / "roomy", **STEADY)
    forward = LanguageModel.forward

    def cramped(model, branches, *rest):
        if torch.is_grad_enabled() and (model.memory.tokens > 128 or not room):
            forward(model, branches[:1], *rest).logprobs[0].sum().backward()  # Half a gradient is left behind.
            raise error
        return forward(model, branches, *rest)

    monkeypatch.setattr(LanguageModel, "forward", cramped)
    if not room:
        with pytest.raises(TiltyardError, match="ran out of memory"):
            tiltyard.sft(llama, tiny.sums(), tmp_path / "cramped", **STEADY)
        assert "with gradient checkpointing" in capsys.readouterr().err
        return
    tiltyard.sft(llama, tiny.sums(), tmp_path / "cramped", **STEADY)
    assert "Repeating step 1 with micro-batches of 128 tokens" in capsys.readouterr().err
    for name in ("loss", "grad_norm"):
        assert tiny.column(tmp_path / "cramped", name) == pytest.approx(tiny.column(tmp_path / "roomy", name), rel=1e-4)


def test_a_dry_run_sizes_the_run_and_leaves_its_folder_alone(llama, tmp_path, cli):
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(32)), tmp_path / "run"
    words = ["sft", "--model", llama, "--data", data, "--out", out, "--holdout", 0, "--system", "Say yes. " * 40]
    words += ["--epochs", 1]
    estimate = json.loads(cli(*words, "--dry-run", "--json")[1])
    assert not out.exists() and cli(*words)[0] == 0
    assert (estimate["rows"], estimate["steps"], estimate["tokens"]) == (32, 4, sum(tiny.column(out, "tokens")))
    assert 0.7 < estimate["saved_by_trees"] < 7 / 8
    before = shutil.copytree(out, tmp_path / "before")
    assert "Expected duration" in cli(*words, "--dry-run", "--overwrite", "--lr", 1)[1]
    assert (out / "run.json").read_text() == (before / "run.json").read_text()
    assert tiltyard.dry_run(tiltyard.grpo, tiny.grpo_config(llama, tmp_path / "grpo")).steps == 20


def test_a_finished_run_is_not_replaced_for_want_of_checkpoints_or_by_new_schedule_options(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=2, **STEADY)
    with pytest.raises(TiltyardError, match="schedule_options was"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=3, schedule_options={"num_cycles": 3}, **STEADY)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(TiltyardError, match="checkpoints are gone"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, max_steps=1, **STEADY)
    assert tiny.column(tmp_path, "step") == [1, 2]


def test_a_tilde_in_the_folder_is_the_home(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tiltyard.sft(llama, tiny.sums(), "~/run", max_steps=1, **STEADY).out == tmp_path / "run"
