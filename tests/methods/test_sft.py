import json

import pytest
import tiny
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import tiltyard


def test_losses_equal_trls(llama, tmp_path):
    # TRL also trains the newline that the template puts after the terminator, so this template has none.
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(tiny.CHATML.replace("|>\n", "|>")))
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in tiny.sums(6)
    ]
    options = {"max_steps": 3, "use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
    config = SFTConfig(
        tmp_path / "trl", per_device_train_batch_size=6, learning_rate=1e-3, lr_scheduler_type="linear", **options
    )
    trainer = SFTTrainer(str(model), config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    ours = {"full": True, "lr": 1e-3, "schedule": "linear", "warmup": 0, "holdout": 0, "max_steps": 3, "cpu": True}
    tiltyard.sft(model, Dataset.from_list(rows), tmp_path / "ours", **ours)
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert tiny.column(tmp_path / "ours", "loss") == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "experts", "hybrid"])
def test_a_run_ends_with_a_verdict_on_rows_that_it_never_trained_on(models, architecture, tmp_path):
    result = tiltyard.sft(models(architecture), tiny.sums(60), tmp_path, holdout=12, lr=5e-3, epochs=2, metric="loss")
    assert (result.verdict, result.duel.n, result.duel.warnings) == ("go", 12, [])
    assert result.duel.difference == pytest.approx(result.duel.king - result.duel.challenger)
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path).peft_config["default"].r == 16
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["format_version"], record["rows"], record["settings"]["lr"]) == (2, 48, 5e-3)
    assert "The challenger beats the king" in (tmp_path / "report.html").read_text()


def test_a_base_model_is_saved_with_the_template_that_it_was_trained_with(tmp_path, capsys):
    base = tiny.save_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None))
    tiltyard.sft(base, tiny.sums(), tmp_path / "run", max_steps=1, system="Be brief.")
    assert "built-in one is used" in capsys.readouterr().err
    tiltyard.export(tmp_path / "run", tmp_path / "export")
    assert tiltyard.check(tmp_path / "export", base).ok
    ask = [{"role": "user", "content": "q"}]
    for folder in ("run", "export"):
        text = AutoTokenizer.from_pretrained(tmp_path / folder).apply_chat_template(ask, tokenize=False)
        assert text == "### System:\nBe brief.<|endoftext|>\n### User:\nq<|endoftext|>\n"


def test_another_tokenizer_in_the_same_folder_is_never_mistaken_for_the_old(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    before = tiltyard.inspect(model, tiny.sums()).tokens
    tiltyard.sft(model, tiny.sums(), tmp_path / "run", max_steps=1, holdout=0)
    tiny.make_tokenizer(corpus="zz").save_pretrained(model)
    assert tiltyard.inspect(model, tiny.sums()).tokens > before
    with pytest.raises(tiltyard.TiltyardError, match="the model changed"):
        tiltyard.sft(model, tiny.sums(), tmp_path / "run", max_steps=2, holdout=0)


def test_a_models_own_code_runs_only_on_request(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    (model / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nimport transformers as t\n"
        "class Config(t.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    with pytest.raises(tiltyard.TiltyardError, match="--trust-remote-code"):
        tiltyard.sft(model, tiny.sums(), tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    assert tiltyard.sft(model, tiny.sums(), tmp_path / "run", trust_remote_code=True, epochs=1).steps == 3
