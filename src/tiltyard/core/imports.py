"""Which of the user's own files a plug-in is made of, so that an edit to any of them is seen, in one process too."""

import ast
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tiltyard.core.hashing import file_hash
from tiltyard.core.syntax import parsed

_INSTALLED: tuple[str | Path, ...] = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)
# The hash that each of the user's files had when a plug-in last imported it.
_loaded: dict[Path, str] = {}
_by_file: dict[Path, ModuleType] = {}


def import_fresh(file: Path, name: str | None) -> ModuleType:
    """The module `name`, or else `file`, as it and the user's modules that it imports are on disk now."""
    if name is None and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    start = next(_files_of(name, sys.path), file) if name and not file.is_file() else file
    hashes = {one: file_hash(one) for one in reached(start)} if start.is_file() else {}
    if any(_loaded.get(one, now) != now for one, now in hashes.items()):
        _by_file.clear()
        for key, module in list(sys.modules.items()):
            source = getattr(module, "__dict__", {}).get("__file__")
            if key != "__main__" and isinstance(source, str) and Path(source).resolve() in hashes:
                del sys.modules[key]
    _loaded.update(hashes)
    importlib.invalidate_caches()
    # Bytecode is taken for current by its source's size and second, which a quick edit leaves unchanged.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        if name is None and file not in _by_file:
            module = sys.modules[f"tiltyard_plugin_{file.stem}"] = ModuleType(f"tiltyard_plugin_{file.stem}")
            module.__file__ = str(file)
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
            _by_file[file] = module
        return importlib.import_module(name) if name else _by_file[file]
    finally:
        sys.dont_write_bytecode = writes


def reached(file: Path) -> list[Path]:
    """`file`, then the user's modules that its import statements lead to. Installed packages are left out."""
    found = [file.resolve()]
    for one in found:
        if not _is_installed(one):
            found += [other for other in dict.fromkeys(_imported(one)) if other not in found]
    return found


def _imported(file: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError, OSError):  # Importing it will say so.
        for node in ast.walk(parsed(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
                roots = [str(file.parents[min(level, len(file.parents)) - 1])] if level else sys.path
                for alias in node.names:
                    yield from _files_of(f"{package}.{alias.name}".strip("."), roots)


def _files_of(name: str, roots: list[str]) -> Iterator[Path]:
    """The files that importing `name` runs, innermost first, from the first of the user's folders that has any."""
    parts = name.split(".")
    for root in (Path(root).resolve() for root in roots):
        places = [root.joinpath(*parts[:count]) for count in range(len(parts), 0, -1)]
        files = [one for place in places for one in (place / "__init__.py", place.with_suffix(".py")) if one.is_file()]
        if files:
            yield from (one.resolve() for one in files if not _is_installed(one))
            return


def _is_installed(file: Path) -> bool:
    return any(file.is_relative_to(Path(folder).resolve()) for folder in _INSTALLED)
