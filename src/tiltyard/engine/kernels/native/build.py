"""Compile a C file, call into it, and let a C function stand in for a torch one once the two have agreed."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from huggingface_hub.constants import HF_ASSETS_CACHE
from torch import Tensor

from tiltyard.core import safe_files
from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.core.hashing import digest, file_hash

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums keep their order and NaN stays NaN, so there is no -ffast-math.
_FLAGS = ["-O3", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC"]
_FLAGS += ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
# By system: the compiler, and the flags with which it shares torch's own pool of OpenMP threads. Windows has none.
_COMPILERS = {
    "Linux": ("gcc", ["-fopenmp"]),
    "Darwin": ("clang", ["-Xpreprocessor", "-fopenmp", "-Wl,-undefined,dynamic_lookup"]),
}
_C_TYPES = {torch.float32, torch.int64, torch.int8}
# How far a C kernel's result may be from torch's, as a share of its size.
_TOLERANCE = 1e-3
# One gradient may cancel to nothing, and leave only rounding. So this share of the largest result is allowed too.
_TOLERANCE_OF_LARGEST = 1e-6
_say_once = cache(say)


@cache
def library(name: str, head_size: int = 0) -> Any:
    """Return the library built from the C file of this name, compiling it if need be. Raises OSError if that fails.

    Attention is compiled for each `head_size`. A build is cached under a hash of its source and of what the compiler
    makes of this processor.
    """
    default_compiler, openmp_flags = _COMPILERS[platform.system()]
    compiler = shlex.split(os.environ.get("CC") or default_compiler)
    command = (*compiler, *openmp_flags, *_FLAGS)
    source = Path(__file__).with_name(f"{name}.c")
    included = sorted(source.parent.glob("*.[ch]"))
    key = digest(command, _compiler_macros(command), head_size, *map(file_hash, (source, *included)))
    cached = Path(HF_ASSETS_CACHE, "tiltyard", "kernels", f"{name}-{key}.so")
    with suppress(OSError):
        return ctypes.CDLL(str(cached))

    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / cached.name
        _run(*command, f"-DSIZE={head_size}", str(source), "-o", str(built), "-lm")
        with suppress(OSError):  # The cache may be read-only.
            safe_files.put(cached, built.read_bytes(), None)
        return ctypes.CDLL(str(built))


@cache
def _compiler_macros(command: tuple[str, ...]) -> list[str]:
    """Return the compiler's predefined macros, which name its version and each kind of instruction that it will use."""
    return sorted(_run(*command, "-E", "-dM", "-xc", os.devnull).splitlines())


def _run(*command: str) -> str:
    """Run the compiler, and return its output. Raises OSError if it fails."""
    # In a session of its own, so that Ctrl-C lets it finish and the step that is then saved rounds as ever.
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if result.returncode:
        raise OSError(result.stderr.strip() or f"{command[0]} failed")
    return result.stdout


@cache
def compiles() -> bool:
    """Return whether C kernels can be built here. If a compiler should work and does not, the user is told once."""
    if platform.system() not in _COMPILERS:
        return False
    try:
        return bool(library("thin"))
    except OSError as error:
        say(f"The C kernels could not be built, so this runs more slowly. They need gcc or clang: {first_line(error)}")
        return False


def call(function: Any, *args: Any) -> None:
    """Call a C function with integers, floats and tensors. None is a null pointer.

    Tensors go as pointers to contiguous memory, so one that is written to must be contiguous already.
    """
    contiguous_tensors: list[Tensor] = []  # This keeps any copies alive during the call.
    c_args: list[Any] = []
    for arg in args:
        if type(arg) is int:
            c_args.append(ctypes.c_long(arg))
        elif type(arg) is float:
            c_args.append(ctypes.c_float(arg))
        elif arg is None:
            c_args.append(ctypes.c_void_p())
        else:
            tensor = arg.contiguous()
            contiguous_tensors.append(tensor)
            c_args.append(ctypes.c_void_p(tensor.data_ptr()))
    function(*c_args)


def _first_width(first: Tensor, *_: Any) -> int:
    return first.shape[-1]


def with_c_kernel(
    native: Callable[..., Any], kind_of: Callable[..., Hashable] = _first_width
) -> Callable[[Function], Function]:
    """Return a decorator that makes a torch function call `native` in its place, for fp32 on a CPU.

    The first input of each kind goes to both, and `native` is used for that kind only if they agree. By default, an
    input's kind is the width of its first tensor.
    """

    def decorate(reference: Any) -> Any:
        agreed: dict[Hashable, bool | None] = {}  # By kind. None means that no input has shown it yet.

        @wraps(reference)
        def dispatch(*args: Any) -> Any:
            if torch.compiler.is_compiling() or not args[0].is_cpu:
                return reference(*args)
            if not (args[0].numel() and all(map(_c_can_read, args)) and compiles()):
                return reference(*args)
            kind = kind_of(*args)
            if agreed.get(kind) is None:
                agreed[kind] = agrees(native, reference, args)
            return reference(*args) if agreed[kind] is False else native(*args)

        return dispatch

    return cast(Callable[[Function], Function], decorate)


def _c_can_read(arg: Any) -> bool:
    return not isinstance(arg, Tensor) or arg.dtype in _C_TYPES


def agrees(native: Any, reference: Any, args: tuple[Any, ...]) -> bool | None:
    """Return whether the two functions agree on this input, or None if results of zero or NaN leave that unknown."""

    def results_of(function: Any) -> list[Tensor]:
        # Some functions write into their arguments.
        out = function(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))
        return list(out) if isinstance(out, tuple) else [out]

    try:
        native_results = results_of(native)
    except OSError as error:
        _say_once(f"The C kernel for {reference.__name__} is not used: {first_line(error)}")
        return False
    with torch.autocast("cpu", enabled=False):
        reference_results = results_of(reference)
    largest = torch.stack([result.double().norm() for result in reference_results if result.is_floating_point()]).max()
    if not 0 < largest < torch.inf:
        return None

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        actual = actual.double()
        expected = expected.double()
        return bool((actual - expected).norm() <= _TOLERANCE * expected.norm() + _TOLERANCE_OF_LARGEST * largest)

    if all(is_close(actual, expected) for actual, expected in zip(native_results, reference_results, strict=True)):
        return True
    _say_once(f"The C kernel for {reference.__name__} is not used: it differs from torch's result.")
    return False
