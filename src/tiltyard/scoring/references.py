"""A reference that is a list of acceptable answers."""

import json
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tiltyard.core.syntax import literal
from tiltyard.data.rows import Row


def alternatives(row: Row, numeric: bool = False) -> list[str]:
    """Empty if the reference is one answer.

    The text `[1, 2]` may be an interval or a function's result. So numbers are alternatives only where the row has a
    real list, or where the metric is `numeric` and could make nothing else of them.
    """
    listed = _parse(row.answer.strip())
    if isinstance(listed, dict) and "answer_start" in listed:  # SQuAD's layout.
        listed = listed.get("text")
    if not isinstance(listed, list) or not all(x is None or type(x) in (str, int, float, Decimal) for x in listed):
        return []
    is_text = not any(isinstance(cell, list | tuple) and len(cell) == len(listed) for cell in row.fields.values())
    is_text = is_text or any(isinstance(cell, str) and cell == row.answer for cell in row.fields.values())
    if is_text and not numeric and not any(isinstance(one, str) for one in listed):
        return []
    return [str(one) for one in listed if one is not None]


def _parse(text: str) -> Any:
    """JSON, or Python's spelling of a list of texts, which is what pandas puts in a CSV cell."""
    with suppress(ValueError, RecursionError, ArithmeticError):
        return json.loads(text, parse_float=Decimal)
    if text.startswith(("['", '["')) and "' '" not in text:  # Python would join the texts of ['a' 'b'].
        faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            return literal(text)
    return None
