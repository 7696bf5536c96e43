import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
from loopback import Raw, material, serving
from trajectories import printed, source, trajectory, turn

from tiltyard import TiltyardError, agent
from tiltyard.agent.envs.repair import SUBMIT
from tiltyard.agent.envs.terminals import ReplayTerminal, SandboxTerminal, SimulatedTerminal
from tiltyard.agent.profile import load_profile
from tiltyard.agent.settings import TerminalSettings
from tiltyard.agent.turns.protocol import bash
from tiltyard.contestants.endpoints.judge_client import JudgeClient
from tiltyard.contestants.endpoints.settings import EndpointSettings
from tiltyard.core.storage import read_log
from tiltyard.environments.episodes import EnvironmentFailed


@pytest.fixture
def shell(sample, profile):
    """Open a sandbox, and give a function that runs a command in it."""
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    opened = []

    def start(own=sample, **settings):
        try:
            opened.append(box := SandboxTerminal(own, profile, TerminalSettings(**settings)))
        except TiltyardError as error:
            if "bwrap:" in str(error):
                pytest.skip(f"this system does not let bubblewrap run: {error}")
            raise
        return lambda command: box.run(command, [])

    yield start
    for box in opened:
        box.close()


def test_replay_gives_the_recording_then_known_lines_then_nothing(sample):
    terminal, before = ReplayTerminal(sample, load_profile("albedo")), sample.messages
    assert terminal.run("grep  -n limit pkg/part0.py", before) == printed("1:def limit_0():")
    assert terminal.run("head -n 2 /testbed/pkg/part0.py", before) == printed("def limit_0():\n    return 0")
    assert terminal.run("find .", before) == printed("")
    assert terminal.run("cd pkg && python3 -m unittest", before).startswith("<returncode>1<")
    edited = [*before, {"role": "assistant", "content": turn("sed -i 1d pkg/part0.py")}]
    assert terminal.run("head -n 2 pkg/part0.py", edited) == printed("")


def test_a_simulated_terminal_is_checked_cached_and_never_invented_on_an_outage(sample, profile, tmp_path):
    pytest.importorskip("openai")

    def reply(request):
        lines = 3 if request["model"] == "first" else 2
        return Raw(500) if material(request)["command"] == "ls" else {"exit_code": 0, "output": "x\n" * lines}

    with serving(reply) as server:
        terminal = SimulatedTerminal(
            sample, profile, JudgeClient(EndpointSettings(base_url=server.url, retries=0), tmp_path), None, 99
        )
        terminal.models = ["first", "second"]
        assert terminal.run("head -2 a.py", sample.messages) == printed("x\nx")
        assert [request["model"] for request in server.requests] == ["first"] * 3 + ["second"]
        assert material(server.requests[0])["so_far"] == [{"command": "ls pkg", "printed": printed("part0.py")}]
        assert terminal.run("head -1 a.py", sample.messages) == printed("")
        terminal.models, asked = ["second"], len(server.requests)
        assert (terminal.run("head -2 a.py", sample.messages), len(server.requests)) == (printed("x\nx"), asked)
        with pytest.raises(EnvironmentFailed):
            terminal.run("ls", sample.messages)


def test_the_sandbox_holds_the_files_shown_and_the_edits_made(shell, sample):
    run = shell()
    assert run("cat pkg/part0.py") == printed(source(0))
    assert run("sed -i 1d pkg/part0.py; exit 3") == printed("", 3)
    assert run("wc -l < pkg/part0.py") == printed("4")
    later = replace(sample, messages=trajectory(0)["messages"][:12], recorded=[])
    assert shell(later)("sed -n 2p pkg/part0.py") == printed("    return 1")


def test_the_sandbox_gets_a_copy_of_a_repository_and_nothing_else_of_the_host(shell, tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    (repository / "a.txt").write_text("mine\n")
    (private := tmp_path / "private.txt").write_text("private")
    (repository / "link").symlink_to(private)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MADE_UP_SETTING", "private")
    with serving(lambda request: "reached") as server:
        run, port = shell(repository=repository), server.url.split(":")[2].removesuffix("/v1")
        assert run("cat a.txt && rm a.txt") == printed("mine")
        assert run(f"cat link {private} ~/private.txt 2>/dev/null; echo $MADE_UP_SETTING") == printed("")
        assert run(f"(: </dev/tcp/127.0.0.1/{port}) 2>/dev/null") == printed("", 1)
        assert run("test -w /usr") == printed("", 1)
    assert (repository / "a.txt").read_text() == "mine\n"


def test_the_sandbox_limits_time_output_and_memory(shell):
    run = shell(command_seconds=1, output_chars=100, memory_mb=64)
    assert run("echo begun; sleep 30") == printed("begun\n\n[the command was stopped after 1 seconds]", 124)
    assert run("seq 1000").endswith("[... the output stops after 100 bytes ...]\n</output>")
    assert run("ulimit -v") == printed(str(64 * 1024))
    assert run("dd if=/dev/zero of=/dev/null bs=100M count=1 2>/dev/null") == printed("", 1)
    assert run("sleep 30 & echo $! > job") == printed("")
    assert run("sleep 0.2; test -d /proc/$(cat job)") == printed("", 1)


def test_a_duel_in_the_sandbox_sees_its_own_edit(shell, space):
    shell()
    options = {"environment": "sandbox", "samples": 2, "skip_king": True}
    out = agent.duel(challenger="trajectories:solves", **options, **space).out
    checks = [row["challenger_turns"][-3]["content"] for row in read_log(out / "generated-samples.jsonl")]
    assert checks == [printed("    return 1")] * 2


def test_with_no_sandbox_the_mode_is_refused(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, err = run("chain", "--challenger", "trajectories:good", "--environment", "sandbox")
    assert (code, "needs bubblewrap" in err) == (1, True)


def test_a_search_and_replace_in_the_prefix_has_happened(shell, sample):
    block = "```\npkg/part0.py\n<<<<<<< SEARCH\n:\n    return 0\n=======\n:\n    return '$a & *'\n>>>>>>> REPLACE\n```"
    edit = [{"role": "assistant", "content": block}, {"role": "user", "content": printed("")}]
    run = shell(replace(sample, messages=sample.messages + edit))
    assert run("head -n 2 pkg/part0.py") == printed("def limit_0():\n    return '$a & *'")


def test_a_rollout_that_met_an_outage_is_played_again(space, tmp_path, monkeypatch):
    def down(*_):
        raise EnvironmentFailed("it is down")

    options = {"challenger": "trajectories:reads", "king": "trajectories:reads", "samples": 2, "turns": 2}
    with monkeypatch.context() as patch:
        patch.setattr(ReplayTerminal, "run", down)
        assert agent.duel(out=tmp_path / "duel", **options, **space).n == 0
    assert agent.duel(out=tmp_path / "duel", **options, **space).n == 2


def test_rl_and_duel_play_repair_tasks(sandboxed, space, llama, tmp_path):
    rows = [{"program": f"def f():\n    return {at} + 2\n", "tests": [f"assert f() == {at * 2}"]} for at in (3, 4)]
    tasks = tiny.write_rows(tmp_path / "tasks.jsonl", rows)
    (tmp_path / "mender.py").write_text(
        f"def idle(messages):\n    return {bash('ls')!r}\n\n\ndef mend(messages):\n"
        f"    return {bash(SUBMIT)!r} if len(messages) > 2 else {bash('sed -i s/+/*/ program.py')!r}\n"
    )
    sides = {"challenger": f"{tmp_path}/mender.py:idle", "king": f"{tmp_path}/mender.py:mend"}
    result = agent.duel(**sides, tasks=tasks, samples=2, turns=2, out=tmp_path / "duel", **space)
    assert "Tasks solved: 0.0% against 100.0%" in result.summary
    options = {"max_steps": 1, "prompts": 1, "generations": 2, "max_new_tokens": 3, "holdout": 0, "cpu": True}
    out = agent.rl(model=llama, tasks=tasks, out_dir=tmp_path / "rl", **options, **space).out
    assert (tiny.column(out, "reward_Repair"), tiny.column(out, "turns")) == ([0], [1])


@pytest.mark.parametrize(("cores", "gigabytes", "expected"), [(2, 512, 16), (8, 512, 32), (64, 48, 24), (64, 512, 64)])
def test_more_repairs_play_at_once_where_cores_and_memory_allow(cores, gigabytes, expected, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=gigabytes * 2**30))
    assert agent.Repair().max_open == expected
