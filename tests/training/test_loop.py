import json
import os
import signal

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard.core.errors import Interrupted, TiltyardError
from tiltyard.core.storage import locked
from tiltyard.methods.supervised.objective import LanguageModelling

QUICK = {"holdout": 0, "lr": 1e-2, "batch_size": 5, "cpu": True}


def interrupt_at(monkeypatch, step):
    def after_step(self, done):
        if done == step:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(LanguageModelling, "after_step", after_step)


def test_training_equals_a_plain_loop_over_padded_batches(llama, tmp_path):
    rows = tiny.sums(10)
    options = {"full": True, "shuffle": False, "epochs": 2, "schedule": "constant", "warmup": 0, "lr": 1e-3}
    tiltyard.sft(llama, rows, tmp_path, **(QUICK | options))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for batch in [rows[:5], rows[5:]] * 2:
        prompts = [f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n" for row in batch]
        texts = [prompt + row["answer"] + "<|im_end|>" for prompt, row in zip(prompts, batch, strict=True)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        for label, prompt in zip(labels, prompts, strict=True):
            label[: len(tokenizer.encode(prompt))] = -100
        loss = model(**inputs, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert tiny.column(tmp_path, "loss") == pytest.approx(losses, rel=1e-4)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_how_a_step_is_cut_changes_nothing(llama, tmp_path):
    rows = [{"prompt": "a", "answer": "x" * 10}, {"prompt": "b", "answer": "y z" * 50}]
    for budget in (1, 4096):
        tiltyard.sft(llama, rows, tmp_path / str(budget), **QUICK, max_steps=3, micro_batch_tokens=budget)
    for name in ("loss", "grad_norm"):
        assert tiny.column(tmp_path / "1", name) == pytest.approx(tiny.column(tmp_path / "4096", name), rel=1e-4)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_a_run_stopped_in_its_second_epoch_resumes_to_the_same_bits(llama, tmp_path, monkeypatch, full):
    options = QUICK | {"epochs": 3, "full": full}
    tiltyard.sft(llama, tiny.sums(12), tmp_path / "whole", **options)
    interrupt_at(monkeypatch, 4)
    with pytest.raises(Interrupted):
        tiltyard.sft(llama, tiny.sums(12), tmp_path / "broken", **options)
    assert tiny.column(tmp_path / "broken", "step") == [1, 2, 3, 4]
    tiltyard.sft(llama, tiny.sums(12), tmp_path / "broken", **options)
    torch.testing.assert_close(tiny.weights(tmp_path / "broken"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)
    assert tiny.column(tmp_path / "broken", "loss") == tiny.column(tmp_path / "whole", "loss")


def test_a_damaged_newest_checkpoint_is_passed_over(llama, tmp_path, capsys):
    options = QUICK | {"max_steps": 4, "save_steps": 2}
    tiltyard.sft(llama, tiny.sums(), tmp_path, **options)
    before = {name: part.clone() for name, part in tiny.weights(tmp_path).items()}
    os.truncate(tmp_path / "checkpoints/step-00000004/state.safetensors", 100)
    tiltyard.sft(llama, tiny.sums(), tmp_path, **options)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert tiny.column(tmp_path, "step") == [1, 2, 3, 4]
    torch.testing.assert_close(tiny.weights(tmp_path), before, atol=0, rtol=0)


def test_a_used_folder_takes_more_steps_and_refuses_other_changes(llama, tmp_path, capsys):
    tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, max_steps=2)
    (tmp_path / "notes.txt").write_text("mine")
    assert tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, max_steps=3).steps == 3
    assert "spans 3 steps instead of 2" in capsys.readouterr().err
    with pytest.raises(TiltyardError, match="seed was 0 and is now 1"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, max_steps=3, seed=1)
    with pytest.raises(TiltyardError, match="the data changed"):
        tiltyard.sft(llama, tiny.sums(20), tmp_path, **QUICK, max_steps=3)
    with locked(tmp_path), pytest.raises(TiltyardError, match="Another process"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, max_steps=3)
    assert tiltyard.sft(llama, tiny.sums(20), tmp_path, **QUICK, max_steps=1, overwrite=True).steps == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_loss_that_is_not_finite_stops_the_run_before_its_update(llama, tmp_path, monkeypatch):
    def after_step(self, done):
        self.loss = lambda batch: (torch.tensor(torch.nan), {})

    monkeypatch.setattr(LanguageModelling, "after_step", after_step)
    with pytest.raises(TiltyardError, match="not finite at step 2"):
        tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, save_steps=1)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-00000001"]


def test_tiny_updates_to_a_bf16_model_are_kept(tmp_path):
    base = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16)
    tiltyard.sft(base, tiny.sums(), tmp_path / "run", **(QUICK | {"lr": 6e-6}), full=True, precision="bf16")
    name = "model.layers.0.mlp.up_proj.weight"
    assert (tiny.weights(tmp_path / "run")[name] != tiny.weights(base)[name]).float().mean() > 0.95


def test_keep_best_ends_with_the_weights_of_the_lowest_held_out_loss(llama, tmp_path):
    rows, unlike = (
        [{"prompt": "q", "answer": "The answer is yes"}],
        [{"prompt": "r", "answer": "The answer is no or one"}],
    )
    options = QUICK | {"eval_data": unlike, "eval_steps": 1, "full": True, "schedule": "constant", "warmup": 0}
    tiltyard.sft(llama, rows, tmp_path / "best", **options, max_steps=30, keep_best=True)
    curve = tiny.column(tmp_path / "best", "eval_loss")
    best = curve.index(min(curve)) + 1
    assert best == json.loads((tmp_path / "best/run.json").read_text())["best_step"] < 30
    tiltyard.sft(llama, rows, tmp_path / "short", **options, max_steps=best)
    torch.testing.assert_close(tiny.weights(tmp_path / "best"), tiny.weights(tmp_path / "short"), atol=0, rtol=0)


def test_the_rate_warms_up_and_then_follows_its_schedule(llama, tmp_path):
    tiltyard.sft(llama, tiny.sums(), tmp_path, **QUICK, max_steps=6, warmup=2, schedule="linear")
    assert tiny.column(tmp_path, "lr") == pytest.approx([0, 0.005, 0.01, 0.0075, 0.005, 0.0025])
