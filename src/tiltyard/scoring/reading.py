"""Extract the final answer from what a model wrote.

Every built-in metric reads both the answer and the reference through `final_answer`, so that thinking, tags and the
many Unicode spellings of one character make no difference to a score.
"""

import re
import unicodedata

from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.answers.unicode_forms import normalise_unicode

_ANSWER_TAG = re.compile(r"(</?answer>)", re.IGNORECASE)
_CODE_BLOCK = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL)


def final_answer(text: str) -> str:
    """Return the final answer in a text: after any thinking, inside any answer tags, with its Unicode normalised."""
    return normalise_unicode(inside_answer_tags(after_thinking(text)))


def extract_code(text: str) -> str:
    """Return the final answer's first code block, or else all of it.

    Unicode is not normalised, since a character's spelling may matter inside a string.
    """
    text = inside_answer_tags(after_thinking(text))
    block = _CODE_BLOCK.search(text)
    code = block[1] if block else text
    return code.strip("\r\n")


def inside_answer_tags(text: str) -> str:
    """Return what the last pair of answer tags holds, or all of a text that has none.

    A tag with no partner reaches to the text's start or end.
    """
    pieces = _ANSWER_TAG.split(text)
    tags = pieces[1::2]
    between_tags = pieces[0::2]  # Entry i comes before tag i, and entry i + 1 after it.
    brackets = "".join(")" if "/" in tag else "(" for tag in tags)
    # With no opening tag this is -1, which selects the text before the first tag.
    opening = brackets.rfind("()") if "()" in brackets else brackets.rfind("(")
    return between_tags[opening + 1]


def fold_case(text: str) -> str:
    """Return a text in a form in which letter case makes no difference.

    Folding leaves the dot of a Turkish capital I as a mark of its own, which is removed. It can also take a letter
    apart, so the result is composed again.
    """
    folded = text.casefold().replace("i\u0307", "i")
    return unicodedata.normalize("NFC", folded)
