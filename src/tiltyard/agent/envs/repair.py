"""An environment in which an agent repairs a program, and tests that it never sees say whether it did.

Nothing in the agent's own sandbox is trusted. Its edits to source files are carried to a fresh one, and tested there.
"""

import base64
import io
import re
import shlex
import tarfile
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from tiltyard.agent.turns.protocol import NO_COMMAND, bash, command_of, is_submission, observation
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Message, Row
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import CALLS, FAILED_CALLS, Environment, EnvironmentFailed
from tiltyard.generation.sandbox import Sandbox
from tiltyard.scoring.programs import passes, tests_of

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_SYSTEM = (
    f"Repair the code in the working folder. Each reply runs one bash block. When it is right, reply:\n{bash(SUBMIT)}"
)
_WORKDIR, _EDITS_BYTES = "/testbed", 2**22
# Tests, and the files that tell a runner which tests there are.
_PROTECTED = (
    *("test", "tests", "__tests__", "spec", "test_*", "*_test.*", "*.test.*", "*.spec.*", "conftest.py", ".*"),
    *("pytest.ini", "tox.ini", "setup.cfg", "pyproject.toml", "package.json", "Cargo.toml", "Makefile"),
)
# A status of 0 is not enough, since code under test can exit. These end pytest, unittest, Jest, Mocha, Cargo and Go.
_SUCCESS = r"(?m)\b[1-9]\d* (passed|passing)\b|^OK\b|^ok\s"
_SKIPPED = re.compile(r"(\d{1,9}) (?:skipped|xfailed|ignored|pending)|(?:skipped|expected failures)=(\d{1,9})")
_CHANGED = "find . -name .git -prune -o -name __pycache__ -prune -o -type f -cnewer /tmp/.began -print0"
Files = dict[str, bytes]


class Repair(Environment):
    """A row has a `repository` folder or one `program`, and a `test_command` or a list of `tests`."""

    _task_columns = ("repository", "program", "test_command", "tests", "hidden")

    def __init__(
        self, command_seconds: float = 30, test_seconds: float = 300, memory_mb: int = 2048, output_chars: int = 10_000
    ) -> None:
        self.command_seconds, self.test_seconds = command_seconds, test_seconds
        self.memory_mb, self.output_chars, self._submitted = memory_mb, output_chars, False

    def reset(self, row: Row) -> Row:
        self.row, self._tests, self._hidden = row, tests_of(row), _hidden_files(row)
        if bool(row.cell("repository")) == bool(row.cell("program")) or not (
            row.cell("test_command") or (self._tests and row.cell("program"))
        ):
            raise TiltyardError(f"{row.where}: a task needs a repository and a test_command, or a program and tests.")
        self._sandbox = self._open(self.command_seconds)
        self._sandbox.run("touch /tmp/.began")
        talk = [message for message in row.prompt if message["role"] != "system" and message["content"]]
        talk = talk or [{"role": "user", "content": "A test fails. Find the fault."}]
        return replace(row, messages=[{"role": "system", "content": _SYSTEM}, *talk], text=None, start=len(talk) + 1)

    def step(self, said: Answer) -> list[Message] | None:
        self._submitted = not said.cut_short and is_submission(said.whole, SUBMIT)
        if self._submitted or said.cut_short:
            return None
        command, status, output = command_of(said.whole), 2, NO_COMMAND
        self.counts.update([CALLS] if command else [CALLS, FAILED_CALLS, "no command"])
        try:
            status, output = self._sandbox.run(command, self.output_chars) if command else (status, output)
        except EnvironmentFailed:  # The command did it, so the episode counts as lost.
            self.counts.update([FAILED_CALLS, "broke the sandbox"])
            return None
        return [{"role": "user", "content": observation("returncode", output, status)}]

    def reward(self) -> float:
        if not self._submitted:
            return 0.0
        if not (edits := self._edits()):
            self.counts["submitted no edit"] += 1
            return 0.0
        solved, skipped = self._test(edits)
        if not solved:
            return 0.0
        solved_before, skipped_before = self._test({})
        cheap = ["passes unrepaired"] * solved_before + ["skipped tests"] * (skipped > skipped_before)
        self.counts.update(cheap)
        return float(not cheap)

    def close(self) -> None:
        self._sandbox.close()

    def _open(self, seconds: float) -> Sandbox:
        with tempfile.TemporaryDirectory() as folder:
            if not (named := self.row.cell("repository")):
                Path(folder, "program.py").write_bytes(self._original("program.py") or b"")
            elif not self.row.path(named).is_dir():
                raise TiltyardError(f"{self.row.where}: the repository {named} is not a folder.")
            return Sandbox(
                self.row.path(named) if named else Path(folder), _WORKDIR, seconds, self.memory_mb, _EDITS_BYTES
            )

    def _original(self, name: str) -> bytes | None:
        if not (named := self.row.cell("repository")):
            return str(self.row.cell("program")).encode() if name == "program.py" else None
        file = (root := self.row.path(named).resolve()) / name
        return file.read_bytes() if file.resolve() == file and file.is_relative_to(root) and file.is_file() else None

    def _edits(self) -> Files:
        """Of files that were there from the start. A new one could stand in for the test runner."""
        edits: Files = {}
        named = {PurePosixPath(word).as_posix() for word in str(self.row.cell("test_command") or "").split()}
        with suppress(EnvironmentFailed, ValueError, OSError, tarfile.TarError):
            packed = self._sandbox.run(f"{_CHANGED} | tar --null -T - -c 2>/dev/null | base64 -w0")[1]
            with tarfile.open(fileobj=io.BytesIO(base64.b64decode(packed)), mode="r:") as archive:
                for member in (one for one in archive if one.isreg() and one.size < _EDITS_BYTES):
                    path = PurePosixPath(member.name)
                    kept = any(fnmatch(part, pattern) for part in path.parts for pattern in _PROTECTED)
                    after = (archive.extractfile(member) or io.BytesIO()).read()
                    if self._original(str(path)) in (None, after):
                        continue
                    if kept or str(path) in named - {"program.py"}:
                        self.counts["edited the tests"] += 1
                    else:
                        edits[str(path)] = after
        return edits

    def _test(self, edits: Files) -> tuple[bool, int]:
        """(whether the tests pass, how many were skipped)."""
        if not (command := self.row.cell("test_command")):
            program = edits.get("program.py", self._original("program.py")) or b""
            return passes(program.decode(errors="replace"), self._tests), 0
        with closing(self._open(self.test_seconds)) as sandbox, suppress(EnvironmentFailed):
            for name, content in (edits | self._hidden).items():
                path, text = shlex.quote(f"./{name}"), base64.b64encode(content).decode()
                sandbox.run(f'mkdir -p "$(dirname {path})" && base64 -d <<<"{text}" >{path}')
            # Bytecode in the copy may be taken for current, if an edit left its source the same size.
            status, output = sandbox.run(f"export PYTHONPYCACHEPREFIX=/tmp/bytecode\n{command}")
            finished = bool(re.search(self.row.cell("success") or _SUCCESS, output))
            self.counts.update(["tests ended early"] * (not status and not finished))
            return not status and finished, sum(int(one or other) for one, other in _SKIPPED.findall(output))
        return False, 0


def _hidden_files(row: Row) -> Files:
    """The folder that is laid over the repository for the test alone."""
    if not (named := row.cell("hidden")):
        return {}
    folder, repository = row.path(named).resolve(), row.cell("repository")
    if not folder.is_dir() or (repository and folder.is_relative_to(row.path(repository).resolve())):
        raise TiltyardError(f"{row.where}: hidden must be a folder outside the repository, which the agent can read.")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
