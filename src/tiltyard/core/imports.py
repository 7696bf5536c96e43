"""Import a user's module as it is on disk now, and find which of the user's other files it imports.

Python would keep the first version that it imported. In a notebook, an edit to a metric would then go unseen, while its
new hash was stored beside the old version's scores.
"""

import ast
import importlib
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from tiltyard.core.hashing import file_hash
from tiltyard.core.syntax import parse_python

# Code in these folders is not the user's own: the standard library, installed packages and Tiltyard itself.
_INSTALLED_FOLDERS: tuple[str | Path, ...] = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)
# The hash that each of the user's files had when a plug-in last imported it.
_imported_hashes: dict[Path, str] = {}
# The modules that were imported by their path, and not by a name.
_modules_by_path: dict[Path, ModuleType] = {}


def import_fresh(file: Path, name: str | None) -> ModuleType:
    """Return the module `name`, or else the one in `file`. It is imported again if it or its imports were edited."""
    if name is None and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    source = file
    if name and not file.is_file():
        source = next(_module_files(name, sys.path), file)

    hashes = {path: file_hash(path) for path in source_files(source)} if source.is_file() else {}
    was_edited = any(_imported_hashes.get(path, current) != current for path, current in hashes.items())
    if was_edited:
        _forget_modules(hashes)
    _imported_hashes.update(hashes)
    importlib.invalidate_caches()

    with _without_bytecode():
        return importlib.import_module(name) if name else _import_by_path(file)


def _forget_modules(files: Collection[Path]) -> None:
    """Make Python run these files again when they are next imported."""
    _modules_by_path.clear()
    for name, module in list(sys.modules.items()):
        # Reading the attribute itself would make a lazy module load.
        source = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(source, str) and Path(source).resolve() in files:
            del sys.modules[name]


@contextmanager
def _without_bytecode() -> Iterator[None]:
    """Write no .pyc files. Python checks one by its source's size and second, which a quick edit leaves unchanged."""
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous


def _import_by_path(file: Path) -> ModuleType:
    if file not in _modules_by_path:
        module = ModuleType(f"tiltyard_plugin_{file.stem}")
        module.__file__ = str(file)
        sys.modules[module.__name__] = module
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        _modules_by_path[file] = module
    return _modules_by_path[file]


def source_files(file: Path) -> list[Path]:
    """Return `file`, and then the user's modules that it imports, directly or not. Installed packages are left out."""
    files = [file.resolve()]
    for importer in files:  # The list grows as it is walked, which makes this a breadth-first search.
        if _is_installed(importer):
            continue
        for imported in _direct_imports(importer):
            if imported not in files:
                files.append(imported)
    return files


def _direct_imports(file: Path) -> Iterator[Path]:
    """Yield the user's files that the import statements in `file` run."""
    with suppress(SyntaxError, ValueError, OSError):  # Importing it will say what is wrong.
        for node in ast.walk(parse_python(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            package = ""
            roots = sys.path
            if isinstance(node, ast.ImportFrom):
                package = node.module or ""
                if node.level:  # A relative import, with this many dots.
                    roots = [str(file.parents[min(node.level, len(file.parents)) - 1])]
            for alias in node.names:
                yield from _module_files(f"{package}.{alias.name}".strip("."), roots)


def _module_files(name: str, roots: list[str]) -> Iterator[Path]:
    """Yield the user's files that importing `name` runs, innermost first, from the first of `roots` that has any."""
    parts = name.split(".")
    for root in roots:
        folder = Path(root).resolve()
        files = []
        for depth in range(len(parts), 0, -1):
            location = folder.joinpath(*parts[:depth])
            files += [path for path in (location / "__init__.py", location.with_suffix(".py")) if path.is_file()]
        if files:
            yield from (path.resolve() for path in files if not _is_installed(path))
            return


def _is_installed(file: Path) -> bool:
    return any(file.is_relative_to(Path(folder).resolve()) for folder in _INSTALLED_FOLDERS)
