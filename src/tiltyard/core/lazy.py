"""A package's public names, each imported on first use, because torch takes seconds to load."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from tiltyard.core.disk import writing
from tiltyard.core.errors import require


def lazy(package: str, homes: Mapping[str, str], needs: Sequence[str] = ()) -> Callable[[str], Any]:
    """A module's `__getattr__`. `needs` are modules of the extra that is named after the package."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        for module in needs:
            require(module, package.rpartition(".")[2])
        with writing():  # Importing torch makes a temporary folder.
            return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find
