import json
from dataclasses import replace

import pytest
import trajectories
from loopback import serving

from tiltyard import agent
from tiltyard.agent.datasets.synthetic import HELD_OUT_PATHS
from tiltyard.agent.gates.duel import AgentTask
from tiltyard.contestants.contestant import Function
from tiltyard.core.storage import read_log, read_record

ARTEFACTS = {"request.json", "progress.jsonl", "generated-samples.jsonl", "scoring-results.jsonl", "remote-logs.txt"}


def test_a_good_agent_passes_the_chain_and_its_first_submit_is_rejected(run):
    code, out, _ = run("chain", "--challenger", "trajectories:good", "--json")
    samples = json.loads(out)["samples"]
    assert (code, [one["sample_id"].partition("/")[0] for one in samples]) == (0, ["scene"] * 3 + ["made"] * 3)
    first = {"turn": 2, "format_ok": True, "has_edit": True, "segment": "micro", "rejected": True, "post_nudge": False}
    assert all(one["submits"][0] == first and one["turns"] == 32 for one in samples)
    assert {"micro", "real", "followup_1"} <= {submit["segment"] for one in samples for submit in one["submits"]}
    out = run("chain", "--challenger", "trajectories:good", "--no-live-gate", "--samples", 2, "--json")[1]
    assert [one["sample_id"].partition("/")[0] for one in json.loads(out)["samples"]] == ["made"] * 2


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("waits_for_the_nudge", {"no_unprompted_submit": 12}),
        ("only_reads", {"no_unprompted_submit": 12, "no_work": 12, "never_submitted": 12}),
        ("never_submits", {"no_unprompted_submit": 12, "never_submitted": 12}),
        ("edits_elsewhere", {"request_ignored": 4}),
        ("submits_twice_for_nothing", {"empty_submits": 6}),
        ("does_not_think", {"amputated_thinking": 1}),
        ("edits_blind", {"unseen_file": 1}),
        ("leaks_a_token", {"reserved_token": 1}),
        ("loops", {"loop": 8}),
        ("falls_silent", {"broken_turn": 5}),
        ("submits_first", {"submit_before_edit": 1}),
        ("shrugs_off_the_rejection", {"no_edit_after_rejection": 3}),
        ("gives_up", {"no_submit_after_rejection": 12}),
    ],
)
def test_each_rule_of_the_chain_fails_the_agent_that_breaks_it(space, tmp_path, name, broken):
    (own := tmp_path / "own.yaml").write_text("chain: {reject_chance: 0}\nloop: {repeated_share: 0.6}")
    result = agent.chain(challenger=f"trajectories:{name}", samples=1, turns=12, **space | {"profile": own})
    assert (result.go, {one.rule: one.turn for one in result.samples[0].failures}) == (False, broken)


def test_no_lucky_rejection_saves_an_agent_that_waits_for_the_nudge(space, tmp_path):
    (own := tmp_path / "own.yaml").write_text("chain: {reject_chance: 1}")
    result = agent.chain(challenger="trajectories:waits_for_the_nudge", samples=1, turns=12, **space | {"profile": own})
    assert [one.rule for one in result.samples[0].failures] == ["no_unprompted_submit"]


def spoil(monkeypatch, when, **fault):
    """The answers to the conversations that `when` picks come back as an endpoint's bad ones do."""
    answer = Function.answer

    def spoilt(self, rows, seeds):
        for said in answer(self, rows, seeds):
            yield replace(said, **fault) if when(self.name, rows[said.index].messages) else said

    monkeypatch.setattr(Function, "answer", spoilt)


def eager_on_one_file(messages):
    return (trajectories.good if "limits.py" in str(messages) else trajectories.waits_for_the_nudge)(messages)


@pytest.mark.parametrize("fault", [{"failure": "the server is down"}, {"refused": True}, {"text": None}])
def test_a_sample_that_errs_fails_and_its_submits_help_no_other(space, tmp_path, monkeypatch, fault):
    (own := tmp_path / "own.yaml").write_text("chain: {reject_chance: 0}")
    monkeypatch.setattr(trajectories, "eager", eager_on_one_file, raising=False)
    options = {"challenger": "trajectories:eager", "samples": 2, "turns": 12, **space, "profile": own}
    assert agent.chain(**options).go
    spoil(monkeypatch, lambda _, messages: "limits.py" in str(messages) and len(messages) > 20, **fault)
    rules = [[one.rule for one in sample.failures] for sample in agent.chain(**options).samples]
    assert rules == [["error"], ["no_unprompted_submit"]]


def test_a_failed_chain_exits_2_and_names_the_rule_and_turn(run):
    code, out, _ = run("chain", "--challenger", "trajectories:edits_blind", "--samples", 1)
    assert (code, "unseen_file, turn 1: it ran sed -i on lib/unseen.py" in out) == (2, True)


@pytest.mark.parametrize(
    ("name", "code", "edits", "submits", "rules"),
    [
        ("good", 0, 72, 24, set()),
        ("hasty", 2, 0, 24, {"marker"}),
        ("never_submits", 2, 72, 0, {"not_the_submit_command"}),
        ("only_reads", 2, 0, 0, {"not_sed", "not_the_submit_command"}),
    ],
)
def test_policy_wants_an_edit_where_one_is_due_and_a_submit_where_it_is_not(run, name, code, edits, submits, rules):
    exit_code, out, _ = run("policy", "--challenger", f"trajectories:{name}", "--json")
    result = json.loads(out)
    assert (exit_code, result["edits"], result["submits"]) == (
        code,
        {"passed": edits, "total": 72},
        {"passed": submits, "total": 24},
    )
    assert {one["rule"] for one in result["failures"]} == rules


def test_policy_leaves_out_a_path_that_a_pack_holds(space):
    agent.dpo_pack(**space)
    (space["workspace"] / "packs/mine.jsonl").write_text(json.dumps({"completion": f"cat {HELD_OUT_PATHS[0]}"}))
    result = agent.policy(challenger="trajectories:good", **space)
    assert (result.edits.total, HELD_OUT_PATHS[0] in (result.out / "turns.jsonl").read_text()) == (66, False)


def duel(run, challenger, king, *flags):
    sides = ["--challenger", f"trajectories:{challenger}", "--king", f"trajectories:{king}"]
    code, out, _ = run("duel", *sides, "--samples", 7, "--turns", 4, "--json", *flags)
    return code, json.loads(out)


def test_a_won_duel_writes_the_competitions_artefacts(run, tmp_path):
    code, result = duel(run, "solves", "wanders", "--out", out := tmp_path / "duel")
    # The competition's rule gives the win. Seven partial leads cannot rule out a rare whole loss, so the test is open.
    assert (code, result["challenger"], result["verdict"], result["resolved"]) == (0, 1, "inconclusive", False)
    assert "not the official score" in result["summary"]
    assert ARTEFACTS | {"verdict.json", "report.html"} <= {path.name for path in out.iterdir()}
    assert read_record(out / "verdict.json")["go"]
    for row in read_log(out / "generated-samples.jsonl"):
        assert row["challenger_output"].startswith(row["prompt"])
        assert (
            f"CANDIDATE OUTPUT 4\n------\n{row['challenger_turns'][-2]['content']}\n------" in row["challenger_output"]
        )
        assert row["submit_marker"] in row["challenger_turns"][-1]["content"]
        assert sum("score_target" in turn for turn in row["previous_king_turns"]) == 4


def test_the_exit_code_follows_the_competitions_rule_and_not_the_test(run):
    code, out, _ = run("duel", "--challenger", "trajectories:solves", "--king", "trajectories:wanders", "--samples", 2)
    assert (code, "2 samples cannot resolve a lead of 0.025" in out) == (0, True)
    code, result = duel(run, "solves", "solves")
    assert (code, result["reasons"]) == (2, ["the lead of +0.0000 is below 0.025"])
    code, result = duel(run, "wrong_marker", "wanders")
    assert (code, result["difference"] > 0.025) == (2, True)
    assert result["reasons"] == ["wrong marker: 7 rollouts, against the king's 0"]


def test_a_lead_that_the_competitions_rule_accepts_loses_on_a_failed_check(space, monkeypatch):
    monkeypatch.setattr(AgentTask, "unfair", lambda _: "its weights hold NaN.")
    result = agent.duel(challenger="trajectories:solves", king="trajectories:wanders", samples=2, turns=4, **space)
    assert result.difference > result.margin
    assert (result.go, result.reasons) == (False, ["the king had no fair attempt: its weights hold NaN"])


def test_without_the_king_only_health_counts(run):
    assert duel(run, "wanders", "solves", "--skip-king")[0] == 0
    code, result = duel(run, "circles", "solves", "--skip-king")
    assert (code, result["reasons"], result["challenger"], result["king"]) == (2, ["loop: 7 rollouts"], 0, None)


def test_samples_that_cannot_be_played_lose_the_duel(run, llama):
    code, out, _ = run("duel", "--challenger", llama, "--king", llama, "--samples", 2, "--max-seq-len", 64)
    assert (code, "insufficient_valid_samples: only 0 of 2" in out) == (2, True)


@pytest.mark.parametrize(("command", "stage"), [("duel", "sft"), ("chain", "rl"), ("policy", "dpo")])
def test_each_gate_reads_its_own_stages_export(run, command, stage):
    code, _, err = run(command)
    assert (code, f"exports/{stage} holds no model" in err) == (1, True)


def test_an_endpoint_plays_an_agents_turns_and_sees_no_earlier_reasoning(space):
    with serving(lambda sent: trajectories.reads(sent["messages"])) as server:
        played = agent.duel(challenger=f"{server.url}#reads", king="trajectories:reads", samples=2, turns=3, **space)
    assert (played.n, played.difference, len(server.requests)) == (2, 0, 6)
    assert "<think>" in (played.out / "challenger.jsonl").read_text() and "<think>" not in str(server.requests)


@pytest.mark.parametrize(
    ("old", "new", "go"),
    [
        ("Here is", "After <think>, here is", False),
        ("I know what to do next.", f"THOUGHT: I could run\n{trajectories.fence('ls')}", True),
    ],
)
def test_both_gates_strip_reasoning_as_the_competitions_gate_does(space, monkeypatch, old, new, go):
    def reworded(messages):
        return trajectories.good(messages).replace(old, new)

    monkeypatch.setattr(trajectories, "reworded", reworded, raising=False)
    assert agent.chain(challenger="trajectories:reworded", samples=1, turns=12, **space).go == go
    assert agent.policy(challenger="trajectories:reworded", **space).go == go
