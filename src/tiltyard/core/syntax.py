"""Read Python's own syntax from any thread. Python 3.11's parser raises SystemError if two threads are in it."""

import ast
from threading import RLock
from typing import Any

_PARSER_LOCK = RLock()


def parse_python(source: str | bytes) -> ast.Module:
    """Return the syntax tree of some Python source, as `ast.parse` does."""
    with _PARSER_LOCK:
        return ast.parse(source)


def literal_eval(source: str | ast.expr) -> Any:
    """Return the value of a Python literal, as `ast.literal_eval` does. No code is run."""
    with _PARSER_LOCK:
        return ast.literal_eval(source)
