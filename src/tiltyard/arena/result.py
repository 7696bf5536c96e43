"""A duel's result, and the sentences that say it."""

from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.arena.breakdown import Usage
from tiltyard.arena.checks import Check
from tiltyard.arena.proof import Proof
from tiltyard.arena.statistics.paired import Verdict
from tiltyard.arena.statistics.slices import Slice
from tiltyard.arena.task import SIDES, Side, Task
from tiltyard.core.console import counted
from tiltyard.data.read_report import listed
from tiltyard.report.wording import lead_unit, lead_words, limit_words, metric_words, score_words

_MAX_PRINTED_SLICES = 20
_MAX_PRINTED_LABELS = 5
_MAX_SLICE_NAME_CHARS = 60


@dataclass
class ReviewFacts:
    """How the verdict of a duel with no references was reached."""

    agreement: float
    """The share of the items on which both sides gave the same answer."""
    disagreements: int
    choices: dict[str, str]
    """Who was right on each item that a person has judged, by its id: challenger, king, both or neither."""
    labels: dict[str, tuple[int, float]]
    """For each of the king's labels, its items and the agreement on them. The least agreed come first."""
    finished: bool
    """Whether no further choice is needed."""
    cascade: Proof | None = None
    """If the challenger is a student that was trained with a tolerance, its threshold under these choices."""


@dataclass
class DuelResult:
    """The verdict of a duel, with its evidence."""

    verdict: Verdict
    n: int
    """The number of clusters: the independent items, among which repeats of one count once."""
    challenger: float
    """The challenger's mean score."""
    king: float
    """The king's mean score."""
    difference: float
    """The challenger's lead. Positive favours the challenger, also where lower scores are better."""
    interval: tuple[float | None, float | None]
    """The 95% confidence interval of the lead. Its ends are None with too few items."""
    p_value: float
    margin: float
    metric: str
    items_needed: int | None
    """Where the test is inconclusive, about how many items in all would decide it."""
    flags: dict[str, dict[str, int]]
    """For each side, how many outcomes were cut short, held no answer, and so on."""
    warnings: list[str]
    summary: str
    out: Path
    tolerance: float | None = field(default=None, kw_only=True)
    withheld: str | None = field(default=None, kw_only=True)
    """Why scores that would have given `go` did not, and what to change."""
    checks: list[Check] = field(default_factory=list, kw_only=True)
    """The four checks that a `go` must pass, each with what it found."""
    seeds: list[float] = field(default_factory=list, kw_only=True)
    """With several trainings, each one's score. The first is the saved model's, and `challenger` is their mean."""
    slices: list[Slice] = field(default_factory=list, kw_only=True)
    figures: dict[str, dict[str, float]] = field(default_factory=dict, kw_only=True)
    """Each side's subscores: what the metric measures besides its score, such as macro-F1."""
    review: ReviewFacts | None = field(default=None, kw_only=True)
    """Set if the rows have no references. Both mean scores then count every agreed answer as right."""
    usage: dict[str, Usage] = field(default_factory=dict, kw_only=True, compare=False)

    def lines(self) -> list[str]:
        """Return the lines to print: the summary, and then whatever else was measured."""
        lines = [self.summary]
        for side in SIDES:
            if measurements := self._measurements(side):
                lines.append(f"  {side}: {'; '.join(measurements)}")
        if self.review and self.review.labels and self.review.disagreements:
            least_agreed = list(self.review.labels.items())[:_MAX_PRINTED_LABELS]
            phrases = [f"{label[:_MAX_SLICE_NAME_CHARS]} {share:.0%} of {n:,}" for label, (n, share) in least_agreed]
            lines.append(f"  agreement by the king's label, least first: {', '.join(phrases)}")
        lines += map(self._slice_line, self.slices[:_MAX_PRINTED_SLICES])
        if len(self.slices) > _MAX_PRINTED_SLICES:
            lines.append(f"  The report has all {len(self.slices)} slices.")
        return lines

    def _measurements(self, side: Side) -> list[str]:
        """Return a phrase for a side's subscores and one for its usage, where it has them."""
        phrases = []
        # A record has a subscore for each field. Those are left to the report.
        subscores = {name: mean for name, mean in self.figures.get(side, {}).items() if not name.startswith("field ")}
        subscores.pop(metric_words(self.metric), None)  # The summary has that one.
        if subscores:
            phrases.append(", ".join(f"{name} {mean:.3f}" for name, mean in subscores.items()))
        if usage := self.usage.get(side):
            phrases.append(_usage_phrase(usage))
        return phrases

    def _slice_line(self, data_slice: Slice) -> str:
        name = data_slice.value[:_MAX_SLICE_NAME_CHARS]
        challenger = score_words(self.metric, data_slice.challenger)
        king = score_words(self.metric, data_slice.king)
        mark = " (worse)" if data_slice.worse else ""
        return f"  {name}: {challenger} against {king} on {counted(data_slice.n, 'item')}{mark}"


def summarise(result: DuelResult, task: Task, remarks: list[str]) -> str:
    """Return the verdict and its evidence, in a few sentences."""
    claim = claim_of(result)
    if task.only_progress and result.verdict == "inconclusive":
        claim = "this only shows progress."
    sentences = [f"{result.verdict}: {claim}", _evidence(result, task.lower_is_better)]
    if result.seeds:
        lowest = score_words(result.metric, min(result.seeds))
        highest = score_words(result.metric, max(result.seeds))
        first = score_words(result.metric, result.seeds[0])
        sentences.append(
            f"The interval covers {len(result.seeds)} training seeds, which score {lowest} to {highest}. "
            f"The saved model is the first, with {first}."
        )
        if task.same_trainings:
            sentences.append("Both sides are the same trainings, so each is compared with itself.")
        if result.verdict == "inconclusive" and not result.items_needed:
            sentences.append("More seeds may decide it.")
    worse = [data_slice.value for data_slice in result.slices if data_slice.worse]
    if worse:
        sentences.append(f"It is worse on {len(worse)} of {counted(len(result.slices), 'slice')}: {listed(worse)}.")
    return " ".join(sentences + remarks)


def claim_of(result: DuelResult) -> str:
    """Return what the verdict means."""
    if result.withheld:
        return f"the scores favour the challenger, but a check failed. {result.withheld}"
    if result.verdict == "inconclusive":
        return "these items do not settle it."
    if result.tolerance is not None:
        tolerance = limit_words(result.metric, result.tolerance)
        if result.verdict == "go":
            return f"the challenger is no worse than the king by more than {tolerance}."
        return f"the king is better by more than {tolerance}."
    if result.verdict == "go":
        return "the challenger beats the king."
    if result.margin:
        return f"the challenger's lead is below the margin of {limit_words(result.metric, result.margin)}."
    return "the king is better."


def _evidence(result: DuelResult, lower_is_better: bool) -> str:
    """Return the sentence with both scores, the lead and its interval."""
    metric = result.metric
    name = metric_words(metric) + (" (lower is better)" if lower_is_better else "")
    scores = f"{score_words(metric, result.challenger)} against {score_words(metric, result.king)}"
    lead = lead_words(metric, result.difference) + lead_unit(metric)
    low, high = result.interval
    interval = "too few items for an interval"
    if low is not None and high is not None:
        interval = f"95% interval {lead_words(metric, low)} to {lead_words(metric, high)}"
    return f"On {counted(result.n, 'item')}, {name} is {scores}: a lead of {lead} ({interval})."


def _usage_phrase(usage: Usage) -> str:
    decimals = 0 if usage.seconds > 0.01 else 1
    phrase = f"an item takes {1000 * usage.seconds:,.{decimals}f} ms"
    if usage.tokens_in is not None:
        phrase += f", {usage.tokens_in:,.0f} tokens in and {usage.tokens_out:,.0f} out"
    if usage.cost is not None:
        phrase += f"; 1,000 items cost {1000 * usage.cost:.3g}"
    return phrase
