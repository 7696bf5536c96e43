"""One class serves `duel`, `predict`, `chat` and `distill`, against any contestant."""

import json
import sys
from pathlib import Path
from typing import Optional

import pytest
import tiny
import worlds
from loopback import completion, serving
from transformers.utils import get_json_schema
from worlds import call

import tiltyard
from tiltyard import TiltyardError
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings, EnvironmentSettings
from tiltyard.core.plugins import call_plugin
from tiltyard.core.storage import read_log
from tiltyard.data.rows.row import as_prompt
from tiltyard.environments.factory import EnvironmentFactory

pytestmark = pytest.mark.usefixtures("no_charts")

TASKS, COUNTER = [{"prompt": "Count.", "target": at} for at in range(1, 21)], {"environment": "worlds:Counter"}
OFFICE = Path(__file__).parents[2] / "examples/lookup/office.py"


def played(*scripts, **settings):
    environments = EnvironmentFactory(EnvironmentSettings(**settings))
    rows = [as_prompt([{"role": "user", "content": json.dumps(script)}]) for script in scripts]
    for row in rows:
        row.fields = {"target": 2}
    player = open_contestant("worlds:scripted", "model", AnswerSettings())
    return environments.play(player, rows, [()] * len(rows), ())


def test_a_duel_scores_by_the_reward_and_shows_whole_episodes(cli, tmp_path):
    words = ["--challenger", "worlds:solve", "--king", "worlds:solve_even", "--environment", "worlds:Counter"]
    words += ["--data", tiny.write_rows(tmp_path / "tasks.jsonl", TASKS), "--out", tmp_path / "duel", "--json"]
    first, again = (json.loads(cli("duel", *words)[1]) for _ in range(2))
    assert [first[key] for key in ("verdict", "metric", "n", "challenger", "king")] == ["go", "reward", 20, 1, 0.5]
    assert first["figures"]["king"] == {"turns": 1.5, "calls": 0.5, "failed calls": 0} and again == first
    said = next(one["output"] for one in read_log(tmp_path / "duel/challenger.jsonl") if one["id"] == "7")
    assert said.startswith("[environment]  Reach 7.\n\n[assistant] <tool_call>") and said.endswith(
        "7\n\n[assistant] Done."
    )
    assert "100.0%" in (page := (tmp_path / "duel/report.html").read_text()) and "&lt;tool_call&gt;" in page
    assert "another challenger" in cli("duel", *words, "--environment-kwargs.bonus=1")[2]


def test_an_endpoint_gets_the_tools_and_every_result_under_its_calls_id(tmp_path):
    def reply(request):
        said = worlds.solve(request["messages"])
        return said if isinstance(said, str) else completion(None, "tool_calls", tool_calls=said["tool_calls"])

    with serving(reply) as server:
        result = tiltyard.duel(f"{server.url}#big", "worlds:idle", TASKS[:3], tmp_path, **COUNTER)
    last, own = server.requests[-1], worlds.Counter()
    assert result.challenger == 1 and last["tools"] == [get_json_schema(own.add), get_json_schema(own.rest)]
    assert last["messages"][2]["tool_call_id"] == last["messages"][1]["tool_calls"][0]["id"]


@pytest.mark.parametrize(
    ("said", "kind", "heard"),
    [
        ('<tool_call>{"name": "add", "arguments": {', "malformed call", "could not be read"),
        ({"tool_calls": [{"function": {"name": "add", "arguments": "[1"}}]}, "malformed call", "could not be read"),
        ({"tool_calls": [call("get_reward")]}, "unknown tool", "Tool get_reward not found"),
        ({"tool_calls": [call("add", step="x")]}, "tool raised", "invalid literal"),
        ({"tool_calls": [call("add", other=1)]}, "tool raised", "unexpected keyword"),
        ({"tool_calls": [call("rest", forever=True)]}, "tool timed out", "within 0.5 seconds"),
        ({"tool_calls": [call("rest")] * 17}, "too many calls", "16 calls"),
    ],
)
def test_a_bad_call_becomes_an_observation_and_is_counted(said, kind, heard):
    (episode,) = played([said, '{"name": "Ann"}'], **COUNTER, tool_seconds=0.5)
    assert (len(episode.answers), episode.counts[kind], episode.counts["failed calls"]) == (2, 1, 1)
    assert heard in episode.messages[-2]["content"] and episode.reward == 0


def test_the_last_turns_calls_run_and_the_episode_is_scored():
    (episode,) = played([{"tool_calls": [call("add", step=1)]}], **COUNTER, max_turns=2)
    assert (episode.reward, episode.counts) == (1, {"calls": 2, "out of turns": 1})


def test_a_slow_tool_holds_up_its_own_episode_alone():
    slow, quick = ([{"tool_calls": [call("wait", slow=slow)]}] * (4 - 3 * slow) + ["Done."] for slow in (True, False))
    episodes = played(slow, quick, tools=["worlds:wait"])
    assert next(episodes).index == 1
    sys.modules["worlds"].RELEASED.set()
    assert next(episodes).messages[1]["content"] == "True"


def test_a_trained_challenger_gets_no_go_in_an_environment_whose_tasks_repeat(llama, tmp_path):
    trained = tiltyard.sft(llama, tiny.sums(4), tmp_path / "run", max_steps=1, holdout=0).out
    rows = [{"episode": at} for at in range(4)]
    options = {"environment": "worlds:Stuck", "max_new_tokens": 2, "max_turns": 1}
    items, *_ = tiltyard.duel(trained, llama, rows, tmp_path / "duel", **options).checks
    assert not items.passed and "only 1 different tasks of 4 rows" in items.sentence


def test_a_drawn_task_is_the_same_for_both_sides_and_one_task_is_one_item(tmp_path):
    rows = [{"episode": at} for at in range(12)]
    drawn = tiltyard.duel("worlds:solve", "worlds:idle", rows, tmp_path / "a", environment="worlds:Drawn")
    openings = [
        {one["id"]: one["output"][:30].partition(".")[0] for one in read_log(drawn.out / f"{side}.jsonl")}
        for side in ("challenger", "king")
    ]
    assert (drawn.verdict, drawn.n) == ("go", 12) and openings[0] == openings[1]
    stuck = tiltyard.duel("worlds:solve", "worlds:idle", rows, tmp_path / "b", environment="worlds:Stuck")
    assert (stuck.verdict, stuck.n) == ("inconclusive", 1) and "only 1 different tasks of 12" in stuck.warnings[0]


def test_an_instances_own_generator_varies_and_a_column_that_reset_reads_is_not_shown(tmp_path):
    rows = [{"query": f"secret {at}", "answer": "Done."} for at in range(6)]
    out = tiltyard.predict("worlds:solve", rows, tmp_path / "out.jsonl", environment="worlds:Generated").out
    openings = {row["episode"][0]["content"] for row in read_log(out)}
    assert len(openings) == 6 and all(one.startswith(" Reach") for one in openings)
    rows, options = [{"target": at, "answer": "Done."} for at in range(6)], COUNTER | {"metric": "exact"}
    assert tiltyard.duel("worlds:solve", "worlds:idle", rows, tmp_path / "duel", **options).difference == 1


def test_a_king_that_ran_out_of_turns_had_no_fair_attempt_unless_the_limit_is_the_task(tmp_path):
    def verdict(**options):
        return tiltyard.duel("worlds:solve", "worlds:endless", TASKS, tmp_path, max_turns=2, **COUNTER, **options)

    assert "--max-turns" in verdict().withheld and verdict(strict_length=True).verdict == "go"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": "worlds:Broken"}, r"row \d+: the environment's get_reward failed \(ZeroDivisionError"),
        ({"environment": "json:JSONDecoder"}, "needs a reset method"),
        (COUNTER | {"metric": "loss"}, "no reference|has no loss"),
        (COUNTER | {"environment_kwargs": {"bonos": 1}}, "Did you mean 'bonus'"),
        (COUNTER | {"environment_kwargs": {"bonus": float("inf")}}, "finite"),
        (
            {"environment": "tiltyard.agent:Repair", "environment_kwargs": {"memory_mb": "lots"}},
            "memory_mb must be a number",
        ),
        ({"tools": ["worlds:wait"]}, "no environment with a get_reward"),
        ({"tools": ["worlds:idle"], "metric": "answered"}, "The tool idle cannot be described"),
    ],
)
def test_a_fault_that_is_not_the_models_stops_the_duel(tmp_path, options, message):
    with pytest.raises(TiltyardError, match=message):
        tiltyard.duel("worlds:solve", "worlds:idle", TASKS, tmp_path, **options)


def test_predict_and_chat_play_it_too(tmp_path):
    out = tiltyard.predict("worlds:solve_even", TASKS[:2], tmp_path / "out.jsonl", **COUNTER).out
    assert [(row["prediction"], row["reward"], len(row["episode"])) for row in read_log(out)] == [
        ("No.", 0, 2),
        ("Done.", 1, 4),
    ]
    talk, heard = tiltyard.chat("worlds:solve", environment="worlds:Stuck"), []
    talk.ask("Count.")
    assert talk.ask("Add 3.", lambda _, piece: heard.append(piece))[0].text == "Done."
    assert heard[1:] == ["[tool] 885443\n", "Done."]


def test_a_constructors_argument_that_is_typed_as_text_gets_its_declared_type():
    def construct(seconds: float, name: str, strict: Optional[bool] = None, bonus=0):  # noqa: UP045
        return seconds, name, strict, bonus

    typed = {"seconds": "3", "name": "7", "strict": "false", "bonus": "0.5"}
    assert call_plugin(construct, "here", typed) == (3.0, "7", False, 0.5)


def test_the_tutorials_solver_solves_its_environment(tmp_path):
    rows = [{"seed": at} for at in range(20)]
    result = tiltyard.duel(f"{OFFICE}:solve", "worlds:idle", rows, tmp_path, environment=f"{OFFICE}:Office")
    assert (result.challenger, result.king, result.n) == (1, 0, 20)


def test_a_warm_start_reads_a_turn_of_weight_0_and_does_not_train_on_it(llama, tmp_path):
    options = COUNTER | {"max_steps": 1, "holdout": 0}
    for attempt in range(2):  # The second reads the teacher's turns from its log.
        warm = tiltyard.distill(
            "worlds:stumble", llama, TASKS[:2], tmp_path / "run", overwrite=bool(attempt), **options
        )
    episodes = read_log(tiltyard.predict("worlds:stumble", TASKS[:2], tmp_path / "out.jsonl", **COUNTER).out)
    for one in episodes:
        next(message for message in one["episode"] if message["role"] == "assistant")["weight"] = 0
    tools = EnvironmentFactory(EnvironmentSettings(**COUNTER)).schemas
    rows = [{"messages": one["episode"], "tools": tools} for one in episodes]
    assert (warm.calls, warm.loss) == (0, tiltyard.sft(llama, rows, tmp_path / "plain", max_steps=1, holdout=0).loss)


def test_a_warm_start_is_sft_on_the_episodes_that_succeed_and_pays_for_each_turn_once(llama, tmp_path):
    options = COUNTER | {"max_steps": 1, "eval_data": [{"prompt": "Count.", "target": 98}], "max_new_tokens": 2}
    plan = tiltyard.distill("worlds:solve_even", llama, TASKS[:4], tmp_path / "run", dry_run=True, **options)
    first, again = (tiltyard.distill("worlds:solve_even", llama, TASKS[:4], tmp_path / "run", **options) for _ in "ab")
    assert (plan.calls, first.calls, again.calls, first.duel.king, first.duel.metric) == (50, 8, 0, 1, "reward")
    episodes = read_log(tiltyard.predict("worlds:solve", TASKS[1:4:2], tmp_path / "out.jsonl", **COUNTER).out)
    tools = EnvironmentFactory(EnvironmentSettings(**COUNTER)).schemas
    rows = [{"messages": one["episode"], "tools": tools} for one in episodes]
    assert tiltyard.sft(llama, rows, tmp_path / "plain", max_steps=1, holdout=0).loss == first.loss
    seen = tiltyard.duel(first.out, "worlds:idle", TASKS[:4], tmp_path / "seen", max_new_tokens=1, **COUNTER)
    assert "Left out: 2 items that the challenger was trained on." in seen.summary
    with pytest.raises(TiltyardError, match="beyond --max-calls"):
        tiltyard.distill("worlds:solve", llama, TASKS, tmp_path / "capped", max_calls=5, **options)
    assert len(read_log(tmp_path / "capped/teacher.jsonl")) == 5
