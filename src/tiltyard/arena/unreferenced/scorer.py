"""When a duel has no references, and the scorer that it then plays with."""

from collections.abc import Sequence

from tiltyard.arena.settings import DuelSettings
from tiltyard.contestants.resolve import kind_of
from tiltyard.data.rows.row import Row
from tiltyard.report.wording import AGREEMENT_METRIC
from tiltyard.scoring.scorer import Scorer, by_last_answer

AGREEMENT = Scorer(AGREEMENT_METRIC, AGREEMENT_METRIC, by_last_answer(lambda *_: 1.0), bounds=(0, 1))
"""It only has both sides' answers stored. `review.py` compares them."""


def lacks_references(rows: Sequence[Row], settings: DuelSettings, scorer: Scorer, has_target: bool) -> bool:
    """Return whether the rows are prompts alone, and nothing else can score the answers to them."""
    if settings.has_environment or any(row.has_answer or row.rejected for row in rows):
        return False
    if "metric" in settings.model_fields_set:
        # A metric of the whole set needs references where the sides agree too, so no review can stand in for it.
        return bool(scorer.score) and not scorer.set_metric and not any(map(scorer.usable, rows))
    if settings.answer_column:  # Its cells are blank, which is more likely a mistake.
        return False
    # Two language models are compared on a plain text by how well they predict it.
    are_language_models = not has_target and all(
        kind_of(name) == "model" for name in (settings.challenger, settings.king)
    )
    return not (are_language_models and any(row.text is not None for row in rows))
