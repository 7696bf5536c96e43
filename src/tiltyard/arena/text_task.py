"""`TextTask`, the base of every duel on text. `text.py` lists its subclasses, which say how a side is scored."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tiltyard.arena.contamination import Contamination
from tiltyard.arena.default_metric import is_named, why_only_progress
from tiltyard.arena.duel import run_duel
from tiltyard.arena.fairness import (
    BROKEN_WEIGHTS,
    WEAKEST_KING_REMARK,
    broken_weights,
    describe_prompted_start,
    foreign_template,
    is_unprompted_start,
    source_of,
    text_hindrances,
)
from tiltyard.arena.outcomes import set_metric_for, true_labels, true_scores
from tiltyard.arena.references import why_untrue
from tiltyard.arena.result import DuelResult
from tiltyard.arena.score_checks import SCORE_HINDRANCES
from tiltyard.arena.sides import DuelSetup, DuelSide
from tiltyard.arena.task import NO_ANSWER_FOUND, SIDES, Item, Outcome, Side, Task, challenger_sides
from tiltyard.arena.verdict import decide
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import IMAGES
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.hashes import DuelInputs
from tiltyard.data.images.attachments import IMAGE_COLUMNS
from tiltyard.data.rows.dedup import group_keys
from tiltyard.data.rows.groups import grouped_clusters
from tiltyard.data.rows.metadata import is_off
from tiltyard.data.rows.row import Row, images_in, transcript
from tiltyard.engine.probe import NotFinite
from tiltyard.models.sharing import sharing_bases


class TextTask(Task):
    """What the duels on text share: making items of rows, loading and freeing the sides, and checking fairness."""

    writes_answers: ClassVar[bool]
    """Whether the sides generate text."""
    _decide = staticmethod(decide)

    def __init__(self, setup: DuelSetup, challengers: Sequence[DuelSide], king: DuelSide, king_is_start: bool) -> None:
        self.setup = setup
        self.settings = setup.settings
        self.scorer = setup.scorer

        self.duel_sides = {"challenger": challengers[0], "king": king}
        self.duel_sides.update(zip(challenger_sides(len(challengers)), challengers, strict=True))
        self.sides = list(self.duel_sides)
        self.names = {side: self.duel_sides[side].contestant.name for side in SIDES}
        self.prices = {"challenger": self.settings.challenger_price, "king": self.settings.king_price}
        self.sharded = self.settings.fsdp

        self.metric = self.scorer.name
        self.metric_is_default = not is_named(self.settings)
        self.only_progress = why_only_progress(self.settings, setup.rows)
        self.lower_is_better = self.scorer.lower_is_better
        self.bounds = self.scorer.bounds
        self.span = self.scorer.span
        self.set_metric = set_metric_for(self.scorer, setup.rows)
        self.hindrances = text_hindrances(self.settings.strict_length, limits_king=bool(king.settings.max_seq_len))
        self.king_is_in_use = not king_is_start
        if self._king_is_unprompted_start(king_is_start) and not self.only_progress:
            self.remarks = [WEAKEST_KING_REMARK]
        elif king_is_start and king.shots:
            self.remarks = [describe_prompted_start(king)]

        # Each sample of each row is an item. These dictionaries are keyed by the item's id.
        self.row_indices = _row_indices(len(setup.rows), self._samples_per_row())
        self.rows = {item_id: setup.rows[index] for item_id, index in self.row_indices.items()}
        if setup.slices:
            self.slices = {item_id: setup.slices[index] for item_id, index in self.row_indices.items()}
        if labels := true_labels(self.scorer, setup.rows):
            self.labels = {item_id: labels[index] for item_id, index in self.row_indices.items()}
        if scores := true_scores(self.scorer, setup.rows):
            self.true_scores = {item_id: scores[index] for item_id, index in self.row_indices.items()}
            self.hindrances = {**self.hindrances, **SCORE_HINDRANCES}
        clusters = grouped_clusters(setup.rows, self._row_clusters(), self.settings)
        self.items = [
            Item(item_id, clusters[self.row_indices[item_id]], transcript(row.prompt), row.answer)
            for item_id, row in self.rows.items()
        ]

        self.images = list(dict.fromkeys(image for row in setup.rows for image in images_in(row.prompt)))
        if self.images:
            self.writes = [IMAGES]
        elif not is_off(getattr(self.settings, "image_column", None)):
            self.unread_image_column = next((name for name in IMAGE_COLUMNS if _has_column(setup.rows, name)), None)

    def run(
        self,
        out: Path,
        warnings: Sequence[str] = (),
        *,
        overwrite: bool = False,
        refresh: bool = False,
        tries: int | None = None,
    ) -> DuelResult:
        """Play this task's duel in the folder `out`, and then free both sides."""
        contestants = [duel_side.contestant for duel_side in self.duel_sides.values()]
        # Adapters can share one copy of their base, but not beside a user's function, which may load it and train it.
        all_local = all(isinstance(contestant, LocalModel) for contestant in contestants)
        try:
            with sharing_bases() if all_local else nullcontext():
                return run_duel(
                    self,
                    out,
                    self.settings,
                    self.settings.margin,
                    [*warnings, *self._contamination_warnings()],
                    overwrite=overwrite,
                    refresh=refresh,
                    stop_early=self.settings.stop_early,
                    tolerance=self.settings.tolerance,
                    tries=tries,
                    decide=self._decide,
                )
        finally:
            for contestant in contestants:
                contestant.release()

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        duel_side = self.duel_sides[side]
        contestant = duel_side.contestant
        asked_rows = {item.id: duel_side.asked(self.rows[item.id]) for item in items}
        try:
            yield from self._outcomes(side, asked_rows)
        except NotFinite as error:
            if side != "king" or not self.unfair():
                raise TiltyardError(f"The {side}, {contestant.name}, cannot play. {error}") from error
            # The duel goes on, so that its verdict can say what is wrong with the king.
            for item_id in asked_rows:
                yield Outcome(item_id, score=0.0, flags=[NO_ANSWER_FOUND, BROKEN_WEIGHTS])
        finally:
            # A duel that may stop early plays each side several times, so a model stays loaded where memory allows.
            if not (self.settings.stop_early and contestant.can_stay_loaded):
                contestant.release()

    @abstractmethod
    def _outcomes(self, side: Side, asked_rows: Mapping[str, Row]) -> Iterator[Outcome]:
        """Yield a side's outcome for each row. The rows are keyed by item id, and hold the side's worked examples."""

    # Items

    def _samples_per_row(self) -> int:
        return 1

    def _row_clusters(self) -> list[str]:
        """Return the cluster of each row."""
        return self._prompt_clusters

    @cached_property
    def _prompt_clusters(self) -> list[str]:
        """A key for each row. Rows with nearly the same prompt are not independent, so they share one."""
        # A side with its own system prompt never sees the rows', so it cannot tell rows apart by theirs.
        include_system = all(duel_side.settings.system is None for duel_side in self.duel_sides.values())
        return group_keys(self.setup.rows, include_system, turn=-1)

    # Hashes, which decide whether stored outcomes belong to this duel

    def inputs(self) -> DuelInputs:
        return self._inputs

    @cached_property
    def _inputs(self) -> DuelInputs:
        return DuelInputs(
            sides={side: duel_side.inputs() for side, duel_side in self.duel_sides.items()},
            uses_tools=self.setup.tools,
            rows=[(row.content, row.fields) for row in self.rows.values()],
            prompt_keys=[row.prompt_key for row in self.rows.values()],
            scorer=self.scorer.identity,
            scorer_code=self.scorer.code,
            scores_answers=self.writes_answers,
            environments=self.setup.environments.identity,
        )

    def _outcomes_hash(self, sides: Sequence[Side], scoring: list[Any]) -> str:
        """Return a hash of the rows, of how these sides answer, and of `scoring`, which identifies the metric."""
        inputs = self.inputs()
        answering = []
        for side in sides:
            side_inputs = inputs.sides[side]
            settings = _whole_floats_as_ints(side_inputs.settings)
            answering.append((side_inputs.contestant, settings, side_inputs.constraint, side_inputs.shots))
        return digest(answering, scoring, inputs.uses_tools, inputs.rows)

    # Fairness

    def unfair(self) -> str | None:
        return self._unfairness

    @cached_property
    def _unfairness(self) -> str | None:
        """Why the king had no fair attempt at any item, or None. It is cached, since it reads the king's weights."""
        king = self.duel_sides["king"].contestant
        source = source_of(king)
        if source is None:
            return None
        reason = self._unfair_metric()
        if not reason and isinstance(king, LocalModel):
            reason = foreign_template(king, self._templated_rows())
        return reason or broken_weights(source)

    def _unfair_metric(self) -> str | None:
        """Return why a lead in this metric would prove nothing about these sides, if that is so."""
        return None

    def _templated_rows(self) -> Iterable[Row]:
        """Return the rows that are rendered with a chat template."""
        return self.rows.values()

    def _king_is_unprompted_start(self, king_is_start: bool) -> bool:
        """Return whether the king is the challenger's starting model, unprompted, which is easy to beat."""
        challenger = self.duel_sides["challenger"]
        return is_unprompted_start(self.duel_sides["king"], challenger, self.setup.rows, king_is_start)

    # What the sides were trained on

    @cached_property
    def _contamination(self) -> Contamination:
        return Contamination(self.setup, self.duel_sides, self.items, self.row_indices, self._training_forms)

    def _training_forms(self, row_index: int) -> list[Row]:
        """Return each form in which a training run may have recorded a row's prompt."""
        return [self.setup.rows[row_index]]

    def trained_items(self, side: Side) -> set[str]:
        return self._contamination.trained_items[side]

    def items_of_trained_groups(self) -> set[str]:
        return self._contamination.items_of_trained_groups

    def unfit_items(self) -> str | None:
        return self._contamination.why_no_group_is_new() or why_untrue(self.setup.rows, self.scorer, self.settings)

    def gamed_metric(self) -> str | None:
        return self._contamination.why_metric_is_gamed()

    def _contamination_warnings(self) -> Iterator[str]:
        return self._contamination.warnings()


def _has_column(rows: Sequence[Row], name: str) -> bool:
    """Return whether any row has a filled cell in this column, other than the one that holds its answer."""
    return any(row.answer_column != name and row.cell(name) for row in rows)


def _row_indices(row_count: int, samples: int) -> dict[str, int]:
    """Return the index of each item's row, by the item's id. The first row is "1", or "1.0", "1.1" and so on."""
    if samples == 1:
        return {str(index + 1): index for index in range(row_count)}
    return {f"{index + 1}.{sample}": index for index in range(row_count) for sample in range(samples)}


def _whole_floats_as_ints(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings with 1.0 written as 1, so that a default hashes as the same value does when it is typed."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.items()
    }
