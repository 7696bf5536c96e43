"""`agent check`: whether the competition's validator would accept an exported folder.

Under a profile with no upload rules, this is `tiltyard check`.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from tiltyard.agent.profile import Submission
from tiltyard.agent.settings import CheckSettings
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.exporting import check as common
from tiltyard.exporting.shards import INDEX, StoredTensor, stored_tensors
from tiltyard.models.locate import locate, read_json

# Two tensors count as the same if their values at so many positions have this cosine similarity.
_SAMPLED_POSITIONS = 16
_SAME_COSINE = 1 - 1e-6


@dataclass
class SubmissionResult(common.CheckResult):
    """The problems that each check found in an export."""

    unchanged_share: float | None
    """The share of the tensors that a sampled comparison cannot tell from genesis's."""


def check(path: str | Path, **options: Any) -> SubmissionResult:
    """Check an export against genesis and the profile's upload rules. Options are `tiltyard agent check`'s flags."""
    settings = CheckSettings.parse({"path": path, **options})
    rules = settings.load_profile().submission
    folder = settings.path
    genesis = settings.genesis or settings.genesis_model("--genesis")
    general = common.check(folder, genesis)
    genesis_folder = locate(genesis).weights.folder
    share = None
    if not general.problems["tensors"]:
        share = unchanged_share(stored_tensors(folder), stored_tensors(genesis_folder))

    if rules:
        problems = {
            "file_manifest": _collect(_file_problems(folder, rules)),
            "metadata_hashes": _collect(_metadata_problems(folder, genesis_folder, rules)),
            "architecture": _collect(_architecture_problems(folder, rules)),
            "safetensors_index": _collect(_index_problems(folder, general.problems["index"])),
            "weight_dtype": _collect(_dtype_problems(folder, rules)),
            "unchanged_tensors": _collect(_copy_problems(share, rules)),
            "tensors": general.problems["tensors"],
            "finite": general.problems["finite"],
        }
        notes = []
    else:
        problems = general.problems
        notes = list(general.notes)
    if share is not None:
        notes.append(f"{share:.1%} of the tensors are unchanged from genesis.")
    return SubmissionResult(not any(problems.values()), problems, notes, share)


def is_allowed(name: str, rules: Submission) -> bool:
    """Return whether an upload may hold a file of this name."""
    patterns = (*rules.required, *rules.weights, *rules.optional)
    return "/" not in name and not name.endswith(".py") and any(fnmatchcase(name, pattern) for pattern in patterns)


def unchanged_share(tensors: dict[str, StoredTensor], genesis_tensors: dict[str, StoredTensor]) -> float:
    """Return the share of the tensors that look like genesis's.

    This is the validator's method at positions of our own, so its figure may differ a little.
    """
    unchanged = 0
    for name, tensor in tensors.items():
        new = tensor.load().flatten()
        old = genesis_tensors[name].load().flatten()
        positions = random.Random(name).sample(range(len(new)), min(_SAMPLED_POSITIONS, len(new)))
        new = new[positions].double()
        old = old[positions].double()
        if torch.equal(new, old) or new @ old / (new.norm() * old.norm()) >= _SAME_COSINE:
            unchanged += 1
    return unchanged / len(tensors)


def _collect(problems: Iterator[str]) -> list[str]:
    """Run a check. A file that it cannot read is its one problem, and the other checks go on."""
    try:
        return list(problems)
    except TiltyardError as error:
        return [str(error)]


def _file_problems(folder: Path, rules: Submission) -> Iterator[str]:
    """Yield missing and forbidden files. An upload leaves out what git and a download keep, so those do not count."""
    on_disk = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    names = sorted(filter_repo_objects(on_disk, ignore_patterns=DEFAULT_IGNORE_PATTERNS))
    yield from (f"{name} is missing" for name in rules.required if name not in names)
    if not any(fnmatchcase(name, pattern) for name in names for pattern in rules.weights):
        yield f"there is no {' or '.join(rules.weights)}"
    yield from (f"{name} is not allowed" for name in names if not is_allowed(name, rules))


def _metadata_problems(folder: Path, genesis_folder: Path, rules: Submission) -> Iterator[str]:
    for name in rules.required:
        if not (genesis_folder / name).is_file():
            yield f"genesis has no {name} to compare with"
        elif not (folder / name).is_file() or file_hash(folder / name) != file_hash(genesis_folder / name):
            yield f"{name} differs from genesis's"
    inline_template = read_json(folder / "tokenizer_config.json").get("chat_template")
    file = folder / "chat_template.jinja"
    if inline_template is not None and file.is_file() and str(inline_template).encode() != file.read_bytes():
        yield f"the chat template in tokenizer_config.json is not the one in {file.name}"


def _architecture_problems(folder: Path, rules: Submission) -> Iterator[str]:
    config = read_json(folder / "config.json")
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"] | config
    for key, wanted in rules.lock.items():
        if config.get(key) != wanted:
            yield f"{key} is {config.get(key)!r}, and is locked at {wanted!r}"
    yield from (f"{key} is forbidden" for key in rules.forbidden_keys if key in config)


def _index_problems(folder: Path, mismatches: list[str]) -> Iterator[str]:
    if (folder / INDEX).exists():
        for key in read_json(folder / INDEX).keys() - {"metadata", "weight_map"}:
            yield f"{INDEX} has the key {key!r}"
    yield from mismatches


def _dtype_problems(folder: Path, rules: Submission) -> Iterator[str]:
    for name, tensor in stored_tensors(folder).items():
        if tensor.dtype not in rules.dtypes:
            yield f"{name} is {tensor.dtype}, not {' or '.join(rules.dtypes)}"


def _copy_problems(share: float | None, rules: Submission) -> Iterator[str]:
    """Yield why the model would count as a copy of genesis, given the share of its tensors that are unchanged."""
    if share is None:
        yield "the tensors are not genesis's in name and shape, so they cannot be compared"
    elif share >= rules.unchanged_share:
        yield f"{share:.1%} are unchanged, and {rules.unchanged_share:.0%} counts as a copy. Train more"
