"""From a request log to a served student with a proven threshold, which an audit goes on testing."""

import base64
import csv
import json
import random

import pytest
import tiny
from generation.test_labels import encoder, tickets
from loopback import serving
from prometheus_client.parser import text_string_to_metric_families
from serving.wire import exchange, wait_for

import tiltyard
from tiltyard.arena.proof import ProofItems
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.rows.logged_jobs import job_of
from tiltyard.serving.cascade import Cascade
from tiltyard.serving.settings import ServeSettings

pytestmark = pytest.mark.usefixtures("no_charts")

TICKETS = tickets(160)
LABELS = {row["text"]: row["category"] for row in TICKETS}
SCHEMA = {"type": "object", "properties": {"intent": {"type": "string"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "intent", "schema": SCHEMA}}
TRAINING = {"tolerance": 0.1, "holdout": 60, "lr": 2e-3, "epochs": 3}


def request(text, system="Sort it."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return {"model": "big", "messages": messages, "response_format": FORMAT}


def logged(body, label, **more):
    choice = {"message": {"role": "assistant", "content": json.dumps({"intent": label})}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 10}
    return {"request": body, "response": {"model": "big-2025-01-01", "choices": [choice], "usage": usage, **more}}


LOG = [logged(request(text), label) for text, label in LABELS.items()]
LOG += [logged(request(f"Letter {number}", "Sum it up."), "long") for number in range(20)]
LOG += [logged(request(f"New {number}"), "mistake", answered_by="model") for number in range(5)]


def metric(client, name, **labels):
    families = text_string_to_metric_families(exchange(client, "GET", "/metrics")[2].decode())
    samples = [sample for family in families for sample in family.samples]
    return next((one.value for one in samples if (one.name, one.labels) == (f"tiltyard_{name}", labels)), 0)


def test_an_endpoint_is_asked_only_for_what_its_log_lacks(tmp_path):
    start = encoder(tmp_path / "start")
    with serving(None) as big:
        same, other = (f"{big.url}#{name}" for name in ("big", "bigger"))
        calls = [tiltyard.distill(name, start, LOG, tmp_path / "run", dry_run=True).calls for name in (same, other)]
    assert calls == [5, 165]
    with pytest.raises(tiltyard.TiltyardError, match="Name a --teacher"):
        tiltyard.distill(model=start, data=TICKETS, out=tmp_path / "run")


def test_a_server_follows_a_recipe_from_proxy_to_cascade_and_its_audit_finds_a_change(served, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    stage = {"data": str(tiny.write_rows(tmp_path / "log.jsonl", LOG)), "teacher_price": "1,10", **TRAINING}
    with serving(lambda body: {"intent": LABELS.get(body["messages"][-1]["content"], "long")}) as big:
        client = served(out, fallback=f"{big.url}#big", audit=1, log=tmp_path / "new.jsonl")

        def ask(text=TICKETS[0]["text"], **options):
            reply = client.chat.completions.create(**request(text, **options))
            return getattr(reply, "answered_by", "proxy"), json.loads(reply.choices[0].message.content)["intent"]

        assert ask() == ("proxy", TICKETS[0]["category"])
        result = tiltyard.run({"out": out, "model": encoder(tmp_path / "start"), "stages": [{"distill": stage}]})
        assert "answers 100.0% of calls" in result.stages[0].summary
        assert "saves 1.1 of the 1.1" in result.stages[0].summary
        record = read_record(out / "king/run.json")
        assert (record["rows"] <= 100, len(record["dropped"]), len(big.requests)) == (True, 2, 1)
        wait_for(lambda: ask()[0] == "model")
        assert ask() == ("model", TICKETS[0]["category"])
        assert ask(system="Sum it up.")[0] == "proxy"
        assert ask(TICKETS[0]["text"] * 4) == ("fallback", "long")
        wait_for(lambda: metric(client, "audits_total", result="agreed") == 2)

        big.reply = lambda _: {"intent": "<b>new</b>"}
        wait_for(lambda: ask() == ("fallback", "<b>new</b>"))
        assert metric(client, "alarms") == 1
        page = exchange(client, "GET", "/status")[2].decode()
    assert "The guarantee was broken" in page and "&lt;b&gt;new" in page and "<b>new" not in page
    assert "&lt;b&gt;new" not in exchange(client, "GET", "/status", headers={"Host": "other.example"})[2].decode()
    assert any(call["response"].get("audit") for call in read_log(tmp_path / "new.jsonl"))


def test_the_figures_are_behind_the_servers_key(served, monkeypatch):
    monkeypatch.setenv("TILTYARD_SERVE_API_KEY", "secret")
    password = {"Authorization": "Basic " + base64.b64encode(b"any:secret").decode()}
    with serving(None) as big:
        client = served(None, fallback=big.url)
        asked = [("/status", {}), ("/status", password), ("/metrics", password)]
        asked.append(("/metrics", {"Authorization": "Bearer secret"}))
        assert [exchange(client, "GET", path, headers=headers)[0] for path, headers in asked] == [401, 200, 401, 200]


def test_a_threshold_counts_a_customer_once_and_only_if_the_student_has_not_met_them(tmp_path):
    rows = [row | {"old": row["category"], "customer_id": at // 10} for at, row in enumerate(TICKETS)]
    start = encoder(tmp_path / "start")

    def proof(name, train, test, **options):
        options |= {"tolerance": 0.1, "lr": 2e-3, "epochs": 3, "eval_data": test}
        return tiltyard.distill("column:old", start, train, tmp_path / name, **options).cascade

    new_customers = proof("new", rows[:100], rows[100:])
    assert (new_customers.n, new_customers.threshold) == (6, None)
    same_customers = proof("same", rows[::2], rows[1::2])
    assert (same_customers.threshold, "--group none" in same_customers.summary) == (None, True)
    by_row = proof("rows", rows[::2], rows[1::2], group="none")
    assert by_row.n == 80 and by_row.threshold is not None


def fill_in(sheet, truths, blank=False):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    for row in table:
        right = {row["A"]: "A", row["B"]: "B"}.get(truths[row["prompt"].rpartition("[user] ")[2]], "neither")
        row["choice"] = "" if blank else right
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)


def test_a_review_proves_the_threshold_that_true_answers_would_and_the_server_follows(served, tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.search.lineup.SMALL_ENCODER", "./no-such-encoder")
    monkeypatch.setattr("tiltyard.search.lineup.LANGUAGE_MODEL", "./no-such-model")
    truths = {row["text"]: row["category"] for row in tickets(400)}
    labels = sorted(set(truths.values()))
    draw = random.Random(0)
    paid = {text: draw.choice(labels) if draw.random() < 0.2 else label for text, label in truths.items()}
    log = [logged(request(text), label) for text, label in paid.items()] + LOG[-25:]
    run = tmp_path / "run"
    options = {"tolerance": 0.06, "holdout": 150}
    unjudged = tiltyard.auto(log, run, **options).cascade
    assert unjudged.awaits_review and unjudged.share < 0.5 and unjudged.job == job_of(request(""))

    with serving(lambda _: {"intent": labels[0]}) as big:
        client = served(run, fallback=f"{big.url}#big")
        assert metric(client, "min_confidence") == unjudged.threshold
        sheet = tmp_path / "sheet.csv"
        tiltyard.review(run, sheet=sheet, threshold=True)
        fill_in(sheet, truths)
        judged = tiltyard.review(run, sheet=sheet, threshold=True).review.cascade
        wait_for(lambda: metric(client, "min_confidence") == judged.threshold)
    assert judged.share > 0.9 and judged.max_disagreement > 0.1 and not judged.awaits_review
    cascade = Cascade(str(run), ServeSettings.parse({"model": run, "fallback": big.url}))
    for answered in [True] * 400 + [False] * 100:
        cascade.draw_audit(answered)
    assert (cascade.traffic_changes, cascade.threshold, cascade.limit) == (1, unjudged.threshold, 0.06)
    assert "By its review" in (run / "report.html").read_text()
    assert tiltyard.auto(log, run, **options).cascade == judged
    fill_in(sheet, truths, blank=True)
    assert tiltyard.review(run / "review", sheet=sheet).review.cascade == unjudged

    texts = [row["request"]["messages"][-1]["content"] for row in read_log(run / "holdout.jsonl")]
    rows = [{"text": text, "label": truths[text], "paid": paid[text]} for text in texts]
    train = [row for row in log if row["request"]["messages"][-1]["content"] not in texts]
    options = {"tolerance": 0.06, "eval_data": rows, "king": "column:paid"}
    with_references = tiltyard.auto(train, tmp_path / "true", **options).cascade
    assert (with_references.threshold, with_references.share) == (judged.threshold, judged.share)


def test_a_proof_holds_only_for_its_own_answers_and_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard.search.lineup.SMALL_ENCODER", "./no-such-encoder")
    repeated, wrong = TICKETS[0], TICKETS[1]["category"]
    held_out = [logged(request(row["text"]), row["category"]) for row in [*TICKETS[100:], *[repeated] * 20]]
    held_out.append(logged(request(repeated["text"]), wrong))
    run = tmp_path / "run"
    first = tiltyard.auto(LOG[1:100], run, eval_data=held_out, tolerance=0.2).cascade
    tiltyard.review(run, sheet=tmp_path / "sheet.csv", threshold=True)
    fill_in(tmp_path / "sheet.csv", LABELS)
    tiltyard.review(run, sheet=tmp_path / "sheet.csv", threshold=True)
    assert [item.least_difference for item in ProofItems.load(run).items if item.least_difference] == [1]

    cascade = Cascade(str(run), ServeSettings.parse({"model": run, "fallback": "http://127.0.0.1:1/v1"}))
    other = tiltyard.auto(LOG[1:80], run, eval_data=held_out, tolerance=0.001, overwrite=True).cascade
    assert other.model != first.model and other.threshold is None
    assert cascade.with_newest_proof().threshold == first.threshold
