"""Compare an exported model with genesis, holding one tensor in memory at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import file_hash
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import embedding_rows, load_tokenizer
from tiltyard.models.locate import METADATA_FILES, TOKENIZER_FILES, Located, locate, matching, read_json, weights_sample
from tiltyard.shipping.shards import INDEX, Stored, stored_tensors

# These say how a config was saved, not what the model is.
_NOT_ARCHITECTURE = {"transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"}
# An export rewrites these when training changed them, and records that it did.
_MAY_BE_REPLACED = {
    "chat_template.jinja",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
}
_SLICE = 2**24


@dataclass
class CheckResult:
    ok: bool
    problems: dict[str, list[str]]
    """For each check, what it found wrong."""
    notes: list[str]


def check(path: str | Path, genesis: str | Path) -> CheckResult:
    folder, origin = Path(path), locate(genesis).weights.folder
    if not folder.is_dir():
        raise TiltyardError(f"{path} is not a folder. Give the --out of an export.")
    if (folder / "adapter_config.json").exists():
        raise TiltyardError(f"{path} is an adapter. Merge it with `tiltyard export`, then check the result.")
    recorded = Lineage.read(folder).replaced.items()
    intact = {name for name, sha in recorded if (folder / name).exists() and file_hash(folder / name) == sha}
    trained = {name for name in intact if name in _MAY_BE_REPLACED or _of_tokenizer(name)}
    theirs, ours = stored_tensors(origin), cache(lambda: stored_tensors(folder))
    notes = [f"{name} is the one that training used, not genesis's." for name in sorted(trained)]
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "metadata": lambda: _metadata(folder, origin, trained),
        "tokens": lambda: _tokens(folder, origin, any(map(_of_tokenizer, trained)), notes),
        "architecture": lambda: _architecture(read_json(folder / "config.json"), read_json(origin / "config.json")),
        "tensors": lambda: _tensors(ours(), theirs),
        "index": lambda: _index(folder, ours()),
        "finite": lambda: _not_finite(ours()),
    }
    problems = {}
    for name, find in checks.items():
        try:
            problems[name] = list(find())
        except TiltyardError as error:
            problems[name] = [str(error)]
    if (began := Lineage.read(folder).base) and not (folder / "run.json").exists():
        notes += [f"{genesis} has other weights than the export's genesis had."] * (began != weights_sample(origin))
    return CheckResult(not any(problems.values()), problems, notes)


def _metadata(folder: Path, origin: Path, trained: set[str]) -> Iterator[str]:
    ours, theirs = ({file.name for file in matching(side, METADATA_FILES)} for side in (folder, origin))
    if any(map(_of_tokenizer, trained)):
        theirs = {name for name in theirs if not _of_tokenizer(name)}
    for name in sorted((ours | theirs) - trained):
        if name not in ours:
            yield f"{name} is missing"
        elif name not in theirs:
            yield f"{name} is not in genesis"
        elif file_hash(folder / name) != file_hash(origin / name):
            yield f"{name} differs from genesis's"


def _of_tokenizer(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TOKENIZER_FILES)


def _tokens(folder: Path, origin: Path, recorded: bool, notes: list[str]) -> Iterator[str]:
    """Tokens that training added are allowed, if the export recorded its tokenizer and has rows for them."""
    sides = [[(file.name, file_hash(file)) for file in matching(side, TOKENIZER_FILES)] for side in (folder, origin)]
    if sides[0] == sides[1]:
        return
    ours, theirs = (load_tokenizer(Located(str(side), side)).get_vocab() for side in (folder, origin))
    if moved := sorted(token for token, place in theirs.items() if ours.get(token) != place):
        yield f"{counted(len(moved), 'token')} of genesis moved or went missing, such as {moved[0]!r}"
    rows = embedding_rows(Located(str(folder), folder))
    for token in sorted(ours.keys() - theirs.keys()):
        if not recorded:
            yield f"{token!r} is not in genesis"
        elif ours[token] >= rows:
            yield f"{token!r} has no row in the embeddings"
        else:
            notes.append(f"Training added the token {token!r}.")


def _architecture(ours: dict[str, Any], theirs: dict[str, Any], at: str = "") -> Iterator[str]:
    for key in sorted((ours.keys() | theirs.keys()) - _NOT_ARCHITECTURE):
        mine, other = ours.get(key), theirs.get(key)
        if isinstance(mine, dict) and isinstance(other, dict):
            yield from _architecture(mine, other, f"{at}{key}.")
        elif mine != other:
            yield f"{at}{key} is {mine!r}, and {other!r} in genesis"


def _tensors(ours: dict[str, Stored], theirs: dict[str, Stored]) -> Iterator[str]:
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours:
            yield f"{name} is missing"
        elif name not in theirs:
            yield f"{name} is not in genesis"
        elif (mine := ours[name]).shape != (other := theirs[name]).shape or mine.dtype != other.dtype:
            yield f"{name} is {mine.dtype} {list(mine.shape)}, and {other.dtype} {list(other.shape)} in genesis"


def _index(folder: Path, ours: dict[str, Stored]) -> Iterator[str]:
    on_disk = {name: tensor.file.name for name, tensor in ours.items()}
    if not (folder / INDEX).exists():
        if set(on_disk.values()) != {"model.safetensors"}:
            yield f"{INDEX} is missing"
        return
    listed = read_json(folder / INDEX).get("weight_map") or {}
    for name in sorted(listed.keys() | on_disk.keys()):
        if listed.get(name) != on_disk.get(name):
            yield f"{name} is listed in {listed.get(name, 'no shard')} and lies in {on_disk.get(name, 'none')}"


def _not_finite(ours: dict[str, Stored]) -> Iterator[str]:
    for name, tensor in ours.items():
        if not all(part.float().isfinite().all() for part in tensor.load().flatten().split(_SLICE)):
            yield f"{name} holds NaN or infinity"
