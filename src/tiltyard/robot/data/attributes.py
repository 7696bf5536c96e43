"""What a store's arrays do not say: its tasks, its cameras and its rotation format.

A store describes itself in its zarr attributes. 3DFA's data sets have none, so `--dataset` names them instead.
"""

from typing import NamedTuple

from pydantic import Field

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.settings import Settings
from tiltyard.robot.settings import Rig, RotationFormat

_PERACT_NAMES = (
    "place_cups close_jar insert_onto_square_peg light_bulb_in meat_off_grill open_drawer place_shape_in_shape_sorter "
    "place_wine_at_rack_location push_buttons put_groceries_in_cupboard put_item_in_drawer put_money_in_safe "
    "reach_and_drag slide_block_to_color_target stack_blocks stack_cups sweep_to_dustpan_of_size turn_tap"
)
_PERACT2_NAMES = (
    "push_box lift_ball dual_push_buttons pick_plate put_item_in_drawer put_bottle_in_fridge handover_item pick_laptop "
    "straighten_rope sweep_to_dustpan lift_tray handover_item_easy take_tray_out_of_oven"
)
_PERACT_TASKS = _PERACT_NAMES.split()
_PERACT2_TASKS = [f"bimanual_{task}" for task in _PERACT2_NAMES.split()]


class _NamedDataset(NamedTuple):
    tasks: list[str] | None = None
    camera_indices: list[int] | None = None


_NAMED_DATASETS = {
    "Peract": _NamedDataset(_PERACT_TASKS),
    "PeractTwoCam": _NamedDataset(_PERACT_TASKS, camera_indices=[2, 3]),
    "Peract2_3dfront_3dwrist": _NamedDataset(_PERACT2_TASKS),
    "Peract2_3dfront": _NamedDataset(_PERACT2_TASKS, camera_indices=[0]),
    "HiveformerRLBench": _NamedDataset(),
}


class StoreAttributes(Settings):
    """The attributes of a store that Tiltyard reads. Any others are ignored."""

    format_version: int = Field(1, le=1)
    tasks: list[str] | None = None
    """The names that task_id indexes. None stands for the instruction file's keys, in order."""
    camera_indices: list[int] | None = Field(None, min_length=1)
    """The stored cameras to use. None stands for all."""
    rotation_format: RotationFormat | None = None
    rig: Rig | None = None


def resolve_attributes(stored: StoreAttributes, dataset: str | None) -> StoreAttributes:
    """Return a store's attributes, with the tasks and cameras of the named `dataset` if there is one.

    A store with neither a name nor attributes has Peract's tasks.
    """
    if not dataset:
        return stored if stored.given() else StoreAttributes.parse({"tasks": _PERACT_TASKS})
    for name, named in _NAMED_DATASETS.items():
        if name.casefold() == dataset.casefold():
            rotation_format = stored.rotation_format or "quat_xyzw"
            return stored.model_copy(update=named._asdict() | {"rotation_format": rotation_format})
    raise TiltyardError(f"There is no data set {dataset!r}. {suggest(dataset, _NAMED_DATASETS)}")
