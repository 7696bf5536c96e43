"""`robot train`: stores in, a policy out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.contents import MODEL
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_log
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.data.store import Store
from tiltyard.robot.policy.acting import load_network, policy_hash, save_network
from tiltyard.robot.policy.encoders import find_sources, load_encoders
from tiltyard.robot.policy.network import Layout, Network
from tiltyard.robot.settings import ModelSettings, TrainSettings
from tiltyard.robot.training.batches import Batches
from tiltyard.robot.training.objective import Imitation
from tiltyard.robot.training.start import find_start, take_over, with_stored
from tiltyard.robot.training.validation import Figures, validate
from tiltyard.training.job import Job, fit
from tiltyard.training.run import Run

# These may change between one start of a run and the next. Paths may, because contents are hashed.
_RESUMABLE = (
    *("train_data_dir", "eval_data_dir", "train_instructions", "val_instructions", "checkpoint", "overwrite"),
    *("out", "base_log_dir", "exp_log_dir", "run_log_dir", "train_iters", "val_freq", "interm_ckpt_freq", "report_to"),
    *("num_workers", "batch_size_val", "memory_limit", "pre_tokenize", "use_compile", "cpu", "push_to_hub", "public"),
)
_ACCURACY = "val-losses/mean/traj_pos_acc_001"


@dataclass
class TrainResult:
    out: Path
    """The policy's folder."""
    steps: int
    """0 for `eval_only`, which also has no loss."""
    loss: float | None
    validation: Figures
    """Of the final policy, under "mean" and under each task. Empty with no validation store."""


def train(**options: Any) -> TrainResult:
    """Train a policy, or with `eval_only` validate one. Options are `tiltyard robot train`'s flags."""
    settings = TrainSettings.parse(options)
    if start := find_start(settings):
        settings = with_stored(settings, start)
    hardware = choose_hardware(settings.cpu, settings.precision)
    training, held_out = open_stores(settings)
    if settings.eval_only:
        assert start and held_out
        network = _started(start, settings, held_out).to(hardware.device).eval().requires_grad_(False)
        return TrainResult(start, 0, None, validate(Batches(held_out, network, settings), hardware))

    assert training
    sources = (None, None) if start else find_sources(settings)
    origin = policy_hash(start) if start else digest([source and source.fingerprint for source in sources])
    hashes = {"training data": training.fingerprint(), "starting weights": origin}
    hashes["validation data"] = held_out.fingerprint() if held_out else ""
    torch.manual_seed(settings.seed)
    if start:
        network = _started(start, settings, training)
    else:
        network = Network(ModelSettings(**settings.part(ModelSettings)), layout_of(training), load_encoders(*sources))
    objective, out = build_objective(network, training, held_out, settings, hardware), settings.folder
    trained = sum(part.numel() for part in objective.trainable.values())
    say(f"Training {trained:,} parameters on {counted(len(training), 'row')}, into {out}.")
    job = Job(
        *("robot", out, settings, hashes, _RESUMABLE, {"rows": len(training)}, objective.loop, settings),
        objective=lambda: objective,
        save=lambda run, _: _save(objective, run.path),
        on_open=lambda run: take_over(start, run) if start else None,
        on_step=lambda run, _, row: _keep(objective, run, row),
        writes=[f"checkpoints/{kept}/{name}" for kept in ("best", "interm*") for name in MODEL],
    )
    with objective.readers:
        result = fit(job)
    return TrainResult(out, result.steps, result.loss, _validation(read_log(out / "metrics.jsonl")[-1]))


def open_stores(settings: TrainSettings) -> tuple[Store | None, Store | None]:
    def opened(path: Path, sentences: Path | None, room: float = 0) -> Store:
        beside = path.expanduser().resolve().parent / "instructions.json"
        if not path.expanduser().is_dir():
            raise TiltyardError(f"{path} is not a folder. Name a zarr store, such as data/train.zarr.")
        return Store(path, Instructions(sentences or beside), settings, settings.dataset, room)

    training = held_out = None
    if settings.train_data_dir and not settings.eval_only:
        training = opened(settings.train_data_dir, settings.train_instructions, settings.memory_limit * 2**29)
    if settings.eval_data_dir:
        held_out = opened(settings.eval_data_dir, settings.val_instructions or settings.train_instructions)
    if training and held_out:
        _agree(layout_of(training), held_out, str(training.path))
    return training, held_out


def layout_of(store: Store) -> Layout:
    steps = store.small["action"].shape[1]
    return Layout(cameras=len(store.cameras), steps=steps, instructions=store.instructions, rig=store.rig)


def build_objective(
    network: Network, training: Store, held_out: Store | None, settings: TrainSettings, hardware: Hardware
) -> Imitation:
    network.image.requires_grad_(settings.finetune_backbone or not network.image.pretrained)
    network.text.requires_grad_(settings.finetune_text_encoder or not network.text.pretrained)
    room = 0 if settings.augment else settings.memory_limit * 2**29
    batches = Batches(training, network, settings, room)
    if network.bounds.isnan().any():  # A policy that is trained further keeps the scale that it knows.
        network.fit_bounds(training.small["action"], batches.actions, settings.workspace_normalizer_buffer)
    network.to(hardware.device)
    return Imitation(batches, Batches(held_out, network, settings) if held_out else None, hardware)


def _started(start: Path, settings: TrainSettings, store: Store) -> Network:
    network = load_network(start, ModelSettings(**settings.part(ModelSettings)))
    _agree(network.layout, store, str(start))
    network.layout = layout_of(store)
    return network


def _agree(layout: Layout, store: Store, other: str) -> None:
    own = layout_of(store)
    if (own.cameras, own.steps) != (layout.cameras, layout.steps):
        raise TiltyardError(
            f"{store.path} has {counted(own.cameras, 'camera')} in rgb and {counted(own.steps, 'step')} in action, "
            f"and {other} has {layout.cameras} and {layout.steps}. Use data of one layout."
        )


def _keep(objective: Imitation, run: Run, row: dict[str, Any]) -> None:
    """Before the loop's own checkpoint, so that a run which dies between the two writes these again."""
    settings, step = objective.settings, row["step"]
    folders = [run.path] if step % settings.val_freq == 0 and step < settings.train_iters else []
    folders += [run.checkpoints / f"interm{step}"] if step % settings.interm_ckpt_freq == 0 else []
    if _ACCURACY in row and row[_ACCURACY] >= objective.record:
        objective.record = row[_ACCURACY]
        folders.append(run.checkpoints / "best")
    for folder in folders:
        _save(objective, folder)


def _save(objective: Imitation, folder: Path) -> None:
    with objective.deployed():
        ranks.on_main(lambda: save_network(objective.network, folder))


def _validation(row: dict[str, Any]) -> Figures:
    figures: Figures = {}
    for tag in filter(lambda tag: tag.startswith("val-loss"), row):
        task, _, name = tag.partition("/")[2].rpartition("/")
        figures.setdefault(task, {})[name] = row[tag]
    return figures
