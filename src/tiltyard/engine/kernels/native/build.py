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
# Each of these shares torch's own pool of OpenMP threads. Windows has no such compiler.
_COMPILERS = {
    "Linux": ("gcc", ["-fopenmp"]),
    "Darwin": ("clang", ["-Xpreprocessor", "-fopenmp", "-Wl,-undefined,dynamic_lookup"]),
}
_TYPES = {torch.float32, torch.int64, torch.int8}
_say_once = cache(say)


@cache
def library(name: str, head_size: int = 0) -> Any:
    """A build is kept under a hash of its source and of what the compiler makes of this processor."""
    usual, threads = _COMPILERS[platform.system()]
    command, source = (
        (*shlex.split(os.environ.get("CC") or usual), *threads, *_FLAGS),
        Path(__file__).with_name(f"{name}.c"),
    )
    key = digest(command, _target(command), head_size, *map(file_hash, (source, *sorted(source.parent.glob("*.h")))))
    kept = Path(HF_ASSETS_CACHE, "tiltyard", "kernels", f"{name}-{key}.so")
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        _run(*command, f"-DSIZE={head_size}", str(source), "-o", str(built := Path(folder) / kept.name), "-lm")
        with suppress(OSError):  # The cache may be read-only.
            safe_files.put(kept, built.read_bytes(), None)
        return ctypes.CDLL(str(built))


@cache
def _target(command: tuple[str, ...]) -> list[str]:
    """The compiler's own macros name its version, and each kind of instruction that it will use."""
    return sorted(_run(*command, "-E", "-dM", "-xc", os.devnull).splitlines())


def _run(*command: str) -> str:
    # In a session of its own, so that Ctrl-C lets it finish and the step that is then saved rounds as ever.
    if (done := subprocess.run(command, capture_output=True, text=True, start_new_session=True)).returncode:
        raise OSError(done.stderr.strip() or f"{command[0]} failed")
    return done.stdout


@cache
def compiles() -> bool:
    if platform.system() not in _COMPILERS:
        return False
    try:
        return bool(library("thin"))
    except OSError as error:
        say(f"The C kernels could not be built, so this runs more slowly. They need gcc or clang: {first_line(error)}")
        return False


def call(function: Any, *given: Any) -> None:
    """Tensors go as pointers to contiguous memory, so one that is written to must be contiguous already."""
    alive: list[Tensor] = []
    arguments: list[Any] = []
    for part in given:
        if type(part) is int:
            arguments.append(ctypes.c_long(part))
        elif type(part) is float:
            arguments.append(ctypes.c_float(part))
        else:
            alive.append(part.contiguous())
            arguments.append(ctypes.c_void_p(alive[-1].data_ptr()))
    function(*arguments)


def with_c_kernel(
    native: Callable[..., Any], kind: Callable[..., Hashable] = lambda first, *_: first.shape[-1]
) -> Callable[[Function], Function]:
    """Use `native` for fp32 on a CPU. The first input of each kind (or width) goes to both, and they must agree."""

    def decorate(reference: Any) -> Any:
        proven: dict[Hashable, bool | None] = {}

        @wraps(reference)
        def either(*given: Any) -> Any:
            if torch.compiler.is_compiling() or not given[0].is_cpu:
                return reference(*given)
            if not (given[0].numel() and all(map(_readable, given)) and compiles()):
                return reference(*given)
            case = kind(*given)
            if proven.get(case) is None:
                proven[case] = _agrees(native, reference, given)
            return reference(*given) if proven[case] is False else native(*given)

        return either

    return cast(Callable[[Function], Function], decorate)


def _readable(part: Any) -> bool:
    return not isinstance(part, Tensor) or part.dtype in _TYPES


def _agrees(native: Any, reference: Any, given: tuple[Any, ...]) -> bool | None:
    """None if this input can show nothing."""

    def results(function: Any) -> list[Tensor]:
        out = function(*(part.clone() if isinstance(part, Tensor) else part for part in given))
        return list(out) if isinstance(out, tuple) else [out]

    try:
        ours = results(native)
    except OSError as error:
        _say_once(f"The C kernel for {reference.__name__} is not used: {first_line(error)}")
        return False
    with torch.autocast("cpu", enabled=False):
        theirs = results(reference)
    largest = torch.stack([part.double().norm() for part in theirs if part.is_floating_point()]).max()
    if not 0 < largest < torch.inf:
        return None
    # One gradient may cancel to nothing, and leave only rounding on the scale of the others.
    pairs = [(one.double(), other.double()) for one, other in zip(ours, theirs, strict=True)]
    if all((one - other).norm() <= 1e-3 * other.norm() + 1e-6 * largest for one, other in pairs):
        return True
    _say_once(f"The C kernel for {reference.__name__} is not used: it differs from torch's result.")
    return False
