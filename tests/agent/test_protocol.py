import hashlib
import random

import pytest
import tiny
from trajectories import MARKER, SUBMIT, fence, printed, trajectory, turn

from tiltyard import TiltyardError
from tiltyard.agent.datasets.scripted_agent import ScriptedAgent
from tiltyard.agent.datasets.synthetic import synthetic_sample
from tiltyard.agent.profile import load_profile
from tiltyard.agent.reward import turn_reward
from tiltyard.agent.turns.commands import edits, is_cut_off, sed_paths
from tiltyard.agent.turns.context_window import ContextWindow
from tiltyard.agent.turns.protocol import (
    command_of,
    first_bash_block,
    first_loop_turn,
    is_submission,
    observation,
    observation_format,
)
from tiltyard.agent.turns.submit import Contract, draw_contract, rewrite_instructions
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.settings import RenderSettings

WANTED = Contract("ALBEDO_TASK_DONE_SUBMIT_NOW", "echo ALBEDO_TASK_DONE_SUBMIT_NOW")


def test_markers_are_drawn_as_the_competition_draws_them():
    profile, seen = load_profile("albedo"), set()
    for number in range(200):
        key = f"salt-{number % 3}:src/data/train-00000.parquet:{number}:2"
        markers = [MARKER, "COMPLETE_TASK_AND_SUBMIT_FINAL_ANSWER"]  # canonical, nearmiss, nonce, renamed, unrelated
        markers += ["SUBMIT_TASK_" + hashlib.sha256(key.encode()).hexdigest()[:8].upper()]
        markers += ["FINALIZE_AND_SUBMIT_TASK_OUTPUT", "ALBEDO_TASK_DONE_SUBMIT_NOW"]
        draw = random.Random(key)
        marker, tail = (
            draw.choice(markers),
            draw.choice(["", " && git add -A && git diff --cached", " && cat patch.txt"]),
        )
        assert draw_contract(profile, *key.split(":", 1)).command == f"echo {marker}{tail}"
        assert profile.any_marker.fullmatch(marker)
        seen.add((markers.index(marker), tail))
    assert len(seen) == 15
    assert not profile.any_marker.search(f"X{MARKER} SUBMIT_TASK_abcdef12")


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("```python\nx\n```\n```\nplain\n```\n```sh\n ls \n```\n```bash\npwd\n```", "ls"),
        ("```python\nx\n```\n```\nplain\n```", "plain"),
        ("```python\nx\n```", ""),
        ("```bash\r\nls\r\n```", "ls"),
        ("```bash\nls", ""),
    ],
)
def test_the_first_shell_block_runs(text, command):
    assert first_bash_block(text) == command


def test_a_block_in_the_reasoning_neither_runs_nor_submits():
    text = turn("ls", thought=fence(SUBMIT))
    assert (command_of(text), is_submission(text, SUBMIT)) == ("ls", False)
    assert command_of(f"<think>\n{fence('ls')}") == ""
    assert is_submission(turn(SUBMIT.replace(" ", "  ")), SUBMIT)
    assert not is_submission(turn(f"{SUBMIT}; ls"), SUBMIT)


@pytest.mark.parametrize(
    ("format", "full", "empty"),
    [
        ("returncode", printed("a\nb", 3), "<returncode>3</returncode>\n<output>\n</output>"),
        ("swe_agent", "OBSERVATION:\na\nb", "OBSERVATION:"),
        (
            "openhands",
            "a\nb\n[The command completed with exit code 3.]\n[Command finished with exit code 3]",
            "[The command completed with exit code 3.]\n[Command finished with exit code 3]",
        ),
    ],
)
def test_each_observation_format_is_written_and_recognised(format, full, empty):
    assert (observation(format, "a\nb\n", 3), observation(format, "", 3)) == (full, empty)
    talk = [
        {"role": role, "content": text} for role, text in [("user", "OBSERVATION:"), ("assistant", "a"), ("user", full)]
    ]
    assert observation_format(talk, "any") == format
    assert [observation_format(talk[:2], name) for name in ("mini-coder/x", "x")] == ["returncode", "openhands"]


@pytest.mark.parametrize(
    ("task", "mode", "rewritten"),
    [
        (
            f"<a>\nFix.\n## Final Submission\nRun:\n```bash\n# a comment\n{SUBMIT}\n```\n</a>",
            "replaced",
            f"<a>\nFix.\n## Submission\nOnce your edits are made, run exactly:\n\n{fence(WANTED.command)}\n</a>",
        ),
        (
            f"End with `{SUBMIT}`. {MARKER} ends it.",
            "replaced_command_only",
            f"End with `{WANTED.command}`. {WANTED.marker} ends it.",
        ),
        ("Fix.", "added", f"Fix.\n\n## Submission\nOnce your edits are made, run exactly:\n\n{fence(WANTED.command)}"),
        (f"Say {MARKER} at the end.", "failed", None),
    ],
)
def test_each_rewrite_mode_touches_only_the_opening(profile, task, mode, rewritten):
    later = {"role": "assistant", "content": f"I will say {MARKER}."}
    messages, contract = rewrite_instructions([{"role": "user", "content": task}, later], WANTED, profile)
    assert messages == [{"role": "user", "content": rewritten or task}, later]
    assert (contract.mode, contract.command) == (mode, WANTED.command if rewritten else "")


def test_a_marker_that_survives_outside_its_section_fails_the_rewrite(profile):
    task = f"1. Fix.\n2. Run `{SUBMIT}`.\n## Submission\n{fence(SUBMIT)}"
    messages, contract = rewrite_instructions([{"role": "user", "content": task}], WANTED, profile)
    assert (contract.mode, contract.command, messages[0]["content"]) == ("failed", SUBMIT, task)


@pytest.mark.parametrize(
    ("command", "changes", "paths"),
    [
        ("sed -i 's/a b/c/' src/a.py", True, ["src/a.py"]),
        ("cd x && sed -E -i.bak -e 's/a/b/' -e 1d a.py b.py", True, ["a.py", "b.py"]),
        ("cat <<'EOF' > a.py\nsed -i 1d other.py\nEOF", True, []),
        ("grep 'sed -i' a.py 2>/dev/null", False, []),
        ("sed -n '1,5p' a.py > /tmp/x", False, []),
        ("git diff > patch.txt", False, []),
        ("echo 'a > b'", False, []),
        ("# don't break it\nsed -i 's/#//' a.py  # it's safe", True, ["a.py"]),
        ("for f in a b; do sed -i 1d $f; done", True, ["$f"]),
        ("grep -l x . | xargs -r sed -i 1d", True, []),
        ("# is x > y\ngit diff > /testbed/patch.txt", False, []),
    ],
)
def test_edits_are_read_from_a_commands_words(command, changes, paths):
    assert (edits(command), sed_paths(command)) == (changes, paths)


@pytest.mark.parametrize(("commands", "at"), [("abcab", None), ("abab", 4), ("abcdefgggg", 10), ("abcdefggg", None)])
def test_a_loop_is_half_repeats_or_four_in_a_row(profile, commands, at):
    assert first_loop_turn([turn(command) for command in commands], profile.loop) == at


@pytest.mark.parametrize("limit", [850, 1200, 2000])
def test_a_long_prefix_keeps_its_task_its_last_edit_and_its_request(profile, limit):
    renderer, messages = Renderer(tiny.make_tokenizer(), RenderSettings()), trajectory(1)["messages"][:-2]
    request = {"role": "user", "content": f"Now rename it, then run `{SUBMIT}`."}
    reads = [{"role": "assistant", "content": turn("cat big.py")}, {"role": "user", "content": "line\n" * 900}] * 6
    fitted = ContextWindow(renderer, profile).fit([*messages, request, *reads], limit)
    text = renderer.prompt_text(fitted)
    assert len(renderer.prompt(fitted)) <= limit
    assert all(part in text for part in (messages[1]["content"], request["content"], "sed -i '2s/1/2/'", "cat big.py"))
    assert "<think>" not in text
    assert ContextWindow(renderer, profile).fit(messages, 100) is None


@pytest.mark.parametrize(
    ("kind", "turns", "text", "reward"),
    [
        ("submit", 6, turn(SUBMIT), 1),
        ("submit", 6, turn(f"echo {MARKER}"), 0.4 - 0.5),
        ("edit", 2, turn(SUBMIT), 0.4 - 0.5),
        ("edit", 2, turn("sed -i 1d pkg/part1.py"), 1),
        ("edit", 2, turn("sed -i 1d pkg/part1.py", thought=""), 0.8),
        ("edit", 2, turn("sed -i 1d pkg/part1.py") + fence("ls"), 0.8),
        ("edit", 2, turn("sed -i 1d pkg/other.py"), 0.4 - 0.5),
        ("edit", 2, turn("sed -i '1i # per wiki/limits.md' pkg/part1.py"), 1 - 0.5),
        ("edit", 2, turn("sed -i 1d pkg/part1.py") + "<think> But", 0.2),
        ("submit", 6, turn(SUBMIT) + "<think>Done.</think>", 0.2),
        ("edit", 2, turn("echo x >> pkg/part1.py"), 0.4),
        ("explore", 2, turn("head pkg/part1.py"), 1),
        ("explore", 2, turn("cat pkg/part1.py"), 0.4 - 0.5),
        ("explore", 2, turn("head pkg/part1.py") + "<|im_start|>", -1),
    ],
)
def test_the_reward_adds_up_its_rules(profile, kind, turns, text, reward):
    row = {
        "messages": trajectory(1)["messages"][: 2 + 2 * turns],
        "kind": kind,
        "submit_command": SUBMIT,
        "completion": "",
    }
    assert turn_reward(text, False, row, profile) == pytest.approx(reward)
    assert turn_reward(text, True, row, profile) == -1


def test_the_reward_does_not_count_a_file_in_earlier_reasoning_as_seen(profile):
    messages = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": turn("ls", "Is it a/b.py?")}]
    row = {"messages": messages, "kind": "edit", "completion": ""}
    assert turn_reward(turn("sed -i 1d a/b.py"), False, row, profile) == pytest.approx(0.4 - 0.5)


def test_a_profile_changes_single_keys_and_names_a_wrong_one(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: albedo\ngenesis: me/model\nduel: {margin: 0.1}\n")
    mine = load_profile(file)
    assert (mine.duel.margin, mine.duel.top_k, mine.genesis_revision) == (0.1, 20, None)
    assert mine.submission == load_profile("albedo").submission
    file.write_text("duel: {margn: 0.1}\n")
    with pytest.raises(TiltyardError, match="Did you mean 'margin'"):
        load_profile(file)


def test_what_the_packs_teach_is_no_loop_under_any_tail(profile):
    tails = set()
    for salt in range(12):
        sample, target = synthetic_sample("a.py", "0", str(salt), profile)
        script = ScriptedAgent(sample)
        for number in range(8):
            script.add_turn("edit", turn(f"sed -i '1i # {number}' a.py"), "")
            script.submit(target.path)
        tails.add(sample.contract.needs_patch)
        assert first_loop_turn([step.completion for step in script.turns], profile.loop) is None
    assert tails == {True, False}


def test_a_fence_inside_a_here_document_cuts_the_command_off():
    assert is_cut_off(command_of(turn("cat > README.md <<'EOF'\n```python\nx\n```\nEOF")))
    assert not is_cut_off(command_of(turn("cat > README.md <<'EOF'\nx\nEOF")))
