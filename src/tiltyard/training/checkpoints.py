"""Checkpoints: safetensors and JSON, never a pickle, and written whole or not at all."""

import os
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tiltyard.console import warn
from tiltyard.errors import TiltyardError, first_line
from tiltyard.runs import file_hash, read_record, write_record
from tiltyard.training.objective import Objective


@dataclass
class State:
    """Everything that changes as a run goes on."""

    objective: Objective
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    """The last row of metrics.jsonl."""

    def weights(self) -> dict[str, Tensor]:
        """Trainable parameters and the buffers that training may move, such as running means."""
        module = self.objective.module
        saved = module.state_dict().keys()
        buffers = {name: part for name, part in module.named_buffers() if name in saved}
        return {name: part.detach() for name, part in module.named_parameters() if part.requires_grad} | buffers

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, part in self.weights().items():
            part.copy_(weights[name])


def save_checkpoint(state: State, folder: Path, keep: int | None) -> Path:
    """Older checkpoints are deleted only once this one is safely on disk."""
    groups = {"weights": state.weights(), "best": state.best_weights, "objective": state.objective.state()}
    for number, optimizer in enumerate(state.optimizers):
        slots = optimizer.state_dict()["state"].items()
        groups[f"optimizer{number}"] = {f"{at}/{key}": part for at, slot in slots for key, part in slot.items()}
    tensors = {f"{group}/{name}": part.contiguous() for group, parts in groups.items() for name, part in parts.items()}
    partial, final = folder / ".partial", folder / f"step-{state.step:08d}"
    try:
        partial.mkdir(parents=True, exist_ok=True)
        save_file(tensors, partial / "state.safetensors")
        with (partial / "state.safetensors").open("rb+") as file:
            os.fsync(file.fileno())
        facts = {"step": state.step, "best_step": state.best_step, "best_loss": state.best_loss}
        sha256 = file_hash(partial / "state.safetensors")
        write_record(partial / "state.json", facts | {"scaler": state.scaler.state_dict(), "sha256": sha256})
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise TiltyardError(
            f"Cannot write a checkpoint in {folder}: {first_line(error)}. "
            "Earlier checkpoints are intact: free some space, and repeat the command."
        ) from error
    for old in [path for path in sorted(folder.glob("step-*")) if path <= final][:-keep] if keep else ():
        shutil.rmtree(old)
    return final


def resume(state: State, folder: Path) -> None:
    """Restore the newest checkpoint that is whole, if there is any."""
    found = sorted(folder.glob("step-*"), reverse=True)
    for path in found:
        try:
            facts = read_record(path / "state.json")
            if file_hash(path / "state.safetensors") == facts["sha256"]:
                _restore(state, facts, load_file(path / "state.safetensors"))
                return
        except (OSError, TiltyardError):
            pass
        warn(f"{path} is damaged, and is passed over.")
    if found:
        raise TiltyardError(f"Every checkpoint in {folder} is damaged. Restore one, or pass --overwrite.")


def _restore(state: State, facts: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor.clone()  # Off the mapped file, which rotation will delete.
    state.load_weights(groups["weights"])
    state.objective.restore(groups["objective"])
    for number, optimizer in enumerate(state.optimizers):
        slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in groups[f"optimizer{number}"].items():
            at, _, key = name.partition("/")
            slots[int(at)][key] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
    if facts["scaler"]:
        state.scaler.load_state_dict(facts["scaler"])
    state.step, state.best_step, state.best_loss = facts["step"], facts["best_step"], facts["best_loss"]
    state.best_weights = groups["best"]
