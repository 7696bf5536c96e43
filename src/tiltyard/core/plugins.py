"""The user's own functions and classes, named as `package.module:name` or `file.py:name`."""

import dis
import glob
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.imports import import_fresh, reached
from tiltyard.core.keys import watch_for
from tiltyard.core.migrations.hashes import BUILT_IN_ENVIRONMENTS


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def find_beside(name: str, folder: Path) -> str:
    """A relative path or glob in a config is looked for in the working folder, then in the config's own."""
    there = str(folder / name)
    found = not os.path.exists(name) and (os.path.exists(there) or glob.glob(there))  # noqa: PTH110, PTH207
    return there if found else name


def load_plugin(path: str, beside: Path = Path()) -> Any:
    """Look in the working folder, then the folder `beside` (a config's own), then the installed packages."""
    place, _, name = path.rpartition(":" if ":" in path else ".")
    sys.path += [folder for folder in (str(Path.cwd()), str(beside.resolve())) if folder not in sys.path]
    file = Path(find_beside(place if place.endswith(".py") else place.replace(".", "/") + ".py", beside)).resolve()
    try:
        # Files in a package are imported by name, so that their relative imports work.
        by_file = file.is_file() and (place.endswith(".py") or "." not in place)
        module = import_fresh(file, None if by_file else place)
    except Exception as error:
        raise TiltyardError(
            f"Cannot import {path!r}: {type(error).__name__}: {error}. Name it as module:name or file.py:name."
        ) from error
    if not hasattr(module, name):
        names = [public for public in vars(module) if not public.startswith("_")]
        raise TiltyardError(f"{place} has no {name!r}. {suggest(name, names)}")
    return getattr(module, name)


def call_plugin(function: Any, where: str, options: Mapping[str, Any], offered: Mapping[str, Any] | None = None) -> Any:
    """Call with all of the user's `options`, and with as much of what is `offered` as the function takes."""
    watch_for(options)
    parameters, offered = inspect.signature(function).parameters, offered or {}
    takes_any = any(part.kind is part.VAR_KEYWORD for part in parameters.values())
    for key in () if takes_any else options.keys() - parameters.keys():
        choices = parameters.keys() - offered.keys()
        raise TiltyardError(f"{where}: unknown key {key!r}. {suggest(key, choices) if choices else 'It takes none.'}")
    try:
        return function(
            **{key: value for key, value in offered.items() if takes_any or key in parameters} | {**options}
        )
    except TiltyardError:
        raise
    except Exception as error:
        raise TiltyardError(f"{where}: {type(error).__name__}: {error}") from error


def name_of(function: Any) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)


def source_hash(function: Any) -> str:
    """Return a hash of the whole file that a plug-in comes from. Tiltyard's own environments have fixed ones."""
    if getattr(function, "__module__", "").startswith("tiltyard.") and name_of(function) in BUILT_IN_ENVIRONMENTS:
        return BUILT_IN_ENVIRONMENTS[name_of(function)]
    source = getattr(inspect.getmodule(function), "__file__", None)
    return file_hash(Path(source)) if source else ""


def imports_hash(function: Any) -> str:
    """Of the user's own modules that a plug-in's file imports, directly or not. It is empty if there are none."""
    module = inspect.getmodule(function)
    source = getattr(module, "__file__", None)
    others = reached(Path(source))[1:] if source and getattr(module, "__name__", "") != "__main__" else []
    return digest(sorted(map(file_hash, others))) if others else ""


def code_hash(value: Any, *callers: Any) -> str:
    """Of a function's text, and of the constants and helpers that it uses. The rest of its script may change."""
    if isinstance(value, partial):
        bound = [*enumerate(value.args), *value.keywords.items()]
        return digest(code_hash(value.func), [(key, code_hash(part, value.func)) for key, part in bound])
    if not inspect.isfunction(value) or value in callers or any(value.__module__ != c.__module__ for c in callers):
        return repr(value) if isinstance(value, int | float | str) else type(value).__name__
    used = {name: value.__globals__[name] for name in _globals_read(value.__code__) & value.__globals__.keys()}
    used |= {f"default {at}": part for at, part in enumerate(value.__defaults__ or ())} | (value.__kwdefaults__ or {})
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            used[name] = cell.cell_contents
    try:
        text = inspect.getsource(value)
    except OSError:  # It was typed at a prompt.
        text = value.__code__.co_code.hex()
    return digest(text, {name: code_hash(part, value, *callers) for name, part in used.items()})


def _globals_read(code: CodeType) -> set[str]:
    inner = (_globals_read(part) for part in code.co_consts if isinstance(part, CodeType))
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}.union(*inner)
