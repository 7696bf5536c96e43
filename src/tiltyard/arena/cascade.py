"""A cascade is a student that answers what it is sure of, with its teacher behind it for the rest.

`prove_threshold` finds the lowest confidence at which the pair is no worse than the teacher alone by more than a
tolerance. The result is saved with the student, and `serve` keeps to it.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from tiltyard.arena.breakdown import cost_of
from tiltyard.arena.proof import Proof, ProofItem, ProofItems, item_key
from tiltyard.arena.unreferenced.answers import stated_answer
from tiltyard.contestants.contestant import Answer
from tiltyard.contestants.logged_answers import only_field
from tiltyard.contestants.resolve import open_contestant
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core import safe_files
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import CASCADE, CASCADE_ITEMS
from tiltyard.core.hashing import digest
from tiltyard.data.rows.dedup import group_keys, was_trained
from tiltyard.data.rows.groups import grouped_clusters, in_trained_groups
from tiltyard.data.rows.metadata import is_off
from tiltyard.data.rows.row import Row, transcript
from tiltyard.data.settings import GroupSettings
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import locate
from tiltyard.scoring.json_metrics import same_json
from tiltyard.scoring.metrics import exact
from tiltyard.targets.target import Target

# The proof says nothing of texts unlike the held-out ones. So one is passed on if it is this many times their longest.
_TIMES_THE_LONGEST = 2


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

    clusters = grouped_clusters(rows, group_keys(rows, include_system, turn=-1), GroupSettings(group=group))
    proof_items = ProofItems(
        items=[_item(*parts, target) for parts in zip(rows, answers, teacher_answers, clusters, strict=True)],
        tolerance=tolerance,
        max_characters=_TIMES_THE_LONGEST * max(map(characters_in, rows)),
        job=job,
        price=price,
        cost_of_call=_mean_cost(teacher_answers, price),
        model=locate(folder).fingerprint,
    )
    if earlier := ProofItems.load(folder):
        proof_items.keep_choices_of(earlier)
    return proof_items.save(folder)


def agree(first: str, second: str, row: Row, target: Target) -> bool:
    """Return whether two answers to a row are the same, however each is spelt."""
    if not target.classifies:
        return bool(exact(first, second) or same_json(first, second))
    first, second = (_as_answer(text, row, target) for text in (first, second))
    return first == second


def characters_in(row: Row) -> int:
    """Return the length of a row's prompt, without its instructions."""
    return sum(len(message["content"].strip()) for message in row.prompt if message["role"] != "system")


def _item(row: Row, answer: Answer, teacher_answer: Answer, cluster: str, target: Target) -> ProofItem:
    student = answer.full_text
    teacher = teacher_answer.full_text
    difference = None
    if row.has_answer:
        difference = agree(student, row.answer, row, target) - agree(teacher, row.answer, row, target)
    truth = row.answer if row.has_answer else teacher
    spellings = (stated_answer(teacher), _as_answer(teacher, row, target))
    return ProofItem(
        keys=[item_key(transcript(row.prompt), stated_answer(student), spelling) for spelling in spellings],
        confidence=_usable_confidence(answer, row),
        disagrees=not agree(student, teacher, row, target),
        difference=difference,
        cluster=digest(cluster),
        label=_as_answer(truth, row, target) if target.choices else None,
    )


def _without_new_groups(folder: Path, tolerance: float) -> Proof:
    """Remove any earlier proof, and return one with no threshold, since the student knows every row's group."""
    safe_files.remove(folder / CASCADE, folder / CASCADE_ITEMS)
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
