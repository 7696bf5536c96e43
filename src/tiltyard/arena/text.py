"""The duel of two contestants on rows of text."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.arena.duel import run_duel
from tiltyard.arena.fairness import broken_weights, foreign_template, is_weakest, source_of
from tiltyard.arena.likelihoods import balanced, incomparable, likelihoods, losses
from tiltyard.arena.outcomes import OutcomeScorer
from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.sides import DuelSetup, DuelSide, find_metric, with_metric
from tiltyard.arena.task import (
    CUT_SHORT,
    FAILED,
    REFUSED,
    SIDES,
    TOO_LONG,
    UNREAD,
    Item,
    Outcome,
    Side,
    Task,
    challenger_sides,
)
from tiltyard.contestants.contestant import NOT_LOGGED
from tiltyard.contestants.language_model import LocalModel
from tiltyard.contestants.resolve import any_accepts_images, trained_target
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import IMAGES
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.hashes import DuelInputs, SideInputs
from tiltyard.core.migrations.records import was_checked_for_lost_text
from tiltyard.data.rendering.examples import uses_tools
from tiltyard.data.rendering.template import read_override
from tiltyard.data.rows.dedup import group_keys, was_trained
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.rows.row import Row, images_in, transcript
from tiltyard.engine.probe import NotFinite
from tiltyard.environments.episodes import OUT_OF_TURNS, TIMED_OUT
from tiltyard.models.lineage import Lineage
from tiltyard.models.load import context_length, load_config
from tiltyard.models.sharing import sharing_bases
from tiltyard.scoring.scorer import usable_rows
from tiltyard.targets.choose import requested_target
from tiltyard.targets.settings import TargetSettings

_TOO_LONG = "Raise --max-seq-len, or use rows that fit its context."
_WEAKEST = (
    "The king is the starting model with no prompt of its own, which is the weakest comparison. "
    "Name what you run today with --king, or prompt it with --king-system and --king-shots."
)
BROKEN, _LIMITS = "broken weights", (CUT_SHORT, OUT_OF_TURNS, TIMED_OUT)
HINDRANCES = {
    BROKEN: "Fetch or train it again.",
    CUT_SHORT: "Raise --max-new-tokens or, if the limit is part of the task, pass --strict-length.",
    OUT_OF_TURNS: "Raise --max-turns or, if the limit is part of the task, pass --strict-length.",
    TIMED_OUT: "Raise --tool-seconds or, if the limit is part of the task, pass --strict-length.",
    REFUSED: "Choose a king that answers these rows, or leave them out.",
    FAILED: "Repeat the command, which asks for those again.",
    NOT_LOGGED: "Fill in its column, or leave those rows out.",
    TOO_LONG: _TOO_LONG,
    "rows too long": _TOO_LONG,
}


def duel(challenger: str | Path, king: str | Path, data: Any, out: str | Path, **options: Any) -> DuelResult:
    """Run two models on the same rows, and answer go, no-go or inconclusive. Options are `tiltyard duel`'s flags."""
    return duel_by(DuelSettings.parse({"challenger": challenger, "king": king, "data": data, "out": out, **options}))


def duel_by(settings: DuelSettings, refresh: bool = False) -> DuelResult:
    table, dropped = build_setup(settings)
    challenger, king = (table.open_side(side, getattr(settings, side)) for side in SIDES)
    warnings = [f"dropped {line}." for line in dropped.lines()]
    return TextTask(table, [challenger], king).run(
        settings.out, warnings, overwrite=settings.overwrite, refresh=refresh
    )


def build_setup(settings: DuelSettings, accepts_images: bool = False) -> tuple[DuelSetup, ReadReport]:
    """Unless the settings say otherwise, both sides keep to the labels or the schema that either was saved with."""
    find_metric(settings)  # A misspelling should not wait for the data.
    accepts_images = accepts_images or any_accepts_images(settings.challenger, settings.king)
    rows = read_rows(settings.data, settings, dropped := ReadReport(), accepts_images=accepts_images)
    target = requested_target(settings, rows)
    metric = target.metric if target else None
    if target is None:
        trained = [found for name in (settings.challenger, settings.king) if (found := name and trained_target(name))]
        metric = trained[0].metric if trained else None
        # Where both sides have one, each keeps its own, so that neither loses a label.
        target = trained[0] if len(trained) == 1 else None
    settings = with_metric(settings, metric)
    scorer = find_metric(settings)
    rows = usable_rows(rows[: settings.limit], scorer, dropped)
    return DuelSetup(rows, scorer, settings, uses_tools(rows), target), dropped


class TextTask(Task):
    def __init__(
        self, table: DuelSetup, challengers: Sequence[DuelSide], king: DuelSide, began_as_king: bool = False
    ) -> None:
        """Several `challengers` are trainings of one recipe."""
        settings, scorer = self.settings, self.scorer = table.settings, table.scorer
        ours = dict(zip(challenger_sides(len(challengers)), challengers, strict=True))
        self.duel_sides = {"challenger": challengers[0], "king": king} | ours
        self.sides, self.names = list(self.duel_sides), {side: self.duel_sides[side].contestant.name for side in SIDES}
        self.metric, self.lower_is_better, self.bounds = scorer.name, scorer.lower_is_better, scorer.bounds
        self.assumed_range = self.assumed_range if scorer.score else ()
        self.hindrances = {
            flag: fix for flag, fix in HINDRANCES.items() if flag not in _LIMITS or not settings.strict_length
        }
        self.tools, self.sharded, self._spent = table.tools, settings.fsdp, dict[tuple[Side, str], dict[str, Any]]()
        self.prices = {"challenger": settings.challenger_price, "king": settings.king_price}
        draws = settings.samples if scorer.score and settings.temperature else 1
        places = {
            f"{at + 1}.{n}" if draws > 1 else str(at + 1): at for at in range(len(table.rows)) for n in range(draws)
        }
        self.rows = {name: table.rows[at] for name, at in places.items()}
        self.slices = {name: table.slices[at] for name, at in places.items() if table.slices}
        # Prompts that one side cannot tell apart are one item.
        include_system = all(seat.settings.system is None for seat in self.duel_sides.values())
        self.environments, keys = table.environments, group_keys(table.rows, include_system, -1)
        opened, tasks = self._opened(table.rows, keys)
        self._distinct_rows, self._forms = len(set(keys)), {name: opened[at] for name, at in places.items()}
        self.items = [
            Item(name, tasks[places[name]], transcript(row.prompt), row.answer) for name, row in self.rows.items()
        ]
        self.pictures = [*dict.fromkeys(one for row in table.rows for one in images_in(row.prompt))]
        self.writes = [IMAGES] * bool(self.pictures)
        self.marker = OutcomeScorer(scorer, table.rows, [seat.contestant.target for seat in self.duel_sides.values()])
        self.remarks = [_WEAKEST] * is_weakest(challengers[0], king, table.rows, began_as_king, bool(self.environments))

    def identity(self, side: Side) -> str:
        inputs = self.inputs()
        if inputs.environments:
            # An episode is scored once, and its environment may read anything. So if one side plays again, all do.
            hashed_sides = [*SIDES, side]
            scoring = [side, inputs.scorer, inputs.scorer_code, inputs.environments]
        else:
            # Answers do not depend on the metric, which scores them afresh every time.
            hashed_sides = [side]
            scoring = [] if inputs.scores_answers else [inputs.scorer]
        sides = [inputs.sides[name] for name in hashed_sides]
        answering = [(one.contestant, _numbers_alike(one.settings), one.constraint, one.shots) for one in sides]
        return digest(answering, scoring, inputs.uses_tools, inputs.rows)

    def inputs(self) -> DuelInputs:
        return self._inputs

    @cached_property
    def _inputs(self) -> DuelInputs:
        return DuelInputs(
            sides={side: _side_inputs(seat) for side, seat in self.duel_sides.items()},
            uses_tools=self.tools,
            rows=[(row.content, row.fields) for row in self.rows.values()],
            prompt_keys=[row.prompt_key for row in self.rows.values()],
            scorer=self.scorer.identity,
            scorer_code=self.scorer.code,
            scores_answers=bool(self.scorer.score),
            environments=self.environments.identity,
        )

    def run(self, out: Path, warnings: Sequence[str] = (), **options: Any) -> DuelResult:
        own = self.settings
        options |= {"stop_early": own.stop_early, "tolerance": own.tolerance}
        # A user's function may load a model too, and train it.
        alone = all(isinstance(seat.contestant, LocalModel) for seat in self.duel_sides.values())
        try:
            with sharing_bases() if alone else nullcontext():
                return run_duel(self, out, own, own.margin, [*warnings, *self._overlap()], **options)
        finally:
            for seat in self.duel_sides.values():
                seat.contestant.release()

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        seat = self.duel_sides[side]
        contestant, rows = seat.contestant, {item.id: seat.asked(self.rows[item.id]) for item in items}
        try:
            if self.scorer.score:
                seed = self.settings.seed
                for episode in self.environments.play(contestant, [*rows.values()], [(seed, x) for x in rows], (seed,)):
                    name = items[episode.index].id
                    if contestant.kind != "column" and not (episode.answers[-1].failure or episode.error):
                        self._spent[side, name] = episode.spent
                    yield self.marker.outcome(name, episode, self.rows[name])
            else:
                king = self.duel_sides["king"].contestant
                assert isinstance(contestant, LocalModel) and isinstance(king, LocalModel)
                with contestant.model.in_step():
                    yield from likelihoods(contestant, rows, self.metric, king.renderer, self._weights)
        except NotFinite as error:
            if side != "king" or not self.unfair():
                raise TiltyardError(f"The {side}, {contestant.name}, cannot play. {error}") from error
            yield from (Outcome(name, 0.0, flags=[UNREAD, BROKEN]) for name in rows)
        finally:
            if not (self.settings.stop_early and contestant.leaves_room):  # It will play again at the next look.
                contestant.release()

    def spent(self, side: Side, item: str) -> dict[str, Any] | None:
        return self._spent.pop((side, item), None)

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the stored outcomes that still hold, scored afresh. A metric may read files that no hash covers."""
        if not self.scorer.score:
            local = self.duel_sides[side].contestant
            assert isinstance(local, LocalModel)
            return [
                one
                for one in stored
                if was_checked_for_lost_text(one.details) or not losses(local.renderer, self.rows[one.id])
            ]
        kept = [one for one in stored if FAILED not in one.flags and ("ids" in one.details or not self.scorer.local)]
        if self.environments:
            return [one for one in stored if FAILED not in one.flags]
        final = {TOO_LONG, BROKEN, NOT_LOGGED}
        return [one if final & {*one.flags} else self.marker.again(one, self.rows[one.id]) for one in kept]

    def unfair(self) -> str | None:
        return self._unfairness

    @cached_property
    def _weights(self) -> dict[str, float]:
        seat, own = self.duel_sides["king"], self.settings
        source = source_of(seat.contestant)
        if self.metric != "feedback" or not source or not isinstance(seat.contestant, LocalModel):
            return {}
        limit = min(own.max_seq_len or 2**31, context_length(load_config(source, own.trust_remote_code)))
        return balanced(self.items, {name: seat.asked(row) for name, row in self.rows.items()}, seat.contestant, limit)

    @cached_property
    def _unfairness(self) -> str | None:
        king = self.duel_sides["king"].contestant
        if not (source := source_of(king)):
            return None
        if self.metric in ("preference", "feedback"):
            sides = (
                seat.contestant.renderer for seat in self.duel_sides.values() if isinstance(seat.contestant, LocalModel)
            )
            if reason := incomparable(self.metric, self.items, self.rows, *sides):
                return reason
        # A likelihood of plain text is read without any template.
        rendered = (row for row in self.rows.values() if self.scorer.score or row.text is None)
        return (foreign_template(king, rendered) if isinstance(king, LocalModel) else None) or broken_weights(source)

    def _opened(self, rows: list[Row], keys: list[str]) -> tuple[list[list[Row]], list[str]]:
        """(the forms in which training may remember each row, one key for all the rows that make the same task)."""
        if not self.environments:
            return [[row] for row in rows], keys
        opened, firsts = [self.environments.opened(row, (self.settings.seed,)) for row in rows], dict[str, str]()
        merged = {key: firsts.setdefault(task, key) for key, (_, task) in zip(keys, opened, strict=True)}
        return [[row, asked] for row, (asked, _) in zip(rows, opened, strict=True)], [merged[key] for key in keys]

    def _overlap(self) -> Iterator[str]:
        """A warning for each side that was trained on some of these prompts, or on nearly the same."""
        total = len({item.cluster for item in self.items})
        if total < self._distinct_rows:
            yield (
                f"the environment makes only {total:,} different tasks of {self._distinct_rows:,} rows, so a model "
                "that was trained in it has probably met them."
            )
        for side in SIDES:
            source, include_system = (
                source_of(self.duel_sides[side].contestant),
                self.duel_sides[side].settings.system is None,
            )
            if source and (known := Lineage.of(source).prompts):
                if known.intersection(self.scorer.reward_models):
                    yield f"the {side} was trained against this reward model, which flatters it. Read its answers."
                seen = {
                    item.cluster
                    for item in self.items
                    if any(was_trained(row, known, include_system) for row in self._forms[item.id])
                }
                if count := len(seen):
                    yield f"{count:,} of the {total:,} prompts were in the {side}'s training data, which flatters it."


def _side_inputs(seat: DuelSide) -> SideInputs:
    # Sharding changes no answer, and the labels and the schema count through the target.
    ignored = ("fsdp", *TargetSettings.model_fields)
    settings = {name: value for name, value in seat.settings.identity().items() if name not in ignored}
    settings["chat_template"] = read_override(seat.settings.chat_template)
    return SideInputs(
        contestant=seat.contestant.identity,
        settings=settings,
        constraint=seat.contestant.target.identity,
        shots=[row.content for row in seat.shots],
    )


def _numbers_alike(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings with 1.0 written as 1, so that a default hashes as the same value does when it is typed."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.items()
    }
