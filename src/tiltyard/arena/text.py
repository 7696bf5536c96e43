"""The duel of two contestants on rows of text.

There are four ways to compare contestants on a row, and each is a `Task` (`task.py`):

- `AnswerTask`: a contestant writes one answer, which the metric scores. This is the usual one, so read it first.
- `AgreementTask`: it writes one answer, but the row has no reference, so a person judges where the sides disagree.
- `EpisodeTask`: it takes turns with an environment, and the metric scores the episode.
- `LikelihoodTask`: it writes nothing, and is scored by the probability that it gives to the row's own text.

The last is in `likelihood_task.py`. `TextTask` (`text_task.py`) holds what they share, and `choose_task` is the only
place that tells them apart. They are built from two classes of `sides.py`. A `DuelSetup` holds the rows, the scorer and
the settings, and a `DuelSide` holds one contestant with its own system prompt and worked examples.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tiltyard.arena.contamination import lineage_keys
from tiltyard.arena.fairness import (
    BROKEN_WEIGHTS,
)
from tiltyard.arena.likelihood_task import LikelihoodTask
from tiltyard.arena.outcomes import OutcomeScorer
from tiltyard.arena.result import DuelResult
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.sides import DuelSetup, DuelSide, build_setup
from tiltyard.arena.task import FAILED, SIDES, TOO_LONG, Outcome, Side
from tiltyard.arena.text_task import TextTask
from tiltyard.arena.unreferenced.result import decide_by_review
from tiltyard.contestants.contestant import NOT_LOGGED
from tiltyard.core.console import awaiting_headline, headline
from tiltyard.core.filenames import PROMPTS
from tiltyard.data.rows.row import Row, images_in
from tiltyard.environments.episodes import Episode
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
) -> TextTask:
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
