"""The files that a command reads, which it must never overwrite.

They are found by trying every text in its settings as a path, so a new setting is protected without being listed here.
"""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiltyard.core.filenames import MODEL, REVIEWED, is_output, present
from tiltyard.core.manifest import claims_in
from tiltyard.core.settings import Settings

# These settings name where a command writes, or the run that it resumes.
_OUTPUT_KEYS = ("out", "out_dir", "output_dir", "workspace", "checkpoint", "run_name", "exp_log_dir", "run_log_dir")
# These name rows: as a file, a glob, or a folder that is read to its depth. Any other value is the rows themselves.
_DATA_KEYS = ("data", "eval_data", "shots_data", "provider", "openings")


def input_files(value: Any, key: str = "") -> Iterator[Path]:
    """Yield every path that may be an input, among some settings or in the `value` of the setting `key`."""
    if isinstance(value, Settings) or (isinstance(value, Mapping) and key not in _DATA_KEYS):
        fields = value if isinstance(value, Settings) else value.items()
        for name, field_value in fields:
            if name not in _OUTPUT_KEYS:
                yield from input_files(field_value, key=str(name))
    elif isinstance(value, str | Path) and value:
        with suppress(OSError, ValueError):  # It is no path at all.
            yield from _files_named_by(str(value), key)


def _files_named_by(text: str, key: str) -> Iterator[Path]:
    """Yield the files that one setting's text names, as a file, a glob, a folder of rows, a review or a model."""
    if key.endswith("_system"):  # A system prompt may be given as @FILE.
        text = text.removeprefix("@")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (it never raises)
    names_rows = key in _DATA_KEYS

    if path.is_dir() and names_rows:
        yield from without_outputs([file for file in path.rglob("*") if file.is_file()], root=path)
    elif path.is_dir() and key == "reviewed":
        yield from present(path, REVIEWED)
    elif path.is_dir():
        yield from present(path, MODEL)
        base = _base_model_of(path)
        if base:
            yield from present(base, MODEL)
    elif names_rows and not path.exists():
        yield from map(Path, glob.glob(str(path)))  # noqa: PTH207
    else:
        yield path


def without_outputs(files: list[Path], root: Path) -> list[Path]:
    """Return those of the `files` under `root` that no run, duel or export in that folder wrote."""
    output_names: dict[Path, set[str]] = {}
    for folder in {file.parent for file in files}:
        enclosing = [parent for parent in (folder, *folder.parents) if parent.is_relative_to(root)]
        if not any(is_output(parent) for parent in enclosing):
            continue
        output_names[folder] = {name for name, claims in claims_in(folder).items() if claims}
        # No manifest lists the single files of a checkpoint, or those that wandb writes.
        if folder.match("step-*") or "wandb" in folder.relative_to(root).parts:
            output_names[folder] = {file.name for file in folder.iterdir()}
    return [file for file in files if file.name not in output_names.get(file.parent, ())]


def _base_model_of(folder: Path) -> Path | None:
    """Return the path of the model that an adapter was trained on, or None if the folder holds no adapter."""
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        return Path(config["base_model_name_or_path"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
