import json
import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiltyard
from tiltyard.core.errors import Interrupted
from tiltyard.methods.supervised.pretrain_clock import affordable_steps
from tiltyard.methods.supervised.pretrain_objective import PlannedPretraining, Pretraining
from tiltyard.methods.supervised.pretrain_plan import plan_size, plan_training
from tiltyard.methods.supervised.settings import PretrainSettings
from tiltyard.models import induction, scratch
from tiltyard.training.learner import Learner

pytestmark = pytest.mark.usefixtures("no_charts")
PRETRAIN = "tiltyard.methods.supervised.pretrain"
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
    monkeypatch.setattr(f"{PRETRAIN}._SAMPLE_TOKENS", 2)
    monkeypatch.setattr("tiltyard.training.loop.save_checkpoint", lambda *_: None)  # It would take 300 MB.
    code, out, said = cli("pretrain", "--epochs", 1, "--cpu", "--optimizer", "adamw", "--json")
    assert (code, json.loads(out)["steps"], len(json.loads(out)["samples"])) == (0, 1, 3)
    assert "Pass --minutes" in said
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


def interrupt(patch, objective, step):
    after_step = objective.after_step

    def stop(self, done):
        after_step(self, done)
        if done == step:
            raise Interrupted(2)

    patch.setattr(objective, "after_step", stop)


def test_a_model_learns_and_a_resumed_run_equals_the_unbroken_one(tmp_path, monkeypatch):
    options = {"optimizer": "adamw", "max_steps": 12, "save_steps": 5, "eval_steps": 12}
    whole = pretrain(tmp_path / "whole", **options)
    before = json.loads((whole.out / "run.json").read_text())["before"]["eval_bits_per_byte"]
    assert whole.bits_per_byte < 0.9 * before

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, Pretraining, 7)
        pretrain(tmp_path / "broken", **options)
    resumed = pretrain(tmp_path / "broken", cache_dir=tmp_path / "elsewhere", **options)
    torch.testing.assert_close(tiny.weights(resumed.out), tiny.weights(whole.out), rtol=0, atol=0)
    assert resumed.samples == whole.samples
    with pytest.raises(tiltyard.TiltyardError, match="the data changed"):
        pretrain(tmp_path / "broken", ROWS[1:], **options)


def test_minutes_corrects_its_steps_saves_the_average_and_resumes_with_its_choices(tmp_path, monkeypatch):
    weights = []

    def step(learner, real=Learner.step):
        metrics = real(learner) | {"seconds": 2.0}
        weights.append(learner.weights()["network.model.norm.weight"].clone())
        return metrics

    # The plan expects 25 steps in 30 seconds, but each then takes 2 seconds, so 14 fit.
    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr(f"{PRETRAIN}.training_seconds", lambda *_: 30)
    monkeypatch.setattr(f"{PRETRAIN}.tokens_per_second", lambda *_: 25 * 2 * 32 / 30)
    monkeypatch.setattr(f"{PRETRAIN}._SAMPLE_TOKENS", 2)
    options = {"minutes": 1, "params": "100k", "batch_size": 2, "save_steps": 5, "eval_steps": 0}
    options["eval_data"] = [{"text": "What is it?"}]
    whole = pretrain(tmp_path / "whole", **options)
    assert whole.steps == 14
    average = (weights[0] + weights[1]) / 2
    for weight in weights[2:]:
        average = (average + weight) / 2
    torch.testing.assert_close(tiny.weights(whole.out)["model.norm.weight"], average)
    assert whole.bits_per_byte == pytest.approx(nats(whole.out, ["What is it?"])[0] / math.log(2) / 11, rel=1e-4)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt(patch, PlannedPretraining, 7)
        pretrain(tmp_path / "broken", **options)
    monkeypatch.setattr(f"{PRETRAIN}.tokens_per_second", lambda *_: 10**6)
    resumed = pretrain(tmp_path / "broken", **options)
    torch.testing.assert_close(tiny.weights(resumed.out), tiny.weights(whole.out), rtol=0, atol=0)


def test_a_plan_fills_its_time_and_grows_with_it_until_the_text_runs_out():
    def planned(minutes, megabytes):
        settings = PretrainSettings(minutes=minutes, max_seq_len=512).changed(lr=0.01)
        plan = plan_size(settings, megabytes * 10**6, None, lambda trial: 3e8 / trial.params**0.8)
        plan = plan_training(plan, plan.fill(settings), rows=megabytes * 750, seconds=60 * minutes)
        chosen = plan.fill(settings)
        return chosen, chosen.max_steps * chosen.batch_size * 512 / (3e8 / chosen.params**0.8) / 60

    (short, _), (longer, taken), (one_pass, _) = planned(0.2, 1), planned(5, 1), planned(5, 100)
    assert taken == pytest.approx(5, rel=0.05)
    assert short.params < longer.params and short.vocab_size < longer.vocab_size
    assert longer.weight_decay > 2 * one_pass.weight_decay
    (capped, taken), (large, large_taken) = planned(600, 1), planned(600, 1000)
    assert taken < 60 and large_taken == pytest.approx(600, rel=0.05) and large.params > 3 * capped.params


def test_a_suspended_step_costs_a_run_little_of_its_time():
    assert affordable_steps([1, 3600, 1, 1, 1, 1], seconds=100) == 96
    assert affordable_steps([1, 1, 1], seconds=1) == 4


def test_a_new_model_of_minutes_attends_to_what_followed_the_same_token_before():
    config = scratch.qwen3(64)
    config.vocab_size = 300
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    induction.initialise(network)
    ids = torch.randperm(300)[:20].repeat(2)[None]
    first, second, _ = (layer[0, 0].argmax(-1) for layer in network(ids, output_attentions=True).attentions)
    assert first[1:].tolist() == list(range(39))
    assert (second[21:] == torch.arange(2, 21)).float().mean() > 0.8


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
    config = scratch.config_of_size(wanted, vocabulary)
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
        (["--minutes", "1", "--fsdp"], "Leave one out"),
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
