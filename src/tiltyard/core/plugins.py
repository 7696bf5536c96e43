"""Plug-ins: the user's own functions and classes, named as `package.module:name` or `file.py:name`.

This module loads them, calls them, and hashes their code, so that stored results are not reused after an edit.
"""

import dis
import glob
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.imports import import_fresh, source_files
from tiltyard.core.keys import watch_for
from tiltyard.core.migrations.hashes import BUILT_IN_ENVIRONMENTS

# What a text is turned into, by the types that its parameter allows. A default of 0 may well stand for any number.
_PLAIN_TYPES: dict[tuple[str, ...], tuple[str, Any]] = {
    ("int",): ("a number", int | float),
    ("float", "int"): ("a number", int | float),
    ("float",): ("a number", float),
    ("bool",): ("true or false", bool),
}


def is_import_path(name: str) -> bool:
    """Return whether a name is that of a plug-in, and not of something built in."""
    return ":" in name or "." in name


def find_beside(name: str, folder: Path) -> str:
    """Return a config's relative path or glob, as found in the working folder or else in the config's own `folder`."""
    if os.path.exists(name):  # noqa: PTH110 (it never raises)
        return name
    in_folder = str(folder / name)
    if os.path.exists(in_folder) or glob.glob(in_folder):  # noqa: PTH110, PTH207
        return in_folder
    return name


def load_plugin(path: str, beside: Path = Path()) -> Any:
    """Return the object that `path` names.

    Its module may be in the working folder, in the folder `beside` (a config's own), or among installed packages.
    """
    separator = ":" if ":" in path else "."
    module_name, _, name = path.rpartition(separator)
    sys.path += [folder for folder in (str(Path.cwd()), str(beside.resolve())) if folder not in sys.path]

    names_a_file = module_name.endswith(".py")
    relative_path = module_name if names_a_file else module_name.replace(".", "/") + ".py"
    file = Path(find_beside(relative_path, beside)).resolve()
    try:
        # Files in a package are imported by name, so that their relative imports work.
        is_lone_file = file.is_file() and (names_a_file or "." not in module_name)
        module = import_fresh(file, name=None if is_lone_file else module_name)
    except Exception as error:
        raise TiltyardError(
            f"Cannot import {path!r}: {type(error).__name__}: {error}. Name it as module:name or file.py:name."
        ) from error

    if not hasattr(module, name):
        public_names = [other for other in vars(module) if not other.startswith("_")]
        raise TiltyardError(f"{module_name} has no {name!r}. {suggest(name, public_names)}")
    return getattr(module, name)


def call_plugin(function: Any, where: str, options: Mapping[str, Any], offered: Mapping[str, Any] | None = None) -> Any:
    """Call a plug-in with all of the user's `options`, and with those of the `offered` arguments that it takes.

    Any error becomes a `TiltyardError` that begins with `where`.
    """
    watch_for(options)
    offered = offered or {}
    parameters = inspect.signature(function).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    unknown_keys = [key for key in options if key not in parameters]
    if unknown_keys and not takes_any_keyword:
        choices = parameters.keys() - offered.keys()
        hint = suggest(unknown_keys[0], choices) if choices else "It takes none."
        raise TiltyardError(f"{where}: unknown key {unknown_keys[0]!r}. {hint}")

    arguments = {key: value for key, value in offered.items() if takes_any_keyword or key in parameters}
    arguments.update(options)
    arguments.update(typed_options(function, options, where))
    try:
        return function(**arguments)
    except TiltyardError:
        raise
    except Exception as error:
        raise TiltyardError(f"{where}: {type(error).__name__}: {error}") from error


def typed_options(function: Any, options: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return those options that are texts, as the command line gives them, and stand for a number or a truth value.

    They come back converted. A parameter's annotation says what it takes, or else its default does.
    """
    typed = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_annotated = parameter.annotation is not parameter.empty
        type_names = _type_names(parameter.annotation if is_annotated else type(parameter.default))
        if not isinstance(options.get(name), str) or type_names not in _PLAIN_TYPES:
            continue
        description, plain_type = _PLAIN_TYPES[type_names]
        try:
            typed[name] = TypeAdapter(plain_type).validate_python(options[name])
        except ValidationError as error:
            if is_annotated:
                raise TiltyardError(f"{where}: {name} must be {description}, and {options[name]!r} is not.") from error
    return typed


def _type_names(annotation: Any) -> tuple[str, ...]:
    """Return the sorted names of the types that an annotation allows, other than None."""
    if isinstance(annotation, str):
        names = annotation.split(" | ")
    else:
        members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        names = [getattr(member, "__name__", "") for member in members]
    return tuple(sorted(set(names) - {"None", "NoneType"}))


def name_of(function: Any) -> str:
    """Return what messages call a plug-in, which may be given as a name, a function or a callable object."""
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def source_hash(function: Any) -> str:
    """Return a hash of the whole file that a plug-in comes from. Tiltyard's own environments have fixed ones."""
    if getattr(function, "__module__", "").startswith("tiltyard.") and name_of(function) in BUILT_IN_ENVIRONMENTS:
        return BUILT_IN_ENVIRONMENTS[name_of(function)]
    source = getattr(inspect.getmodule(function), "__file__", None)
    return file_hash(Path(source)) if source else ""


def imports_hash(function: Any) -> str:
    """Return a hash of the user's own modules that a plug-in's file imports, directly or not, or "" if it has none."""
    module = inspect.getmodule(function)
    source = getattr(module, "__file__", None)
    if not source or getattr(module, "__name__", "") == "__main__":
        return ""
    imported_files = source_files(Path(source))[1:]
    return digest(sorted(map(file_hash, imported_files))) if imported_files else ""


def code_hash(value: Any, *callers: Any) -> str:
    """Return a hash of a function's text, and of the constants and helpers that it uses from its own module.

    The rest of its script may then change. `callers` are the functions through which the recursion has come to `value`.
    """
    if isinstance(value, partial):
        bound_arguments = [*enumerate(value.args), *value.keywords.items()]
        argument_hashes = [(key, code_hash(argument, value.func)) for key, argument in bound_arguments]
        return digest(code_hash(value.func), argument_hashes)
    if not inspect.isfunction(value):
        return repr(value) if isinstance(value, int | float | str) else type(value).__name__
    if value in callers or any(value.__module__ != caller.__module__ for caller in callers):
        return type(value).__name__  # It is a recursive call, or a function of another module.

    values_used = _values_used_by(value)
    try:
        text = inspect.getsource(value)
    except OSError:  # It was typed at a prompt.
        text = value.__code__.co_code.hex()
    return digest(text, {name: code_hash(used, value, *callers) for name, used in values_used.items()})


def _values_used_by(function: FunctionType) -> dict[str, Any]:
    """Return the globals, default arguments and enclosed variables that a function uses, by name."""
    global_names = _globals_read(function.__code__) & function.__globals__.keys()
    values = {name: function.__globals__[name] for name in global_names}
    for position, default in enumerate(function.__defaults__ or ()):
        values[f"default {position}"] = default
    values.update(function.__kwdefaults__ or {})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _globals_read(code: CodeType) -> set[str]:
    """Return the names of the globals that some code reads, with those of the functions defined inside it."""
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _globals_read(constant)
    return names
