"""A king is told every label that it needs, whatever its server does with `response_format`."""

import json

import pytest
import tiny
from generation.test_labels import encoder
from loopback import Raw, serving

import tiltyard
from tiltyard.core.storage import read_log

ROWS = [
    {"text": f"{number} is {label}", "answer": label, "new": "red"} for number, label in enumerate(["red", "tan"] * 3)
]
REFUSAL = Raw(400, {"error": {"message": "Invalid schema for response_format: too many enum values."}})


def system_of(request):
    return "".join(message["content"] for message in request["messages"] if message["role"] == "system")


def right_if_told(request):
    label = request["messages"][-1]["content"].split()[-1]
    return label if label in system_of(request).splitlines() else "Which labels are there?"


@pytest.mark.parametrize("refuses", [False, True])
def test_an_endpoint_that_ignores_or_refuses_the_format_reads_the_labels_in_its_prompt(refuses, tmp_path):
    def reply(request):
        return REFUSAL if refuses and "response_format" in request else right_if_told(request)

    with serving(reply) as server:
        result = tiltyard.duel("column:new", f"{server.url}#big", ROWS, tmp_path, labels="auto")
    assert (result.challenger, result.king) == (0.5, 1)


def test_the_labels_follow_a_rows_system_message_and_leave_the_users_own_prompt_alone(tmp_path):
    rows = [row | {"system": "Sort it."} for row in ROWS]
    with serving(right_if_told) as server:
        king = f"{server.url}#big"
        assert tiltyard.duel("column:new", king, rows, tmp_path / "rows", labels="auto").king == 1
        assert {system_of(request).splitlines()[0] for request in server.requests} == {"Sort it."}
        server.requests.clear()
        tiltyard.duel("column:new", king, rows, tmp_path / "own", labels="auto", king_system="Mine.")
    assert {system_of(request) for request in server.requests} == {"Mine."}


def test_a_schema_is_in_the_prompt(tmp_path):
    schema = {"type": "object", "properties": {"größe": {"type": "integer"}}, "required": ["größe"]}
    with serving(lambda _: {"größe": 1}) as server:
        tiltyard.predict(f"{server.url}#big", tiny.sums(1), tmp_path / "out.jsonl", schema=schema)
    assert json.loads(system_of(server.requests[0]).splitlines()[-1]) == schema


def test_a_dry_run_counts_the_tokens_of_the_labels(llama, tmp_path):
    with serving(right_if_told) as server:
        arguments = (f"{server.url}#big", llama, ROWS, tmp_path)
        options = {"labels": ["red", "tan"], "holdout": 0, "max_steps": 1}
        plan = tiltyard.distill(*arguments, dry_run=True, **options)
        tiltyard.distill(*arguments, **options)
    characters = sum(len(message["content"]) for request in server.requests for message in request["messages"])
    assert plan.input_tokens == pytest.approx(characters / 4, abs=len(ROWS))


NEWER = [*ROWS, {"text": "6 is blue", "answer": "blue"}, {"text": "7 is red", "answer": "RED."}]


def enforcing(request):
    """Answer rightly where the request's list of labels allows that, as a server that enforces it does."""
    label = request["messages"][-1]["content"].split()[-1]
    [(key, schema)] = request["response_format"]["json_schema"]["schema"]["properties"].items()
    allowed = schema.get("items", schema)["enum"]
    given = label if label in allowed else allowed[0]
    return {key: [given] if "items" in schema else given}


@pytest.mark.parametrize("side", ["king", "challenger"])
def test_a_side_that_borrows_labels_may_give_a_newer_one_and_their_owner_may_not(side, llama, tmp_path):
    owner = tiltyard.sft(llama, ROWS, tmp_path / "run", labels="auto", holdout=0, max_steps=1).out
    with serving(enforcing) as server:
        sides = {"challenger": owner, "king": owner} | {side: f"{server.url}#big"}
        result = tiltyard.duel(**sides, data=NEWER, out=tmp_path / "duel")
    assert getattr(result, side) == 1
    assert system_of(server.requests[0]).splitlines()[1:] == ["red", "tan", "blue"]
    owners_log = tmp_path / "duel" / ("challenger.jsonl" if side == "king" else "king.jsonl")
    assert {outcome["output"] for outcome in read_log(owners_log)} <= {"red", "tan"}


def test_a_king_may_give_a_newer_tag(tmp_path):
    rows = [row | {"answer": json.dumps([row["answer"]])} for row in NEWER[:-1]]
    owner = tiltyard.sft(encoder(tmp_path / "start"), rows[:-1], tmp_path / "run", holdout=0, max_steps=1).out
    with serving(enforcing) as server:
        assert tiltyard.duel(owner, f"{server.url}#big", rows, tmp_path / "duel").king == 1


def test_the_king_of_a_closing_duel_may_give_a_label_that_only_the_evaluation_rows_have(tmp_path):
    eval_rows = [row | {"text": f"new {row['text']}"} for row in NEWER]
    with serving(enforcing) as server:
        options = {"eval_data": eval_rows, "king": f"{server.url}#big", "max_steps": 1}
        duel = tiltyard.sft(encoder(tmp_path / "start"), ROWS, tmp_path / "run", **options).duel
    assert (duel.n, duel.king) == (8, 1)
