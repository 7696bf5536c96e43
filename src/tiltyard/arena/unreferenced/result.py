"""The result of a duel with no references, and the sentences that say how it was reached."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tiltyard.arena.result import DuelResult, ReviewFacts, claim_of
from tiltyard.arena.task import Item, Task
from tiltyard.arena.unreferenced.review import Review
from tiltyard.arena.verdict import Hypothesis, Outcomes, checked_result
from tiltyard.core.console import counted
from tiltyard.report.wording import AGREEMENT_METRIC, lead_words, limit_words

# What a person chose, by the challenger's score and the king's.
_WINNERS = {(1, 0): "challenger", (0, 1): "king", (1, 1): "both", (0, 0): "neither"}


def decide_by_review(
    task: Task, items: Sequence[Item], outcomes: Outcomes, hypothesis: Hypothesis, out: Path
) -> DuelResult:
    """Return the verdict of a duel that has just been played, under the choices that its folder `out` holds."""
    settings = {"margin": hypothesis.margin, "tolerance": hypothesis.tolerance}
    record = {"names": task.names, "settings": settings} | task.facts()
    return review_result(Review(out, record, items, outcomes))


def review_result(review: Review) -> DuelResult:
    """Return the verdict so far. Nothing is written."""
    comparison = review.comparison()
    choices = review.log.choices
    judged = [review.by_key[key] for key in review.differences]
    share_differing = len(review.disagreements) / len(review.items)
    facts = ReviewFacts(
        agreement=1 - share_differing,
        disagreements=len(review.disagreements),
        choices={one.item.id: _WINNERS[one.scores(choices[one.key])] for one in judged},
        labels={part.name: (part.size, part.agreement) for part in review.label_parts},
        finished=review.next_question() is None,
    )
    # Nobody knows which of the agreed answers are right, so all are counted as right.
    tested_scores = [one.scores(choices[one.key]) for one in review.tested] or [(0, 0)]
    challenger, king = (facts.agreement + share_differing * fmean(side) for side in zip(*tested_scores, strict=True))

    result = checked_result(
        review.task,
        review.all_items,
        review.outcomes,
        Hypothesis(review.margin, review.tolerance),
        review.folder,
        comparison,
        review.checks(comparison),
        n=len(review.items),
        scores=(challenger, king),
    )
    result.review = facts
    result.summary = " ".join([f"{result.verdict}: {_claim(result, facts)}", *_sentences(review, result, facts)])
    return result


def _claim(result: DuelResult, facts: ReviewFacts) -> str:
    if result.verdict == "inconclusive" and not result.withheld and not facts.finished:
        return "the choices so far do not settle it." if facts.choices else "no row says which answer is right."
    if result.withheld:
        return f"a check failed. {result.withheld}"
    return claim_of(result)


def _sentences(review: Review, result: DuelResult, facts: ReviewFacts) -> list[str]:
    low, high = (lead_words(AGREEMENT_METRIC, end or 0) for end in result.interval)
    sentences = [
        f"On {counted(result.n, 'item')}, the two agree on {facts.agreement:.1%} and differ on {facts.disagreements:,}."
    ]
    if facts.choices:
        counts = Counter(facts.choices.values())
        sentences.append(
            f"A person judged {len(facts.choices):,} of those with the sides hidden: the challenger was right on "
            f"{counts['challenger']}, the king on {counts['king']}, both on {counts['both']} and neither on "
            f"{counts['neither']}."
        )
    if review.tested:
        lead = lead_words(AGREEMENT_METRIC, result.difference)
        sentences.append(
            f"By the {len(review.tested):,} that came in random order, the lead in accuracy is {lead} points "
            f"(95% interval {low} to {high})."
        )
    else:
        sentences.append(
            f"Whoever is right where they differ, the lead in accuracy is between {low} and {high} points."
        )

    if not facts.finished:
        command = f"`tiltyard review --run {shlex.quote(str(review.folder))}`"
        sentences.append(f"To {'go on' if facts.choices else 'judge some of them'}, run {command}.")
    elif result.verdict == "inconclusive" and not result.withheld:
        least = limit_words(AGREEMENT_METRIC, math.ceil(-1000 * (result.interval[0] or 0)) / 1000)
        if result.margin == 0:
            sentences.append(f"The challenger is no worse by more than {least}.")
        sentences.append("No disagreement is left to judge, so duel on more rows.")
    return sentences
