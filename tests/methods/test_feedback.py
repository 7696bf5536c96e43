"""KTO and reward models, against TRL's trainers and plain transformers."""

import json
import math

import pytest
import tiny
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertModel, BertTokenizer
from trl import KTOConfig, KTOTrainer, RewardConfig, RewardTrainer

import tiltyard
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rendering.examples import encode_answer_row
from tiltyard.methods.prepare import prepare
from tiltyard.methods.settings import FinetuneSettings
from tiltyard.scoring.resolve import find_scorer

pytestmark = pytest.mark.usefixtures("no_charts")
THEIRS = {"max_steps": 3, "use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
THEIRS |= {
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "save_strategy": "no",
    "per_device_train_batch_size": 6,
}
OURS = {"full": True, "lr": 1e-3, "schedule": "linear", "warmup": 0, "holdout": 0, "max_steps": 3, "cpu": True}
OURS |= {"micro_batch_tokens": 64, "batch_size": 6, "shuffle": False}


def said(text, role="assistant"):
    return [{"role": role, "content": text}]


def pairs(count=6):
    return [
        {
            "prompt": said(row["prompt"], "user"),
            "chosen": said(row["answer"]),
            "rejected": said("no " * (at % 4) + "no"),
        }
        for at, row in enumerate(tiny.sums(count))
    ]


def marked(count=6):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if at % 3 else "rejected"], "label": at % 3 > 0}
        for at, row in enumerate(pairs(count))
    ]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """TRL also trains the newline that a template puts after the terminator, so this template has none."""
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("|>\n", "|>"))
    return tiny.save_model(tmp_path_factory.mktemp("bare"), tokenizer=tokenizer)


def assert_trained_alike(folder, trainer):
    for name in ("loss", "grad_norm"):
        expected = [row[name] for row in trainer.state.log_history if name in row]
        assert tiny.column(folder, name) == pytest.approx(expected, rel=2e-3)
    for name, weight in tiny.weights(folder).items():
        assert (weight - trainer.model.get_parameter(name)).abs().mean() < 2e-6


def test_kto_equals_trls(bare, tmp_path):
    config = KTOConfig(tmp_path / "trl", desirable_weight=0.8, undesirable_weight=1.5, beta=0.3, **THEIRS)
    trainer = KTOTrainer(str(bare), args=config, train_dataset=Dataset.from_list(marked()))
    trainer.train()
    # Which answer follows which decides the KL, and TRL has shuffled them.
    rows = trainer.train_dataset.select_columns(["prompt", "completion", "label"])
    tiltyard.kto(bare, rows, tmp_path / "ours", good_weight=0.8, bad_weight=1.5, beta=0.3, **OURS)
    assert_trained_alike(tmp_path / "ours", trainer)
    assert tiny.column(tmp_path / "ours", "kl")[-1] > 0


def test_kto_resumes_exactly_reads_marks_as_typed_and_wins_its_duel(llama, tmp_path, cli):
    spelt = [("No", "Yes"), (0, 1), ("\U0001f44e", "Thumbs up"), ("FALSE", "TRUE")]
    rows = [x | {"label": spelt[at % 4][x["label"]]} for at, x in enumerate(marked(90))]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [*rows, rows[0] | {"label": ""}])
    words = ["kto", "--model", llama, "--data", data, "--holdout", 30, "--lr", 5e-3, "--schedule", "constant"]
    cli(*words, "--warmup", 0, "--out", tmp_path / "parts", "--max-steps", 3)
    code, out, err = cli(
        *words, "--warmup", 0, "--out", tmp_path / "parts", "--max-steps", 16, "--metric", "feedback", "--json"
    )
    assert (code, json.loads(out)["verdict"], json.loads(out)["duel"]["metric"]) == (0, "go", "feedback")
    assert "1 row with no answer that is marked" in err
    options = {"holdout": 30, "lr": 5e-3, "schedule": "constant", "warmup": 0, "max_steps": 16}
    tiltyard.kto(llama, marked(90), tmp_path / "whole", **options)
    torch.testing.assert_close(tiny.weights(tmp_path / "parts"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_feedback_is_the_good_answers_mean_less_the_bad_ones_however_rare_one_kind_is(llama, models, tmp_path):
    rows = marked(12)
    result = tiltyard.duel(llama, models("qwen2"), rows, tmp_path, metric="feedback")
    means = torch.stack([one[0].mean() for one in tiltyard.logprobs(tiltyard.load(llama), rows)])
    good = torch.tensor([row["label"] for row in rows])
    assert result.challenger == pytest.approx((means[good].mean() - means[~good].mean()).item(), abs=1e-4)
    with pytest.raises(tiltyard.TiltyardError, match="both good and bad"):
        tiltyard.duel(llama, llama, rows[1:3], tmp_path / "one kind", metric="feedback")


def test_a_lead_that_comes_from_the_metric_and_not_the_model_is_no_go(llama, tmp_path):
    rows = [{"prompt": f"Say {at}", "completion": "yes" if at % 2 else "zzqqxxjj", "label": at % 2} for at in range(60)]
    options = {"max_steps": 1, "holdout": 40}
    result = tiltyard.kto(llama, rows, tmp_path / "cut", add_tokens="zzqqxxjj", lr=1e-12, **options).duel
    assert "different ones" in read_record(result.out / "duel.json")["unfair"]
    rare = tiltyard.duel(llama, llama, rows[:8] + rows[9::2], tmp_path / "rare", metric="feedback")
    assert "fewer than 5" in read_record(rare.out / "duel.json")["unfair"]
    with pytest.raises(tiltyard.TiltyardError, match="cannot stop early"):
        tiltyard.kto(llama, rows, tmp_path / "early", stop_early=True, metric="feedback")


def test_a_reward_models_duel_says_when_an_earlier_stage_saw_its_pairs(llama, tmp_path):
    start = tiltyard.dpo(llama, pairs(12), tmp_path / "dpo", max_steps=1, holdout=0).out
    warnings = tiltyard.reward(start, pairs(12), tmp_path / "run", max_steps=1, holdout=4).duel.warnings
    assert warnings[0].startswith("4 of the 4 prompts were in the challenger's training data")


def test_what_is_no_feedback_is_named_and_sft_leaves_out_bad_answers(llama, tmp_path, capsys):
    for rows, fault in [(pairs(), "dpo"), ([marked()[0] | {"label": 4}], "row 1: '4'"), (marked()[1:3], "marked good")]:
        with pytest.raises(tiltyard.TiltyardError, match=fault):
            tiltyard.kto(llama, rows, tmp_path, holdout=0)
    tiltyard.inspect(llama, [{"text": f"Is {at} odd?", "label": at % 2} for at in range(4)])
    assert "marks bad" not in capsys.readouterr().err
    rows = [row | {"feedback": "A comment", "blob": b"\xff"} for row in marked()]
    tiltyard.sft(llama, rows, tmp_path / "all", max_steps=1, holdout=0)
    assert "dropped 2 rows with an answer that the column `label` marks bad" in capsys.readouterr().err
    tiltyard.sft(llama, [row for row in rows if row["label"]], tmp_path / "good", max_steps=1, holdout=0)
    assert tiny.column(tmp_path / "all", "loss") == tiny.column(tmp_path / "good", "loss")
    assert (
        len(
            prepare(
                FinetuneSettings.parse({"model": llama, "data": rows, "out": tmp_path, "holdout": 0}),
                encode_answer_row,
                custom_loss=True,
            ).train
        )
        == 6
    )


def test_a_reward_model_equals_trls(bare, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(bare, num_labels=1)
    model.score.weight.data.zero_()
    config = RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.1, **THEIRS)
    trainer = RewardTrainer(model, args=config, train_dataset=Dataset.from_list(pairs()))
    trainer.train()
    tiltyard.reward(bare, pairs(), tmp_path / "ours", centring=0.1, **OURS)
    assert_trained_alike(tmp_path / "ours", trainer)


def save_bert(folder):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *["what", "is", "and", "the", "answer", "no", "?"],
        *map(str, range(99)),
    ]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = tiny.SMALL | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("body", ["decoder", "encoder"])
def test_a_reward_model_beats_length_and_plain_transformers_gives_its_rewards(llama, tmp_path, cli, body):
    start, out = llama if body == "decoder" else save_bert(tmp_path / "bert"), tmp_path / "run"
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs(90))
    code, printed, _ = cli(
        "reward", "--model", start, "--data", data, "--out", out, "--holdout", 30, "--lr", 3e-3, "--epochs", 3
    )
    assert (code, "go: the challenger" in printed, "rule that the longer answer wins" in printed) == (0, True, True)
    held = read_log(out / "holdout.jsonl")
    gaps = [len(one["chosen"][0]["content"]) - len(one["rejected"][0]["content"]) for one in held]
    assert read_record(out / "duel/duel.json")["result"]["king"] == pytest.approx(
        sum((x > 0) + (x == 0) / 2 for x in gaps) / 30
    )
    stock, tokenizer = AutoModelForSequenceClassification.from_pretrained(out), AutoTokenizer.from_pretrained(out)

    def rewarded(row, side):
        if body == "encoder":
            return stock(
                **tokenizer(row["prompt"][0]["content"], row[side][0]["content"], return_tensors="pt")
            ).logits.item()
        return stock(**tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")).logits.item()

    rewards = [[rewarded(row, side) for side in ("chosen", "rejected")] for row in held]
    loss = sum(math.log1p(math.exp(bad - good)) for good, bad in rewards) / 30
    assert tiny.column(out, "eval_loss")[-1] == pytest.approx(loss, abs=1e-3)
    logged = [
        {"prompt": x["prompt"], "new": x["chosen"][0]["content"], "old": x["rejected"][0]["content"]} for x in held
    ]
    result = tiltyard.duel("column:new", "column:old", logged, tmp_path / "duel", metric=f"reward:{out}")
    assert [result.challenger, result.king] == pytest.approx(torch.tensor(rewards).mean(0).tolist(), abs=1e-3)


def test_a_duel_says_when_its_reward_model_trained_the_challenger(llama, tmp_path):
    name = f"reward:{tiltyard.reward(llama, pairs(), tmp_path / 'judge', holdout=0, lr=0.01, max_steps=2).out}"
    config = tiny.grpo_config(llama, tmp_path / "run") | {"rewards": {"weights": {name: 1}}}
    warned = tiltyard.grpo(config, ["trainer.max_steps=1", "data.holdout=4"]).duel
    out = tiltyard.export(tmp_path / "run", tmp_path / "out", drift=False).out
    again = tiltyard.duel(out, llama, tiny.sums(4), tmp_path / "duel", metric=name, max_new_tokens=3)
    for result in (warned, again):
        assert not result.checks[2].passed and "The challenger was trained against this reward model" in result.summary
    with pytest.raises(tiltyard.TiltyardError, match="no head that gives one score"):
        find_scorer(f"reward:{llama}", 8)


def test_a_function_in_reward_py_keeps_its_name(tmp_path):
    (tmp_path / "reward.py").write_text("def brief(answer, reference):\n    return 1.0\n")
    assert not find_scorer("reward:brief", 8, tmp_path).reward_models


def test_real_feedback_trains(llama, shared, tmp_path):
    tiltyard.kto(
        llama, shared / "kto/kto_en_demo.json", tmp_path, max_steps=1, batch_size=2, holdout=0, max_seq_len=512
    )
    assert tiny.column(tmp_path, "margin") == pytest.approx([0], abs=1e-3)
