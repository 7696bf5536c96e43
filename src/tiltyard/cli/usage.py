"""The one-line message for a command line that cannot be parsed.

A word that the parser could not place may be a key, so the message points to it and does not quote it.
"""

import re
from json import JSONDecodeError

from cyclopts import CycloptsError, UnusedCliTokensError

from tiltyard.core.keys import HIDDEN


def usage_message(error: CycloptsError, words: list[str]) -> str:
    """Return what is wrong with the command line `words`, and where its help is."""
    reason = _reason(error, words).strip()
    for word in words:
        name, _, value = word.partition("=")
        if value:
            reason = reason.replace(word, f"{name}={HIDDEN}")
    reason = reason.replace("?.", "?").replace("this key is", "this flag is")
    reason = re.sub(r"(?<![.?])$", ".", reason)
    command = " ".join(["tiltyard", *(error.command_chain or ())])
    return f"{reason} See `{command} --help`."


def _reason(error: CycloptsError, words: list[str]) -> str:
    from pydantic import ValidationError

    from tiltyard.core.settings import explain

    cause = error.__cause__ or error.__context__
    unused = list(error.unused_tokens or ())
    if isinstance(cause, ValidationError):
        # A misspelt flag shows first as a required one that is missing.
        unknown = [word.partition("=")[0] for word in unused if word.startswith("--")]
        opening = f"Unknown option: {unknown[0]}. " if unknown else ""
        return opening + explain(cause, as_flag=True)
    if isinstance(cause, JSONDecodeError):
        return f"A flag's value is not valid JSON, at its character {cause.pos + 1}: {cause.msg}"
    if isinstance(error, UnusedCliTokensError) and unused[0] in words:
        position = words.index(unused[0]) + 1
        return f"Word {position} after `tiltyard` belongs to no flag. Put a flag before it, or quote a text with spaces"
    return str(error)
