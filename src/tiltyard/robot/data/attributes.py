"""What a store's arrays do not say: its tasks, its cameras and how it spells a rotation."""

from pydantic import Field

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.settings import Settings
from tiltyard.robot.settings import Rig, RotationFormat

_PERACT = (
    "place_cups close_jar insert_onto_square_peg light_bulb_in meat_off_grill open_drawer place_shape_in_shape_sorter "
    "place_wine_at_rack_location push_buttons put_groceries_in_cupboard put_item_in_drawer put_money_in_safe "
    "reach_and_drag slide_block_to_color_target stack_blocks stack_cups sweep_to_dustpan_of_size turn_tap"
)
_PERACT2 = (
    "push_box lift_ball dual_push_buttons pick_plate put_item_in_drawer put_bottle_in_fridge handover_item pick_laptop "
    "straighten_rope sweep_to_dustpan lift_tray handover_item_easy take_tray_out_of_oven"
)
_ONE_ARM, _TWO_ARMS = _PERACT.split(), [f"bimanual_{task}" for task in _PERACT2.split()]
# The tasks, and the stored cameras that are used.
_NAMED: dict[str, tuple[list[str] | None, list[int] | None]] = {
    "Peract": (_ONE_ARM, None),
    "PeractTwoCam": (_ONE_ARM, [2, 3]),
    "Peract2_3dfront_3dwrist": (_TWO_ARMS, None),
    "Peract2_3dfront": (_TWO_ARMS, [0]),
    "HiveformerRLBench": (None, None),
}


class StoreAttributes(Settings):
    """A store's attributes. Others that it has are its owner's business."""

    format_version: int = Field(1, le=1)
    tasks: list[str] | None = None
    """What task_id counts. None stands for the instruction file's keys, in order."""
    camera_indices: list[int] | None = Field(None, min_length=1)
    rotation_format: RotationFormat | None = None
    rig: Rig | None = None


def describe(own: StoreAttributes, dataset: str | None) -> StoreAttributes:
    """A named data set gives the tasks and cameras. A store that is not named, and says nothing, has Peract's."""
    if not dataset:
        return own if own.given() else StoreAttributes.parse({"tasks": _ONE_ARM})
    for name, (tasks, cameras) in _NAMED.items():
        if name.casefold() == dataset.casefold():
            spelling = own.rotation_format or "quat_xyzw"
            return own.model_copy(update={"tasks": tasks, "camera_indices": cameras, "rotation_format": spelling})
    raise TiltyardError(f"There is no data set {dataset!r}. {suggest(dataset, _NAMED)}")
