import json
import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard.core.errors import Interrupted
from tiltyard.methods.supervised.pretrain import Pretraining
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models import scratch

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [row | {"prompt": f"Naïve: {row['prompt']}"} for row in tiny.sums(60)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def pretrain(out, data=ROWS, **options):
    size = {} if "config" in options else {"params": "60k"}
    return tiltyard.pretrain(data, out, **(size | {"cpu": True, "max_seq_len": 32} | options))


def nats(folder, texts):
    """(The total loss, the tokens) of documents, each alone in the stock model."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    counts = [ids.shape[1] - 1 for ids in rows]
    return sum(model(ids, labels=ids).loss.item() * n for ids, n in zip(rows, counts, strict=True)), sum(counts)


def test_the_originals_variables_flags_and_size(tmp_path, cli, monkeypatch):
    defaults = PretrainSettings()
    assert (defaults.data, str(defaults.out)) == ("/data/processed/train.jsonl", "/data/outputs/tiny-50M")
    monkeypatch.setenv("ALFA_DATA", str(tiny.write_rows(tmp_path / "train.jsonl", ROWS[:3])))
    monkeypatch.setenv("ALFA_OUT", str(tmp_path / "out"))
    monkeypatch.setattr("tiltyard.methods.supervised.pretrain._SAMPLE_TOKENS", 2)
    code, out, _ = cli("pretrain", "--epochs", 1, "--cpu", "--optimizer", "adamw", "--json")
    assert (code, json.loads(out)["steps"], len(json.loads(out)["samples"])) == (0, 1, 3)
    config = json.loads((tmp_path / "out/config.json").read_text())
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size"
    assert [config[name] for name in [*names.split(), "max_position_embeddings"]] == [512, 8, 8, 4, 1376, 2048]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_loss_and_bits_per_byte_equal_the_stock_models_on_separate_documents(architecture, tmp_path):
    kind, sizes = tiny.ARCHITECTURES[architecture]
    config = sizes | {"model_type": kind, "initializer_range": 0.2}
    result = pretrain(tmp_path / "run", ROWS[:10], config=config, max_seq_len=256, lr=0, holdout=4)
    held = [json.loads(line)["text"] for line in (result.out / "holdout.jsonl").read_text().splitlines()]
    trained = {f"{row['prompt']}\n{row['answer']}" for row in ROWS[:10]} - {*held}
    total, count = nats(result.out, trained)
    assert (len(trained), result.loss) == (6, pytest.approx(total / count, rel=1e-5))
    bits = nats(result.out, held)[0] / math.log(2) / len("".join(held).encode())
    assert result.bits_per_byte == pytest.approx(bits, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_model_learns_and_a_resumed_run_equals_the_unbroken_one(optimizer, tmp_path, monkeypatch):
    options = {"optimizer": optimizer, "max_steps": 12, "save_steps": 5}
    whole = pretrain(tmp_path / "whole", **options)
    before = json.loads((whole.out / "run.json").read_text())["before"]["eval_bits_per_byte"]
    assert whole.bits_per_byte < 0.9 * before

    def stop(self, done):
        if done == 7:
            raise Interrupted(2)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Pretraining, "after_step", stop)
        pretrain(tmp_path / "broken", **options)
    resumed = pretrain(tmp_path / "broken", cache_dir=tmp_path / "elsewhere", **options)
    torch.testing.assert_close(tiny.weights(resumed.out), tiny.weights(whole.out), rtol=0, atol=0)
    assert resumed.samples == whole.samples
    with pytest.raises(tiltyard.TiltyardError, match="the data changed"):
        pretrain(tmp_path / "broken", ROWS[1:], **options)


def test_the_result_goes_on_into_sft_which_knows_what_it_has_seen(tmp_path):
    pretrain(tmp_path / "base", holdout=0, epochs=3)
    options = {"full": True, "lr": 3e-3, "epochs": 3, "holdout": 12, "metric": "loss"}
    result = tiltyard.sft(tmp_path / "base", ROWS, tmp_path / "tuned", **options)
    assert result.verdict == "go"
    assert any("12 of the 12 prompts were in the king's" in warning for warning in result.duel.warnings)


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_given_tokenizer_and_a_config_file_are_used(name, llama, tmp_path):
    (tmp_path / "shape.json").write_text(json.dumps(tiny.SMALL | {"model_type": "llama"}), encoding="utf-8-sig")
    result = pretrain(tmp_path / "run", tokenizer=llama / name, config=tmp_path / "shape.json", max_steps=1)
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (result.out, llama))
    assert (ours.get_vocab(), ours.chat_template) == (theirs.get_vocab(), tiny.CHATML)
    assert AutoModelForCausalLM.from_pretrained(result.out).lm_head.weight.shape == (len(theirs), 32)


def test_the_best_step_is_chosen_on_other_text_than_the_closing_figure(tmp_path):
    result = pretrain(tmp_path / "run", holdout=10, keep_best=True, max_steps=4)
    assert len((result.out / "holdout.jsonl").read_text().splitlines()) == 5
    assert result.bits_per_byte not in tiny.column(result.out, "eval_bits_per_byte")
    given = pretrain(tmp_path / "given", eval_data=[{"text": "Other words."}], max_steps=1)
    assert given.bits_per_byte == pytest.approx(nats(given.out, ["Other words."])[0] / math.log(2) / 12, rel=1e-5)


@pytest.mark.parametrize("spelling", ["100k", "300,000", "1M", "5m", "2.5e7", "124 M", "1.5B"])
def test_params_gives_a_model_of_that_size(spelling):
    wanted = PretrainSettings(params=spelling).params
    vocabulary = max(512, min(32_000, scratch.vocabulary_within(wanted)))
    config = scratch.llama_of_size(wanted, vocabulary)
    config.vocab_size = vocabulary
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == pytest.approx(wanted, rel=0.07)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--params", "5"], "from 50k to 30B"),
        (["--params", "1,5M"], "from 50k to 30B"),
        (["--params", "30B"], "Choose a smaller model"),
        (["--params", "1M", "--config", "a.json"], "Leave one out"),
        (["--config", "{tmp}/absent.json"], "--config does not load"),
        (["--config", "{tmp}/t5.json"], "causal language model"),
        (["--tokenizer", "{tmp}"], "does not load"),
        (["--holdout", "60"], "leaves none"),
    ],
)
def test_bad_settings_get_one_line_and_no_run(flags, reason, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("tiltyard.models.hardware.Hardware.free_memory", lambda _: 10**10)
    (tmp_path / "t5.json").write_text('{"model_type": "t5"}')
    words = ["--data", tiny.write_rows(tmp_path / "a.jsonl", ROWS), "--out", tmp_path / "run"]
    code, _, said = cli("pretrain", *words, *(flag.format(tmp=tmp_path) for flag in flags))
    assert (code, reason in said.splitlines()[-1], (tmp_path / "run").exists()) == (1, True, False)
