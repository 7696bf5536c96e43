"""Refuse data whose answers are mostly blank.

A row with a blank answer is dropped. Where most are blank, a blank probably means something, such as "no violation".
The rows that are left would then reward a model that flags everything.
"""

from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows.row import Row

# Where fewer than this are blank, the rows that are left are too few to prove anything.
_FEWEST_BLANKS = 6


def has_blank_answer(row: Row) -> bool:
    """Return whether a row asks something and has no answer. A plain text needs none, and a masked answer is one."""
    if row.text is not None or row.rejected is not None or row.has_answer:
        return False
    after_question = row.messages[len(row.question) :]
    return not any(message["content"].strip() or message.get("tool_calls") for message in after_question)


def refuse_mostly_blank(blank: int, total: int, first: str) -> None:
    """Raise if most of `total` rows have a blank answer, but not all. `first` is the location of the first."""
    if blank >= _FEWEST_BLANKS and total / 2 < blank < total:
        raise TiltyardError(
            f"{blank:,} of {total:,} rows have a blank answer (first: {first}), and the rest alone would give a false "
            "picture. If blank is a label, write a word such as `none` in those cells, or [] for a list of labels. "
            "If those rows are only unlabelled, remove them."
        )
