"""Decode the files that people save, and refuse those whose text would come out garbled.

UTF-8, UTF-16 and UTF-32 show themselves. Anything else is read as Windows-1252, in which Excel saves CSV. But almost
any bytes are valid Windows-1252, so that reading is checked for the marks that other encodings leave in it.
"""

import codecs
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path

from charset_normalizer import from_bytes

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError

# In order of preference. The first two count only with a byte-order mark.
_ENCODINGS = ["utf_32", "utf_16", "ascii", "utf_8", "cp1252"]
_MAX_SETTINGS_BYTES = 2**20

# The bytes that continue a UTF-8 character, as Windows-1252 shows them.
_UTF8_TAIL = "[" + bytes(range(0x80, 0xC0)).decode("cp1252", "ignore") + "]"
_PUNCTUATION = r"[\u2013-\u2026«»\xa0€®™°]"
_ACCENTED = "[À-ÖØ-öø-ÿ]"
# No language that is written in Windows-1252 has these spellings. Each comment says what the bytes really are.
_GARBLED = re.compile(
    rf"""(?=[^\x00-\x7f]) (?:
        [ÂÃ] (?!”) {_UTF8_TAIL} | (?<=[a-z]) [Â-Þ] {_UTF8_TAIL}  # UTF-8's accented letters, as in cafÃ©.
        | â {_UTF8_TAIL}{{2}} | ðŸ  # Its punctuation and emoji.
        | (?:[Â-Þ] {_UTF8_TAIL}){{2}} | [à-ï] (?!{_PUNCTUATION}{{2}}) {_UTF8_TAIL}{{2}}  # Its other scripts.
        # A word in Windows' Cyrillic or Greek.
        | (?<!\w) (?![Þþ]) (?P<word> (?P<initial>{_ACCENTED}) (?!(?P=initial)) {_ACCENTED}{{2,}} ) (?!\w)
        # Windows' Polish. Its ³ stands by a vowel in a longer word, which tells it from a unit such as m³h.
        | (?<=[a-z]) ¹ [a-z] | (?<=[A-Za-z][aeiouy]) ³ [a-z]
        | (?<=[A-Za-z][a-ln-z]) ³ [aeouy] | (?<=[a-z]) ³ [aeouy] [a-z]
        | ø[áíìù] | [šž]tì  # Windows' Czech.
        | (?<!\S) ºi \b | (?<=[a-z]) þi \b  # Windows' Romanian.
        | [Ççü] [a-z]{{0,8}} [ýþð]  # Windows' Turkish.
        | ¡[AC] [¤-º]  # Windows' traditional Chinese.
        | (?<=[a-z]) [ŠŽŸÕ] [a-z]  # The accents and the apostrophe of a Mac's own encoding.
        | [\u0192\u201a] \S [\u0192\u201a]  # Windows' Japanese.
    )""",
    re.VERBOSE,
)
# The usual accented letters of German, the Nordic languages, Spanish, French and Italian.
_ALPHABETS = [set(letters) for letters in ("äöüß", "åäöæø", "áéíóúüñ", "àçéèêëù", "àèéìòù")]


def decode(data: bytes, name: object) -> str:
    """Return the text of a file in UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark.

    Any other encoding is an error, in which `name` names the file.
    """
    # The library ranks readings by how natural they look, which a short file cannot show. So a fixed order decides.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    reading = min(readings, key=lambda candidate: _ENCODINGS.index(candidate.encoding), default=None)
    if reading is None or (reading.encoding == "cp1252" and _is_garbled(str(reading))):
        raise not_utf8([data], name)
    if reading.encoding == "cp1252":
        say(f"Note: {name} is read as Windows-1252.")
    return str(reading)


def _is_garbled(text: str) -> bool:
    """Return whether a text that was read as Windows-1252 shows signs of being in another encoding."""
    return any(not (match["word"] and _lists_letters(match["word"])) for match in _GARBLED.finditer(text))


def _lists_letters(word: str) -> bool:
    """Return whether a word only lists the accented letters of one Western language, as äöü does."""
    has_repeats = len(set(word)) < len(word)
    return not has_repeats and any(set(word.lower()) <= alphabet for alphabet in _ALPHABETS)


def not_utf8(blocks: Iterable[bytes], name: object) -> TiltyardError:
    """Return the error for a file that cannot be decoded, with the line of its first byte that is not UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    culprit = "its end"
    try:
        for block in blocks:
            decoder.decode(block)
            line += block.count(b"\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        culprit = f"the byte 0x{error.object[error.start]:02X}"
    return TiltyardError(
        f"{name}, line {line}: {culprit} is not UTF-8, so the text would be garbled. "
        "Retype that character or, if the file is in another encoding, save it as UTF-8."
    )


def read_small(path: Path, remedy: str) -> str:
    """Return the text of a small file, such as a config or a prompt, with every line ending read as a newline.

    `remedy` ends the error for a file that does not exist.
    """
    if not path.is_file():
        raise TiltyardError(f"{path} is not a file. {remedy}")
    if path.stat().st_size > _MAX_SETTINGS_BYTES:
        raise TiltyardError(
            f"{path} is over the limit of {_MAX_SETTINGS_BYTES:,} bytes for settings. Keep data in its own file."
        )
    text = decode(path.read_bytes(), path)
    return io.StringIO(text, newline=None).read()


def clipped(text: str, size: int) -> str:
    """Return a text cut to about `size` characters. Both ends are kept, with a count of what is left out between."""
    if len(text) <= size:
        return text
    half = size // 2
    beginning = text[:half]
    end = text[len(text) - half :]
    return f"{beginning}\n[... {len(text) - size:,} characters left out ...]\n{end}"
