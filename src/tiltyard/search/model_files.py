"""Copy a candidate's model, without the rest of its run, and measure its size."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from tiltyard.core import safe_files
from tiltyard.core.filenames import ENCODER_PART, MODEL, present

_FILES = (*MODEL, *(f"{ENCODER_PART}/{name}" for name in MODEL))


def copy_model(source: Path, folder: Path) -> None:
    """Make `folder` hold the model in `source`, in place of any that Tiltyard saved there before."""
    with safe_files.scratch(folder) as staging:
        for file in present(source, _FILES):
            copy = staging / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            _copy(file, copy)
        safe_files.install(staging, folder, stale=present(folder, [*MODEL, ENCODER_PART]))


def model_bytes(folder: Path) -> int:
    """Return the size of the files that a model needs in order to answer."""
    return sum(file.stat().st_size for file in present(folder, _FILES) if file.name != "lineage.json")


def _copy(file: Path, copy: Path) -> None:
    """Copy a file. Weights are never changed in place, so they share their bytes where the file system can."""
    if file.suffix == ".safetensors":
        with suppress(OSError):
            return os.link(file, copy)
    shutil.copyfile(file, copy)
