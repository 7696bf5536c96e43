"""The `tests` metric: a Python program runs in the sandbox, and its results are compared outside it.

The sandbox gets only the left side of `assert f(x) == literal`. So a program cannot read what is expected, and gains
nothing by exiting early or by returning an object that equals everything.
"""

import ast
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.core.syntax import literal, parsed
from tiltyard.data.rows import Row
from tiltyard.generation.contestant import Answer
from tiltyard.generation.episodes import EnvironmentFailed
from tiltyard.generation.sandbox import Sandbox
from tiltyard.scoring.reading import code_in

_SECONDS, _MEMORY_MB, _OUTPUT_BYTES = 10, 2048, 2**20
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
_RUNNER = """
import json, os
def plain(value):
    if isinstance(value, dict):
        return {plain(key): plain(part) for key, part in value.items()}
    kind = next((kind for kind in (list, tuple, set) if isinstance(value, kind)), None)
    return kind(map(plain, value)) if kind else value
steps, scope, results = json.load(open("steps.json")), {"__name__": "program"}, open(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1), os.dup2(1, 2)
print([plain(eval(compile(code, "program", mode), scope)) for mode, code in steps], file=results, flush=True)
"""


def has_tests(row: Row) -> bool:
    return bool(tests_of(row))


def passes_row(answer: Answer, row: Row) -> float:
    return float(passes(code_in(answer.whole), tests_of(row)))


def tests_of(row: Row) -> list[ast.stmt]:
    """With whatever sets them up, in MBPP's columns. Empty if the row has none."""
    if not (tests := row.cell("tests", "test_list")):
        return []
    try:
        texts = [
            text for cell in (row.cell("test_imports"), row.cell("test_setup_code"), tests) for text in _texts(cell)
        ]
        found = [statement for text in texts for statement in parsed(text).body]
    except _UNREADABLE as error:
        raise TiltyardError(f"{row.where}: its tests are not Python ({error}). Give a list of assertions.") from error
    if all(isinstance(one, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign) for one in found):
        raise TiltyardError(f"{row.where}: its tests are defined and never run. Call them, or give assertions.")
    return found


def passes(program: str, tests: list[ast.stmt]) -> bool:
    steps, expected = zip((("exec", program), None), *map(_step, tests), strict=True)
    # Parsing costs hundreds of bytes for each byte of output, and far more output than was expected cannot be right.
    output_bytes = min(_OUTPUT_BYTES, 1000 + 10 * len(ascii(expected)))
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"steps.json": json.dumps(steps), "runner.py": _RUNNER, ".git": ""}.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        sandbox = Sandbox(Path(folder), "/work", _SECONDS, _MEMORY_MB, output_bytes)
    with closing(sandbox), suppress(EnvironmentFailed, *_UNREADABLE):
        status, output = sandbox.run("PYTHONHASHSEED=0 python3 runner.py")
        if status == 127 and sandbox.run("python3 -V")[0]:
            raise TiltyardError("The sandbox sees only /usr, which has no python3. Install it (apt install python3).")
        return not status and bool(literal(output) == list(expected))
    return False


def _step(test: ast.stmt) -> tuple[tuple[str, str], Any]:
    """(what the sandbox runs, what that must give)."""
    match test:
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
            with suppress(*_UNREADABLE):
                return ("eval", ast.unparse(left)), literal(right)
    return ("exec", ast.unparse(test)), None


def _texts(cell: Any) -> Iterator[str]:
    with suppress(*_UNREADABLE):  # A table holds a list as text.
        cell = literal(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    yield from cell if isinstance(cell, list) else [cell] * bool(cell)
