"""Checkpoints: safetensors and JSON, never a pickle, and written whole or not at all."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tiltyard.core import ranks, safe_files
from tiltyard.core.console import warn
from tiltyard.core.disk import CannotWrite, writing
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.filenames import STEP
from tiltyard.core.hashing import file_hash
from tiltyard.core.storage import Damaged, read_record, write_record
from tiltyard.models.sharded import is_sharded, local, split_like
from tiltyard.training.learner import Learner

_WHOLE, _SHARD = "state.safetensors", "shard-{}.safetensors"


def save_checkpoint(learner: Learner, folder: Path, keep: int | None) -> Path:
    """Older checkpoints are deleted only once this one is safely on disk."""
    groups = {"weights": learner.weights(), "best": learner.best_weights, "objective": learner.objective.state()}
    for number, optimizer in enumerate(learner.optimizers):
        slots = optimizer.state_dict()["state"].items()
        groups[f"optimizer{number}"] = {f"{at}/{key}": part for at, slot in slots for key, part in slot.items()}
    tensors = {f"{group}/{name}": part.contiguous() for group, parts in groups.items() for name, part in parts.items()}
    final = folder / f"step-{learner.done:08d}"
    split = {name: local(part) for name, part in tensors.items() if is_sharded(part)}

    def begin() -> Path:
        (made := stack.enter_context(safe_files.scratch(folder)) / final.name).mkdir()
        return made

    def commit() -> None:
        sha256 = _write({name: part for name, part in tensors.items() if name not in split}, partial / _WHOLE)
        facts = {"step": learner.done, "best_step": learner.best_step, "best_loss": learner.best_loss, "shards": shards}
        record = facts | {"scaler": learner.scaler.state_dict(), "sha256": sha256}
        write_record(partial / "state.json", record, cached=True)
        safe_files.install(partial.parent, folder)
        safe_files.remove(*[path for path in sorted(folder.glob(STEP)) if path <= final][:-keep] if keep else ())

    try:
        with writing(folder), ExitStack() as stack:
            partial = ranks.on_main(begin)
            shards = ranks.everywhere(lambda: _write(split, partial / _SHARD.format(ranks.rank()))) if split else []
            ranks.on_main(commit)
    except OSError as error:
        cause = error if isinstance(error, CannotWrite) else f"Cannot write to {folder}: {first_line(error)}."
        raise CannotWrite(f"{cause} Earlier checkpoints are intact.") from error
    return final


def resume(learner: Learner, folder: Path) -> None:
    """Restore the newest checkpoint that is whole, if there is any. It may come from any number of ranks."""
    if path := ranks.on_main(lambda: _newest_whole(folder)):
        _restore(learner, path)


def _write(tensors: dict[str, Tensor], path: Path) -> str:
    try:
        save_file(tensors, path)
    except SafetensorError as error:  # The other ranks hear of an OSError.
        raise OSError(first_line(error)) from error
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return file_hash(path)


def _newest_whole(folder: Path) -> Path | None:
    found = sorted(folder.glob(STEP), reverse=True)
    for path in found:
        with suppress(OSError, KeyError, Damaged):
            facts = read_record(path / "state.json")
            hashes = {_WHOLE: facts["sha256"]} | {_SHARD.format(at): one for at, one in enumerate(facts["shards"])}
            if all(file_hash(path / name) == expected for name, expected in hashes.items()):
                return path
        warn(f"{path} is damaged, and is passed over.")
    if found:
        raise TiltyardError(f"Every checkpoint in {folder} is damaged. Restore one, or pass --overwrite.")
    return None


def _restore(learner: Learner, path: Path) -> None:
    facts = read_record(path / "state.json")
    pieces: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for file in (_WHOLE, *map(_SHARD.format, range(len(facts["shards"])))):
        for key, tensor in load_file(path / file).items():
            group, _, name = key.partition("/")
            pieces[group][name].append(tensor)

    def read(group: str, like: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
        """Copied off the mapped files, which rotation will delete, one tensor at a time."""
        joined = ((name, torch.cat(parts) if len(parts) > 1 else parts[0]) for name, parts in pieces[group].items())
        return {name: split_like(tensor, like(name)) for name, tensor in joined}

    learner.load_weights(read("weights", learner.weights().get))
    learner.best_weights = read("best", learner.weights().get)
    learner.objective.restore(read("objective", learner.objective.state().get))
    for number, optimizer in enumerate(learner.optimizers):
        owners = [part for group in optimizer.param_groups for part in group["params"]]
        slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in read(f"optimizer{number}", lambda name: owners[int(name.split("/")[0])]).items():  # noqa: B023
            at, _, key = name.partition("/")
            slots[int(at)][key] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
    if facts["scaler"]:
        learner.scaler.load_state_dict(facts["scaler"])
    learner.done, learner.best_step, learner.best_loss = facts["step"], facts["best_step"], facts["best_loss"]
