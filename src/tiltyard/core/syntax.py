"""Read Python's own syntax from any thread. Python 3.11's parser raises SystemError if two threads are in it."""

import ast
from threading import RLock
from typing import Any

_PARSER = RLock()


def parsed(source: str | bytes) -> ast.Module:
    with _PARSER:
        return ast.parse(source)


def literal(source: str | ast.expr) -> Any:
    with _PARSER:
        return ast.literal_eval(source)
