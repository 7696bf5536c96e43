"""Give one spelling to characters that read the same, such as a full-width letter and a plain one."""

import unicodedata
from functools import lru_cache

import regex

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# NFKC would flatten these kinds of character, which makes 22 of 2² and 31/2 of 3½.
_KEPT_DECOMPOSITIONS = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>")
_LONG_RUN_OF_MARKS = regex.compile(r"\p{M}{30}")
_GRAPHEME_JOINER = "\u034f"


def normalise_unicode(text: str) -> str:
    """Return one spelling for characters that read the same: Unicode's NFKC, less what is invisible."""
    if text.isascii():
        return text
    text = "".join(map(_normalise_character, text))
    # Sorting a run of marks takes quadratic time, so a long one is broken up, as in Unicode's stream-safe format.
    text = _LONG_RUN_OF_MARKS.sub(rf"\g<0>{_GRAPHEME_JOINER}", text)
    return unicodedata.normalize("NFC", text)


@lru_cache(maxsize=2**14)
def _normalise_character(character: str) -> str:
    if unicodedata.decomposition(character).startswith(_KEPT_DECOMPOSITIONS):
        return character
    if _INVISIBLE.match(character):
        return ""
    return unicodedata.normalize("NFKC", character)
