"""A real shell in bubblewrap. This is the only place where a model's command runs.

The sandbox sees the host's /usr, read-only, and a copy of the repository in memory; it has no network, no home and none
of the host's environment. Nothing that it writes reaches a disk. Its first process is the driver, a loop that takes
one command a line. The kernel lets nothing inside the sandbox kill it, and between commands it is the only process.
"""

import base64
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tiltyard.core.errors import TiltyardError
from tiltyard.environments.episodes import EnvironmentFailed
from tiltyard.environments.sandbox_usage import SandboxUsage, seccomp_filter

_MAX_PROCESSES = 256
_SETUP_SECONDS = 300
_INTERRUPT_AFTER_SECONDS = 0.25
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.02
_SCRATCH_BYTES = 2**24
_READ_BYTES = 2**16
# A command that runs out of time is killed by `timeout`, or else the driver's wait for it is interrupted by SIGUSR1.
_STOPPED_STATUSES = (128 + 9, 128 + 10)
_TIMED_OUT_STATUS = 124  # As `timeout` reports it.
_READ_ONLY_PATHS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "PAGER": "cat"}
# Arguments: seconds, kilobytes of memory, bytes of output. Each answer is "status size base64-of-output".
_DRIVER = r"""
cp -R --preserve=mode,timestamps /seed/. . || exit 1
chmod -R u+w .
exec 2>/dev/null
[ -e .git ] || {
    git init . && git add -A && git -c gc.auto=0 -c maintenance.auto=false -c user.name=a -c user.email=a@localhost \
        commit -m start
} >/dev/null
trap : USR1
echo 0 0
while IFS= read -r line; do
    base64 -d <<<"$line" >/run/command
    (ulimit -v "$2" -c 0; exec timeout -s KILL "$1" bash -c 'eval "$(</run/command)"') </dev/null &>/run/output &
    wait $!
    status=$?
    kill -KILL -- -$!  # timeout leads a process group, which holds most of what the command left running.
    # The rest left that group. This /proc lists only the sandbox, and signal 0 asks whether anything is still there.
    while kill -0 -1; do
        for process in /proc/[0-9]*; do
            [ "$process" = /proc/1 ] || kill -KILL -- "${process#/proc/}" "-${process#/proc/}"
        done
    done
    answer="$status $(wc -c </run/output || echo 0) $(head -c "$3" /run/output | base64 -w0)"
    rm -rf /run/*
    echo "$answer"
done
"""


class Sandbox:
    """A shell whose files last from one command to the next, while its processes do not.

    A command that runs out of time is stopped, and the sandbox goes on. If its processes and files together pass
    `memory_mb`, the sandbox is closed and `run` raises `EnvironmentFailed`.
    """

    def __init__(self, repository: Path, workdir: str, seconds: float, memory_mb: int, output_bytes: int) -> None:
        """Start a sandbox with a copy of the folder `repository` at `workdir`. It dies with the thread that calls this.

        `seconds` and `output_bytes` limit each command.
        """
        self.seconds = seconds
        self.memory_mb = memory_mb
        self.output_bytes = output_bytes
        program = shutil.which("bwrap")
        if not program:
            raise TiltyardError(
                "The sandbox needs bubblewrap, and a model's code never runs without it. "
                "Install it (apt install bubblewrap)."
            )
        memory_bytes = memory_mb * 2**20
        tmpfs_sizes = {"/run": _SCRATCH_BYTES, "/dev/shm": _SCRATCH_BYTES, "/tmp": memory_bytes // 4}
        tmpfs_sizes[workdir] = memory_bytes
        with tempfile.TemporaryFile() as errors, tempfile.TemporaryFile() as seccomp:
            seccomp.write(seccomp_filter())
            seccomp.seek(0)
            arguments = self._bwrap_arguments(repository.resolve(), workdir, tmpfs_sizes)
            self.process = subprocess.Popen(
                [program, "--seccomp", str(seccomp.fileno()), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[seccomp.fileno()],
                env={},
                bufsize=0,
            )
            try:
                self._wait_until_ready(list(tmpfs_sizes))
            except (EnvironmentFailed, OSError, psutil.Error) as error:
                self.close()
                errors.seek(0)
                reason = errors.readline(300).decode(errors="replace").strip() or error
                raise TiltyardError(
                    f"The sandbox did not start ({reason}), and commands never run without it. It needs bubblewrap "
                    "0.8, user namespaces, and --memory-mb above the repository's size."
                ) from error

    def run(self, command: str, max_bytes: int | None = None) -> tuple[int, str]:
        """Run a command. Return its exit status, and its output with a note of any limit that it met.

        `max_bytes` cuts the output to fewer bytes than `output_bytes`.
        """
        start = time.monotonic()
        max_bytes = max_bytes or self.output_bytes
        try:
            status, size, printed = self._execute(command)
        except (OSError, ValueError) as error:
            self.close()
            raise EnvironmentFailed("the command broke the sandbox's shell") from error
        except BaseException:  # Nothing may run on unwatched.
            self.close()
            raise
        output = printed[:max_bytes].decode(errors="replace")
        if size > max_bytes:
            output += f"\n[... the output stops after {max_bytes:,} bytes ...]"
        if status in _STOPPED_STATUSES and time.monotonic() - start >= self.seconds:
            return _TIMED_OUT_STATUS, f"{output}\n[the command was stopped after {self.seconds:g} seconds]".lstrip()
        return status, output

    def close(self) -> None:
        """Stop every process in the sandbox, and discard its files. It may be called more than once."""
        self.process.kill()  # The sandbox dies with its parent, and every process in it with its first.
        with suppress(ValueError):  # It is closed already.
            self.process.communicate()

    def _bwrap_arguments(self, repository: Path, workdir: str, tmpfs_sizes: dict[str, int]) -> list[str]:
        # An unprivileged user in namespaces of its own, with the driver as process 1.
        arguments = ["--unshare-all", "--unshare-user", "--disable-userns", "--uid", "1000", "--gid", "1000"]
        arguments += ["--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1", "--hostname", "sandbox"]

        # The host's programs and the repository are read-only. All that is writable lies in memory.
        for path in _READ_ONLY_PATHS:
            arguments += ["--ro-bind-try", path, path]
        arguments += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", str(repository), "/seed"]
        for mount, size in tmpfs_sizes.items():
            arguments += ["--size", str(size), "--tmpfs", mount]
        arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", workdir]

        arguments.append("--clearenv")
        for name, value in _ENVIRONMENT.items():
            arguments += ["--setenv", name, value]
        limits = (self.seconds, self.memory_mb * 2**10, self.output_bytes)
        return [*arguments, "bash", "-c", _DRIVER, "driver", *map(str, limits)]

    def _wait_until_ready(self, tmpfs_mounts: list[str]) -> None:
        """Wait until the driver has copied the files, and start to measure the sandbox."""
        if not self._read(_SETUP_SECONDS):
            raise EnvironmentFailed("the sandbox stopped answering")
        [self.driver] = psutil.Process(self.process.pid).children()
        self.usage = SandboxUsage(self.driver.pid, tmpfs_mounts)
        self._check_usage()

    def _execute(self, command: str) -> tuple[int, int, bytes]:
        """Return the command's status, the size of its output, and as much of that as is kept."""
        assert self.process.stdin
        self.process.stdin.write(base64.b64encode(command.encode(errors="replace")) + b"\n")
        deadline = time.monotonic() + self.seconds
        max_line_bytes = 2 * self.output_bytes + 100  # Ample for the output in base64, its size and the status.
        line = b""
        while not line.endswith(b"\n"):
            line += self._read(_POLL_SECONDS)
            self._check_usage()
            overdue = time.monotonic() - deadline
            if overdue > _GRACE_SECONDS or len(line) > max_line_bytes:
                raise EnvironmentFailed("the sandbox stopped answering")
            if overdue > _INTERRUPT_AFTER_SECONDS and not line:  # The command may have suspended its `timeout`.
                with suppress(psutil.Error):
                    self.driver.send_signal(signal.SIGUSR1)
        if len(self.usage.processes()) > 1:  # The line was not the driver's, which answers only when it is alone.
            raise EnvironmentFailed("the command broke the sandbox's shell")
        status, size, *output = line.split()
        return int(status), int(size), base64.b64decode(b"".join(output))

    def _read(self, seconds: float) -> bytes:
        """Return what the driver writes within `seconds`, which may be nothing."""
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            return b""
        data = os.read(self.process.stdout.fileno(), _READ_BYTES)
        if not data:
            raise EnvironmentFailed("the sandbox stopped answering")
        return data

    def _check_usage(self) -> None:
        """Raise if the sandbox as a whole is over a limit. The kernel limits only each process and each folder."""
        if len(self.usage.processes()) > _MAX_PROCESSES:
            raise EnvironmentFailed(f"the sandbox ran more than {_MAX_PROCESSES} processes")
        if self.usage.memory_bytes() > self.memory_mb * 2**20:
            raise EnvironmentFailed(f"the sandbox used more than {self.memory_mb} MB")
