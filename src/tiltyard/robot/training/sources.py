"""From the data flags to rows to train on and rows to validate on, of either kind."""

from pathlib import Path

from tiltyard.core import ranks
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.data.lerobot import LeRobotDataset, find_lerobot
from tiltyard.robot.data.lerobot_rows import LeRobotRows, set_aside, unseen
from tiltyard.robot.data.store import ZarrStore
from tiltyard.robot.policy.network import Layout
from tiltyard.robot.settings import TrainSettings

Rows = ZarrStore | LeRobotRows


def open_stores(settings: TrainSettings, start: Layout | None = None) -> tuple[Rows | None, Rows | None]:
    """`start` is the layout of a policy to begin from."""
    joints, paths = start and start.joints, (settings.train_data_dir, settings.eval_data_dir)
    paths = (None, paths[1]) if settings.eval_only else paths
    cameras = joints.cameras if joints else settings.cameras
    folders = ranks.on_main(lambda: [path and find_lerobot(path, cameras) for path in paths])
    if not any(folders):
        return _stores(settings, *paths)
    if list(map(bool, folders)) != list(map(bool, paths)):
        raise TiltyardError(f"Only one of {paths[0]} and {paths[1]} is a LeRobot data set. Use data of one kind.")
    return _recordings(settings, cameras, set(joints.trained if joints else ()), *folders)


def agree(layout: Layout, rows: Rows, other: str) -> None:
    own = rows.layout
    if bool(own.joints) != bool(layout.joints):
        raise TiltyardError(f"Of {rows.path} and {other}, one has joints and one has poses. Use data of one kind.")
    if (own.cameras, own.steps) != (layout.cameras, layout.steps):
        raise TiltyardError(
            f"{rows.path} has {counted(own.cameras, 'camera')} in rgb and {counted(own.steps, 'step')} in action, "
            f"and {other} has {layout.cameras} and {layout.steps}. Use data of one layout."
        )
    for name in ("state", "action", "fps") if own.joints else ():
        if (ours := getattr(own.joints, name)) != (theirs := getattr(layout.joints, name)):
            raise TiltyardError(f"The {name} of {rows.path} is {ours}, and of {other} {theirs}. Use one robot's data.")


def _stores(
    settings: TrainSettings, train: Path | None, held: Path | None
) -> tuple[ZarrStore | None, ZarrStore | None]:
    def opened(path: Path, sentences: Path | None, room: float = 0) -> ZarrStore:
        beside = path.expanduser().resolve().parent / "instructions.json"
        if not path.expanduser().is_dir():
            raise TiltyardError(f"{path} is not a folder. Name a zarr store, such as data/train.zarr, or LeRobot data.")
        return ZarrStore(path, Instructions(sentences or beside), settings, settings.dataset, room)

    if settings.holdout or settings.cameras is not None:
        raise TiltyardError("--holdout and --cameras are for LeRobot data. Leave them out for a zarr store.")
    training = opened(train, settings.train_instructions, settings.memory_limit * 2**29) if train else None
    return training, opened(held, settings.val_instructions or settings.train_instructions) if held else None


def _recordings(
    settings: TrainSettings, cameras: list[str] | None, known: set[str], train: Path | None, held: Path | None
) -> tuple[LeRobotRows | None, LeRobotRows | None]:
    if settings.train_instructions or settings.val_instructions:
        raise TiltyardError("LeRobot data has its sentences in meta. Leave out the instruction files.")
    if held and settings.holdout:
        raise TiltyardError("--holdout and --eval_data_dir both choose the held-out episodes. Give one.")
    data = LeRobotDataset(train, cameras) if train else None
    other = LeRobotDataset(held, data.cameras if data else cameras) if held else data
    assert other
    kept, aside = (
        (data.episodes if data else [], other.episodes) if held else set_aside(other.episodes, settings.holdout)
    )
    aside = unseen(aside, known | {one.key for one in kept})
    if held and not aside:
        raise TiltyardError(f"The policy is trained on every episode of {held}. Name others with --eval_data_dir.")
    say(f"{counted(len(kept), 'episode')} to train on, and {len(aside):,} held out.")
    training = LeRobotRows(data, kept, settings) if data else None
    if training and training.layout.joints:
        training.layout.joints.trained = sorted(known | {one.key for one in kept})
    return training, LeRobotRows(other, aside, settings) if aside else None
