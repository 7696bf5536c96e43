"""The teacher is a server on loopback that counts its calls. The two divergences are held to TRL's."""

import json

import pytest
import tiny
import torch
from generation.test_labels import KINDS, encoder, tickets
from loopback import Raw, completion, serving
from safetensors.torch import save_file
from trl.experimental.gkd import GKDTrainer

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.distilling.divergence import divergence

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.sums()]
QUICK = {"max_steps": 2, "holdout": 4, "max_new_tokens": 6}


def asked(request):
    return request["messages"][-1]["content"]


def echo(request):
    return asked(request)[8:10]


def test_each_prompt_is_paid_for_once_and_the_student_is_sft_on_the_answers(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("TILTYARD_TEACHER_API_KEY", "sk-teacher-1234")
    with serving(echo) as server:

        def run(**own):
            return tiltyard.distill(f"{server.url}#big", llama, PROMPTS + PROMPTS[:3], tmp_path / "run", **QUICK | own)

        plan = run(dry_run=True, teacher_price="1,10", teacher_system="Repeat.")
        assert (plan.calls, plan.max_output_tokens, server.requests, (tmp_path / "run").exists()) == (
            24,
            144,
            [],
            False,
        )
        assert plan.max_cost == pytest.approx((plan.input_tokens + 1440) / 1e6)
        server.reply = lambda request: echo(request) if len(server.requests) <= 10 else Raw(402)
        with pytest.raises(TiltyardError):
            run()
        paid, server.reply, server.requests = len(read_log(tmp_path / "run/teacher.jsonl")), echo, []
        results = [run(), run(), run(overwrite=True, holdout=0)]
    assert [one.calls for one in results] == [24 - paid, 0, 0] and len(server.requests) == 24 - paid < 24
    assert server.keys == {"sk-teacher-1234"} and "1234" not in (tmp_path / "run/run.json").read_text()
    rows = [row | {"answer": row["prompt"][8:10]} for row in PROMPTS + PROMPTS[:3]]
    plain = tiltyard.sft(llama, rows, tmp_path / "plain", max_steps=2, holdout=0)
    assert tiny.column(plain.out, "loss") == tiny.column(results[2].out, "loss")


def test_without_references_there_is_agreement_and_no_verdict(llama, tmp_path, cli):
    (tmp_path / "rules.py").write_text("def answer(messages):\n    return 'yes'\n")
    (tmp_path / "prompts.txt").write_text("".join(f"{row['prompt']}\n" for row in PROMPTS))
    words = [
        "--teacher",
        f"{tmp_path}/rules.py:answer",
        "--model",
        llama,
        "--data",
        tmp_path / "prompts.txt",
        "--out",
        tmp_path / "run",
    ]
    code, out, _ = cli("distill", *words, "--holdout", 4, "--full", "--lr", 1e-2, "--epochs", 5)
    assert code == 0 and "Agreement with the teacher is 1.000 by label" in out and "go:" not in out
    assert read_record(tmp_path / "run/run.json")["verdict"] is None and not (tmp_path / "run/duel").exists()
    assert "Agreement with the teacher" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("king", [None, "column:old"])
def test_f1_gives_a_verdict_only_if_it_is_named(king, llama, tmp_path):
    rows = [row | {"answer": f"not yes{'!' * 40}{at}", "old": "no"} for at, row in enumerate(PROMPTS)]
    with serving(lambda _: "yes") as server:

        def run(**own):
            options = QUICK | {"king": king, "full": True, "lr": 1e-2, "max_steps": 15}
            return tiltyard.distill(f"{server.url}#big", llama, rows, tmp_path, **options | own)

        unnamed = run()
        assert (unnamed.verdict, unnamed.agreement.score, unnamed.agreement.n) == (None, 1, 4)
        assert "repeat the command with a --metric" in unnamed.agreement.summary
        named = run(metric="f1")
        assert (named.calls, named.agreement, named.duel.tolerance) == (0, None, None)
        assert named.duel.challenger == pytest.approx(1 / 2)
        assert "Agreement with the teacher" not in (tmp_path / "report.html").read_text()
        assert run(max_steps=16).verdict is None
    assert "result" not in read_record(tmp_path / "duel/duel.json")


def test_max_calls_is_never_exceeded_however_often_the_command_runs(llama, tmp_path):
    with serving(echo) as server:
        for _ in range(2):
            tiltyard.distill(f"{server.url}#big", llama, PROMPTS, tmp_path, max_calls=10, **QUICK)
    record = read_record(tmp_path / "run.json")
    assert (len(server.requests), record["rows"], record["dropped"][0][:26]) == (10, 6, "14 rows beyond --max-calls")


def test_bad_answers_are_dropped_and_counted(llama, tmp_path):
    odd = {"0": completion("a", "length"), "1": completion("", "content_filter"), "2": "c", "3": " "}
    with serving(lambda request: odd.get(echo(request).strip(), "A.")) as server:
        tiltyard.distill(f"{server.url}#big", llama, PROMPTS, tmp_path, labels=["a", "b"], **QUICK | {"holdout": 0})
    record = read_record(tmp_path / "run.json")
    reasons = [line.partition(" (")[0].removeprefix("1 row where the teacher's answer ") for line in record["dropped"]]
    assert (record["rows"], reasons) == (20, ["was cut short", "was refused", "was no label", "was empty"])


def test_samples_keep_the_best_and_the_duel_asks_nothing_again(llama, tmp_path):
    rows, turns = [row | {"answer": "yes no"} for row in PROMPTS], {}

    def reply(request):
        turns[asked(request)] = turns.get(asked(request), -1) + 1
        return ["yes", "the", "no yes"][turns[asked(request)]]

    with serving(reply) as server:
        result = tiltyard.distill(
            f"{server.url}#big", llama, rows, tmp_path / "run", samples=3, teacher_price=1, metric="f1", **QUICK
        )
    assert sorted(request["temperature"] for request in server.requests) == [0] * 4 + [0.8] * 60
    assert (result.duel.tolerance, result.duel.king, result.duel.usage["king"].cost) == (
        None,
        pytest.approx(2 / 3),
        1e-5,
    )
    held = {row["prompt"] for row in read_log(result.out / "holdout.jsonl")}
    best = [row | {"answer": "no yes"} for row in PROMPTS if row["prompt"] not in held]
    assert tiny.column(result.out, "loss") == tiny.column(
        tiltyard.sft(llama, best, tmp_path / "plain", max_steps=2, holdout=0).out, "loss"
    )


def test_an_encoder_learns_a_logged_column_from_texts_alone_and_is_judged_on_true_labels(tmp_path):
    texts = [{"text": row["text"], "old": row["category"]} for row in tickets(150)]
    test = [row | {"old": row["category"]} for row in tickets(99, 900)]
    result = tiltyard.distill(
        "column:old",
        encoder(tmp_path / "start"),
        texts,
        tmp_path / "run",
        eval_data=test,
        lr=2e-3,
        epochs=3,
        tolerance=0.05,
    )
    assert (result.verdict, result.duel.metric, result.duel.challenger, result.agreement) == ("go", "label", 1, None)
    assert {*json.loads((result.out / "config.json").read_text())["label2id"]} == {*KINDS}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "scaled"])
def test_a_divergence_and_its_gradients_are_trls(models, architecture, reverse, monkeypatch):
    monkeypatch.setattr("tiltyard.methods.distilling.divergence._LOGITS_PER_CHUNK", 2000)
    student, teacher, branches = tiny.make_model(models(architecture)), tiny.make_model(models("qwen2")), tiny.forest()
    ours, theirs = divergence(student, teacher, branches, reverse), 0
    for branch in branches:
        ids, labels = torch.tensor(branch.ids[None]).long(), torch.tensor(branch.trained[None, 1:]).long() * 100 - 100
        logits = student.network(input_ids=ids).logits[:, :-1], teacher.network(input_ids=ids).logits[:, :-1].detach()
        theirs += GKDTrainer.generalized_jsd_loss(*logits, labels, beta=int(reverse), reduction="sum")
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tiny.gradients(student, ours), tiny.gradients(student, theirs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("loss", "rows"), [("forward-kl", tiny.sums()), ("reverse-kl", PROMPTS)])
def test_a_student_nears_a_local_teacher_and_resumes_exactly(llama, models, tmp_path, loss, rows):
    options = {
        "loss": loss,
        "holdout": 0,
        "max_new_tokens": 4,
        "full": True,
        "lr": 5e-3,
        "schedule": "constant",
        "warmup": 0,
    }
    for name, steps in (("whole", 12), ("broken", 5), ("broken", 12)):
        assert tiltyard.distill(models("qwen2"), llama, rows, tmp_path / name, max_steps=steps, **options).calls == 0
    losses = tiny.column(tmp_path / "whole", "loss")
    assert losses == tiny.column(tmp_path / "broken", "loss") and losses[-1] < 0.9 * losses[0]


def test_a_divergence_needs_a_local_teacher_with_the_same_tokens(llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(corpus="other words " * 9))
    for teacher, message in ((other, "share a tokenizer"), ("column:prompt", "local language model")):
        with pytest.raises(TiltyardError, match=message):
            tiltyard.distill(
                teacher, llama, [row | {"input": "a"} for row in PROMPTS], tmp_path / "run", loss="reverse-kl"
            )


def test_a_request_log_is_ordinary_data():
    request = {"model": "big", "messages": [{"role": "user", "content": "Q"}]}
    good, cut = completion("A", refusal=None, annotations=[]).body, completion("A", "length").body
    log = [
        {"request": request, "response": good},
        {"Request": json.dumps(request), "Response": json.dumps(good)},
        {"custom_id": "1", "request": {"body": request}, "response": {"status_code": 200, "body": good}},
        {"request": {"model": "big", "prompt": "Q"}, "response": {"choices": [{"text": "A"}]}},
        {"request": request, "response": cut},
        {"request": request, "response": {"error": {"message": "Busy."}}},
    ]
    rows = read_rows(log, ReadSettings(), dropped := ReadReport())
    assert [row.messages for row in rows] == [[*request["messages"], {"role": "assistant", "content": "A"}]] * 4
    assert (dropped.counts.total(), rows[0].fields) == (2, log[0])


def test_a_local_teacher_is_checked_like_any_king(llama, models, tmp_path):
    """The NaN is in a token that no prompt holds, so the teacher still answers."""
    rows = [row | {"answer": "yes"} for row in PROMPTS]
    teacher = tiltyard.sft(models("qwen2"), rows, tmp_path / "teacher", full=True, lr=1e-2, epochs=4, holdout=0).out
    weights = tiny.weights(teacher)
    weights["model.embed_tokens.weight"][3] = torch.nan
    save_file(weights, teacher / "model.safetensors", {"format": "pt"})
    options = QUICK | {"tolerance": 0.9, "metric": "f1", "full": True, "lr": 1e-2, "max_steps": 15}
    duel = tiltyard.distill(teacher, llama, rows, tmp_path / "run", **options).duel
    assert (duel.verdict, "NaN" in duel.withheld) == ("inconclusive", True)
    assert "4 of the 4 prompts were in the king's training data" in duel.warnings[0]
