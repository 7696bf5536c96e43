"""What `--checkpoint` starts a run from: the run itself, another run to continue, or only a policy's weights."""

import re
import shutil
from pathlib import Path

from tiltyard.core import safe_files
from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import STEP
from tiltyard.core.storage import read_log, read_record, write_log
from tiltyard.robot.data.lerobot import short_name
from tiltyard.robot.policy.saving import stored_layout, stored_settings
from tiltyard.robot.settings import FIXED_FOR_JOINTS, TrainSettings
from tiltyard.training.run import Run, changes

# A run that is continued passes these on. The first decide what its optimiser's state belongs to, so cannot change.
_OPTIMIZER_SETTINGS = ("finetune_backbone", "finetune_text_encoder", "optimizer")
_RATE_SETTINGS = ("lr", "backbone_lr", "lr_scheduler", "warmup", "wd")


def find_start(settings: TrainSettings) -> Path | None:
    """Return the folder of the policy to load, or None for a run that starts anew or resumes itself."""
    path = (settings.checkpoint or settings.folder).expanduser()
    if path.is_file():
        raise TiltyardError(f"--checkpoint {path} is a file. Give a run's or a policy's folder; pickles are not read.")
    # 3DFA's file names are aliases for the folders that take their place.
    if re.fullmatch(r"(last|best|interm\d+)\.pth", path.name):
        path = path.parent if path.stem == "last" else path.parent / "checkpoints" / path.stem
    if settings.eval_only:
        return path

    is_in_run_folder = path.resolve().is_relative_to(settings.folder.resolve())
    if not path.exists():
        if not is_in_run_folder:
            raise TiltyardError(f"--checkpoint {path} does not exist. Correct the path, or leave it out to start anew.")
        if settings.checkpoint:  # 3DFA's launchers name the run's own last.pth from its first start on.
            warn(f"--checkpoint {settings.checkpoint} does not exist yet, so the run does not start from it.")
        return None
    if path.resolve() == settings.folder.resolve():
        if settings.checkpoint and settings.overwrite and _is_resumable_run(path):
            raise TiltyardError(f"--overwrite would delete --checkpoint {path}. Leave out one of the two.")
        return None
    if is_in_run_folder:
        raise TiltyardError(f"--checkpoint {path} lies in the run's own folder. Start from it in another --out.")
    return path


def inherit_settings(settings: TrainSettings, start: Path) -> TrainSettings:
    """Return `settings` with the model settings of the policy in `start`. A flag that contradicts one is an error."""
    stored = stored_settings(start)
    flags = settings.given()
    layout = stored_layout(start)
    if layout.joints:
        stored["action_steps"] = layout.steps
        flags = flags | FIXED_FOR_JOINTS
        cameras = layout.joints.cameras
        if settings.cameras is not None and list(map(short_name, settings.cameras)) != list(map(short_name, cameras)):
            raise TiltyardError(f"{start} has the cameras {cameras}. Leave --cameras out.")

    if _is_resumable_run(start) and not settings.eval_only:
        if settings.seeds > 1:  # Each seed would continue the one training, and their spread would hide its luck.
            raise TiltyardError(
                f"--seeds cannot continue another run. Repeat {start}'s command with more --train_iters."
            )
        recorded = read_record(start / "run.json")["settings"]
        stored |= {name: recorded[name] for name in _OPTIMIZER_SETTINGS + _RATE_SETTINGS}

    # These leave the weights' meaning alone. A diffusion's steps do not, since they are also its noise levels.
    may_differ = ["dropout", "rotation_format", *_RATE_SETTINGS]
    if stored["denoise_model"] not in ("ddpm", "ddim"):
        may_differ.append("denoise_timesteps")
    if differences := changes(stored, flags, may_differ):
        raise TiltyardError(f"{start} is another model: {'; '.join(differences)}. Leave those flags out.")
    return TrainSettings.parse(stored | flags)


def copy_progress(start: Path, run: Run) -> None:
    """Copy the log, best policy and newest checkpoint of the run in `start` to a new run, which then resumes them."""
    if not _is_resumable_run(start) or any(run.checkpoints.glob(STEP)):
        return
    write_log(run.metrics, read_log(start / "metrics.jsonl"))
    best = start / "checkpoints/best"
    if best.exists():
        with safe_files.scratch(run.checkpoints) as staging:
            shutil.copytree(best, staging, dirs_exist_ok=True)
            safe_files.install(staging, run.checkpoints / "best")
    newest = max(start.glob(f"checkpoints/{STEP}"))
    with safe_files.scratch(run.checkpoints) as staging:
        shutil.copytree(newest, staging / newest.name)
        safe_files.install(staging, run.checkpoints, folders_as="folder")


def _is_resumable_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and any(folder.glob(f"checkpoints/{STEP}"))
