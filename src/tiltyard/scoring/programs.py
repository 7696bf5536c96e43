"""The `tests` metric: a Python program runs in the sandbox, and its results are compared outside it.

The sandbox gets only the left side of `assert f(x) == literal`. So a program cannot read what is expected, and gains
nothing by exiting early or by returning an object that equals everything.
"""

import ast
import json
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tiltyard.contestants.contestant import Answer
from tiltyard.core.errors import TiltyardError
from tiltyard.core.syntax import literal_eval, parse_python
from tiltyard.data.rows.row import Row
from tiltyard.environments.episodes import EnvironmentFailed
from tiltyard.environments.sandbox import Sandbox
from tiltyard.scoring.reading import extract_code

_TIMEOUT_SECONDS = 10
_MEMORY_MB = 2048
_MAX_OUTPUT_BYTES = 2**20
_COMMAND_NOT_FOUND = 127
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)

# This runs in the sandbox. It executes the steps in one namespace, and prints the list of their values.
_RUNNER = """
import json, os

def plain(value):
    # A subclass such as Counter is not printed as a literal, so it is turned into the built-in type.
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(map(plain, value))
    return value

steps = json.load(open("steps.json"))
namespace = {"__name__": "program"}
# The values go to a copy of standard output, and whatever the program prints is discarded.
output = open(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
os.dup2(1, 2)
values = [plain(eval(compile(code, "program", mode), namespace)) for mode, code in steps]
print(values, file=output, flush=True)
"""


@dataclass
class _Step:
    """Code for the sandbox to run, and the value that it must give. A statement gives None."""

    mode: Literal["exec", "eval"]
    code: str
    expected: Any = None


def has_tests(row: Row) -> bool:
    """Return whether the metric can use this row."""
    return bool(parse_tests(row))


def passes_row_tests(answer: Answer, row: Row) -> float:
    """Return 1 if the code in the answer passes all of the row's tests."""
    return float(passes_tests(extract_code(answer.full_text), parse_tests(row)))


def parse_tests(row: Row) -> list[ast.stmt]:
    """Return a row's tests as statements, after any that set them up in MBPP's columns. Empty if it has no tests."""
    tests = row.cell("tests", "test_list")
    if not tests:
        return []
    statements = []
    try:
        for cell in (row.cell("test_imports"), row.cell("test_setup_code"), tests):
            for source in _sources_in(cell):
                statements += parse_python(source).body
    except _PARSE_ERRORS as error:
        raise TiltyardError(f"{row.where}: its tests are not Python ({error}). Give a list of assertions.") from error
    if all(isinstance(statement, _DEFINITIONS) for statement in statements):
        raise TiltyardError(f"{row.where}: its tests are defined and never run. Call them, or give assertions.")
    return statements


def _sources_in(cell: Any) -> list[str]:
    """Return the pieces of code in a cell, which holds one, a list of them, or such a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(*_PARSE_ERRORS):
            cell = literal_eval(cell)
    if isinstance(cell, list):
        return cell
    return [cell] if cell else []


def passes_tests(program: str, tests: list[ast.stmt]) -> bool:
    """Run a program and then its tests in a new sandbox, and return whether every test passed."""
    steps = [_Step("exec", program), *(_test_step(test) for test in tests)]
    expected = [step.expected for step in steps]
    # Parsing costs hundreds of bytes for each byte of output, and far more output than was expected cannot be right.
    output_bytes = min(_MAX_OUTPUT_BYTES, 1000 + 10 * len(ascii(expected)))
    files = {
        "steps.json": json.dumps([(step.mode, step.code) for step in steps]),
        "runner.py": _RUNNER,
        ".git": "",  # The sandbox makes a repository of a folder that has none, which is not needed here.
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        sandbox = Sandbox(Path(folder), "/work", _TIMEOUT_SECONDS, _MEMORY_MB, output_bytes)

    with closing(sandbox), suppress(EnvironmentFailed, *_PARSE_ERRORS):
        status, output = sandbox.run("PYTHONHASHSEED=0 python3 runner.py")
        if status == _COMMAND_NOT_FOUND:  # The program itself may have exited with this status.
            _require_python(sandbox)
        return status == 0 and bool(literal_eval(output) == expected)
    return False


def _test_step(test: ast.stmt) -> _Step:
    """Return the step for one test. Of `assert expression == literal`, only the expression enters the sandbox."""
    match test:
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
            with suppress(*_PARSE_ERRORS):
                return _Step("eval", ast.unparse(left), expected=literal_eval(right))
    return _Step("exec", ast.unparse(test))


def _require_python(sandbox: Sandbox) -> None:
    status, _ = sandbox.run("python3 -V")
    if status != 0:
        raise TiltyardError("The sandbox sees only /usr, which has no python3. Install it (apt install python3).")
