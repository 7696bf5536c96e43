import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from trajectories import SUBMIT, fence, trajectory

from tiltyard import TiltyardError, agent
from tiltyard.agent.datasets import chain_packs
from tiltyard.agent.datasets.dataset import TrajectoryDataset, family_of
from tiltyard.agent.datasets.samples import draw_samples, phase_of
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.datasets.synthetic import HELD_OUT_PATHS
from tiltyard.agent.profile import load_profile
from tiltyard.agent.turns.protocol import Turn, assistant_texts, command_of, first_bash_block
from tiltyard.agent.turns.tool_calls import ToolCallTranslator
from tiltyard.core.hashing import file_hash
from tiltyard.core.storage import read_log

FIXTURE = Path(__file__).parents[1] / "fixtures/pack-v1"


def imported(root):
    return [row for file in sorted(root.glob("*/data/*.parquet")) for row in pq.read_table(file).to_pylist()]


def write_source(root, rows, name="mini-coder"):
    (root / name / "data").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), root / name / "data/train-00000.parquet", row_group_size=16)
    return root


def test_import_keeps_every_message_and_describes_it_in_the_manifest(data):
    rows = {row["instance_id"]: row for row in imported(data)}
    assert rows["owner__repo7-7"] == trajectory(7) | {
        "first_edit": 5,
        "family": "pr",
        "repo": "owner__repo7",
        "language": "python",
    }
    manifest = json.loads((data / "manifest.json").read_text())
    (shard,) = manifest["sources"][0]["shards"]
    assert (manifest["total_rows"], len(shard["rows_meta"]), shard["sha256"]) == (
        40,
        40,
        file_hash(data / shard["path"]),
    )


def test_tool_calls_become_bash_blocks(tmp_path):
    def call(name, **arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        return {"role": "assistant", "content": None, "tool_calls": [{"id": name, "function": function}]}

    def result(name, text):
        return {"role": "tool", "tool_call_id": name, "content": text}

    both = call("bash", command="ls")
    both["tool_calls"] += call("execute_bash", command="pwd")["tool_calls"]
    talk = [{"role": "user", "content": "Fix it."}, call("think", thought="Look first."), result("think", "Noted.")]
    talk += [both, result("execute_bash", "/"), result("bash", "a.py")]
    talk += [call("file_editor", command="view", path="a b.py"), result("file_editor", ""), call("finish")]
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": talk}))
    agent.import_traces(tmp_path / "log.jsonl", dataset_root=tmp_path / "root")
    (row,) = imported(tmp_path / "root")
    expected = ["Fix it.", f"THOUGHT: Look first.\n\n{fence('ls')}", "a.py", fence("cat -n 'a b.py'"), "(no output)"]
    assert [message["content"] for message in row["messages"][1:]] == [*expected, fence(SUBMIT)]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_translated_editor_commands_do_what_the_editor_did(tmp_path):
    translator = ToolCallTranslator(SUBMIT)
    blocks = [
        translator.call("file_editor", {"command": "create", "path": "a.txt", "file_text": "1\nEOF\n$HOME\n"}),
        translator.call("file_editor", {"command": "insert", "path": "a.txt", "insert_line": 1, "new_str": "it's"}),
        translator.action("open a.txt"),
        translator.action("edit 3:3\nthree\n  four\nend_of_edit"),
    ]
    subprocess.run(["bash", "-ec", "\n".join(map(first_bash_block, blocks))], cwd=tmp_path, check=True)
    assert (tmp_path / "a.txt").read_text() == "1\nit's\nthree\n  four\n$HOME\n"


def test_a_broken_trajectory_is_named_or_counted(run, tmp_path):
    rows = [trajectory(1), {"messages": [{"role": "narrator", "content": "x"}]}, trajectory(1)]
    (file := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["import", "--data", file, "--dataset-root", tmp_path / "root"]
    code, _, err = run(*flags)
    assert (code, f"{file}, line 2: a message has the role 'narrator'" in err) == (1, True)
    result = json.loads(run(*flags, "--skip-bad-rows", "--json")[1])
    assert (result["rows"], len(result["dropped"])) == (1, 2)


def test_the_real_trajectories_import_and_pack(shared, tmp_path):
    space = {"workspace": tmp_path, "profile": "open"}
    counts = [
        agent.import_traces(shared / "trajectories" / name, **space).rows for name in ("mini-swe-agent", "swe-agent")
    ]
    result = agent.pack(max_examples=100, **space)
    assert (counts, result.kinds) == ([98, 3], {"edit": 35, "explore": 45, "submit": 20})
    rows = read_log(result.out)
    assert all(row["submit_command"] in str(row["messages"][:3]) for row in rows)
    assert Counter(row["rewrite_mode"] for row in rows)["replaced"] > 90


def test_a_pack_meets_its_fractions_and_depends_on_its_seed_alone(space, tmp_path, data, profile):
    result = agent.pack(max_examples=60, **space)
    assert (result.out.name, result.shortfall) == ("sft-60-sft-pack.jsonl", {})
    assert agent.pack(max_examples=60, out_dir=tmp_path, **space).out.read_bytes() == result.out.read_bytes()
    assert agent.pack(max_examples=60, seed="other", **space).sha256 != result.sha256
    rows = read_log(result.out)
    assert Counter(row["kind"] for row in rows) == {"submit": 12, "edit": 21, "explore": 27}
    for row in rows:
        turn, number = Turn.parse(row["completion"]), int(row["instance_id"].rpartition("-")[2])
        gold = command_of(assistant_texts(trajectory(number)["messages"])[int(row["sample_id"].rpartition(":")[2])])
        assert turn.reasoning
        assert turn.command == (row["submit_command"] if row["kind"] == "submit" else gold)
        assert row["submit_command"] in row["messages"][1]["content"]
        if "patch.txt" in turn.command:
            assert list(map(command_of, assistant_texts(row["messages"])[-2:])) == [
                "git diff > patch.txt",
                "cat patch.txt",
            ]
    played = {sample.instance_id for sample in draw_samples(TrajectoryDataset(data, profile), 5, "any", profile)}
    assert not played & {row["instance_id"] for row in rows}


def test_a_shortfall_is_reported_and_salts_multiply_submits(space, data, profile):
    training = len(TrajectoryDataset(data, profile).entries(held_out=False, seed=""))
    flags = {"max_examples": 200, "submit_frac": 1, "edit_frac": 0, "n_salts": 3, **space}
    assert agent.pack(**flags).shortfall == {"submit": 200 - training}
    with pytest.raises(TiltyardError, match="--overwrite"):
        agent.pack(expand_submit_salts=True, **flags)
    assert agent.pack(expand_submit_salts=True, overwrite=True, **flags).rows == 3 * training


def test_unusable_turns_and_blocked_instances_stay_out_of_a_pack(tmp_path):
    rows = [trajectory(number) for number in range(6)]
    rows[0]["messages"][10]["content"] = "```\npkg/a.py\n<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE\n```"
    rows[1]["messages"][10]["content"] += "<|im_end|>"
    rows[2]["messages"][2:2] = rows[2]["messages"][2:4] * 3
    rows[4]["messages"][10]["content"] = f"THOUGHT: It says\n```python\nx = 1\n```\nso:\n\n{fence('echo 1 > a.py')}"
    rows[5]["messages"][-2]["content"] = "```\nCOMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT\n```"
    root = write_source(
        tmp_path / "data", [{"instance_id": r["instance_id"], "turns": json.dumps(r["messages"])} for r in rows]
    )
    blocked = {"iid": rows[3]["instance_id"], "blocked": True}
    (root / "manifest.json").write_text(json.dumps({"sources": [{"shards": [{"rows_meta": [blocked]}]}]}))
    (tmp_path / "profile.yaml").write_text("draw: {held_out: 0}")
    result = agent.pack(workspace=tmp_path)
    packed = {(row["sample_id"].split(":")[1], row["kind"]): row for row in read_log(result.out)}
    assert ({number for number, kind in packed if kind == "edit"}, len(result.dropped)) == ({"4", "5"}, 4)
    assert Turn.parse(packed["4", "edit"]["completion"]).reasoning == "It says\n```python\nx = 1\n```\nso:"
    assert command_of(packed["5", "submit"]["completion"]) == packed["5", "submit"]["submit_command"]


def test_the_competitions_draw_fills_each_stratum(tmp_path):
    kinds = ["pr_1", "lm_rewrite__x", "combine_file__x", "func_pm_x"]
    rows = [trajectory(at) | {"instance_id": f"repo{at % 37}.c{at}.{kinds[at % 4]}"} for at in range(400)]
    assert [family_of(row["instance_id"]) for row in rows[:4]] == ["pr", "lm", "combine", "mechanical"]
    profile = load_profile("albedo")
    profile = profile.changed(draw=profile.draw.changed(held_out=0.5))
    dataset = TrajectoryDataset(write_source(tmp_path, rows), profile)
    samples = draw_samples(dataset, 20, "seed", profile)
    assert Counter(family_of(one.instance_id) for one in samples) == {"pr": 10, "lm": 3, "combine": 2, "mechanical": 5}
    assert Counter(phase_of(one.messages) for one in samples) == {"cold": 13, "pre_edit": 3, "at_edit": 4}
    assert Counter(one.contract.mode for one in samples) == {"original": 5, "replaced": 15}
    assert max(Counter(one.instance_id.partition(".")[0] for one in samples).values()) <= 2
    with pytest.raises(TiltyardError, match="lacking"):
        draw_samples(dataset, 100, "seed", profile)


def test_chain_pack_rows_follow_the_conversation_and_mix_by_kind(space):
    mix = agent.pack(max_examples=100, **space).out
    alone = read_log(agent.chain_pack(max_groups=4, n_salts=1, **space).out)
    assert [row["kind"] for row in alone if row["kind"] != "patch"] == ["edit", "submit"] * 8
    assert sum(row["source"] == "scene" and row["kind"] == "edit" for row in alone) == 2
    mixed = agent.chain_pack(
        max_groups=4, n_salts=1, mix_pack=mix, mix_edit_n=5, mix_submit_n=30, overwrite=True, **space
    )
    assert (mixed.rows - len(alone), mixed.shortfall) == (25, {"mixed submit rows": 10})


def test_chain_gold_keeps_only_conversations_that_pass(space, monkeypatch):
    rows = read_log(agent.chain_gold(max_groups=3, n_salts=2, **space).out)
    kinds = [row["kind"] for row in rows if row["kind"] != "patch"]
    assert [kinds[at : at + 5] for at in range(0, 36, 6)] == [["explore", "edit", "submit", "edit", "submit"]] * 6

    class Idle(ScriptedAgent):
        def edit(self, request):
            pass

    monkeypatch.setattr(chain_packs, "ScriptedAgent", Idle)
    with pytest.raises(TiltyardError, match="No trajectory gave a row"):
        agent.chain_gold(max_groups=3, seed="idle", **space)


def test_pairs_prefer_the_edit_unless_the_work_is_done(space, profile):
    rows = read_log(agent.dpo_pack(**space).out)
    for row in rows:
        sides = command_of(row["chosen"]), command_of(row["rejected"])
        edit, submit = sides[::-1] if row["kind"].startswith("edited") else sides
        assert (edit[:6], edit.endswith(row["path"]), submit) == ("sed -i", True, row["submit_command"])
    assert not any(Path(path).name in str(rows) for path in HELD_OUT_PATHS)
    narrow = read_log(agent.dpo_pack(narrow=True, **space).out)
    assert {row["kind"] for row in narrow} == {"rejection", "follow_up"}
    assert {Path(row["path"]).suffix for row in narrow} == {".toml", ".cfg", ".ini", ".yaml", ".yml"}


def test_packs_of_the_first_format_still_open(run, llama, tmp_path):
    code, out, _ = run("inspect", "--pack", FIXTURE / "sft-4-fixture.jsonl", "--json")
    shown = json.loads(out)["shown"]
    assert (code, sorted(row["kind"] for row in shown)) == (0, ["edit", "explore", "explore", "submit"])
    assert all(row["think_closed"] and row["marker_in_bash"] == (row["kind"] == "submit") for row in shown)
    assert run("sft", "--model", llama, "--pack", FIXTURE / "sft-4-fixture.jsonl", "--max-steps", 1)[0] == 0
    (newer := tmp_path / "newer.jsonl").write_text(json.dumps({"format_version": 2, "completion": "x"}))
    assert "line 1: the row was written by another version" in run("inspect", "--pack", newer)[2]
