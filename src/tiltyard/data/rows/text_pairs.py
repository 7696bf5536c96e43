"""A prompt of two texts, such as a premise and a hypothesis.

The two travel as one message from the user, which a language model, an endpoint and a function read as it is:

    Text 1: The shop opens at nine.
    Text 2: It never opens.

An encoder takes that message apart again, and reads the texts as two segments. So a pair needs no field of its own in a
row, a cache, a request or a log.
"""

PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("query", "passage"),
    ("query", "document"),
)
"""The usual names of the columns of the first text and the second."""

_FIRST = "Text 1: "
_SECOND = "\nText 2: "


def join_pair(first: str, second: str) -> str:
    """Return two texts as one prompt."""
    # A line of the first text that looks like the start of the second is indented by a space.
    first = first.replace(_SECOND, _SECOND.replace("\n", "\n "))
    return f"{_FIRST}{first}{_SECOND}{second}"


def split_pair(prompt: str) -> tuple[str, str] | None:
    """Return the two texts of a prompt that `join_pair` could have made, or None if it is any other text."""
    if not prompt.startswith(_FIRST):
        return None
    first, marker, second = prompt.removeprefix(_FIRST).partition(_SECOND)
    return (first, second) if marker else None
