"""`robot train`: stores in, a policy out."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from tiltyard.arena.duel import run_duel
from tiltyard.arena.result import DuelResult
from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.contents import MODEL
from tiltyard.core.hashing import digest
from tiltyard.core.storage import read_log
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.data.store import ZarrStore
from tiltyard.robot.policy.encoders import find_sources, load_encoders
from tiltyard.robot.policy.inference import load_network, new_network, policy_hash, save_network, stored_layout
from tiltyard.robot.policy.network import Denoiser
from tiltyard.robot.settings import FOR_JOINTS, SCRATCH, ModelSettings, TrainSettings
from tiltyard.robot.training.batches import BatchLoader
from tiltyard.robot.training.objective import Imitation, loop_of
from tiltyard.robot.training.offline_duel import OfflineTask
from tiltyard.robot.training.sources import Rows, agree, open_stores
from tiltyard.robot.training.validation import MEAN, Figures, validate
from tiltyard.robot.training.warm_start import find_start, take_over, with_stored
from tiltyard.training.job import Job, fit, seed_folder, with_seeds
from tiltyard.training.learner import Learner
from tiltyard.training.run import Run

# These may change between one start of a run and the next. Paths may, because contents are hashed.
_RESUMABLE = (
    *("train_data_dir", "eval_data_dir", "train_instructions", "val_instructions", "checkpoint", "overwrite"),
    *("out", "base_log_dir", "exp_log_dir", "run_log_dir", "train_iters", "val_freq", "interm_ckpt_freq", "report_to"),
    *("num_workers", "batch_size_val", "memory_limit", "pre_tokenize", "use_compile", "cpu", "push_to_hub", "public"),
    *("preset", "seeds"),
)
_ROWS_FOR_SCALES = 20_000


@dataclass
class TrainResult:
    out: Path
    """The policy's folder."""
    steps: int
    """0 for `eval_only`, which also has no loss."""
    loss: float | None
    validation: Figures
    """Of the final policy, under "mean" and under each task. Empty with no validation store."""
    duel: DuelResult | None = None
    """On held-out LeRobot episodes, against two simple rules."""


def train(**options: Any) -> TrainResult:
    """Train a policy, or with `eval_only` validate one. Options are `tiltyard robot train`'s flags."""
    settings = TrainSettings.parse(options)
    if start := find_start(settings):
        settings = with_stored(settings, start)
    hardware = choose_hardware(settings.cpu, settings.precision)
    if hardware.device.type == "cpu" and not start and not {"preset", "embedding_dim"} & settings.model_fields_set:
        say("There is no GPU in use, and the default sizes are for GPUs. --preset small trains here in minutes.")
    training, held_out = open_stores(settings, stored_layout(start) if start else None)
    if training and held_out:
        agree(training.layout, held_out, str(training.path))
    if joints := next(rows for rows in (training, held_out) if rows).layout.joints:
        settings = settings.model_copy(update=FOR_JOINTS | ({} if joints.cameras or start else {"backbone": SCRATCH}))
    if settings.eval_only:
        assert start and held_out
        network = _started(start, settings, held_out).to(hardware.device).eval().requires_grad_(False)
        return TrainResult(start, 0, None, validate(BatchLoader(held_out, network, settings), hardware))

    assert training
    sources = (None, None) if start else find_sources(settings)
    origin = policy_hash(start) if start else digest([source and source.fingerprint for source in sources])
    hashes = {"training data": training.fingerprint(), "starting weights": origin}
    hashes["validation data"] = held_out.fingerprint() if held_out else ""
    facts = {"rows": len(training)} | ({"held_out": len(held_out)} if isinstance(held_out, LeRobotRows) else {})

    def objective(seed: int) -> Imitation:
        own = settings.model_copy(update={"seed": seed})
        torch.manual_seed(seed)
        if start:
            network = _started(start, own, training)
        else:
            network = new_network(ModelSettings(**own.part(ModelSettings)), training.layout, load_encoders(*sources))
            fit_scales(network, training, own)  # A policy that is trained further keeps those that it knows.
        made = build_objective(network, training, held_out, own, hardware)
        trained, out = sum(map(torch.numel, made.trainable.values())), seed_folder(own.folder, seed - settings.seed)
        say(f"Training {trained:,} parameters on {counted(len(training), 'row')}, into {out}.")
        stack.enter_context(made.readers)
        return made

    job = Job(
        *("robot", settings.folder, settings, hashes, _RESUMABLE, facts, loop_of(settings), settings),
        objective=lambda: objective(settings.seed),
        save=lambda run, trained: _save(trained, run.path),
        duel=lambda run: _duel(held_out, settings, run),
        on_open=lambda run: take_over(start, run) if start else None,
        on_step=_keep,
        writes=[f"checkpoints/{kept}/{name}" for kept in ("best", "interm*") for name in MODEL],
    )
    with ExitStack() as stack:
        result = fit(with_seeds(job, settings.seeds, objective))
    figures = _validation(read_log(result.out / "metrics.jsonl")[-1])
    return TrainResult(result.out, result.steps, result.loss, figures, result.duel)


def fit_scales(network: Denoiser, training: Rows, settings: TrainSettings) -> None:
    if isinstance(training, ZarrStore):
        rows = training.small
    else:
        rows = training.numbers(range(0, len(training), 1 + len(training) // _ROWS_FOR_SCALES))
    network.fit_scales(rows, settings.workspace_normalizer_buffer)


def build_objective(
    network: Denoiser, training: Rows, held_out: Rows | None, settings: TrainSettings, hardware: Hardware
) -> Imitation:
    sees = settings.finetune_backbone or not network.image.pretrained
    network.image.requires_grad_(sees and bool(network.layout.cameras))
    network.text.requires_grad_(settings.finetune_text_encoder or not network.text.pretrained)
    batches = BatchLoader(training, network, settings, 0 if settings.augment else settings.memory_limit * 2**29)
    network.to(hardware.device)
    return Imitation(batches, BatchLoader(held_out, network, settings) if held_out else None, hardware)


def _started(start: Path, settings: TrainSettings, store: Rows) -> Denoiser:
    network = load_network(start, ModelSettings(**settings.part(ModelSettings)))
    agree(network.layout, store, str(start))
    network.layout = store.layout
    return network


def _duel(held_out: Rows | None, settings: TrainSettings, run: Run) -> DuelResult | None:
    if not isinstance(held_out, LeRobotRows) or not (task := OfflineTask(held_out, settings)).items:
        return None
    return run_duel(task, run.path / "duel", refresh=True)


def _keep(run: Run, learner: Learner, row: dict[str, Any]) -> None:
    """Before the loop's own checkpoint, so that a run which dies between the two writes these again."""
    objective = cast(Imitation, learner.objective)
    settings, step = objective.settings, row["step"]
    folders = [run.path] if step % settings.val_freq == 0 and step < settings.train_iters else []
    folders += [run.checkpoints / f"interm{step}"] if step % settings.interm_ckpt_freq == 0 else []
    if (figures := _validation(row).get(MEAN)) and (merit := objective.network.merit(figures)) >= objective.record:
        objective.record = merit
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
