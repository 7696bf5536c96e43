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
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath

import joblib
import psutil

from tiltyard.agent.turns.protocol import NO_COMMAND, NO_COMMAND_EXIT_CODE, bash, command_of, is_submission, observation
from tiltyard.contestants.contestant import Answer
from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Message, Row
from tiltyard.environments.episodes import CALLS, FAILED_CALLS, Environment, EnvironmentFailed
from tiltyard.environments.sandbox import Sandbox
from tiltyard.scoring.programs import parse_tests, passes_tests

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_SYSTEM = (
    f"Repair the code in the working folder. Each reply runs one bash block. When it is right, reply:\n{bash(SUBMIT)}"
)
_WORKDIR = "/testbed"
_PROGRAM_FILE = "program.py"
_MAX_EDIT_BYTES = 2**22
# A round's commands start together. With many more of them than cores, quick ones would run out of time.
_OPEN_PER_CORE = 4
_MAX_OPEN = 64
# Tests, and the files that tell a runner which tests there are.
_PROTECTED = (
    *("test", "tests", "__tests__", "spec", "test_*", "*_test.*", "*.test.*", "*.spec.*", "conftest.py", ".*"),
    *("pytest.ini", "tox.ini", "setup.cfg", "pyproject.toml", "package.json", "Cargo.toml", "Makefile"),
)
# A status of 0 is not enough, since code under test can exit. These end pytest, unittest, Jest, Mocha, Cargo and Go.
_SUCCESS = r"(?m)\b[1-9]\d* (passed|passing)\b|^OK\b|^ok\s"
_SKIPPED = re.compile(r"(\d{1,9}) (?:skipped|xfailed|ignored|pending)|(?:skipped|expected failures)=(\d{1,9})")
# Prints, as a tar archive in base64, the files that changed since the episode began.
_ARCHIVE_CHANGED_FILES = (
    "find . -name .git -prune -o -name __pycache__ -prune -o -type f -cnewer /tmp/.began -print0"
    " | tar --null -T - -c 2>/dev/null | base64 -w0"
)
# The contents of files, by path within the repository.
Files = dict[str, bytes]


@dataclass(frozen=True)
class _TestRun:
    passed: bool
    skipped_tests: int = 0


class Repair(Environment):
    """An episode of repairing code in the sandbox, rewarded by its tests.

    A row has a `repository` folder or one `program`, and a `test_command` or a list of `tests`.
    """

    _task_columns = ("repository", "program", "test_command", "tests", "hidden")

    def __init__(
        self, command_seconds: float = 30, test_seconds: float = 300, memory_mb: int = 2048, output_chars: int = 10_000
    ) -> None:
        self.command_seconds = command_seconds
        self.test_seconds = test_seconds
        self.memory_mb = memory_mb
        self.output_chars = output_chars
        self._submitted = False

    @cached_property
    def max_open(self) -> int:  # type: ignore[override]
        """How many episodes a process may play at once: more than usual where the cores and the memory allow it."""
        by_cores = _OPEN_PER_CORE * joblib.cpu_count()
        by_memory = psutil.virtual_memory().total // (max(1, self.memory_mb) * 2**20)
        by_machine = min(by_cores, by_memory) // ranks.size()
        return int(max(Environment.max_open, min(_MAX_OPEN, by_machine)))

    def reset(self, row: Row) -> Row:
        """Open a sandbox that holds the row's code, and return the row with the agent's instructions."""
        self.row = row
        self._tests = parse_tests(row)
        self._hidden_files = _hidden_files(row)
        has_one_source = bool(row.cell("repository")) != bool(row.cell("program"))
        is_testable = row.cell("test_command") or (self._tests and row.cell("program"))
        if not has_one_source or not is_testable:
            raise TiltyardError(f"{row.where}: a task needs a repository and a test_command, or a program and tests.")
        self._sandbox = self._open_sandbox(self.command_seconds)
        self._sandbox.run("touch /tmp/.began")
        task = [message for message in row.prompt if message["role"] != "system" and message["content"]]
        task = task or [{"role": "user", "content": "A test fails. Find the fault."}]
        messages = [{"role": "system", "content": _SYSTEM}, *task]
        return replace(row, messages=messages, text=None, start=len(messages))

    def step(self, said: Answer) -> list[Message] | None:
        """Run the turn's command and return its observation, or None if the turn submits or is cut off."""
        self._submitted = not said.cut_short and is_submission(said.full_text, SUBMIT)
        if self._submitted or said.cut_short:
            return None
        self.counts[CALLS] += 1
        command = command_of(said.full_text)
        if not command:
            self.counts.update([FAILED_CALLS, "no command"])
            return [{"role": "user", "content": observation("returncode", NO_COMMAND, NO_COMMAND_EXIT_CODE)}]
        try:
            exit_code, output = self._sandbox.run(command, self.output_chars)
        except EnvironmentFailed:  # The command did it, so the episode counts as lost.
            self.counts.update([FAILED_CALLS, "broke the sandbox"])
            return None
        return [{"role": "user", "content": observation("returncode", output, exit_code)}]

    def reward(self) -> float:
        """Return 1 if the submitted edits make failing tests pass without skipping more of them, and else 0."""
        if not self._submitted:
            return 0.0
        edited_files = self._edited_source_files()
        if not edited_files:
            self.counts["submitted no edit"] += 1
            return 0.0
        after = self._run_tests(edited_files)
        if not after.passed:
            return 0.0
        before = self._run_tests(edited_files={})
        objections = []
        if before.passed:
            objections.append("passes unrepaired")
        if after.skipped_tests > before.skipped_tests:
            objections.append("skipped tests")
        self.counts.update(objections)
        return 0.0 if objections else 1.0

    def close(self) -> None:
        """Close the agent's sandbox."""
        self._sandbox.close()

    def _open_sandbox(self, seconds: float) -> Sandbox:
        """Return a new sandbox that holds the row's code as it was at the start."""
        with tempfile.TemporaryDirectory() as temporary:
            if repository := self.row.cell("repository"):
                folder = self.row.path(repository)
                if not folder.is_dir():
                    raise TiltyardError(f"{self.row.where}: the repository {repository} is not a folder.")
            else:
                folder = Path(temporary)
                (folder / _PROGRAM_FILE).write_bytes(self._original_content(_PROGRAM_FILE) or b"")
            return Sandbox(folder, _WORKDIR, seconds, self.memory_mb, _MAX_EDIT_BYTES)

    def _original_content(self, name: str) -> bytes | None:
        """Return what a file held at the start, or None unless it was a plain file inside the repository."""
        repository = self.row.cell("repository")
        if not repository:
            return str(self.row.cell("program")).encode() if name == _PROGRAM_FILE else None
        root = self.row.path(repository).resolve()
        file = root / name
        if file.resolve() == file and file.is_relative_to(root) and file.is_file():
            return file.read_bytes()
        return None

    def _edited_source_files(self) -> Files:
        """Return the files that the agent changed, without tests or new files, which could stand in for the runner."""
        edited: Files = {}
        test_command = str(self.row.cell("test_command") or "")
        in_test_command = {PurePosixPath(word).as_posix() for word in test_command.split()} - {_PROGRAM_FILE}
        with suppress(EnvironmentFailed, ValueError, OSError, tarfile.TarError):
            _, encoded = self._sandbox.run(_ARCHIVE_CHANGED_FILES)
            with tarfile.open(fileobj=io.BytesIO(base64.b64decode(encoded)), mode="r:") as archive:
                for member in archive:
                    if not member.isreg() or member.size >= _MAX_EDIT_BYTES:
                        continue
                    path = PurePosixPath(member.name)
                    content = (archive.extractfile(member) or io.BytesIO()).read()
                    original = self._original_content(str(path))
                    if original is None or original == content:
                        continue
                    is_protected = any(fnmatch(part, pattern) for part in path.parts for pattern in _PROTECTED)
                    if is_protected or str(path) in in_test_command:
                        self.counts["edited the tests"] += 1
                    else:
                        edited[str(path)] = content
        return edited

    def _run_tests(self, edited_files: Files) -> _TestRun:
        """Run the row's tests in a fresh sandbox, on the original code with these files laid over it."""
        command = self.row.cell("test_command")
        if not command:
            program = edited_files.get(_PROGRAM_FILE, self._original_content(_PROGRAM_FILE)) or b""
            return _TestRun(passes_tests(program.decode(errors="replace"), self._tests))
        with closing(self._open_sandbox(self.test_seconds)) as sandbox, suppress(EnvironmentFailed):
            for name, content in (edited_files | self._hidden_files).items():
                path = shlex.quote(f"./{name}")
                encoded = base64.b64encode(content).decode()
                sandbox.run(f'mkdir -p "$(dirname {path})" && base64 -d <<<"{encoded}" >{path}')
            # Bytecode in the copy may be taken for current, if an edit left its source the same size.
            exit_code, output = sandbox.run(f"export PYTHONPYCACHEPREFIX=/tmp/bytecode\n{command}")
            reports_success = bool(re.search(self.row.cell("success") or _SUCCESS, output))
            if exit_code == 0 and not reports_success:
                self.counts["tests ended early"] += 1
            skipped_tests = sum(int(match[1] or match[2]) for match in _SKIPPED.finditer(output))
            return _TestRun(exit_code == 0 and reports_success, skipped_tests)
        return _TestRun(passed=False)


def _hidden_files(row: Row) -> Files:
    """Return the files of the row's `hidden` folder, which are laid over the repository for the test alone."""
    hidden = row.cell("hidden")
    if not hidden:
        return {}
    folder = row.path(hidden).resolve()
    repository = row.cell("repository")
    if not folder.is_dir() or (repository and folder.is_relative_to(row.path(repository).resolve())):
        raise TiltyardError(f"{row.where}: hidden must be a folder outside the repository, which the agent can read.")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
