import math
from functools import partial

import pytest
import tiny
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import tiltyard
from tiltyard.data.rendering.examples import Example
from tiltyard.data.rows.row import Row
from tiltyard.methods.preference.dpo import preference_loss
from tiltyard.methods.preference.settings import PreferenceSettings
from tiltyard.methods.row_loss import RowLoss

pytestmark = pytest.mark.usefixtures("no_charts")


def said(text, role="assistant"):
    return [{"role": role, "content": text}]


def pairs(count=6):
    return [
        {"prompt": said(row["prompt"], "user"), "chosen": said(row["answer"]), "rejected": said("no " * (at % 4 + 1))}
        for at, row in enumerate(tiny.sums(count))
    ]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """TRL also trains the newline that a template puts after the terminator, so this template has none."""
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("|>\n", "|>"))
    return tiny.save_model(tmp_path_factory.mktemp("bare"), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss": "ipo", "beta": 0.5}, {"loss_type": ["ipo"], "beta": 0.5}),
        ({"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}),
    ],
)
def test_losses_and_weights_equal_trls(bare, tmp_path, ours, theirs):
    options = {"max_steps": 3, "use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
    options |= {"learning_rate": 1e-3, "lr_scheduler_type": "linear", "save_strategy": "no"}
    config = DPOConfig(tmp_path / "trl", per_device_train_batch_size=6, **options, **theirs)
    trainer = DPOTrainer(str(bare), args=config, train_dataset=Dataset.from_list(pairs()))
    trainer.train()
    common = {"full": True, "lr": 1e-3, "schedule": "linear", "warmup": 0, "holdout": 0, "max_steps": 3, "cpu": True}
    tiltyard.dpo(bare, pairs(), tmp_path / "ours", micro_batch_tokens=64, **common, **ours)
    for name in ("loss", "grad_norm"):
        expected = [row[name] for row in trainer.state.log_history if name in row]
        assert tiny.column(tmp_path / "ours", name) == pytest.approx(expected, rel=2e-3)
    for name, weight in tiny.weights(tmp_path / "ours").items():
        assert (weight - trainer.model.get_parameter(name)).abs().mean() < 2e-6


@pytest.mark.parametrize("loss", ["sigmoid", "simpo"])
def test_smoothed_losses_equal_their_formulas_on_separate_rows(llama, loss):
    model, branches = tiny.make_model(llama), tiny.forest()
    examples = [Example(Row(), [[branches[at]], [branches[at + 1]]]) for at in range(3)]
    settings = PreferenceSettings(loss=loss, beta=0.7, label_smoothing=0.2)
    objective = RowLoss(partial(preference_loss, settings), model, examples, [])
    objective.reference = -20 * torch.rand(3, 2) * (loss == "sigmoid")
    total = sum(objective.loss(batch)[0] for batch in objective.step(0, range(3)).batches)
    expected = 0
    for example, reference in zip(examples, objective.reference, strict=True):
        good, bad = (tiny.plain_logprobs(model.network, branch) for branch in example.branches)
        logit = 0.7 * (good.mean() - bad.mean()) - 0.5
        if loss == "sigmoid":
            logit = 0.7 * (good.sum() - reference[0] - bad.sum() + reference[1])
        expected += torch.nn.functional.binary_cross_entropy_with_logits(logit, torch.tensor(0.8))
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(tiny.gradients(model, total), tiny.gradients(model, expected), atol=1e-4, rtol=1e-3)


def test_the_first_loss_is_ln_2_whatever_dropout_the_model_has(models, tmp_path):
    """GPT-2 has dropout by default."""
    tiltyard.dpo(models("gpt2"), pairs(), tmp_path, max_steps=1, holdout=0)
    assert tiny.column(tmp_path, "loss") == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.parametrize("lose_the_file", [False, True])
def test_the_reference_is_the_adapter_that_the_stage_began_with(llama, tmp_path, lose_the_file):
    tiltyard.sft(llama, tiny.sums(), tmp_path / "sft", lr=1e-2, holdout=0)
    options = {"holdout": 0, "lr": 1e-3, "schedule": "constant", "warmup": 0, "batch_size": 2}
    tiltyard.dpo(tmp_path / "sft", pairs(), tmp_path / "whole", max_steps=5, **options)
    tiltyard.dpo(tmp_path / "sft", pairs(), tmp_path / "parts", max_steps=2, **options)
    if lose_the_file:
        (tmp_path / "parts/reference.safetensors").unlink()
    tiltyard.dpo(tmp_path / "sft", pairs(), tmp_path / "parts", max_steps=5, **options)
    assert tiny.column(tmp_path / "whole", "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    torch.testing.assert_close(tiny.weights(tmp_path / "parts"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("flags", [[], ["--load-in-4bit"]])
def test_a_run_wins_its_duel_on_held_out_pairs(llama, tmp_path, cli, flags):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs(60))
    words = ["--holdout", 12, "--lr", 5e-3, "--epochs", 2, "--metric", "preference", *flags]
    code, out, _ = cli("dpo", "--model", llama, "--data", data, "--out", tmp_path / "run", *words, "--json")
    assert (code, '"verdict": "go"' in out, '"metric": "preference"' in out) == (0, True, True)
    assert tiny.column(tmp_path / "run", "eval_accuracy")[-1] == 1
    assert tiny.column(tmp_path / "run", "margin")[-1] > 0


@pytest.mark.parametrize("name", ["alpaca_chosen_rejected.json", "orca_openai_dpo.jsonl", "orca_pairs.jsonl"])
def test_real_preference_files_train(llama, shared, tmp_path, name):
    tiltyard.dpo(llama, shared / "preference" / name, tmp_path, max_steps=1, batch_size=2, holdout=0)
    assert tiny.column(tmp_path, "loss") == pytest.approx([math.log(2)], abs=1e-4)
