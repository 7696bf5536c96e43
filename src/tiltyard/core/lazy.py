"""A package's public names, each imported on first use, because torch takes seconds to load."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from tiltyard.core.disk import writing
from tiltyard.core.errors import require


def lazy(package: str, module_of: Mapping[str, str], needs: Sequence[str] = ()) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package, which imports each name from the submodule that `module_of` gives for it.

    `needs` are optional dependencies to check first. They come with the extra that is named after the package.
    """
    extra = package.rpartition(".")[2]

    def import_name(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        for module in needs:
            require(module, extra)
        with writing():  # Importing torch makes a temporary folder.
            return getattr(import_module(f"{package}.{module_of[name]}"), name)

    return import_name
