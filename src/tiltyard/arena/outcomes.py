"""From what a contestant wrote to its `Outcome`: the score, the flags, and the details that the report draws on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiltyard.arena.task import CUT_SHORT, FAILED, NO_ANSWER_FOUND, OFF_SCALE, REFUSED, TOO_LONG, TRUNCATED, Outcome
from tiltyard.contestants.contestant import NOT_LOGGED, Answer
from tiltyard.contestants.thinking import after_thinking
from tiltyard.data.rendering.renderer import Branch
from tiltyard.data.rows.row import Row, message_text
from tiltyard.environments.episodes import Episode
from tiltyard.scoring.label_reader import LabelReader
from tiltyard.scoring.scorer import PartialSum, Scorer
from tiltyard.scoring.set_metrics import SetMetric, support
from tiltyard.targets.target import Target

# Under these metrics, references count as labels if each occurs this often on average.
_MATCHING_METRICS = ("exact", "contains", "f1", "set-f1", "number")
_ROWS_PER_LABEL = 10


def set_metric_for(scorer: Scorer, rows: Sequence[Row]) -> SetMetric | None:
    """Return the scorer's metric of a whole set, if it has one. Fails if that names a label which no row has."""
    if scorer.set_metric is None or scorer.set_metric.label is None:
        return scorer.set_metric
    labels = true_labels(scorer, rows)
    if scorer.count:
        labels = [label for row in rows for label in scorer.count(row.answer, row) or ()]
    return scorer.set_metric.among(list(dict.fromkeys(labels)))


def true_labels(scorer: Scorer, rows: Sequence[Row]) -> list[str]:
    """Return each row's label, spelt as it first occurs. The list is empty unless the references are labels."""
    if scorer.count:  # Each reference has several labels, which its outcomes count.
        return []
    references = [row.answer for row in rows]
    references_repeat = len(set(references)) * _ROWS_PER_LABEL <= len(rows)
    if not scorer.label_reader and not (scorer.name in _MATCHING_METRICS and references_repeat):
        return []
    reader = scorer.label_reader or LabelReader(rows)
    spellings: dict[str, str] = {}
    return [spellings.setdefault(reader.read(reference), reference) for reference in references]


def true_scores(scorer: Scorer, rows: Sequence[Row]) -> list[float]:
    """Return each row's true score. The list is empty unless the references are scores."""
    scale = scorer.scale
    scores = [scale.read(row.answer) for row in rows] if scale else []
    return [score for score in scores if score is not None]  # A row without one is no item.


class OutcomeScorer:
    """Scores answers and episodes with a metric. `targets` are those of the sides, with the challenger's first.

    The `row` that each method takes is the item's own, without the side's worked examples.
    """

    def __init__(self, scorer: Scorer, rows: Sequence[Row], targets: Sequence[Target]) -> None:
        self.scorer = scorer
        self.targets = targets
        # Where an answer is one label, an outcome names the true and the predicted one, as they are first spelt.
        self.labels_by_key: dict[str, str] = {}
        if scorer.label_reader and not scorer.count:
            labels = [row.answer for row in rows] + [label for target in targets for label in target.choices]
            self.labels_by_key = {scorer.label_reader.read(label): label for label in reversed(labels)}

    def score_answer(self, item_id: str, episode: Episode, row: Row) -> Outcome:
        """Return the outcome of an episode's last answer."""
        answer = episode.answers[-1]
        details = self.unanswered_details(row)
        if answer.failure == NOT_LOGGED:
            return Outcome(item_id, score=None, flags=[NOT_LOGGED], details=details)
        if answer.failure:
            return Outcome(item_id, score=None, flags=[FAILED], details=details | {"error": answer.failure})
        if answer.refused:
            return Outcome(item_id, score=0.0, output=answer.full_text, flags=[REFUSED], details=details)
        if episode.error:
            return Outcome(item_id, score=None, flags=[TOO_LONG], details=details)

        assert self.scorer.score
        (score,) = self.scorer.score([replace(episode, row=row)])
        flags = []
        if answer.cut_short:
            flags.append(CUT_SHORT)
        if answer.truncated:
            flags.append(TRUNCATED)
        if score is None:
            flags.append(NO_ANSWER_FOUND)
        if isinstance(score, PartialSum):
            flags.extend(f"{NO_ANSWER_FOUND} by {term}" for term in score.missing)

        # `rescore` rebuilds the answer from these three.
        if answer.opened:
            details["opened"] = answer.opened
        if answer.branch:
            details["ids"] = answer.ids
        if answer.confidence is not None:
            details["confidence"] = answer.confidence

        if self.labels_by_key:
            details["label"] = details["truth"] if score else self._label_in(answer.full_text)
        if self.scorer.count and (counts := self.scorer.count(answer.full_text, row)) is not None:
            details["counts"] = counts
        if self.scorer.details:
            details |= self.scorer.details(answer.full_text, row)
        if scale := self.scorer.scale:
            details["true_score"] = scale.read(row.answer)
            details["given_score"] = scale.read(answer.full_text)
            if scale.is_far_off(details["given_score"]):
                flags.append(OFF_SCALE)
        if subscores := self._subscores(answer.full_text, row):
            details["parts"] = subscores
        # An answer that could not be read has 0 for now. The verdict gives it the worst score, by its flag.
        return Outcome(item_id, float(score or 0), answer.full_text, flags, details)

    def unanswered_details(self, row: Row) -> dict[str, Any]:
        """Return the details of an outcome that has no answer: the true label, or the counts of missing everything."""
        if self.scorer.count:
            perfect = self.scorer.count(row.answer, row) or {}
            return {"counts": {label: [0, 0, support(counts)] for label, counts in perfect.items()}}
        return {"truth": self._label_in(row.answer)} if self.labels_by_key else {}

    def score_episode(self, item_id: str, episode: Episode, row: Row) -> Outcome:
        """Return the outcome of an episode in an environment. Its output is the whole transcript."""
        outcome = self.score_answer(item_id, episode, row)
        # The events that the environment counted are flags, unless they are among its figures.
        events = sorted(episode.counts.keys() - episode.figures)
        subscores = episode.figures | outcome.details.get("parts", {})
        return replace(
            outcome,
            output=_episode_transcript(episode, row),
            flags=[*outcome.flags, *events],
            details=outcome.details | {"parts": subscores, "answer": outcome.output},
        )

    def rescore(self, stored: Outcome, row: Row) -> Outcome:
        """Return the outcome of a stored answer, as the metric scores it today."""
        opened = stored.details.get("opened", "")
        ids = stored.details.get("ids")
        answer = Answer(
            index=0,
            text=stored.output.removeprefix(opened),
            cut_short=CUT_SHORT in stored.flags,
            truncated=TRUNCATED in stored.flags,
            opened=opened,
            # Only the answer's tokens were stored, so one token stands in for the prompt.
            branch=Branch.of([0], ids) if ids else None,
            refused=REFUSED in stored.flags,
            confidence=stored.details.get("confidence"),
        )
        episode = Episode(index=0, row=row)
        episode.add_turn(answer)
        return self.score_answer(stored.id, episode, row)

    def _subscores(self, text: str, row: Row) -> dict[str, float]:
        subscores = self.scorer.subscores(text, row) if self.scorer.subscores else {}
        for target in reversed(self.targets):  # Where the sides' targets give the same name, the first one's counts.
            subscores |= target.subscores(after_thinking(text))
        return subscores

    def _label_in(self, text: str) -> str | None:
        """Return the known label that a text gives as its answer, if any."""
        reader = self.scorer.label_reader
        return self.labels_by_key.get(reader.read(text)) if reader else None


def _episode_transcript(episode: Episode, row: Row) -> str:
    """Return all that followed the row's prompt, starting with what the environment added to it."""
    row_prompt = row.prompt[-1]["content"] if row.prompt else ""
    asked_prompt = episode.row.prompt[-1]["content"]
    messages = list(episode.messages)
    if asked_prompt != row_prompt:
        messages.insert(0, {"role": "environment", "content": asked_prompt.removeprefix(row_prompt)})
    return "\n\n".join(f"[{message['role']}] {message_text(message)}" for message in messages)
