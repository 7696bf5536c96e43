"""The files that a command reads, found from its settings, so that a new setting is protected unasked."""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiltyard.core.filenames import MODEL, is_output, present
from tiltyard.core.manifest import claims_in
from tiltyard.core.settings import Settings

# These name where a command writes, or the run that it takes up.
_OUTPUTS = ("out", "out_dir", "output_dir", "workspace", "checkpoint", "run_name", "exp_log_dir", "run_log_dir")
# A folder there is read to its depth, and a list there is the rows themselves.
_DATA = ("data", "eval_data", "shots_data", "provider", "openings")


def input_files(value: Any, key: str = "") -> Iterator[Path]:
    """Each text in `value` that names a file, a glob, a folder of rows or a model."""
    if isinstance(value, Settings) or (isinstance(value, Mapping) and key not in _DATA):
        for name, part in value if isinstance(value, Settings) else value.items():
            yield from input_files(part, str(name)) if name not in _OUTPUTS else ()
    elif isinstance(value, str | Path) and value:
        with suppress(OSError, ValueError):  # It is no path at all.
            path = Path(os.path.expanduser(str(value).removeprefix("@" * key.endswith("_system"))))  # noqa: PTH111 (it never raises)
            if not path.is_dir():
                yield from [path] if path.exists() or key not in _DATA else map(Path, glob.glob(str(path)))  # noqa: PTH207
            elif key in _DATA:
                yield from without_outputs([file for file in path.rglob("*") if file.is_file()], path)
            else:
                yield from (file for folder in (path, *_base(path)) for file in present(folder, MODEL))


def without_outputs(files: list[Path], root: Path) -> list[Path]:
    """The files under `root`, less what a run, a duel or an export in that folder wrote."""
    written: dict[Path, Any] = {}
    for folder in {file.parent for file in files}:
        if any(is_output(one) for one in (folder, *folder.parents) if one.is_relative_to(root)):
            written[folder] = claims_in(folder)
            if folder.match("step-*") or "wandb" in folder.relative_to(root).parts:
                written[folder] = {file.name: True for file in folder.iterdir()}
    return [file for file in files if not written.get(file.parent, {}).get(file.name)]


def _base(adapter: Path) -> list[Path]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return [Path(json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"])]
    return []
