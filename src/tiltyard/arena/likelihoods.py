"""The metrics that read a model's probabilities and sample nothing.

- `loss` is the negative log-likelihood of the row's answer or text, in bits per byte.
- `preference` is the mean log-probability of the chosen answer's tokens, less that of the rejected answer's.
- `feedback` is the mean log-probability of an answer's tokens, weighted up for a good answer and down for a bad one.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from tiltyard.arena.task import Item, Outcome
from tiltyard.arena.verdict import NothingScored
from tiltyard.contestants.language_model import LocalModel
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS, BatchTokenizer
from tiltyard.data.rendering.examples import Example, encode_answer_row, encode_marked, encode_pair
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.feedback import is_good
from tiltyard.data.rows.row import Row, message_text
from tiltyard.engine.model import by_side

LOSSY = "text lost by the tokenizer"
# With fewer good items than this, or fewer bad ones, the test cannot see how much that kind's scores vary.
_FEWEST_OF_A_KIND = 5
# How each metric turns a row into tokens. Each gives an `Example`, or a phrase that says why it cannot.
_ROW_ENCODERS = {"loss": encode_answer_row, "preference": encode_pair, "feedback": encode_marked}


@dataclass(frozen=True)
class _Likelihood:
    """The summed log-probability of some tokens, in nats."""

    log_probability: float
    tokens: int

    @property
    def per_token(self) -> float:
        return self.log_probability / self.tokens


def likelihood_outcomes(
    contestant: LocalModel, rows: Mapping[str, Row], metric: str, king_renderer: Renderer, weights: Mapping[str, float]
) -> Iterator[Outcome]:
    """Yield a model's outcome for each row. `rows`, and the `weights` that `feedback` needs, are keyed by item id.

    Text that a tokenizer loses costs nothing to predict. So a row of which this model's tokenizer loses some has no
    score, unless the king's loses the same.
    """
    renderer = copy(contestant.model.renderer)
    # Without a token before it, a text's first token would go unscored, which favours tokenizers with long tokens.
    renderer.start = renderer.bos or [renderer.tokenizer.eos_token_id]

    scorable: list[tuple[str, Example, bool]] = []
    for item_id, row in rows.items():
        example = _ROW_ENCODERS[metric](row, renderer, contestant.limit)
        if isinstance(example, str):
            yield Outcome(item_id, score=None, flags=[f"rows {example}"])
            continue
        if example.shortened:
            yield Outcome(item_id, score=None, flags=["rows too long"])
            continue
        round_trips = lossy_round_trips(renderer, row)
        if round_trips and round_trips != lossy_round_trips(king_renderer, row):
            yield Outcome(item_id, score=None, flags=[LOSSY])
            continue
        scorable.append((item_id, example, bool(round_trips)))

    for index, branch_logprobs in contestant.model.score([example.branches for _, example, _ in scorable]):
        item_id, example, lossy = scorable[index]
        # A pair has two answers, the chosen one first. Any other row has one.
        answers = [
            _Likelihood(logprobs.cpu().double().sum().item(), len(logprobs))
            for logprobs in by_side(example, iter(branch_logprobs))
        ]
        details: dict[str, Any]
        if metric == "loss":
            nats = -answers[0].log_probability
            # The size is taken from the row, so that it is the same under every tokenizer.
            byte_count = sum(len(text.encode()) for text in _answer_texts(example.row))
            score = nats / math.log(2) / byte_count
            details = {"nats": nats, "tokens": answers[0].tokens, "bytes": byte_count}
        elif metric == "feedback":
            score = weights[item_id] * answers[0].log_probability / answers[0].tokens
            details = {"weight": weights[item_id]}
        else:
            chosen, rejected = answers
            score = chosen.per_token - rejected.per_token
            details = {"chosen": chosen.per_token, "rejected": rejected.per_token}
        yield Outcome(item_id, score, flags=[LOSSY] if lossy else [], details=details | {"lossy": lossy})


def feedback_weights(
    items: Sequence[Item], rows: Mapping[str, Row], king_renderer: Renderer, max_tokens: int
) -> dict[str, float]:
    """Return a weight for each item: one over the share of its kind, good or bad, and negative for a bad one.

    The mean score is then the good answers' mean log-probability less the bad ones'. So a model gains nothing by
    finding every answer likelier, or less likely, however rare one kind is.
    """
    # The shares are taken as the verdict takes its mean: over the items that the king can score, a cluster being one.
    scorable = [item for item in items if isinstance(encode_marked(rows[item.id], king_renderer, max_tokens), Example)]
    cluster_sizes = Counter(item.cluster for item in scorable)
    good_share = 0.0
    bad_share = 0.0
    for item in scorable:
        share = 1 / cluster_sizes[item.cluster] / len(cluster_sizes)
        if is_good(rows[item.id]):
            good_share += share
        else:
            bad_share += share
    if not good_share or not bad_share:
        raise NothingScored("The feedback metric needs both good and bad answers among its items. Give more rows.")
    return {item_id: 1 / good_share if is_good(row) else -1 / bad_share for item_id, row in rows.items()}


def why_incomparable(
    metric: str, items: Sequence[Item], rows: Mapping[str, Row], renderers: Sequence[Renderer]
) -> str | None:
    """Return why a lead in `preference` or `feedback` would prove nothing, or None. Each side has one renderer."""
    tokenizers = [BatchTokenizer(renderer.tokenizer) for renderer in renderers]
    texts = (text for row in rows.values() for text in _all_scored_texts(row))
    for text in texts:
        token_counts = {len(tokenize(text[:PIECE_CHARS])) for tokenize in tokenizers}
        if len(token_counts) > 1:
            return (
                f"{metric} is a mean over tokens, and the sides cut answers into different ones. Use another --metric."
            )
    if metric == "feedback":
        good_clusters = {item.cluster for item in items if is_good(rows[item.id]) is True}
        bad_clusters = {item.cluster for item in items if is_good(rows[item.id]) is False}
        if min(len(good_clusters), len(bad_clusters)) < _FEWEST_OF_A_KIND:
            return f"fewer than {_FEWEST_OF_A_KIND} of the items are of one kind, good or bad. Hold out more rows."
    return None


def lossy_round_trips(renderer: Renderer, row: Row) -> list[str]:
    """Tokenize and detokenize each text that is scored, and return what came back of those that lost something.

    A detokenizer may add spaces, which loses nothing.
    """
    lossy = []
    for text in _all_scored_texts(row):
        ids = renderer.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        original = unicodedata.normalize("NFC", text).strip()
        decoded = unicodedata.normalize("NFC", renderer.detokenize(ids)).strip()
        if len(decoded) < len(original) or _without_spaces(decoded) != _without_spaces(original):
            lossy.append(decoded)
    return lossy


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _answer_texts(row: Row) -> list[str]:
    """Return a plain text itself, or else each of the row's answers with its reasoning."""
    if row.text is not None:
        return [row.text]
    answers = [row.messages[turn] for turn in row.answer_indices]
    return [answer.get("reasoning_content", "") + message_text(answer) for answer in answers]


def _all_scored_texts(row: Row) -> list[str]:
    """Return the row's answers, and the rejected answer if it is a pair."""
    return [*_answer_texts(row), *map(message_text, row.rejected or ())]
