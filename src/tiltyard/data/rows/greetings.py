"""Tell apart conversations that open with the same greeting.

Conversations with the same first prompt stay on one side of a holdout, since they are mostly attempts at one task. But
a thousand that open with "Hi" have nothing else in common, and are grouped by what their users say next.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from tiltyard.core.hashing import digest
from tiltyard.data.rows.dedup import normalise
from tiltyard.data.rows.row import Row, images_in

ALWAYS_TRAINED = ""
"""The key of a row that cannot be held out, since its whole prompt is a greeting that other rows train on."""

# An opening is a greeting if at least this many different conversations follow it,
_FEWEST_CONVERSATIONS = 10
# and it is this short, or else opens this share of all the rows.
_LONGEST_GREETING_CHARS = 40
_SHARE_OF_ROWS = 0.25

_Turns = tuple[str, ...]


def keys_past_greetings(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Return the `keys` of the rows' first prompts, with that of a greeting replaced by one of the turns after it."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)

    new_keys = list(keys)
    for key, indices in indices_by_key.items():
        if len(indices) < _FEWEST_CONVERSATIONS:
            continue
        members = {index: rows[index] for index in indices}
        if any(images_in(row.messages) for row in members.values()):
            continue  # These are joined by an image.
        turns = {index: _user_turns(row) for index, row in members.items()}
        # Each of these is some rows whose users said the same in their first `depth` turns.
        pending = [(indices, 1)]
        while pending:
            alike, depth = pending.pop()
            if not _is_greeting([turns[index] for index in alike], depth, len(rows)):
                for index in alike:
                    new_keys[index] = key if depth == 1 else digest(key, turns[index][:depth])
                continue
            by_next_turn = defaultdict(list)
            for index in alike:
                if len(turns[index]) > depth:
                    by_next_turn[turns[index][depth]].append(index)
                else:
                    new_keys[index] = ALWAYS_TRAINED
            pending += [(following, depth + 1) for following in by_next_turn.values()]
    return new_keys


def _user_turns(row: Row) -> _Turns:
    return tuple(normalise(message["content"]) for message in row.prompt if message["role"] == "user")


def _is_greeting(conversations: Sequence[_Turns], depth: int, row_count: int) -> bool:
    """Return whether the first `depth` turns, which these conversations share, say nothing of what they are about."""
    # A log has a row for each turn of a conversation. Once sorted, each such row comes just before one that extends it.
    distinct = sorted(set(conversations))
    extended = sum(later[: len(earlier)] == earlier for earlier, later in pairwise(distinct))
    if len(distinct) - extended < _FEWEST_CONVERSATIONS:
        return False
    is_short = len(distinct[-1][depth - 1]) <= _LONGEST_GREETING_CHARS
    return is_short or len(conversations) >= _SHARE_OF_ROWS * row_count
