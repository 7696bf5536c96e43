"""The duel of two contestants on rows of text.

There are four ways to compare contestants on a row, and each is a `Task` (`task.py`):

- `AnswerTask`: a contestant writes one answer, which the metric scores. This is the usual one, so read it first.
- `AgreementTask`: it writes one answer, but the row has no reference, so a person judges where the sides disagree.
- `EpisodeTask`: it takes turns with an environment, and the metric scores the episode.
- `LikelihoodTask`: it writes nothing, and is scored by the probability that it gives to the row's own text.

`TextTask` holds what they share, and `choose_task` is the only place that tells them apart. They are built from two
classes of `sides.py`. A `DuelSetup` holds the rows, the scorer and the settings, and a `DuelSide` holds one contestant
with its own system prompt and worked examples. `contamination.py` finds the items that a side was trained on.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tiltyard.arena.contamination import Contamination, lineage_keys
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
from tiltyard.arena.likelihoods import feedback_weights, likelihood_outcomes, lossy_round_trips, why_incomparable
from tiltyard.arena.outcomes import OutcomeScorer, set_metric_for, true_labels, true_scores
from tiltyard.arena.references import why_untrue
from tiltyard.arena.result import DuelResult
from tiltyard.arena.score_checks import SCORE_HINDRANCES
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.sides import DuelSetup, DuelSide, build_setup
from tiltyard.arena.task import FAILED, NO_ANSWER_FOUND, SIDES, TOO_LONG, Item, Outcome, Side, Task, challenger_sides
from tiltyard.arena.unreferenced.result import decide_by_review
from tiltyard.arena.verdict import decide
from tiltyard.contestants.contestant import NOT_LOGGED
from tiltyard.contestants.language_model import LocalModel
from tiltyard.core.console import awaiting_headline, headline
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import IMAGES, PROMPTS
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.hashes import DuelInputs
from tiltyard.core.migrations.records import was_checked_for_lost_text
from tiltyard.data.images.attachments import IMAGE_COLUMNS
from tiltyard.data.rows.dedup import group_keys
from tiltyard.data.rows.groups import grouped_clusters
from tiltyard.data.rows.metadata import is_off
from tiltyard.data.rows.row import Row, images_in, transcript
from tiltyard.engine.probe import NotFinite
from tiltyard.environments.episodes import Episode
from tiltyard.models.load import context_length, load_config
from tiltyard.models.sharing import sharing_bases
from tiltyard.report.wording import AGREEMENT_METRIC

# An environment may make one problem of several rows. If a duel's rows give a smaller share of distinct problems than
# this, then a training run, which has far more rows, has met most of them.
_LEAST_SHARE_OF_DISTINCT_TASKS = 0.95


def duel(challenger: str | Path, king: str | Path, data: Any, out: str | Path, **options: Any) -> DuelResult:
    """Run two models on the same rows, and answer go, no-go or inconclusive. Options are `tiltyard duel`'s flags."""
    settings = DuelSettings.parse({"challenger": challenger, "king": king, "data": data, "out": out, **options})
    return duel_from_settings(settings)


def duel_from_settings(settings: DuelSettings, refresh: bool = False, tries: int | None = None) -> DuelResult:
    """Read the rows, open both sides and play the duel. `refresh` and `tries` are as in `run_duel`."""
    with awaiting_headline():
        setup, read_report = build_setup(settings)
        headline(setup.summary)
    challenger = setup.open_side("challenger", settings.challenger)
    king = setup.open_side("king", settings.king)
    warnings = [f"dropped {line}." for line in read_report.lines()]
    task = choose_task(setup, [challenger], king)
    return task.run(settings.out, warnings, overwrite=settings.overwrite, refresh=refresh, tries=tries)


def choose_task(
    setup: DuelSetup, challengers: Sequence[DuelSide], king: DuelSide, king_is_start: bool = False
) -> "TextTask":
    """Return the task that suits the metric and the environment.

    With `--seeds`, `challengers` has one model for each training seed. `king_is_start` says that the king is the model
    that they were trained from.
    """
    if setup.scorer.score is None:
        return LikelihoodTask(setup, challengers, king, king_is_start)
    if setup.scorer.name == AGREEMENT_METRIC:
        return AgreementTask(setup, challengers, king, king_is_start)
    if setup.environments:
        return EpisodeTask(setup, challengers, king, king_is_start)
    return AnswerTask(setup, challengers, king, king_is_start)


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


class AnswerTask(TextTask):
    """Each side writes an answer to each row, and the metric scores it."""

    writes_answers = True

    def __init__(self, setup: DuelSetup, challengers: Sequence[DuelSide], king: DuelSide, king_is_start: bool) -> None:
        super().__init__(setup, challengers, king, king_is_start)
        targets = [duel_side.contestant.target for duel_side in self.duel_sides.values()]
        self.outcome_scorer = OutcomeScorer(self.scorer, setup.rows, targets)
        self._usage: dict[tuple[Side, str], dict[str, Any]] = {}

    def _samples_per_row(self) -> int:
        # Greedy answers would all be the same.
        return self.settings.samples if self.settings.temperature else 1

    def _outcomes(self, side: Side, asked_rows: Mapping[str, Row]) -> Iterator[Outcome]:
        contestant = self.duel_sides[side].contestant
        item_ids = list(asked_rows)
        seed = self.settings.seed
        # The side is no part of a seed, so both sides get the same random numbers.
        item_seeds = [(seed, item_id) for item_id in item_ids]
        # Without an environment, each episode is a single answer.
        for episode in self.setup.environments.play(contestant, list(asked_rows.values()), item_seeds, (seed,)):
            item_id = item_ids[episode.index]
            failed = episode.answers[-1].failure or episode.error
            if contestant.kind != "column" and not failed:
                self._usage[side, item_id] = episode.usage
            yield self._score(item_id, episode)

    def _score(self, item_id: str, episode: Episode) -> Outcome:
        return self.outcome_scorer.score_answer(item_id, episode, self.rows[item_id])

    def take_usage(self, side: Side, item_id: str) -> dict[str, Any] | None:
        return self._usage.pop((side, item_id), None)

    def identity(self, side: Side) -> str:
        # Answers do not depend on the metric, so another metric can reuse them.
        return self._outcomes_hash([side], scoring=[])

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the stored answers that still hold, scored afresh.

        Scores are never reused, because a user's metric may read files that no hash covers.
        """
        reusable = []
        for outcome in stored:
            lacks_tokens = self.scorer.needs_local_model and "ids" not in outcome.details
            if FAILED in outcome.flags or lacks_tokens:
                continue
            if {TOO_LONG, BROKEN_WEIGHTS, NOT_LOGGED}.intersection(outcome.flags):
                # It has no answer to score.
                reusable.append(replace(outcome, details=self.outcome_scorer.unanswered_details(self.rows[outcome.id])))
            else:
                reusable.append(self.outcome_scorer.rescore(outcome, self.rows[outcome.id]))
        return reusable


class AgreementTask(AnswerTask):
    """Each side writes an answer to each row, which has no reference. A person's choices in a review decide."""

    _decide = staticmethod(decide_by_review)

    def __init__(self, setup: DuelSetup, challengers: Sequence[DuelSide], king: DuelSide, king_is_start: bool) -> None:
        super().__init__(setup, challengers, king, king_is_start)
        self.writes = [*self.writes, PROMPTS]
        self.prompts = {
            item_id: None if row.tools or images_in(row.prompt) else row.prompt for item_id, row in self.rows.items()
        }


class EpisodeTask(AnswerTask):
    """Each side takes turns with an environment that starts from the row, and the metric scores the episode."""

    def _score(self, item_id: str, episode: Episode) -> Outcome:
        return self.outcome_scorer.score_episode(item_id, episode, self.rows[item_id])

    def identity(self, side: Side) -> str:
        # An episode is scored only once, so the metric is hashed. Its environment may read anything, so both sides
        # are hashed too: if one of them has to play again, all do.
        inputs = self.inputs()
        return self._outcomes_hash(
            [*SIDES, side], scoring=[side, inputs.scorer, inputs.scorer_code, inputs.environments]
        )

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the stored episodes with their stored scores, since their environments are gone."""
        return [outcome for outcome in stored if FAILED not in outcome.flags]

    @cached_property
    def _episode_starts(self) -> list[tuple[Row, str]]:
        """For each row, the row as the environment first asks it, and a hash of the environment's starting state."""
        return [self.setup.environments.opened(row, (self.settings.seed,)) for row in self.setup.rows]

    def _row_clusters(self) -> list[str]:
        """Return the cluster of each row. Rows from which the environment makes the same problem share one."""
        cluster_of_state: dict[str, str] = {}
        merged = {}
        for cluster, (_, state) in zip(self._prompt_clusters, self._episode_starts, strict=True):
            merged[cluster] = cluster_of_state.setdefault(state, cluster)
        return [merged[cluster] for cluster in self._prompt_clusters]

    def _training_forms(self, row_index: int) -> list[Row]:
        first_asked, _ = self._episode_starts[row_index]
        return [self.setup.rows[row_index], first_asked]

    def unfit_items(self) -> str | None:
        """Return why the items may not be new, which is also so if different rows make the same problem.

        A holdout divides rows and not problems, so training has then met the held-out problems too.
        """
        problems = len(set(self._row_clusters()))
        distinct_rows = len(set(self._prompt_clusters))
        was_trained_further = bool(self._contamination.challenger_only_keys)
        if not was_trained_further or problems >= _LEAST_SHARE_OF_DISTINCT_TASKS * distinct_rows:
            return super().unfit_items()
        return (
            f"The environment makes only {problems:,} different tasks of {distinct_rows:,} rows, so the challenger has "
            "probably been trained on them. Have it make more, or give each task a row of its own."
        )

    def _contamination_warnings(self) -> Iterator[str]:
        problems = len(set(self._row_clusters()))
        distinct_rows = len(set(self._prompt_clusters))
        if problems < distinct_rows:
            yield f"the environment makes only {problems:,} different tasks of {distinct_rows:,} rows."
        yield from super()._contamination_warnings()

    def _king_is_unprompted_start(self, king_is_start: bool) -> bool:
        # RL often starts from a fine-tuned model. That model is a fair baseline even with no prompt.
        return super()._king_is_unprompted_start(king_is_start) and not lineage_keys(self.duel_sides["king"])


class LikelihoodTask(TextTask):
    """Each side is scored by the probability that it gives to the row's own text. Both must be local models."""

    writes_answers = False
    assumed_range = ()  # Scores of 0 and 1 mean nothing special for a likelihood.
    # In bits a byte, about what a text costs a model that knows only how common each letter is.
    least_span = 4.0

    def _outcomes(self, side: Side, asked_rows: Mapping[str, Row]) -> Iterator[Outcome]:
        contestant = self._local_model(side)
        king = self._local_model("king")
        with contestant.model.lockstep():
            yield from likelihood_outcomes(contestant, asked_rows, self.metric, king.renderer, self._item_weights)

    @cached_property
    def _item_weights(self) -> dict[str, float]:
        """The weight of each item, which only the metric `feedback` has. They are the same for both sides."""
        if self.metric != "feedback":
            return {}
        king = self._local_model("king")
        source = source_of(king)
        assert source  # The sides of a duel are always loaded from files.
        max_tokens = context_length(load_config(source, self.settings.trust_remote_code))
        if self.settings.max_seq_len:
            max_tokens = min(max_tokens, self.settings.max_seq_len)
        asked_rows = {item_id: self.duel_sides["king"].asked(row) for item_id, row in self.rows.items()}
        return feedback_weights(self.items, asked_rows, king.renderer, max_tokens)

    def identity(self, side: Side) -> str:
        return self._outcomes_hash([side], scoring=[self.inputs().scorer])

    def reusable_outcomes(self, side: Side, stored: list[Outcome]) -> list[Outcome]:
        """Return the stored outcomes, except any that was scored without a check that the tokenizer kept its text."""
        model = self._local_model(side)
        return [
            outcome
            for outcome in stored
            if was_checked_for_lost_text(outcome.details)
            or not lossy_round_trips(model.renderer, self.rows[outcome.id])
        ]

    def _unfair_metric(self) -> str | None:
        if self.metric not in ("preference", "feedback"):  # `loss` is in bits per byte, whatever the tokenizer.
            return None
        renderers = [self._local_model(side).renderer for side in self.sides]
        return why_incomparable(self.metric, self.items, self.rows, renderers)

    def _templated_rows(self) -> Iterable[Row]:
        return [row for row in self.rows.values() if row.text is None]  # A plain text is read as it is.

    def _local_model(self, side: Side) -> LocalModel:
        contestant = self.duel_sides[side].contestant
        assert isinstance(contestant, LocalModel)  # `DuelSetup.open_side` has refused any other.
        return contestant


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
