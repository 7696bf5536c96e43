"""A real shell in bubblewrap. This is the only place where a model's command runs.

The sandbox sees the host's /usr, read-only, and a copy of the repository in memory; it has no network, no home and none
of the host's environment. Nothing that it writes reaches a disk. Its first process is a loop that takes one command a
line, and the kernel lets nothing inside the sandbox kill that process.
"""

import base64
import os
import select
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tiltyard.core.errors import TiltyardError
from tiltyard.generation.episodes import EnvironmentFailed

_PROCESSES, _SETUP_SECONDS, _GRACE_SECONDS, _POLL_SECONDS, _SCRATCH_BYTES = 256, 300, 10, 0.05, 2**24
_KILLED = 137
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "PAGER": "cat"}
# Arguments: seconds, kilobytes of memory, bytes of output. Each answer is "status size base64-of-output".
_DRIVER = r"""
cp -R --preserve=mode,timestamps /seed/. . || exit 1
chmod -R u+w .
exec 2>/dev/null
[ -e .git ] || { git init . && git add -A && git -c user.name=a -c user.email=a@localhost commit -m start; } >/dev/null
echo 0 0
while IFS= read -r line; do
    base64 -d <<<"$line" >/run/command
    (ulimit -v "$2" -c 0; exec timeout -s KILL "$1" bash -c 'eval "$(</run/command)"') </dev/null &>/run/output &
    wait $!
    status=$?
    kill -KILL -- -$!  # timeout leads a process group, which holds whatever the command left running.
    echo "$status $(wc -c </run/output || echo 0) $(head -c "$3" /run/output | base64 -w0)"
    rm -rf /run/*
done
"""


class Sandbox:
    def __init__(self, seed: Path, workdir: str, seconds: float, memory_mb: int, output_bytes: int) -> None:
        """`seed` is copied to `workdir`. The sandbox dies with the thread that calls this."""
        self.seconds, self.memory_mb, self.output_bytes = seconds, memory_mb, output_bytes
        if not (program := shutil.which("bwrap")):
            raise TiltyardError(
                "The sandbox needs bubblewrap, and a model's code never runs without it. "
                "Install it (apt install bubblewrap)."
            )
        with tempfile.TemporaryFile() as errors:
            pipe, words = subprocess.PIPE, [program, *self._arguments(seed.resolve(), workdir)]
            self.process = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=errors, env={}, bufsize=0)
            try:
                self._answer(_SETUP_SECONDS)
            except EnvironmentFailed as error:
                errors.seek(0)
                reason = errors.readline(300).decode(errors="replace").strip() or error
                raise TiltyardError(
                    f"The sandbox did not start ({reason}), and commands never run without it. It needs bubblewrap "
                    "0.8, user namespaces, and --memory-mb above the repository's size."
                ) from error

    def run(self, command: str, shown: int | None = None) -> tuple[int, str]:
        """Its status, and its output with a note of any limit that it met. `shown` is a lower limit on the output."""
        began, shown = time.monotonic(), shown or self.output_bytes
        status, size, printed = self._execute(command)
        output = printed[:shown].decode(errors="replace")
        if size > shown:
            output += f"\n[... the output stops after {shown:,} bytes ...]"
        if status == _KILLED and time.monotonic() - began >= self.seconds:
            return 124, f"{output}\n[the command was stopped after {self.seconds:g} seconds]".lstrip()
        return status, output

    def close(self) -> None:
        self.process.kill()  # The sandbox dies with its parent, and every process in it with its first.
        self.process.communicate()

    def _arguments(self, seed: Path, workdir: str) -> list[str]:
        words = ["--unshare-all", "--unshare-user", "--disable-userns", "--uid", "1000", "--gid", "1000"]
        words += ["--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1", "--hostname", "sandbox"]
        for path in map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")):
            words += ["--ro-bind-try", str(path), str(path)]
        words += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", str(seed), "/seed"]
        scratch = dict.fromkeys(["/run", "/dev/shm"], _SCRATCH_BYTES)
        for place, size in (scratch | {"/tmp": self.memory_mb * 2**18, workdir: self.memory_mb * 2**20}).items():
            words += ["--size", str(size), "--tmpfs", place]
        words += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", workdir, "--clearenv"]
        words += [word for pair in _ENVIRONMENT.items() for word in ("--setenv", *pair)]
        limits = (self.seconds, self.memory_mb * 2**10, self.output_bytes)
        return [*words, "bash", "-c", _DRIVER, "driver", *map(str, limits)]

    def _execute(self, command: str) -> tuple[int, int, bytes]:
        assert self.process.stdin
        try:
            self.process.stdin.write(base64.b64encode(command.encode(errors="replace")) + b"\n")
            status, size, *output = self._answer(self.seconds + _GRACE_SECONDS).split()
            return int(status), int(size), base64.b64decode(b"".join(output))
        except (OSError, ValueError) as error:
            raise EnvironmentFailed("the command broke the sandbox's shell") from error

    def _answer(self, seconds: float) -> bytes:
        assert self.process.stdout
        deadline, line = time.monotonic() + seconds, b""
        while not line.endswith(b"\n"):
            fault = None
            if select.select([self.process.stdout], [], [], _POLL_SECONDS)[0]:
                line += (more := os.read(self.process.stdout.fileno(), 2**16))
                fault = None if more and len(line) < 2 * self.output_bytes + 100 else "stopped answering"
            else:
                fault = self._excess()
            if fault or time.monotonic() > deadline:
                self.close()
                raise EnvironmentFailed(f"the sandbox {fault or 'stopped answering'}")
        return line

    def _excess(self) -> str | None:
        """The kernel limits each process. What they come to together is watched from here."""
        members, used = [], 0
        with suppress(psutil.Error):
            members = psutil.Process(self.process.pid).children(recursive=True)
        for member in members:
            with suppress(psutil.Error):
                used += member.memory_info().rss
        if len(members) > _PROCESSES:
            return f"ran more than {_PROCESSES} processes"
        return f"used more than {self.memory_mb} MB" if used > self.memory_mb * 2**20 else None
