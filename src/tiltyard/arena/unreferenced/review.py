"""A duel with no references, once it is played: which disagreement to judge next, and the verdict so far.

1. One item of each cluster is drawn at random, which leaves independent items.
2. Those on which the sides disagree are put in a random order, which is fixed before anyone has seen them.
3. The test reads the choices in that order, as far as the first item that has none. So it is valid whichever other
   items have been judged, and whenever the person stops.
4. A `go` passes through the four checks. Two of them may need further choices: on a prompt that is a large part of the
   rows, and on a label that the challenger seems to have lost.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from tiltyard.arena.checks import Check, run_checks
from tiltyard.arena.conventions import marks_a_gap
from tiltyard.arena.evidence import Evidence
from tiltyard.arena.pairing import Pair
from tiltyard.arena.prescored import PrescoredTask
from tiltyard.arena.statistics.disagreements import DisagreementTest
from tiltyard.arena.statistics.paired import Comparison
from tiltyard.arena.task import SIDES, Item, Outcome
from tiltyard.arena.unreferenced.answers import AnswerReader, stated_answer
from tiltyard.arena.unreferenced.choices import ChoiceLog, Disagreement
from tiltyard.arena.unreferenced.doubts import Part, doubted, exception_parts, label_parts, slice_parts
from tiltyard.arena.verdict import NothingScored, Outcomes
from tiltyard.core.console import counted
from tiltyard.core.hashing import digest
from tiltyard.data.read_report import listed
from tiltyard.report.wording import AGREEMENT_METRIC

# A disagreement that is repeated on this share of the rows is judged before any other.
_FREQUENT_SHARE = 0.01
_FREQUENT_ROWS = 3
# If the challenger was trained on a smaller share of the rows than this, they may be what an earlier review chose.
_SHARE_OF_EARLIER_REVIEW = 0.2
_REVIEW = "A review of those items will tell."


class Review:
    """The disagreements of the duel in `folder`, with the choices that have been made. `record` is its duel.json."""

    def __init__(self, folder: Path, record: Mapping[str, Any], items: Sequence[Item], outcomes: Outcomes) -> None:
        self.folder = folder
        self.log = ChoiceLog(folder)
        self.tolerance: float | None = record["settings"].get("tolerance")
        self.margin: float = record["settings"].get("margin") or 0.0

        self.outcomes = outcomes
        self.all_items = items
        self.task = PrescoredTask(AGREEMENT_METRIC, record, self.all_items, outcomes={})
        self.reader = AnswerReader([self.outcomes[side][item.id].output for side in SIDES for item in self.all_items])

        # If the challenger says N/A too, that is one of the job's answers.
        self._logs_gaps = not any(marks_a_gap(self._outcome("challenger", item).output) for item in self.all_items)

        # An item that neither side could answer says nothing of either.
        answered = [item for item in self.all_items if any(self._outcome(s, item).score is not None for s in SIDES)]
        if not answered:
            raise NothingScored("Neither side answered any item, so there is nothing to compare.")
        by_row = {item.id: found for item in answered if (found := self._disagreement(item))}
        self._row_count = len(answered)
        self._repeats = Counter(disagreement.key for disagreement in by_row.values())
        self.by_key = {disagreement.key: disagreement for disagreement in by_row.values()}

        shuffled = sorted(answered, key=lambda item: digest("review", item.id))
        self.items = sorted({item.cluster: item for item in shuffled}.values(), key=lambda one: digest(one.id, "order"))
        self.disagreements = [by_row[item.id] for item in self.items if item.id in by_row]
        """Those of `items`, in the order in which the test reads them."""

        hard_count = self._count_left_out_as_hard()
        threshold = self.margin if self.tolerance is None else -self.tolerance
        self.test = DisagreementTest(len(self.items) + hard_count, len(self.disagreements) + hard_count, threshold)

        king_outputs = (self._outcome("king", item).output for item in self.items)
        king_labels = Counter(label for output in king_outputs for label in self.reader.labels(output))
        self.label_parts = label_parts(king_labels, self.disagreements)
        slices = record.get("slices")
        self.slice_parts = slice_parts({i.id: slices[i.id] for i in self.items}, self.disagreements) if slices else []
        if not king_labels:
            king_answers = {item.id: self.reader.key(self._outcome("king", item).output) for item in self.items}
            self.slice_parts += exception_parts(king_answers, self.disagreements)

    def _outcome(self, side: str, item: Item) -> Outcome:
        return self.outcomes[side][item.id]

    def _is_king_hindered(self, item: Item) -> bool:
        king = self._outcome("king", item)
        is_gap = self._logs_gaps and marks_a_gap(king.output)
        return is_gap or king.score is None or any(flag in self.task.hindrances for flag in king.flags)

    def _disagreement(self, item: Item) -> Disagreement | None:
        answers = {side: stated_answer(self._outcome(side, item).output) for side in SIDES}
        if len({self.reader.key(answer) for answer in answers.values()}) == 1 and not self._is_king_hindered(item):
            return None
        labels = {side: self.reader.labels(answer) for side, answer in answers.items()}
        return Disagreement(item, answers, labels, self._is_king_hindered(item))

    def _count_left_out_as_hard(self) -> int:
        """Return how many trained items count as disagreements, though the duel has left them out.

        Training on a review's answers removes just the items that were disagreed on, which would flatter the rest.
        """
        left_out = len(self.task.trained_items("challenger") - {item.id for item in self.all_items})
        return left_out if left_out < _SHARE_OF_EARLIER_REVIEW * (left_out + len(self.all_items)) else 0

    # The choices so far

    @property
    def differences(self) -> dict[str, int]:
        """The challenger's lead on each judged disagreement, by its key, with the latest choice last."""
        choices = self.log.choices
        return {key: self.by_key[key].difference(choice) for key, choice in choices.items() if key in self.by_key}

    @property
    def tested(self) -> list[Disagreement]:
        """The disagreements that the test reads, which are those before the first that has no choice."""
        return list(takewhile(lambda disagreement: disagreement.key in self.log.choices, self.disagreements))

    @property
    def tested_differences(self) -> list[int]:
        """The challenger's lead on each of `tested`."""
        return [disagreement.difference(self.log.choices[disagreement.key]) for disagreement in self.tested]

    def comparison(self) -> Comparison:
        """Return what the test alone says."""
        return self.test.compare(self.tested_differences)

    def doubts(self) -> list[Part]:
        """Return the labels and slices on which the challenger has collapsed, or may have."""
        differences = self.differences
        share = len(self.disagreements) / len(self.items)
        return [*doubted(self.label_parts, differences, share), *doubted(self.slice_parts, differences, share)]

    # What to ask

    def frequent_questions(self) -> list[Disagreement]:
        """Return the unjudged disagreements that many rows repeat."""
        fewest = max(_FREQUENT_ROWS, _FREQUENT_SHARE * self._row_count)
        frequent = [key for key, count in self._repeats.most_common() if count >= fewest]
        return [self.by_key[key] for key in frequent if key not in self.log.choices]

    def doubt_questions(self) -> list[Disagreement]:
        """Return the unjudged disagreements that would clear or confirm the `doubts`. One that is confirmed ends it."""
        differences = self.differences
        questions = [part.questions(differences) for part in self.doubts()]
        return [question for of_part in questions for question in of_part] if all(questions) else []

    def questions(self) -> list[Disagreement]:
        """Return every unjudged disagreement, in the order in which to judge them."""
        in_order = [*self.frequent_questions(), *self.doubt_questions(), *self.disagreements]
        return list({one.key: one for one in in_order if one.key not in self.log.choices}.values())

    def next_question(self) -> Disagreement | None:
        """Return the disagreement to judge next, or None if no choice could change the verdict."""
        comparison = self.comparison()
        if comparison.verdict == "no-go":
            return None
        in_order = self.disagreements[len(self.tested) :][:1]
        questions = self.frequent_questions()
        if comparison.verdict == "inconclusive":
            questions += in_order
        elif self._fault_by_row():
            questions = [] if self.differences and not questions else [*questions, *in_order]
        else:
            questions = self.doubt_questions()
        return questions[0] if questions else None

    # The four checks

    def checks(self, comparison: Comparison) -> list[Check]:
        """Return the checks of every duel, with the faults that only a duel without references has."""
        is_go = comparison.verdict == "go"
        # Each pair is a tie, since the checks on the items and on the king need no scores. The test has already given a
        # hindered king the benefit of the doubt.
        pairs = [
            Pair(replace(item, cluster=item.id), (1.0,), 1.0, self._is_king_hindered(item), challenger_unanswered=False)
            for item in self.all_items
        ]
        evidence = Evidence(
            task=self.task,
            pairs=pairs,
            king_outcomes=self.outcomes["king"],
            slices=[],
            threshold=self.test.threshold,
            favours_challenger=is_go,
            p_value=comparison.p_value,
            tries=None,
            gives_go=lambda _: is_go,
            is_within_tolerance=lambda _: False,
        )
        faults = {"items": self._fault_by_row() if is_go else None, "collapse": self._collapse()}
        checks = []
        for check in run_checks(evidence):
            if check.passed and (fault := faults.get(check.name)):
                check = Check(check.name, passed=False, sentence=fault)
            elif check.passed and check.name == "metric":
                check = replace(check, sentence="Any two answers that differ count as a disagreement.")
            checks.append(check)
        return checks

    def _fault_by_row(self) -> str | None:
        """The test counts a repeated prompt once, but a user meets it as often as the rows do."""
        if len(self.items) == self._row_count:
            return None
        differences = self.differences
        usual = fmean(self.tested_differences or [-1])
        frequent = {disagreement.key for disagreement in self.frequent_questions()}
        total = sum(
            count * differences.get(key, -1 if key in frequent else usual) for key, count in self._repeats.items()
        )
        lead = total / self._row_count
        if lead > self.test.threshold:
            return None
        is_known = differences and not frequent
        remedy = "Read the answers to the commonest prompts." if is_known else _REVIEW
        return (
            "Repeats of a prompt or a group count as one item, but row by row the lead "
            f"{'is' if is_known else 'may be'} {100 * lead:+.3g} points. {remedy}"
        )

    def _collapse(self) -> str | None:
        doubts = self.doubts()
        differences = self.differences
        confirmed: Sequence[Part] = [part for part in doubts if not part.questions(differences)]
        if not doubts:
            return None
        parts = confirmed or doubts
        first = parts[0]
        whose = "items that the king labels" if first.kind == "label" else "items in"
        return (
            f"The challenger {'is' if confirmed else 'may be'} worse on {counted(len(parts), first.kind)}: "
            f"{listed(part.name for part in parts)}. Of {first.size:,} {whose} {first.name!r}, it agrees on "
            f"{first.size - len(first.may_lose):,}. " + ("Train it on more such rows." if confirmed else _REVIEW)
        )
