"""Check that an exported model can stand in for its genesis, holding one tensor in memory at a time.

Each check is a generator of problems, as sentences. An export passes if no check yields any.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.exporting.shards import INDEX, StoredTensor, stored_tensors
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import embedding_rows, load_tokenizer
from tiltyard.models.locate import (
    METADATA_FILES,
    TOKENIZER_FILES,
    ModelRef,
    locate,
    matching,
    read_json,
    weights_sample,
)

# These say how a config was saved, not what the model is.
_NOT_ARCHITECTURE = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
# An export rewrites these when training changed them, and records that it did.
_MAY_BE_REPLACED = {
    "chat_template.jinja",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
}
# A tensor is converted to fp32 in chunks of this many elements, which bounds the memory that it takes.
_CHUNK_ELEMENTS = 2**24


@dataclass
class CheckResult:
    """Whether an export passed every check, with what was wrong and what differs for a good reason."""

    ok: bool
    problems: dict[str, list[str]]
    """For each check, what it found wrong."""
    notes: list[str]


def check(path: str | Path, genesis: str | Path) -> CheckResult:
    """Compare the export in the folder `path` with `genesis`, the model whose layout it should have."""
    folder = Path(path)
    genesis_folder = locate(genesis).weights.folder
    if not folder.is_dir():
        raise TiltyardError(f"{path} is not a folder. Give the --out of an export.")
    if (folder / "adapter_config.json").exists():
        raise TiltyardError(f"{path} is an adapter. Merge it with `tiltyard export`, then check the result.")

    lineage = Lineage.read(folder)
    trained_files = _files_from_training(folder, lineage)
    has_trained_tokenizer = any(_is_tokenizer_file(name) for name in trained_files)
    notes = [f"{name} is the one that training used, not genesis's." for name in sorted(trained_files)]

    genesis_tensors = stored_tensors(genesis_folder)
    # The export's shards are opened inside a check, so that a damaged one is reported as that check's problem.
    export_tensors = cache(partial(stored_tensors, folder))
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "metadata": lambda: _check_metadata(folder, genesis_folder, trained_files, has_trained_tokenizer),
        "tokens": lambda: _check_tokens(folder, genesis_folder, has_trained_tokenizer, notes),
        "architecture": lambda: _check_config(_read_config(folder), _read_config(genesis_folder)),
        "tensors": lambda: _check_tensors(export_tensors(), genesis_tensors),
        "index": lambda: _check_index(folder, export_tensors()),
        "finite": lambda: _check_finite(export_tensors()),
    }
    problems = {}
    for name, run_check in checks.items():
        try:
            problems[name] = list(run_check())
        except TiltyardError as error:
            problems[name] = [str(error)]

    is_run_folder = (folder / "run.json").exists()
    if lineage.base and not is_run_folder and lineage.base != weights_sample(genesis_folder):
        notes.append(f"{genesis} has other weights than the export's genesis had.")
    return CheckResult(ok=not any(problems.values()), problems=problems, notes=notes)


def _files_from_training(folder: Path, lineage: Lineage) -> set[str]:
    """Return the files that may differ from genesis's: the export recorded them, and they have not changed since."""
    names = set()
    for name, recorded_hash in lineage.replaced.items():
        intact = (folder / name).exists() and file_hash(folder / name) == recorded_hash
        if intact and (name in _MAY_BE_REPLACED or _is_tokenizer_file(name)):
            names.add(name)
    return names


def _is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TOKENIZER_FILES)


def _read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json")


def _check_metadata(
    folder: Path, genesis_folder: Path, trained_files: set[str], has_trained_tokenizer: bool
) -> Iterator[str]:
    """Require genesis's metadata files byte for byte, apart from those that training changed."""
    export_names = {file.name for file in matching(folder, METADATA_FILES)}
    genesis_names = {file.name for file in matching(genesis_folder, METADATA_FILES)}
    if has_trained_tokenizer:
        genesis_names = {name for name in genesis_names if not _is_tokenizer_file(name)}
    for name in sorted((export_names | genesis_names) - trained_files):
        if name not in export_names:
            yield f"{name} is missing"
        elif name not in genesis_names:
            yield f"{name} is not in genesis"
        elif file_hash(folder / name) != file_hash(genesis_folder / name):
            yield f"{name} differs from genesis's"


def _check_tokens(folder: Path, genesis_folder: Path, has_trained_tokenizer: bool, notes: list[str]) -> Iterator[str]:
    """Require each of genesis's tokens under its own id.

    A token that training added is allowed if the export recorded its tokenizer and has an embedding for it. Each such
    token is appended to `notes`.
    """
    if _tokenizer_hashes(folder) == _tokenizer_hashes(genesis_folder):
        return
    exported = ModelRef(str(folder), folder)
    export_vocab = load_tokenizer(exported).get_vocab()
    genesis_vocab = load_tokenizer(ModelRef(str(genesis_folder), genesis_folder)).get_vocab()

    moved = sorted(token for token, token_id in genesis_vocab.items() if export_vocab.get(token) != token_id)
    if moved:
        yield f"{counted(len(moved), 'token')} of genesis moved or went missing, such as {moved[0]!r}"

    rows = embedding_rows(exported)
    for token in sorted(export_vocab.keys() - genesis_vocab.keys()):
        if not has_trained_tokenizer:
            yield f"{token!r} is not in genesis"
        elif export_vocab[token] >= rows:
            yield f"{token!r} has no row in the embeddings"
        else:
            notes.append(f"Training added the token {token!r}.")


def _tokenizer_hashes(folder: Path) -> list[tuple[str, str]]:
    return [(file.name, file_hash(file)) for file in matching(folder, TOKENIZER_FILES)]


def _check_config(config: dict[str, Any], genesis_config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Require the same architecture. `prefix` is the path of a nested config, such as `text_config.`."""
    for key in sorted((config.keys() | genesis_config.keys()) - _NOT_ARCHITECTURE):
        value = config.get(key)
        expected = genesis_config.get(key)
        if isinstance(value, dict) and isinstance(expected, dict):
            yield from _check_config(value, expected, prefix=f"{prefix}{key}.")
        elif value != expected:
            yield f"{prefix}{key} is {value!r}, and {expected!r} in genesis"


def _check_tensors(tensors: dict[str, StoredTensor], genesis_tensors: dict[str, StoredTensor]) -> Iterator[str]:
    """Require the same names, shapes and dtypes."""
    for name in sorted(tensors.keys() | genesis_tensors.keys()):
        actual = tensors.get(name)
        expected = genesis_tensors.get(name)
        if actual is None:
            yield f"{name} is missing"
        elif expected is None:
            yield f"{name} is not in genesis"
        elif actual.shape != expected.shape or actual.dtype != expected.dtype:
            yield (
                f"{name} is {actual.dtype} {list(actual.shape)}, and {expected.dtype} {list(expected.shape)} in genesis"
            )


def _check_index(folder: Path, tensors: dict[str, StoredTensor]) -> Iterator[str]:
    """Require each tensor to be in the shard that the index names. A model in one file needs no index."""
    on_disk = {name: tensor.file.name for name, tensor in tensors.items()}
    if not (folder / INDEX).exists():
        if set(on_disk.values()) != {"model.safetensors"}:
            yield f"{INDEX} is missing"
        return
    listed = read_json(folder / INDEX).get("weight_map") or {}
    for name in sorted(listed.keys() | on_disk.keys()):
        if listed.get(name) != on_disk.get(name):
            yield f"{name} is listed in {listed.get(name, 'no shard')} and lies in {on_disk.get(name, 'none')}"


def _check_finite(tensors: dict[str, StoredTensor]) -> Iterator[str]:
    """Require that no tensor holds NaN or infinity."""
    for name, tensor in tensors.items():
        if not _is_finite(tensor):
            yield f"{name} holds NaN or infinity"


def _is_finite(tensor: StoredTensor) -> bool:
    chunks = tensor.load().flatten().split(_CHUNK_ELEMENTS)
    return all(chunk.float().isfinite().all() for chunk in chunks)
