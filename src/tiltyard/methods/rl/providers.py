"""Where GRPO's prompts come from: a provider by name, the user's own function, or any data that `sft` reads."""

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
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings
from tiltyard.methods.rl.config import DataSection, numbers_from_text
from tiltyard.scoring.math_metric import math_reference

GSM8K, MATH = "openai/gsm8k:main", "DigitalLearningGmbH/MATH-lighteval"
_INSTRUCTION = "Work the problem out between <think> and </think>. Then give the final answer as \\boxed{answer}."
_DRAWN_TASKS = 2000
Read = Callable[[str], list[Row]]


def gsm8k_math_curriculum(read: Read, gsm8k: str = GSM8K, math: str = MATH) -> list[Row]:
    return gsm8k_problems(read, gsm8k) + math_problems(read, math)


def gsm8k_problems(read: Read, gsm8k: str = GSM8K) -> list[Row]:
    return list(_posed(read(gsm8k)))


def math_problems(read: Read, math: str = MATH) -> list[Row]:
    return list(_posed(sorted(read(math), key=_level)))


_PROVIDERS: dict[str, Callable[..., list[Row]]] = {
    "gsm8k_math_curriculum": gsm8k_math_curriculum,
    "gsm8k": gsm8k_problems,
    "math": math_problems,
}


class _Tasks(ReadSettings):
    environment: Any = None


def load_prompts(
    data: DataSection, beside: Path, cache: Path, dropped: ReadReport, environment: Any = None
) -> list[Row]:
    """Relative paths are looked for in the working folder, then beside the config."""
    reading = _Tasks.parse(data.part(ReadSettings) | {"split": None, "environment": environment})
    provider = data.provider
    if environment and "provider" not in data.model_fields_set:  # It draws its own tasks, so a row is only a number.
        provider = [{"episode": number} for number in range(2 * (data.max_samples or _DRAWN_TASKS // 2))]

    def read(source: str) -> list[Row]:
        source = source if glob.glob(source) else find_beside(source, beside)  # noqa: PTH207
        if (path := Path(source).expanduser()).is_dir():
            return read_rows(path, reading.model_copy(update={"split": _folder_split(path, data.split)}), dropped)
        if find_files(source):
            return read_rows(source, reading, dropped)
        return read_rows(from_hub(source, data.split or "train", cache), reading, dropped)

    if callable(provider):
        return _users(provider, data, reading, dropped)
    if not isinstance(provider, str | Path):
        return read_rows(provider, reading.model_copy(update={"split": data.split}), dropped)
    name = str(provider)
    if name in _PROVIDERS:
        return list(call_plugin(_PROVIDERS[name], f"data.kwargs of {name}", data.kwargs, {"read": read}))
    on_disk = Path(find_beside(name, beside)).expanduser().exists()
    if not on_disk and re.fullmatch(r"\w+", name):
        raise TiltyardError(f"data.provider: there is no provider or file {name!r}. {suggest(name, _PROVIDERS)}")
    dotted = re.fullmatch(r".+\.py:\w+|[\w.]+:\w+|\w+(\.\w+)+", name)
    if not on_disk and dotted and file_kind(Path(name)) not in SUFFIXES:
        return _users(load_plugin(name, beside), data, reading, dropped)
    if data.kwargs:
        raise TiltyardError(f"data.kwargs are for a provider, and {name} is data. Remove them.")
    return read(name)


def _folder_split(folder: Path, split: str | None) -> str | None:
    """`data.split` is `train` unless it is set, so it binds only a folder whose files are named for splits."""
    names = [file.relative_to(folder).as_posix() for file in find_files(str(folder))]
    split = split or "train"
    named = any(in_split(names, usual) for usual in ("train", "validation", "test", split))
    return split if named and len(names) > 1 else None


def _users(function: Any, data: DataSection, reading: ReadSettings, dropped: ReadReport) -> list[Row]:
    def rows(**arguments: Any) -> Any:
        given = function(**arguments)
        return list(given) if isinstance(given, Iterator) else given  # A generator's errors are the plug-in's.

    rows.__wrapped__ = function  # type: ignore[attr-defined]
    offered = {"split": data.split, "max_samples": data.max_samples}
    return read_rows(call_plugin(rows, "data.provider", numbers_from_text(data.kwargs), offered), reading, dropped)


def _posed(rows: list[Row]) -> Iterator[Row]:
    """Each problem behind the instruction, with columns as rewards written for TRL expect them."""
    for row in rows:
        prompt, answer = [{"role": "system", "content": _INSTRUCTION}, *row.prompt], math_reference(row.answer) or ""
        solution = f"\\boxed{{{answer}}}" if answer else ""
        fields = {"prompt": prompt, "answer": answer, "solution": solution, "level": _level(row)}
        yield replace(row, messages=[*prompt, {"role": "assistant", "content": solution}], start=0, fields=fields)


def _level(row: Row) -> int:
    """0 for a set with no levels. MATH marks a few problems "Level ?", and they go last."""
    level = next((value for name, value in row.fields.items() if column_key(name) == "level"), 0)
    found = re.search(r"\d+", str(level))
    return int(found[0]) if found else 6
