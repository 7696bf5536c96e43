"""The sandbox's limits hold for everything that a command starts. Each case needs at most about 100 MB."""

import shlex
from contextlib import closing

import pytest

from tiltyard.environments.episodes import EnvironmentFailed
from tiltyard.environments.sandbox import Sandbox

MEMORY_MB = 48


def python(program):
    return f"python3 -S -c {shlex.quote(f'import mmap, os, socket, time{chr(10)}{program}')}"


def hold(megabytes):
    return python(f"held = b'1' * ({megabytes} << 20); time.sleep(20)")


@pytest.fixture
def sandbox(sandboxed, tmp_path):
    (tmp_path / ".git").touch()
    with closing(Sandbox(tmp_path, "/work", seconds=30, memory_mb=MEMORY_MB, output_bytes=1000)) as opened:
        yield opened


@pytest.mark.parametrize(
    "start",
    [
        "setsid bash -c 'touch started; sleep 30' &",
        "(setsid bash -c '(touch started; sleep 30) &' &)",
        "set -m; (trap '' TERM HUP; touch started; sleep 30) &",
        # This job moves to a new process, in a new session, every few milliseconds.
        python("for _ in range(999):\n    os.fork() and os._exit(0)\n    os.setsid()\n    open('started', 'w')"),
    ],
)
def test_a_job_ends_with_its_command(sandbox, start):
    assert sandbox.run(f"{start}\nuntil [ -e started ]; do sleep 0.01; done") == (0, "")
    assert sorted(sandbox.run("cat /proc/[0-9]*/comm; :")[1].split()) == ["bash", "bash", "timeout"]


@pytest.mark.parametrize("command", ["setsid sleep 30 & wait", "kill -STOP $PPID; sleep 30"])
def test_a_command_is_stopped_on_time_and_the_sandbox_goes_on(sandboxed, tmp_path, command):
    with closing(Sandbox(tmp_path, "/work", seconds=1, memory_mb=MEMORY_MB, output_bytes=1000)) as sandbox:
        assert sandbox.run(command) == (124, "[the command was stopped after 1 seconds]")
        assert sorted(sandbox.run("cat /proc/[0-9]*/comm; :")[1].split()) == ["bash", "bash", "timeout"]


EXCESSES = {
    "several processes": f"for _ in 1 2 3; do setsid {hold(20)} & done; sleep 20",
    "a file and a process": f"head -c 30M /dev/zero >file; {hold(20)}",
    "files in several folders": "head -c 30M /dev/zero >file; head -c 11M /dev/zero | tee /dev/shm/file >/tmp/file",
    "a deleted file": f"exec 3>file; rm file; head -c 30M /dev/zero >&3; {hold(20)}",
    "empty files": python("for name in range(60_000): open(str(name), 'w')"),
    "shared memory that no process has resident": python(
        "os.fork(); os.fork(); held = mmap.mmap(-1, 20 << 20)\n"
        "for at in range(20): held.write(bytes(1 << 20)); held.madvise(mmap.MADV_DONTNEED)\n"
        "time.sleep(20)"
    ),
    "socket buffers": python("held = [socket.socketpair() for _ in range(200)]; time.sleep(20)"),
}


@pytest.mark.parametrize("case", EXCESSES)
def test_everything_counts_against_the_memory_limit(sandbox, case):
    with pytest.raises(EnvironmentFailed, match=f"used more than {MEMORY_MB} MB"):
        sandbox.run(EXCESSES[case])
    with pytest.raises(EnvironmentFailed):
        sandbox.run("true")


def test_shared_memory_below_the_limit_works_and_counts_once(sandbox):
    program = "held = mmap.mmap(-1, 20 << 20); held.write(b'1' * 9); os.fork(); os.fork(); time.sleep(0.2)"
    assert sandbox.run(f"head -c 8M /dev/zero >/dev/shm/file && {python(program)}") == (0, "")


@pytest.mark.parametrize("command", [python("os.memfd_create('file')"), "ipcmk -M 4096", "ipcmk -Q", "ipcmk -S 1"])
def test_memory_that_could_not_be_counted_is_refused(sandbox, command):
    status, output = sandbox.run(command)
    assert status == 1
    assert "Function not implemented" in output
