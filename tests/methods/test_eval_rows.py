"""The rows that judge a run are not trained on, and are not left out for their length."""

import json

import pytest
import tiny

import tiltyard
from tiltyard.core.storage import read_log, read_record

pytestmark = pytest.mark.usefixtures("no_charts")

ANSWERING = {"king": "column:old", "metric": "exact", "max_new_tokens": 4}
LEARNING = {"full": True, "lr": 1e-2, "max_steps": 15}


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("short"), max_position_embeddings=48)


def questions(numbers, words=1):
    return [{"prompt": f"{'word ' * words}{n}", "answer": "yes", "old": "yes" if n % 5 else "no"} for n in numbers]


def test_evaluation_rows_that_are_too_long_are_losses_as_they_are_in_a_duel(short_model, tmp_path):
    test = questions(range(100, 120)) + questions(range(120, 150), words=60)
    run = tiltyard.sft(short_model, questions(range(16)), tmp_path / "run", eval_data=test, **ANSWERING, **LEARNING)
    plain = tiltyard.duel(run.out, data=test, out=tmp_path / "duel", **ANSWERING)
    for duel in (run.duel, plain):
        assert (duel.verdict, duel.n, duel.challenger, duel.king) == ("no-go", 50, 0.4, 0.8)
    assert read_record(run.out / "run.json")["dropped"] == []


def test_a_holdout_has_its_share_of_the_rows_that_are_too_long(short_model, tmp_path):
    rows = questions(range(80)) + questions(range(80, 200), words=60)
    run = tiltyard.sft(short_model, rows, tmp_path, holdout=0.5, **ANSWERING, **LEARNING)
    long_count = sum(len(row["prompt"]) > 99 for row in read_log(tmp_path / "holdout.jsonl"))
    assert (run.duel.n, long_count) == (40 + long_count, pytest.approx(60, abs=10))
    assert run.duel.challenger == pytest.approx(40 / run.duel.n)
    assert read_record(tmp_path / "run.json")["dropped"][0].startswith(f"{120 - long_count} rows longer than 48")


def test_a_reward_model_loses_the_held_out_pairs_that_are_too_long(short_model, tmp_path):
    rows = questions(range(20)) + questions(range(20, 40), words=60)
    pairs = [{"prompt": row["prompt"], "chosen": "yes yes", "rejected": "no"} for row in rows]
    duel = tiltyard.reward(short_model, pairs, tmp_path, holdout=10, max_steps=1).duel
    assert duel.n - 10 == sum(duel.flags["challenger"].values()) == pytest.approx(10, abs=4)


def test_the_prompts_of_the_evaluation_rows_leave_the_training_rows(llama, tmp_path):
    rows = tiny.sums()
    test = [row | {"prompt": row["prompt"].upper()} for row in rows[:6]]
    for steps in (1, 2):
        run = tiltyard.sft(
            llama, rows, tmp_path / "run", eval_data=test, max_steps=steps, schedule="constant", warmup=0
        )
    record = read_record(run.out / "run.json")
    assert (record["rows"], record["dropped"][0][:20], run.duel.n) == (18, "6 rows from training", 6)
    plain = tiltyard.sft(llama, rows[6:], tmp_path / "plain", holdout=0, max_steps=2, schedule="constant", warmup=0)
    assert tiny.column(run.out, "loss") == tiny.column(plain.out, "loss")
    with pytest.raises(tiltyard.TiltyardError, match="no row is left to train on"):
        tiltyard.sft(llama, rows, tmp_path / "same", eval_data=rows)


def test_a_run_that_began_on_those_prompts_resumes_with_its_own_rows(llama, tmp_path, monkeypatch):
    def train(steps):
        tiltyard.sft(llama, tiny.sums(), tmp_path, eval_data=tiny.sums(6), max_steps=steps)
        return json.loads((tmp_path / "run.json").read_text())

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("tiltyard.methods.splitting.leaves_out_eval_prompts", lambda *_: False)
        record = train(1)
    del record["leaves_out_eval_prompts"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert [train(steps)["rows"] for steps in (2, 3)] == [24, 24]
