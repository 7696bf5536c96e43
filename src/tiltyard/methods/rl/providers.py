"""Where GRPO's prompts come from: a built-in provider, the user's own function, or any data that `sft` reads."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.plugins import call_plugin, find_beside, load_plugin
from tiltyard.data.files.records import column_key
from tiltyard.data.files.sources import SUFFIXES, file_kind, find_files, from_hub
from tiltyard.data.files.splits import in_split
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.layouts import read_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.rl.config import DataSection, numbers_from_text
from tiltyard.scoring.math_metric import math_reference

GSM8K = "openai/gsm8k:main"
MATH = "DigitalLearningGmbH/MATH-lighteval"
_INSTRUCTION = "Work the problem out between <think> and </think>. Then give the final answer as \\boxed{answer}."
# MATH's levels run from 1 to 5. It marks a few problems "Level ?", and they go last.
_UNKNOWN_LEVEL = 6
# How many rows an environment gets when it makes up its own tasks.
_DEFAULT_TASK_COUNT = 2000
# file.py:name, package.module:name or package.module.name
_FUNCTION_PATH = re.compile(r".+\.py:\w+|[\w.]+:\w+|\w+(\.\w+)+")

# From the name of a file, a folder or a Hub data set to its rows.
Read = Callable[[str], list[Row]]


def gsm8k_math_curriculum(read: Read, gsm8k: str = GSM8K, math: str = MATH) -> list[Row]:
    """Return GSM8K's problems and then MATH's, so that they grow harder."""
    return gsm8k_problems(read, gsm8k) + math_problems(read, math)


def gsm8k_problems(read: Read, gsm8k: str = GSM8K) -> list[Row]:
    """Return GSM8K's problems, in their own order."""
    return [_as_math_problem(row) for row in read(gsm8k)]


def math_problems(read: Read, math: str = MATH) -> list[Row]:
    """Return MATH's problems, the easiest level first."""
    return [_as_math_problem(row) for row in sorted(read(math), key=_level)]


_PROVIDERS: dict[str, Callable[..., list[Row]]] = {
    "gsm8k_math_curriculum": gsm8k_math_curriculum,
    "gsm8k": gsm8k_problems,
    "math": math_problems,
}


class _Tasks(ReadSettings):
    """The settings for reading rows. With an environment, rows are its tasks, and need no prompt."""

    environment: Any = None


def load_prompts(
    data: DataSection, config_folder: Path, cache: Path | None, dropped: ReadReport, environment: Any = None
) -> list[Row]:
    """Return the provider's rows. Relative paths are looked for in the working folder, and then beside the config."""
    reading = _Tasks.parse(data.part(ReadSettings) | {"split": None, "environment": environment})
    provider = data.provider
    if environment and "provider" not in data.model_fields_set:
        # The environment makes up its own tasks, so a row is only a number. Held-out rows come on top of `max_samples`.
        count = 2 * data.max_samples if data.max_samples else _DEFAULT_TASK_COUNT
        provider = [{"episode": number} for number in range(count)]

    def read(source: str) -> list[Row]:
        if not glob.glob(source):  # noqa: PTH207
            source = find_beside(source, config_folder)
        path = Path(source).expanduser()
        if path.is_dir():
            return read_rows(path, reading.changed(split=_folder_split(path, data.split)), dropped)
        if find_files(source):
            return read_rows(source, reading, dropped)
        return read_rows(from_hub(source, data.split or "train", cache), reading, dropped)

    # From Python, a provider may be a function or the rows themselves.
    if callable(provider):
        return read_rows(_call_provider(provider, data), reading, dropped)
    if not isinstance(provider, str | Path):
        return read_rows(provider, reading.changed(split=data.split), dropped)

    # A text names a built-in provider, a function or data.
    name = str(provider)
    if name in _PROVIDERS:
        return list(call_plugin(_PROVIDERS[name], f"data.kwargs of {name}", data.kwargs, {"read": read}))
    if not Path(find_beside(name, config_folder)).expanduser().exists():
        if re.fullmatch(r"\w+", name):
            raise TiltyardError(f"data.provider: there is no provider or file {name!r}. {suggest(name, _PROVIDERS)}")
        if _FUNCTION_PATH.fullmatch(name) and file_kind(Path(name)) not in SUFFIXES:
            return read_rows(_call_provider(load_plugin(name, config_folder), data), reading, dropped)
    if data.kwargs:
        raise TiltyardError(f"data.kwargs are for a provider, and {name} is data. Remove them.")
    return read(name)


def _folder_split(folder: Path, split: str | None) -> str | None:
    """Return the split to read from a folder, or None for all of it.

    `data.split` is `train` unless it is set, so it binds only a folder whose files are named for splits.
    """
    names = [file.relative_to(folder).as_posix() for file in find_files(str(folder))]
    split = split or "train"
    named_for_splits = any(in_split(names, candidate) for candidate in ("train", "validation", "test", split))
    return split if named_for_splits and len(names) > 1 else None


def _call_provider(function: Any, data: DataSection) -> Any:
    """Return what a user's function gives. A generator is run to its end here, so its errors count as the plug-in's."""

    def exhausted(**arguments: Any) -> Any:
        rows = function(**arguments)
        return list(rows) if isinstance(rows, Iterator) else rows

    exhausted.__wrapped__ = function  # type: ignore[attr-defined]  # `call_plugin` reads the signature from this.
    offered = {"split": data.split, "max_samples": data.max_samples}
    return call_plugin(exhausted, "data.provider", numbers_from_text(data.kwargs), offered)


def _as_math_problem(row: Row) -> Row:
    """Return the problem after the instruction, with the columns that rewards written for TRL expect."""
    prompt = [{"role": "system", "content": _INSTRUCTION}, *row.prompt]
    answer = math_reference(row.answer) or ""
    solution = f"\\boxed{{{answer}}}" if answer else ""
    fields = {"prompt": prompt, "answer": answer, "solution": solution, "level": _level(row)}
    return replace(row, messages=[*prompt, {"role": "assistant", "content": solution}], start=0, fields=fields)


def _level(row: Row) -> int:
    """Return a problem's difficulty, which is 0 in a data set that has no levels."""
    level = next((value for name, value in row.fields.items() if column_key(name) == "level"), 0)
    digits = re.search(r"\d+", str(level))
    return int(digits[0]) if digits else _UNKNOWN_LEVEL
