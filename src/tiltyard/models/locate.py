"""Resolve a Hub id, a model folder or an adapter folder to files on disk, downloading them if need be.

Nothing here loads weights or imports torch, so a wrong name is reported at once.
"""

import json
import logging
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import constants, snapshot_download

from tiltyard.core.console import warn
from tiltyard.core.disk import CannotWrite, refused_write
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.filenames import ENCODER_PART, FAMILIARITY_FILE, TARGET_FILE, is_record
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.migrations.runs import began_from_base
from tiltyard.core.storage import read_record

NGRAM_MODEL_TYPE = "tiltyard-ngrams"
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = ("*processor_config.json",)
_CONFIG_FILES = ("config.json", "generation_config.json", "chat_template.*", *PROCESSOR_FILES, "*.py")
METADATA_FILES = (*_CONFIG_FILES, *TOKENIZER_FILES, FAMILIARITY_FILE)
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json")
# `weights_sample` reads this much from each end of a tensor.
_SAMPLED_BYTES = 2**16
# A safetensors file opens with the length of its JSON header, in this many bytes.
_HEADER_LENGTH_BYTES = 8


@dataclass
class ModelRef:
    """A model or an adapter whose files are on disk."""

    name: str
    """An absolute path, or a Hub id with any `@revision`."""
    folder: Path
    base: "ModelRef | None" = None
    """The base model, if this is an adapter."""
    graph: Path | None = None
    """An ONNX file in the folder, if that was named and so is to be run in place of the weights."""

    @property
    def weights(self) -> "ModelRef":
        """The model that holds the full weights: an adapter's base, or else this one."""
        return self.base or self

    @property
    def commit(self) -> str | None:
        """The commit of a model from the Hub, whose cache names the folder after it. None for a local model."""
        return None if Path(self.name).is_absolute() else self.folder.name

    @property
    def repository(self) -> str:
        """The name as other tools read it, with no revision."""
        return self.name.partition("@")[0] if self.commit else self.name

    def folder_with(self, *patterns: str) -> Path:
        """Return the folder to read such files from: an adapter's own if it has one of them, and else its base's."""
        return self.folder if matching(self.folder, patterns) else self.weights.folder

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the weights, the tokenizer or the chat template do."""
        base_fingerprint = self.base.fingerprint if self.base else None
        if self.commit:
            return digest(self.commit, base_fingerprint)
        files = matching(self.folder, (*METADATA_FILES, *_WEIGHT_FILES, TARGET_FILE))
        files += [self.graph] if self.graph else []
        part = encoder_part(self)
        inner_fingerprint = part.fingerprint if part else base_fingerprint
        return digest([(file.name, file_hash(file)) for file in files], inner_fingerprint)


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the files in a folder that match any of the glob patterns, sorted."""
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in paths if path.is_file())


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in one of a model's files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise TiltyardError(
            f"{path} cannot be read: {first_line(error)}. Restore it from the model's source."
        ) from error


def locate(model: str | Path, base: str | Path | None = None, cache: Path | None = None) -> ModelRef:
    """Return the files of a model folder, an adapter folder, a Hub id or an export's ONNX file.

    `base` replaces the base that an adapter names, and `cache` the Hub's usual cache folder.
    """
    folder = Path(model).expanduser()
    if folder.suffix == ".onnx" and folder.is_file():
        return replace(locate(folder.absolute().parent), name=str(folder.absolute()), graph=folder.absolute())
    located = ModelRef(str(folder.resolve()), folder.resolve()) if folder.is_dir() else _download(str(model), cache)
    if (located.folder / "adapter_config.json").exists():
        located.base = _locate_base(model, located.folder, base, cache)
        _require_same_base(located, chosen_by_user=bool(base))
    elif not (located.folder / "config.json").exists():
        hint = "Its run has not finished; repeat the command." if (folder / "run.json").exists() else "Check the path."
        raise TiltyardError(f"{model} holds neither config.json nor adapter_config.json. {hint}")
    return located


def is_image_text_model(model: ModelRef) -> bool:
    """Return whether a model reads images, for which it needs both a processor and a vision tower."""
    processor_files = matching(model.folder_with(*PROCESSOR_FILES), PROCESSOR_FILES)
    return bool(processor_files) and "vision_config" in read_json(model.weights.folder / "config.json")


def is_ngram_model(model: ModelRef) -> bool:
    """Return whether a model is one of Tiltyard's linear models on n-grams (see `ngrams.py`)."""
    return read_json(model.weights.folder / "config.json").get("model_type") == NGRAM_MODEL_TYPE


def encoder_part(model: ModelRef) -> ModelRef | None:
    """Return the encoder that an n-gram model is combined with, or None if it has none."""
    folder = model.folder / ENCODER_PART
    return ModelRef(str(folder), folder) if (folder / "config.json").exists() and is_ngram_model(model) else None


def weights_sample(folder: Path) -> str:
    """Return a hash of both ends of every tensor. It is quick for any size, and the same however the files are cut.

    Weights that are not in safetensors files are hashed whole.
    """
    checksums: dict[str, int] = {}
    for path in matching(folder, ("model*.safetensors",)):
        # A damaged file is passed over, since loading it will say what is wrong.
        with path.open("rb") as file, suppress(ValueError, LookupError, TypeError):
            checksums.update(_tensor_checksums(file, file_size=path.stat().st_size))
    if checksums:
        return digest(sorted(checksums.items()))
    return digest([file_hash(path) for path in matching(folder, ("pytorch_model*.bin",))])


def _tensor_checksums(file: BinaryIO, file_size: int) -> Iterator[tuple[str, int]]:
    """Yield the name of each tensor in a safetensors file, with a CRC of its first and last bytes."""
    header_size = min(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little"), file_size)
    data_start = _HEADER_LENGTH_BYTES + header_size
    for name, entry in json.loads(file.read(header_size)).items():
        if name == "__metadata__":
            continue
        start, end = entry["data_offsets"]
        size = min(end - start, _SAMPLED_BYTES)
        if size:
            first_bytes = os.pread(file.fileno(), size, data_start + start)
            last_bytes = os.pread(file.fileno(), size, data_start + end - size)
            yield name, zlib.crc32(first_bytes + last_bytes)


def _locate_base(adapter_name: str | Path, folder: Path, override: str | Path | None, cache: Path | None) -> ModelRef:
    """Return the base of the adapter in `folder`, at the revision that its config pins, or else `override`."""
    config = read_json(folder / "adapter_config.json")
    base_name = override or config.get("base_model_name_or_path")
    if not base_name or Path(base_name).resolve() == folder:
        raise TiltyardError(f"{adapter_name}/adapter_config.json names no base. Set base_model_name_or_path in it.")
    try:
        if config.get("revision") and not override and not Path(base_name).expanduser().exists():
            base = locate(f"{base_name}@{config['revision']}", cache=cache)
            base.name = base.repository
        else:
            base = locate(base_name, cache=cache)
    except CannotWrite:
        raise
    except TiltyardError as error:
        raise TiltyardError(f"The base of the adapter {adapter_name} is missing. {error}") from error
    if base.base:
        raise TiltyardError(f"The base of {adapter_name} is itself an adapter. Export {base_name} first.")
    return base


def _require_same_base(adapter: ModelRef, chosen_by_user: bool) -> None:
    """Raise if an adapter's base is not the model that it was trained on, or only warn if the user chose that base."""
    lineage = _record_or_empty(adapter.folder / "lineage.json")
    run = _record_or_empty(adapter.folder / "run.json")
    base = adapter.weights
    if lineage.get("base"):
        is_same = lineage["base"] == weights_sample(base.folder)
    else:
        is_same = began_from_base(run, base.folder, lambda: base.fingerprint)
    if is_same:
        return
    if not chosen_by_user:
        raise TiltyardError(
            f"{base.name} is no longer the model that the adapter {adapter.name} was trained on. "
            "Put that model back, or merge onto this one with `tiltyard export --base`."
        )
    warn(f"{base.name} is not the model that the adapter {adapter.name} was trained on.")


def _record_or_empty(path: Path) -> dict[str, Any]:
    return read_record(path) if is_record(path) else {}


def _download(name: str, cache: Path | None) -> ModelRef:
    """Return a model from the Hub. Its .bin weights are fetched only if it has no safetensors."""
    repository = name.partition("@")[0]
    if name.startswith((".", "/", "~")) or repository.count("/") > 1 or Path(name).exists():
        raise TiltyardError(f"{name} is not a folder. Give a model folder, an adapter folder or a Hub id.")
    try:
        folder = _fetch_snapshot(name, cache, weights_pattern="*model*.safetensors*")
        if not any(folder.glob("*model*.safetensors")):
            folder = _fetch_snapshot(name, cache, weights_pattern="*model*.bin*")
        if is_record(folder / "config.json"):  # Tiltyard wrote it itself, so the model may have an encoder inside.
            _fetch_snapshot(name, cache, weights_pattern=f"{ENCODER_PART}/*", ignored="*/*/*")
    except Exception as error:
        if refusal := refused_write(error, cache or constants.HF_HUB_CACHE):
            raise CannotWrite(
                f"{name} cannot be downloaded, since the cache cannot be written: {refusal.reason}. "
                f"Make room or give permission there, or move it with {'cache_dir' if cache else 'HF_HOME'}."
            ) from error
        raise TiltyardError(
            f"{name} is not a folder, and did not download from the Hub ({first_line(error)}). "
            "Check the name and your connection; a private or gated model needs HF_TOKEN."
        ) from error
    return ModelRef(name, folder)


def _fetch_snapshot(name: str, cache: Path | None, weights_pattern: str, ignored: str = "*/*") -> Path:
    """Return the cached folder of a repository's metadata and weights. If the Hub fails, an earlier copy will do."""
    repository, _, revision = name.partition("@")
    download = partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=[*METADATA_FILES, "adapter_config.json", "lineage.json", TARGET_FILE, weights_pattern],
        ignore_patterns=ignored,
        cache_dir=cache,
    )
    try:
        with _without_write_warnings():
            return Path(download())
    except Exception as error:
        with suppress(OSError):
            cached = Path(download(local_files_only=True))
            # A download that filled the disk has left the small files, and no weights.
            if not refused_write(error, cache or constants.HF_HUB_CACHE) or _has_every_weight(cached):
                return cached
        raise


def _has_every_weight(folder: Path) -> bool:
    """Return whether a folder holds a model's weights, with every shard that its index names."""
    for index in matching(folder, ("*.index.json",)):
        if all((folder / shard).is_file() for shard in read_json(index).get("weight_map", {}).values()):
            return True
    return bool(matching(folder, ("model.safetensors", "pytorch_model.bin", "adapter_model.*")))


@contextmanager
def _without_write_warnings() -> Iterator[None]:
    """Silence the Hub's client on each file that it cannot write. If the download fails, one error says why."""

    def should_log(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Ignored error while writing")

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")
        for handler in logging.getLogger("huggingface_hub").handlers:
            handler.addFilter(should_log)
            stack.callback(handler.removeFilter, should_log)
        yield
