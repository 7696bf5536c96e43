"""A cascade is a student that answers what it is sure of, with its teacher behind it for the rest.

`prove_threshold` finds the lowest confidence at which the pair is no worse than the teacher alone by more than a
tolerance. The result is saved with the student, and `serve` keeps to it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from tiltyard.arena.breakdown import cost_of
from tiltyard.arena.statistics.bounded import compare_bounded
from tiltyard.arena.statistics.paired import TAIL
from tiltyard.arena.statistics.threshold import lowest_threshold
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.logged_answers import only_field
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import safe_files
from tiltyard.core.console import counted
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CASCADE
from tiltyard.core.storage import read_record, write_record
from tiltyard.data.rows.dedup import group_keys, was_trained
from tiltyard.data.rows.groups import grouped_clusters, in_trained_groups
from tiltyard.data.rows.metadata import is_off
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import GroupSettings
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import locate
from tiltyard.scoring.json_metrics import same_json
from tiltyard.scoring.metrics import exact
from tiltyard.targets.target import Target

# The proof says nothing of texts unlike the held-out ones. So one is passed on if it is this many times their longest.
_TIMES_THE_LONGEST = 2


@dataclass
class Proof:
    """A student's threshold, with what was proven of it."""

    threshold: float | None
    """The student answers at this confidence or above. It is None if no threshold could be proven."""
    tolerance: float
    """The largest share of requests that the pair may get wrong beyond those that the teacher does."""
    share: float
    """The share of the held-out requests that the student answers."""
    n: int
    max_disagreement: float
    """The share of all requests on which a served student may differ from its teacher, which an audit tests."""
    max_characters: int
    """The longest prompt that the student answers."""
    job: str | None
    """The only job whose requests it answers, if it learnt from a request log."""
    price: tuple[float, float] | None
    """What a million of the teacher's tokens cost, in and out."""
    model: str
    """The fingerprint of the student that this is about."""
    summary: str


def prove_threshold(
    folder: Path,
    rows: Sequence[Row],
    teacher_answers: Sequence[Answer],
    tolerance: float,
    settings: AnswerSettings,
    group: str | None,
    price: tuple[float, float] | None = None,
    job: str | None = None,
) -> Proof:
    """Prove a threshold for the student in `folder`, which must give a confidence, and save it there.

    `rows` must not have been calibrated on, and each has one of the `teacher_answers`. Where a row has
    no reference, the teacher is taken to be right, which can only overstate the loss. `group` is as a duel's --group.
    """
    # A student that began as an earlier one may have learnt some of these rows then.
    include_system = settings.system is None
    trained = Lineage.of(locate(folder)).prompts
    new = [index for index, row in enumerate(rows) if not was_trained(row, trained, include_system)]
    if not new:
        raise TiltyardError(
            "The student was trained on every held-out prompt, so they prove no threshold. Give others."
        )
    if not is_off(group):
        is_known = in_trained_groups(rows, trained)
        new = [index for index in new if not is_known[index]]
    if not new:
        return _without_new_groups(folder, tolerance)
    rows = [rows[index] for index in new]
    teacher_answers = [teacher_answers[index] for index in new]

    student = open_contestant(folder, "model", settings)
    target = student.target
    try:
        answers = sorted(student.answer(rows, seeds=[settings.seed] * len(rows)), key=lambda answer: answer.index)
    finally:
        student.release()

    confidences = [_usable_confidence(answer, row) for answer, row in zip(answers, rows, strict=True)]
    truths = []
    differences = []
    disagreements = []
    for row, answer, teacher_answer in zip(rows, answers, teacher_answers, strict=True):
        truth = row.answer if row.has_answer else teacher_answer.full_text
        teacher_is_right = not row.has_answer or agree(teacher_answer.full_text, truth, row, target)
        truths.append(truth.strip().casefold())
        differences.append(agree(answer.full_text, truth, row, target) - teacher_is_right)
        disagreements.append(not agree(answer.full_text, teacher_answer.full_text, row, target))
    clusters = grouped_clusters(rows, group_keys(rows, include_system, turn=-1), GroupSettings(group=group))
    threshold = lowest_threshold(confidences, differences, tolerance, clusters, truths if target.choices else ())

    answered = [threshold is not None and confidence >= threshold for confidence in confidences]
    if not any(answered):
        threshold = None
    max_disagreement = tolerance
    if any(row.has_answer for row in rows):
        # References may show that the student is often right where the two differ. An audit has none to go by.
        seen = [is_answered and disagreed for is_answered, disagreed in zip(answered, disagreements, strict=True)]
        max_disagreement = max(tolerance, compare_bounded(seen, span=1, tolerance=0).interval[1] or 0)
    share = fmean(answered)
    n = len(set(clusters))
    proof = Proof(
        threshold=threshold,
        tolerance=tolerance,
        share=share,
        n=n,
        max_disagreement=max_disagreement,
        max_characters=_TIMES_THE_LONGEST * max(map(characters_in, rows)),
        job=job,
        price=price,
        model=locate(folder).fingerprint,
        summary=_summary(threshold, tolerance, share, n, _mean_cost(teacher_answers, price)),
    )
    if threshold is None:
        safe_files.remove(folder / CASCADE)
    else:
        write_record(folder / CASCADE, asdict(proof))
    return proof


def saved_proof(model: str | Path) -> Proof | None:
    """Return the proof that was saved with a model, unless it has none or has been trained further since."""
    source = locate(model)
    if not (source.folder / CASCADE).exists():
        return None
    record = read_record(source.folder / CASCADE)
    proof = Proof(**{name: record[name] for name in Proof.__dataclass_fields__})
    return proof if proof.model == source.fingerprint else None


def agree(first: str, second: str, row: Row, target: Target) -> bool:
    """Return whether two answers to a row are the same, however each is spelt."""
    if not target.classifies:
        return bool(exact(first, second) or same_json(first, second))
    first, second = (_as_answer(text, row, target) for text in (first, second))
    return first == second


def characters_in(row: Row) -> int:
    """Return the length of a row's prompt, without its instructions."""
    return sum(len(message["content"].strip()) for message in row.prompt if message["role"] != "system")


def _without_new_groups(folder: Path, tolerance: float) -> Proof:
    """Remove any earlier proof, and return one with no threshold, since the student knows every row's group."""
    safe_files.remove(folder / CASCADE)
    return Proof(
        threshold=None,
        tolerance=tolerance,
        share=0,
        n=0,
        max_disagreement=tolerance,
        max_characters=0,
        job=None,
        price=None,
        model=locate(folder).fingerprint,
        summary=(
            "No threshold is proven, since every held-out row is from a group, such as a customer, that the student "
            "was trained on. Give rows of other groups or, if it will serve only these, pass --group none."
        ),
    )


def _as_answer(text: str, row: Row, target: Target) -> str:
    """Return a text as the target spells that answer. One that it does not know, such as a new label, is kept."""
    for form in (text, only_field(text)):
        with suppress(ValueError):
            return target.normalise(form, row)
    return only_field(text).strip().casefold()


def _usable_confidence(answer: Answer, row: Row) -> float:
    """Return an answer's confidence, or -1 if the server would pass its request on at any threshold."""
    if answer.confidence is None or answer.truncated or answer.unfamiliar or not characters_in(row):
        return -1.0
    return answer.confidence


def _mean_cost(answers: Sequence[Answer], price: tuple[float, float] | None) -> float | None:
    tokens = [answer.tokens for answer in answers if answer.tokens]
    if not tokens:
        return None
    mean_in, mean_out = map(fmean, zip(*tokens, strict=True))
    return cost_of(mean_in, mean_out, price)


def _summary(threshold: float | None, tolerance: float, share: float, n: int, cost_of_call: float | None) -> str:
    items = counted(n, "held-out item")
    if threshold is None:
        fewest = math.ceil(-math.log(TAIL) / tolerance) if tolerance else math.inf
        remedy = "Train on more rows, or allow more."
        if n < fewest < math.inf:
            remedy = f"That takes at least {fewest:,}, so raise --holdout."
        return f"No threshold keeps the loss within {tolerance:g} on {items}. {remedy}"
    summary = (
        f"At a confidence of {threshold:g} or more, the student answers {share:.1%} of calls. With the teacher behind "
        f"it for the rest, it is no worse than the teacher alone by more than {100 * tolerance:g} points, on {items}."
    )
    if cost_of_call:
        summary += (
            f" That saves {1000 * share * cost_of_call:.3g} of the {1000 * cost_of_call:.3g} that 1,000 calls cost."
        )
    return summary
