"""What `--checkpoint` names: this run itself, another run to continue, or only a policy's weights."""

import re
import shutil
from pathlib import Path

from tiltyard.core import owned
from tiltyard.core.console import warn
from tiltyard.core.contents import STEP
from tiltyard.core.errors import TiltyardError
from tiltyard.core.storage import read_log, read_record, write_log
from tiltyard.robot.data.lerobot import short_name
from tiltyard.robot.policy.inference import stored_layout, stored_settings
from tiltyard.robot.settings import FOR_JOINTS, TrainSettings
from tiltyard.training.run import Run, changes

# These leave the weights' meaning alone, so a flag may differ from the policy's own.
_LOOSE = ("dropout", "denoise_timesteps", "rotation_format")
# A run that is continued passes these on. The first decide what its optimiser's state belongs to.
_TUNED = ("finetune_backbone", "finetune_text_encoder", "optimizer")
_RATES = ("lr", "backbone_lr", "lr_scheduler", "warmup", "wd")


def find_start(settings: TrainSettings) -> Path | None:
    """The policy to load, if it is not simply this run's own to resume. last.pth and its kin are read as aliases."""
    path = (settings.checkpoint or settings.folder).expanduser()
    if path.is_file():
        raise TiltyardError(f"--checkpoint {path} is a file. Give a run's or a policy's folder; pickles are not read.")
    if re.fullmatch(r"(last|best|interm\d+)\.pth", path.name):
        path = path.parent if path.stem == "last" else path.parent / "checkpoints" / path.stem
    if settings.eval_only:
        return path
    is_own = path.resolve().is_relative_to(settings.folder.resolve())
    if not path.exists():
        if not is_own:
            raise TiltyardError(f"--checkpoint {path} does not exist. Correct the path, or leave it out to start anew.")
        if settings.checkpoint:  # The original's launchers name the run's own last.pth from its first start on.
            warn(f"--checkpoint {settings.checkpoint} does not exist yet, so the run does not start from it.")
        return None
    if path.resolve() == settings.folder.resolve():
        if settings.checkpoint and settings.overwrite and _continues(path):
            raise TiltyardError(f"--overwrite would delete --checkpoint {path}. Leave out one of the two.")
        return None
    if is_own:
        raise TiltyardError(f"--checkpoint {path} lies in the run's own folder. Start from it in another --out.")
    return path


def with_stored(settings: TrainSettings, start: Path) -> TrainSettings:
    """Model settings come from the policy, and a flag that contradicts one is an error."""
    stored, given = stored_settings(start), settings.given()
    if joints := (layout := stored_layout(start)).joints:
        stored |= {"action_steps": layout.steps}
        given = given | FOR_JOINTS
        if settings.cameras is not None and [*map(short_name, settings.cameras)] != [*map(short_name, joints.cameras)]:
            raise TiltyardError(f"{start} has the cameras {joints.cameras}. Leave --cameras out.")
    loose = _LOOSE if stored["denoise_model"] not in ("ddpm", "ddim") else set(_LOOSE) - {"denoise_timesteps"}
    if _continues(start) and not settings.eval_only:
        if settings.seeds > 1:  # Each would take over the one training, and their spread would hide its luck.
            raise TiltyardError(
                f"--seeds cannot continue another run. Repeat {start}'s command with more --train_iters."
            )
        recorded = read_record(start / "run.json")["settings"]
        stored |= {name: recorded[name] for name in _TUNED + _RATES}
    if differences := changes(stored, given, (*loose, *_RATES)):
        raise TiltyardError(f"{start} is another model: {'; '.join(differences)}. Leave those flags out.")
    return TrainSettings.parse(stored | given)


def take_over(start: Path, run: Run) -> None:
    """Give a new run the other's step, optimiser and log, which the loop then resumes as its own."""
    if not _continues(start) or any(run.checkpoints.glob(STEP)):
        return
    write_log(run.metrics, read_log(start / "metrics.jsonl"))
    if (best := start / "checkpoints/best").exists():
        with owned.scratch(run.checkpoints) as made:
            owned.install(shutil.copytree(best, made, dirs_exist_ok=True), run.checkpoints / "best")
    with owned.scratch(run.checkpoints) as made:
        shutil.copytree(newest := max(start.glob(f"checkpoints/{STEP}")), made / newest.name)
        owned.install(made, run.checkpoints)


def _continues(start: Path) -> bool:
    return (start / "run.json").exists() and any(start.glob(f"checkpoints/{STEP}"))
