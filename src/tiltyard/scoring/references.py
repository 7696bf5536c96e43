"""Read a reference that is a list of acceptable answers, such as `["Mumbai", "Bombay"]`."""

import json
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tiltyard.core.syntax import literal_eval
from tiltyard.data.rows.row import Row

# Types are compared exactly, so a truth value, which Python counts as an int, is not among these.
_SCALAR_TYPES = (str, int, float, Decimal)
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def alternatives(row: Row, numeric: bool = False) -> list[str]:
    """Return the acceptable answers that a row's reference lists, or none if the reference is one answer.

    The text `[1, 2]` may be an interval or a function's result. So numbers are alternatives only where the row has a
    real list, or where the metric is `numeric` and could make nothing else of them.
    """
    items = _parse_reference(row.answer.strip())
    if isinstance(items, dict) and "answer_start" in items:  # SQuAD's layout.
        items = items.get("text")
    if not isinstance(items, list):
        return []
    answers = [item for item in items if item is not None]
    if not all(type(answer) in _SCALAR_TYPES for answer in answers):
        return []
    has_text = any(isinstance(answer, str) for answer in answers)
    if has_text or numeric or _came_from_a_list(row, len(items)):
        return [str(answer) for answer in answers]
    return []


def listed_tags(text: str) -> list[str] | None:
    """Return the items of a text that is a list of labels, as JSON or as pandas writes it. Any other gives None."""
    text = text.strip()
    items = _parse_reference(text) if text.startswith("[") else None
    if isinstance(items, list) and all(isinstance(item, _SCALAR_TYPES) for item in items):
        return [str(item) for item in items]
    return None


def _came_from_a_list(row: Row, length: int) -> bool:
    """Return whether the row's reference was a real list in the data, and not text that looks like one."""
    cells = row.fields.values()
    has_list_cell = any(isinstance(cell, list | tuple) and len(cell) == length for cell in cells)
    has_text_cell = any(isinstance(cell, str) and cell == row.answer for cell in cells)
    return has_list_cell and not has_text_cell


def _parse_reference(text: str) -> Any:
    """Return the value of JSON, or of Python's spelling of a list of texts, which pandas puts in a CSV cell.

    Any other text gives None.
    """
    with suppress(ValueError, RecursionError, ArithmeticError):
        return json.loads(text, parse_float=Decimal)
    if text.startswith(("['", '["')) and "' '" not in text:  # Python would join the texts of ['a' 'b'].
        with suppress(*_LITERAL_ERRORS), warnings.catch_warnings(action="ignore"):
            return literal_eval(text)
    return None
