"""Find what a duel's sides were trained on: its prompts, their groups, or its metric's reward model.

A model that Tiltyard trained is saved with a `Lineage`, which holds a key for each of those. Nothing is known of any
other contestant. The duel leaves out the items that the challenger has met, and warns of those that the king has.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from tiltyard.arena.fairness import source_of
from tiltyard.arena.sides import DuelSetup, DuelSide
from tiltyard.arena.task import SIDES, Item, Side
from tiltyard.data.rows.dedup import was_trained
from tiltyard.data.rows.groups import in_trained_groups
from tiltyard.data.rows.metadata import is_off
from tiltyard.data.rows.row import Row
from tiltyard.models.lineage import Lineage


def lineage_keys(side: DuelSide) -> set[str]:
    """Return the keys of the prompts, groups and reward models that a side is known to have been trained on."""
    source = source_of(side.contestant)
    return Lineage.of(source).prompts if source else set()


class Contamination:
    """The overlap of a duel with its sides' training. Each part is computed once.

    `row_indices` has the index of each item's row, by the item's id. `training_forms` takes such an index, and returns
    each form in which a training run may have recorded that row's prompt.
    """

    def __init__(
        self,
        setup: DuelSetup,
        sides: Mapping[Side, DuelSide],
        items: Sequence[Item],
        row_indices: Mapping[str, int],
        training_forms: Callable[[int], list[Row]],
    ) -> None:
        self._setup = setup
        self._sides = sides
        self._items = items
        self._row_indices = row_indices
        self._training_forms = training_forms
        self._keys = {side: lineage_keys(sides[side]) for side in SIDES}
        self.challenger_only_keys = self._keys["challenger"] - self._keys["king"]
        """What the challenger was trained on, and the king was not."""

    @cached_property
    def trained_items(self) -> dict[Side, set[str]]:
        """For each side, the ids of the items whose prompts it was trained on."""
        return {side: self._find_trained_items(side) for side in SIDES}

    def _find_trained_items(self, side: Side) -> set[str]:
        keys = self._keys[side]
        if not keys:
            return set()
        include_system = self._sides[side].settings.system is None
        return {
            item_id
            for item_id, index in self._row_indices.items()
            if any(was_trained(row, keys, include_system) for row in self._training_forms(index))
        }

    @cached_property
    def items_of_trained_groups(self) -> set[str]:
        """The ids of the items whose customer or document the challenger was trained on, and the king was not."""
        if not self.challenger_only_keys or is_off(self._setup.settings.group):
            return set()
        is_known = in_trained_groups(self._setup.rows, self.challenger_only_keys)
        return {item_id for item_id, index in self._row_indices.items() if is_known[index]}

    def why_no_group_is_new(self) -> str | None:
        """Return what to change if leaving out the challenger's groups would leave no item, and otherwise None."""
        trained = self.trained_items["challenger"]
        of_groups = self.items_of_trained_groups - trained
        if not of_groups or len(of_groups | trained) < len(self._items):
            return None
        return (
            "Every item is from a group, such as a customer, that the challenger was trained on. Duel on other "
            "groups or, if it will serve only these, pass --group none."
        )

    def why_metric_is_gamed(self) -> str | None:
        """Return what to change if the challenger was trained against the metric's reward model, and otherwise None."""
        if not self._was_trained_against_metric("challenger"):
            return None
        return (
            "The challenger was trained against this reward model, and may have learnt its flaws. "
            "Decide by another --metric, or by `tiltyard judge`."
        )

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each side that was trained on some of these prompts, or against this metric."""
        cluster_count = len({item.cluster for item in self._items})
        for side in SIDES:
            if self._was_trained_against_metric(side):
                yield f"the {side} was trained against this reward model, which flatters it. Read its answers."
            seen = self.trained_items[side]
            seen_clusters = {item.cluster for item in self._items if item.id in seen}
            # The challenger's are left out of the duel, unless they are all that it has.
            if seen_clusters and (side == "king" or len(seen) == len(self._items)):
                yield (
                    f"{len(seen_clusters):,} of the {cluster_count:,} prompts were in the {side}'s training data, "
                    "which flatters it."
                )

    def _was_trained_against_metric(self, side: Side) -> bool:
        return not self._keys[side].isdisjoint(self._setup.scorer.reward_models)
