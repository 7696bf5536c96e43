"""`robot train`: open the demonstrations, build a network, and hand both to the common training loop as a `Job`."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from tiltyard.arena.duel import run_duel
from tiltyard.arena.result import DuelResult
from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.filenames import MODEL
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.runs import robot_inputs
from tiltyard.core.storage import read_log
from tiltyard.models.hardware import Hardware, choose_hardware
from tiltyard.robot.data.lerobot_rows import LeRobotRows
from tiltyard.robot.data.store import ZarrStore
from tiltyard.robot.policy.encoders import load_encoders, locate_encoders
from tiltyard.robot.policy.network import Denoiser
from tiltyard.robot.policy.saving import load_network, new_network, policy_hash, save_network, stored_layout
from tiltyard.robot.settings import FIXED_FOR_JOINTS, SCRATCH, ModelSettings, TrainSettings
from tiltyard.robot.training.batches import BatchLoader
from tiltyard.robot.training.objective import ImitationObjective, loop_settings
from tiltyard.robot.training.offline_duel import OfflineTask
from tiltyard.robot.training.sources import Demonstrations, cache_budget, open_data, require_same_layout
from tiltyard.robot.training.validation import MEAN, MetricsByTask, logged_validation, validate
from tiltyard.robot.training.warm_start import copy_progress, find_start, inherit_settings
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
_MAX_ROWS_FOR_SCALES = 20_000


@dataclass
class TrainResult:
    """What `train` returns."""

    out: Path
    """The policy's folder."""
    steps: int
    """0 for `eval_only`, which also has no loss."""
    loss: float | None
    validation: MetricsByTask
    """The final policy's metrics, under "mean" and under each task. Empty with no validation data."""
    duel: DuelResult | None = None
    """The duel on held-out LeRobot episodes, against two simple rules."""


def train(**options: Any) -> TrainResult:
    """Train a policy, or with `eval_only` validate one. Options are `tiltyard robot train`'s flags."""
    settings = TrainSettings.parse(options)
    settings = settings.with_defaults(**robot_inputs(settings.folder, settings.overwrite))
    start = find_start(settings)
    if start:
        settings = inherit_settings(settings, start)
    hardware = choose_hardware(settings.cpu, settings.precision)
    size_is_chosen = start or {"preset", "embedding_dim"} & settings.model_fields_set
    if hardware.device.type == "cpu" and not size_is_chosen:
        say("There is no GPU in use, and the default sizes are for GPUs. --preset small trains here in minutes.")

    training, held_out = open_data(settings, stored_layout(start) if start else None)
    if training and held_out:
        require_same_layout(training.layout, held_out, str(training.path))
    data = training or held_out
    assert data
    if joints := data.layout.joints:
        settings = settings.model_copy(update=FIXED_FOR_JOINTS)
        if not joints.cameras and not start:  # With no images, a pretrained backbone would be loaded for nothing.
            settings = settings.model_copy(update={"backbone": SCRATCH})

    if settings.eval_only:
        assert start and held_out
        network = _load_start(start, settings, held_out).to(hardware.device).eval().requires_grad_(False)
        metrics = validate(BatchLoader(held_out, network, settings), hardware)
        return TrainResult(start, steps=0, loss=None, validation=metrics)
    assert training
    return _run_job(settings, start, training, held_out, hardware)


def _run_job(
    settings: TrainSettings,
    start: Path | None,
    training: Demonstrations,
    held_out: Demonstrations | None,
    hardware: Hardware,
) -> TrainResult:
    """Train a policy for each seed, from the policy in `start` or else from new weights."""
    if start:
        starting_weights = policy_hash(start)
    else:
        encoder_sources = locate_encoders(settings)
        starting_weights = digest([source and source.fingerprint for source in encoder_sources])
    hashes = {
        "training data": training.fingerprint(),
        "starting weights": starting_weights,
        "validation data": held_out.fingerprint() if held_out else "",
    }
    facts = {"rows": len(training)}
    if isinstance(held_out, LeRobotRows):
        facts["held_out"] = len(held_out)
    reader_pools = ExitStack()

    def objective_for(seed: int) -> ImitationObjective:
        seeded = settings.model_copy(update={"seed": seed})
        torch.manual_seed(seed)
        if start:  # A policy that is trained further keeps the scales that it knows.
            network = _load_start(start, seeded, training)
        else:
            network = new_network(_model_settings(seeded), training.layout, load_encoders(*encoder_sources))
            fit_scales(network, training, seeded)
        objective = build_objective(network, training, held_out, seeded, hardware)
        parameters = sum(weight.numel() for weight in objective.trainable.values())
        out = seed_folder(settings.folder, seed - settings.seed)
        say(f"Training {parameters:,} parameters on {counted(len(training), 'row')}, into {out}.")
        reader_pools.enter_context(objective.readers)
        return objective

    def on_open(run: Run) -> None:
        if start:
            copy_progress(start, run)

    job = Job(
        kind="robot",
        out=settings.folder,
        settings=settings,
        hashes=hashes,
        resumable_keys=_RESUMABLE,
        facts=facts,
        loop=loop_settings(settings),
        hub=settings,
        objective=lambda: objective_for(settings.seed),
        save=lambda run, objective: _save_policy(objective, run.path),
        duel=lambda run: _offline_duel(held_out, settings, run),
        on_open=on_open,
        on_step=_save_snapshots,
        writes=[f"checkpoints/{snapshot}/{name}" for snapshot in ("best", "interm*") for name in MODEL],
    )
    with reader_pools:
        result = fit(with_seeds(job, settings.seeds, objective_for))
    metrics = logged_validation(read_log(result.out / "metrics.jsonl")[-1])
    return TrainResult(result.out, result.steps, result.loss, metrics, result.duel)


def fit_scales(network: Denoiser, training: Demonstrations, settings: TrainSettings) -> None:
    """Fit a new network's normalisation to all of a store's poses, or to evenly spaced rows of LeRobot data."""
    if isinstance(training, ZarrStore):
        rows = training.in_memory
    else:
        stride = 1 + len(training) // _MAX_ROWS_FOR_SCALES
        rows = training.read_vectors(range(0, len(training), stride))
    network.fit_scales(rows, settings.workspace_normalizer_buffer)


def build_objective(
    network: Denoiser,
    training: Demonstrations,
    held_out: Demonstrations | None,
    settings: TrainSettings,
    hardware: Hardware,
) -> ImitationObjective:
    """Freeze the encoders that are not trained, move the network to its device, and return its objective."""
    trains_backbone = settings.finetune_backbone or not network.image.pretrained
    network.image.requires_grad_(trains_backbone and network.layout.cameras > 0)
    network.text.requires_grad_(settings.finetune_text_encoder or not network.text.pretrained)
    network.to(hardware.device)
    # Augmented images never repeat, so their features are not worth caching.
    train_loader = BatchLoader(training, network, settings, 0 if settings.augment else cache_budget(settings))
    eval_loader = BatchLoader(held_out, network, settings) if held_out else None
    return ImitationObjective(train_loader, eval_loader, hardware)


def _model_settings(settings: TrainSettings) -> ModelSettings:
    return ModelSettings(**settings.part(ModelSettings))


def _load_start(start: Path, settings: TrainSettings, data: Demonstrations) -> Denoiser:
    """Load the policy in `start` for use on `data`, whose sentences and rig it takes on."""
    network = load_network(start, _model_settings(settings))
    require_same_layout(network.layout, data, str(start))
    network.layout = data.layout
    return network


def _offline_duel(held_out: Demonstrations | None, settings: TrainSettings, run: Run) -> DuelResult | None:
    if not isinstance(held_out, LeRobotRows):
        return None
    task = OfflineTask(held_out, settings)
    return run_duel(task, run.path / "duel", refresh=True) if task.items else None


def _save_snapshots(run: Run, learner: Learner, log_row: dict[str, Any]) -> None:
    """Save the last, the intermediate and the best policy, when each is due.

    This runs before the loop's own checkpoint, so a run that dies between the two writes these again.
    """
    objective = cast(ImitationObjective, learner.objective)
    settings = objective.settings
    step = log_row["step"]
    if step % settings.val_freq == 0 and step < settings.train_iters:
        _save_policy(objective, run.path)
    if step % settings.interm_ckpt_freq == 0:
        _save_policy(objective, run.checkpoints / f"interm{step}")
    if metrics := logged_validation(log_row).get(MEAN):
        score = objective.network.selection_score(metrics)
        if score >= objective.best_score:
            objective.best_score = score
            _save_policy(objective, run.checkpoints / "best")


def _save_policy(objective: ImitationObjective, folder: Path) -> None:
    with objective.inference_weights():
        ranks.on_main(lambda: save_network(objective.network, folder))
