"""From the data flags to the rows to train on and the rows to validate on: zarr stores, or LeRobot data."""

from pathlib import Path

from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.data.lerobot import LeRobotDataset, find_lerobot
from tiltyard.robot.data.lerobot_rows import LeRobotRows, drop_trained, split_episodes
from tiltyard.robot.data.store import ZarrStore
from tiltyard.robot.policy.network import Joints, Layout
from tiltyard.robot.settings import TrainSettings

Demonstrations = ZarrStore | LeRobotRows


def open_data(
    settings: TrainSettings, start_layout: Layout | None = None
) -> tuple[Demonstrations | None, Demonstrations | None]:
    """Return the training data and the held-out data. `start_layout` is that of a policy to start from."""
    joints = start_layout.joints if start_layout else None
    cameras = joints.cameras if joints else settings.cameras
    train_path = None if settings.eval_only else settings.train_data_dir
    eval_path = settings.eval_data_dir
    train_folder, eval_folder = ranks.on_main(
        lambda: [path and find_lerobot(path, cameras) for path in (train_path, eval_path)]
    )
    if not train_folder and not eval_folder:
        return _open_stores(settings, train_path, eval_path)
    if (train_path and not train_folder) or (eval_path and not eval_folder):
        raise TiltyardError(f"Only one of {train_path} and {eval_path} is a LeRobot data set. Use data of one kind.")
    return _open_lerobot(settings, cameras, joints, train_folder, eval_folder)


def require_same_layout(layout: Layout, data: Demonstrations, other: str) -> None:
    """Refuse `data` unless it fits `layout`, which is that of the policy or the data named `other`."""
    actual = data.layout
    if bool(actual.joints) != bool(layout.joints):
        raise TiltyardError(f"Of {data.path} and {other}, one has joints and one has poses. Use data of one kind.")
    if (actual.cameras, actual.steps) != (layout.cameras, layout.steps):
        raise TiltyardError(
            f"{data.path} has {counted(actual.cameras, 'camera')} in rgb and {counted(actual.steps, 'step')} in "
            f"action, and {other} has {layout.cameras} and {layout.steps}. Use data of one layout."
        )
    if not actual.joints:
        return
    for name in ("state", "action", "fps"):
        value = getattr(actual.joints, name)
        expected = getattr(layout.joints, name)
        if value != expected:
            raise TiltyardError(
                f"The {name} of {data.path} is {value}, and of {other} {expected}. Use one robot's data."
            )


def cache_budget(settings: TrainSettings) -> float:
    """Return the bytes for each of the two caches, of decoded images and of frozen features: half of --memory_limit."""
    return settings.memory_limit * 2**30 / 2


def _open_stores(
    settings: TrainSettings, train_path: Path | None, eval_path: Path | None
) -> tuple[ZarrStore | None, ZarrStore | None]:
    def open_store(path: Path, instructions: Path | None, cache_bytes: float = 0) -> ZarrStore:
        if not path.expanduser().is_dir():
            raise TiltyardError(f"{path} is not a folder. Name a zarr store, such as data/train.zarr, or LeRobot data.")
        instructions = instructions or path.expanduser().resolve().parent / "instructions.json"
        return ZarrStore(path, Instructions(instructions), settings, settings.dataset, cache_bytes)

    if settings.holdout or settings.cameras is not None:
        raise TiltyardError("--holdout and --cameras are for LeRobot data. Leave them out for a zarr store.")
    training = open_store(train_path, settings.train_instructions, cache_budget(settings)) if train_path else None
    held_out = open_store(eval_path, settings.val_instructions or settings.train_instructions) if eval_path else None
    return training, held_out


def _open_lerobot(
    settings: TrainSettings,
    cameras: list[str] | None,
    start: Joints | None,
    train_folder: Path | None,
    eval_folder: Path | None,
) -> tuple[LeRobotRows | None, LeRobotRows | None]:
    """Open LeRobot data. `start` describes a policy to start from, whose trained episodes are never held out."""
    if settings.train_instructions or settings.val_instructions:
        raise TiltyardError("LeRobot data has its sentences in meta. Leave out the instruction files.")
    if eval_folder and settings.holdout:
        raise TiltyardError("--holdout and --eval_data_dir both choose the held-out episodes. Give one.")

    train_set = LeRobotDataset(train_folder, cameras) if train_folder else None
    if eval_folder:
        eval_set = LeRobotDataset(eval_folder, train_set.cameras if train_set else cameras)
        train_episodes = train_set.episodes if train_set else []
        eval_episodes = eval_set.episodes
    else:
        assert train_set
        eval_set = train_set
        train_episodes, eval_episodes = split_episodes(train_set.episodes, settings.holdout)

    trained_keys = set(start.trained if start else ()) | {episode.key for episode in train_episodes}
    eval_episodes = drop_trained(eval_episodes, trained_keys)
    if eval_folder and not eval_episodes:
        raise TiltyardError(
            f"The policy is trained on every episode of {eval_folder}. Name others with --eval_data_dir."
        )
    say(f"{counted(len(train_episodes), 'episode')} to train on, and {len(eval_episodes):,} held out.")

    size = start.size if start else None
    training = LeRobotRows(train_set, train_episodes, settings, size) if train_set else None
    if training and training.layout.joints:
        joints = training.layout.joints.changed(trained=sorted(trained_keys))
        training.layout = training.layout.changed(joints=joints)
        size = training.size
    held_out = LeRobotRows(eval_set, eval_episodes, settings, size) if eval_episodes else None
    return training, held_out
