"""What a text gives as its answer. Every built-in metric reads answers and references through `stated`."""

import re
import unicodedata
from functools import lru_cache

import regex

from tiltyard.generation.thinking import after_thinking

_TAG = re.compile(r"(</?answer>)", re.IGNORECASE)
_BLOCK = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# NFKC would flatten these, which makes 22 of 2² and 31/2 of 3½.
_MEANINGFUL = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>")


def stated(text: str) -> str:
    return one_form(within_tags(after_thinking(text)))


def code_in(text: str) -> str:
    """Its first code block, or else all of it. The spelling is kept, since it may be that of a string."""
    text = within_tags(after_thinking(text))
    return (found[1] if (found := _BLOCK.search(text)) else text).strip("\r\n")


def within_tags(text: str) -> str:
    """What the last pair of answer tags holds. A tag with no partner reaches to the text's start or end."""
    parts = _TAG.split(text)
    tags = "".join(")" if "/" in tag else "(" for tag in parts[1::2])
    opening = tags.rfind("()") if "()" in tags else tags.rfind("(")
    return parts[2 * opening + 2]


def one_form(text: str) -> str:
    """One spelling for characters that read the same: Unicode's NFKC, less what is invisible."""
    if text.isascii():
        return text
    # Sorting a run of marks takes quadratic time, so a long one is broken up, as in Unicode's stream-safe format.
    return unicodedata.normalize("NFC", regex.sub(r"\p{M}{30}", "\\g<0>\u034f", "".join(map(_plain, text))))


def caseless(text: str) -> str:
    """Folding can take a letter apart, and leaves the dot of a Turkish capital I as a mark of its own."""
    return unicodedata.normalize("NFC", text.casefold().replace("i\u0307", "i"))


@lru_cache(maxsize=2**14)
def _plain(letter: str) -> str:
    if unicodedata.decomposition(letter).startswith(_MEANINGFUL):
        return letter
    return "" if _INVISIBLE.match(letter) else unicodedata.normalize("NFKC", letter)
