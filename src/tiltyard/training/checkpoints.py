"""Checkpoints. They hold safetensors and JSON, never a pickle, and are written whole or not at all.

A checkpoint is a folder, such as `checkpoints/step-00000100`, with:

    state.json              the step, the best held-out loss, the loss scale, and a hash of each other file
    state.safetensors       the tensors that every rank holds whole
    shard-N.safetensors     rank N's part of the sharded tensors, if there are any

A tensor is named `group/name`. The groups are `weights`, `best`, `objective`, `optimizer0`, `optimizer1` and so on.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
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
from tiltyard.core.migrations.chess import with_added_weights
from tiltyard.core.storage import Damaged, read_record, write_record
from tiltyard.models.sharded import is_sharded, local_shard, shard_like
from tiltyard.training.learner import Learner

_RECORD_FILE = "state.json"
_UNSHARDED_FILE = "state.safetensors"
_SHARD_FILE = "shard-{}.safetensors"

# One group's tensors by name, each as the shards that it was saved in. An unsharded tensor has one.
_SavedGroup = dict[str, list[Tensor]]


def save_checkpoint(learner: Learner, folder: Path, keep: int | None) -> Path:
    """Save the learner's state under `folder`, and return the checkpoint's path.

    Only the newest `keep` checkpoints stay, or all if it is None. None is deleted until this one is safely on disk.
    """
    tensors = _named_tensors(learner)
    shards = {name: local_shard(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}
    unsharded = {name: tensor for name, tensor in tensors.items() if name not in shards}
    checkpoint = folder / f"step-{learner.done:08d}"

    def make_staging_folder(stack: ExitStack) -> Path:
        staging = stack.enter_context(safe_files.scratch(folder)) / checkpoint.name
        staging.mkdir()
        return staging

    def commit(staging: Path, shard_hashes: list[str]) -> None:
        record = {
            "step": learner.done,
            "best_step": learner.best_step,
            "best_loss": learner.best_loss,
            "shards": shard_hashes,
            "scaler": learner.scaler.state_dict(),
            "sha256": _write_tensors(unsharded, staging / _UNSHARDED_FILE),
        }
        write_record(staging / _RECORD_FILE, record, cached=True)
        safe_files.install(staging.parent, folder, folders_as="folder")  # One that a crash damaged must be replaced.
        if keep:
            up_to_this = [path for path in sorted(folder.glob(STEP)) if path <= checkpoint]
            safe_files.remove(*up_to_this[:-keep])

    try:
        # Rank 0 makes a hidden folder, every rank writes its shard there, and rank 0 moves the folder into place.
        with writing(folder), ExitStack() as stack:
            staging = ranks.on_main(lambda: make_staging_folder(stack))
            shard_hashes = []
            if shards:
                shard_path = staging / _SHARD_FILE.format(ranks.rank())
                shard_hashes = ranks.everywhere(lambda: _write_tensors(shards, shard_path))
            ranks.on_main(lambda: commit(staging, shard_hashes))
    except OSError as error:
        cause = error if isinstance(error, CannotWrite) else f"Cannot write to {folder}: {first_line(error)}."
        raise CannotWrite(f"{cause} Earlier checkpoints are intact.") from error
    return checkpoint


def _named_tensors(learner: Learner) -> dict[str, Tensor]:
    """Return every tensor that a checkpoint holds. An optimiser's are named as in `optimizer0/3/exp_avg`."""
    groups = {"weights": learner.weights(), "best": learner.best_weights, "objective": learner.objective.state()}
    for number, optimizer in enumerate(learner.optimizers):
        for index, parameter_state in optimizer.state_dict()["state"].items():
            groups[f"optimizer{number}/{index}"] = parameter_state

    tensors = {}
    for prefix, group in groups.items():
        for name, tensor in group.items():
            tensors[f"{prefix}/{name}"] = tensor.contiguous()
    return tensors


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> str:
    """Write a safetensors file, wait until it is on the disk, and return its hash."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        # `ranks` passes an OSError on to the other ranks.
        raise OSError(first_line(error)) from error
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return file_hash(path)


def resume(learner: Learner, folder: Path) -> None:
    """Restore the newest intact checkpoint in `folder`, if there is any. It may come from any number of ranks."""
    checkpoint = ranks.on_main(lambda: _newest_intact(folder))
    if checkpoint:
        _restore(learner, checkpoint)


def _newest_intact(folder: Path) -> Path | None:
    """Return the newest checkpoint that is not damaged, or None if the folder has no checkpoints at all."""
    checkpoints = sorted(folder.glob(STEP), reverse=True)
    for checkpoint in checkpoints:
        if _is_intact(checkpoint):
            return checkpoint
        warn(f"{checkpoint} is damaged, and is passed over.")
    if checkpoints:
        raise TiltyardError(f"Every checkpoint in {folder} is damaged. Restore one, or pass --overwrite.")
    return None


def _is_intact(checkpoint: Path) -> bool:
    """Return whether every file of a checkpoint has the hash that its record gives."""
    try:
        record = read_record(checkpoint / _RECORD_FILE)
        hashes = {_UNSHARDED_FILE: record["sha256"]}
        for rank, shard_hash in enumerate(record["shards"]):
            hashes[_SHARD_FILE.format(rank)] = shard_hash
        return all(file_hash(checkpoint / name) == expected for name, expected in hashes.items())
    except (OSError, KeyError, Damaged):
        return False


def _restore(learner: Learner, checkpoint: Path) -> None:
    record = read_record(checkpoint / _RECORD_FILE)
    shard_files = [_SHARD_FILE.format(rank) for rank in range(len(record["shards"]))]
    groups: dict[str, _SavedGroup] = defaultdict(lambda: defaultdict(list))
    for filename in [_UNSHARDED_FILE, *shard_files]:
        for key, tensor in load_file(checkpoint / filename).items():
            group, _, name = key.partition("/")
            groups[group][name].append(tensor)

    initial = learner.weights()
    learner.load_weights(with_added_weights(_resharded(groups["weights"], like=initial.get), initial))
    learner.best_weights = with_added_weights(_resharded(groups["best"], like=initial.get), initial)
    learner.objective.restore(_resharded(groups["objective"], like=learner.objective.state().get))
    for number, optimizer in enumerate(learner.optimizers):
        _restore_optimizer(optimizer, groups[f"optimizer{number}"])
    if record["scaler"]:
        learner.scaler.load_state_dict(record["scaler"])
    learner.done = record["step"]
    learner.best_step = record["best_step"]
    learner.best_loss = record["best_loss"]


def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: _SavedGroup) -> None:
    """Load an optimiser's tensors, which are named as in `3/exp_avg`: a parameter's index, then the state's key."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def parameter_of(name: str) -> Tensor:
        index, _, _ = name.partition("/")
        return parameters[int(index)]

    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _resharded(saved, like=parameter_of).items():
        index, _, key = name.partition("/")
        state[int(index)][key] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _resharded(saved: _SavedGroup, like: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
    """Return saved tensors, each joined from its shards and then sharded as the live tensor `like(name)` is.

    They are copies, made one at a time, since the files that they are mapped from will be deleted as training goes on.
    """
    tensors = {}
    for name, shards in saved.items():
        whole = torch.cat(shards) if len(shards) > 1 else shards[0]
        tensors[name] = shard_like(whole, like(name))
    return tensors
