"""From a Hub id, a model folder or an adapter folder to files on disk."""

import json
import logging
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download

from tiltyard.core.console import warn
from tiltyard.core.disk import CannotWrite, refused_write
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.filenames import CONSTRAINT, is_record
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.migrations.runs import began_from_base
from tiltyard.core.storage import read_record

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = ("*processor_config.json",)
_CONFIG_FILES = ("config.json", "generation_config.json", "chat_template.*", *PROCESSOR_FILES, "*.py")
METADATA_FILES = _CONFIG_FILES + TOKENIZER_FILES
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json")
_SAMPLED_BYTES = 2**16


@dataclass
class ModelRef:
    """`name` is an absolute path, or a Hub id with any `@revision`. An adapter has a `base`."""

    name: str
    folder: Path
    base: "ModelRef | None" = None

    @property
    def weights(self) -> "ModelRef":
        return self.base or self

    @property
    def commit(self) -> str | None:
        """Which version of a Hub model this is."""
        return None if Path(self.name).is_absolute() else self.folder.name

    @property
    def repository(self) -> str:
        """The name as other tools read it, with no revision."""
        return self.name.partition("@")[0] if self.commit else self.name

    def holder(self, *patterns: str) -> Path:
        """The folder with such a file: an adapter's own if it has one, else its base's."""
        return self.folder if matching(self.folder, patterns) else self.weights.folder

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the weights, tokenizer or template do."""
        own: Any = self.commit
        if not own:
            files = matching(self.folder, (*METADATA_FILES, *_WEIGHT_FILES, CONSTRAINT))
            own = [(file.name, file_hash(file)) for file in files]
        return digest(own, self.base and self.base.fingerprint)


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise TiltyardError(
            f"{path} cannot be read: {first_line(error)}. Restore it from the model's source."
        ) from error


def locate(model: str | Path, base: str | Path | None = None, cache: Path | None = None) -> ModelRef:
    """`base` replaces the one that an adapter names."""
    folder = Path(model).expanduser()
    found = ModelRef(str(folder.resolve()), folder.resolve()) if folder.is_dir() else _download(str(model), cache)
    if (found.folder / "adapter_config.json").exists():
        config = read_json(found.folder / "adapter_config.json")
        named = base or config.get("base_model_name_or_path")
        if not named or Path(named).resolve() == found.folder:
            raise TiltyardError(f"{model}/adapter_config.json names no base. Set base_model_name_or_path in it.")
        try:
            pinned = config.get("revision") and not base and not Path(named).expanduser().exists()
            found.base = locate(f"{named}@{config['revision']}" if pinned else named, cache=cache)
            found.base.name = found.base.repository if pinned else found.base.name
        except CannotWrite:
            raise
        except TiltyardError as error:
            raise TiltyardError(f"The base of the adapter {model} is missing. {error}") from error
        if found.base.base:
            raise TiltyardError(f"The base of {model} is itself an adapter. Export {named} first.")
        _require_same_base(found, chosen=bool(base))
    elif not (found.folder / "config.json").exists():
        hint = "Its run has not finished; repeat the command." if (folder / "run.json").exists() else "Check the path."
        raise TiltyardError(f"{model} holds neither config.json nor adapter_config.json. {hint}")
    return found


def is_image_text_model(model: ModelRef) -> bool:
    processor = matching(model.holder(*PROCESSOR_FILES), PROCESSOR_FILES)
    return bool(processor) and "vision_config" in read_json(model.weights.folder / "config.json")


def weights_sample(folder: Path) -> str:
    """A hash of both ends of every tensor. It is quick for any size, and the same however the files are cut."""
    samples: dict[str, int] = {}
    for file in matching(folder, ("model*.safetensors",)):
        with file.open("rb") as stream, suppress(ValueError, LookupError, TypeError):  # Loading says what is damaged.
            start = 8 + min(int.from_bytes(stream.read(8), "little"), file.stat().st_size)
            for name, tensor in json.loads(stream.read(start - 8)).items():
                first, end = tensor["data_offsets"] if name != "__metadata__" else (0, 0)
                size = min(end - first, _SAMPLED_BYTES)
                ends = (os.pread(stream.fileno(), size, start + at) for at in (first, end - size))
                samples |= {name: zlib.crc32(b"".join(ends))} if size else {}
    return digest(sorted(samples.items()) or list(map(file_hash, matching(folder, ("pytorch_model*.bin",)))))


def _require_same_base(adapter: ModelRef, chosen: bool) -> None:
    lineage, run = (
        read_record(path) if is_record(path := adapter.folder / name) else {} for name in ("lineage.json", "run.json")
    )
    base = adapter.weights
    if lineage.get("base"):
        same = lineage["base"] == weights_sample(base.folder)
    else:
        same = began_from_base(run, base.folder, lambda: base.fingerprint)
    fault = f"{base.name} is no longer the model that the adapter {adapter.name} was trained on."
    if not same and chosen:
        warn(fault.replace("no longer", "not"))
    elif not same:
        raise TiltyardError(f"{fault} Put that model back, or merge onto this one with `tiltyard export --base`.")


def _has_every_weight(folder: Path) -> bool:
    """Tell whether a folder holds a model's weights, with every shard that its index names."""
    for index in matching(folder, ("*.index.json",)):
        if all((folder / shard).is_file() for shard in read_json(index).get("weight_map", {}).values()):
            return True
    return bool(matching(folder, ("model.safetensors", "pytorch_model.bin", "adapter_model.*")))


@contextmanager
def _without_write_warnings() -> Iterator[None]:
    """Silence the Hub's client on each file that it cannot write. If the download fails, one error says why."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Ignored error while writing")

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")
        for handler in logging.getLogger("huggingface_hub").handlers:
            handler.addFilter(is_news)
            stack.callback(handler.removeFilter, is_news)
        yield


def _download(name: str, cache: Path | None) -> ModelRef:
    repository, _, revision = name.partition("@")
    if name.startswith((".", "/", "~")) or repository.count("/") > 1 or Path(name).exists():
        raise TiltyardError(f"{name} is not a folder. Give a model folder, an adapter folder or a Hub id.")
    place = cache or constants.HF_HUB_CACHE

    def fetch(*weights: str) -> Path:
        wanted = [*METADATA_FILES, "adapter_config.json", "lineage.json", CONSTRAINT, *weights]
        options: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": "*/*", "cache_dir": cache}
        download = partial(snapshot_download, repository, revision=revision or None, **options)
        try:
            with _without_write_warnings():
                return Path(download())
        except Exception as error:  # Whatever the Hub's trouble is, a copy in the cache will do.
            with suppress(OSError):
                cached = Path(download(local_files_only=True))
                # A download that filled the disk has left the small files, and no weights.
                if not refused_write(error, place) or _has_every_weight(cached):
                    return cached
            raise error

    try:
        folder = fetch("*model*.safetensors*")
        return ModelRef(name, folder if any(folder.glob("*.safetensors")) else fetch("*model*.bin*"))
    except Exception as error:
        if refusal := refused_write(error, place):
            raise CannotWrite(
                f"{name} cannot be downloaded, since the cache cannot be written: {refusal.reason}. "
                f"Make room or give permission there, or move it with {'cache_dir' if cache else 'HF_HOME'}."
            ) from error
        raise TiltyardError(
            f"{name} is not a folder, and did not download from the Hub ({first_line(error)}). "
            "Check the name and your connection; a private or gated model needs HF_TOKEN."
        ) from error
