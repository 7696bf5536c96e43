"""The `tiltyard sft` command that trains the winner of a search again, without the search."""

import shlex
from pathlib import Path
from typing import Any

from tiltyard.core.keys import safe_command


def sft_command(options: dict[str, Any]) -> str:
    """Return the command line that trains with these options, into a folder of its own, and with no key in it."""
    words = ["tiltyard", "sft"]
    for name, value in (options | {"out": f"{options['out']}-again"}).items():
        if name != "overwrite":
            words += _option_words(name, value)
    return shlex.join(safe_command(words, declared=set()))


def _option_words(name: str, value: Any) -> list[str]:
    """Return one option as the words of a command line."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if name == "report_to":
        return [word for tracker in value for word in (f"--{flag}", tracker)]
    if isinstance(value, tuple) and name.endswith("_price"):
        return [f"--{flag}", ",".join(map(str, value))]
    if isinstance(value, str | Path | int | float):
        # A value that starts with a dash would be read as a flag.
        return [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
    if name == "schedule_options":
        return [f"--{flag}.{key}={option}" for key, option in value.items()]
    if value is None:
        return []
    # It was given as a Python object, so the user must put it in a file.
    return [f"--{flag}", f"{name.upper()}_FILE"]
