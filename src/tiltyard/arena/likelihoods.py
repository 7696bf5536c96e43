"""The metrics that read a model's probabilities and sample nothing: `loss`, `preference` and `feedback`."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy

from tiltyard.arena.task import Item, Outcome
from tiltyard.arena.verdict import NothingScored
from tiltyard.contestants.language_model import LocalModel
from tiltyard.data.rendering.batch_tokenizer import PIECE_CHARS, BatchTokenizer
from tiltyard.data.rendering.examples import Example, fit_marked, fit_pair, fit_row
from tiltyard.data.rendering.renderer import Renderer
from tiltyard.data.rows.feedback import is_good
from tiltyard.data.rows.row import Row, message_text
from tiltyard.engine.model import by_side

LOSSY = "text lost by the tokenizer"
# With fewer, the test cannot see how much that kind's scores vary.
_FEWEST_OF_A_KIND = 5


def likelihoods(
    local: LocalModel, rows: Mapping[str, Row], metric: str, rival: Renderer, weights: Mapping[str, float]
) -> Iterator[Outcome]:
    """Text that a tokenizer loses costs nothing to predict, so a row has no score unless the `rival` loses the same."""
    renderer, fit = (
        copy(local.model.renderer),
        {"loss": fit_row, "preference": fit_pair, "feedback": fit_marked}[metric],
    )
    # Without a token before it, a text's first token would go unscored, and more so where tokens are long.
    renderer.start = renderer.bos or [renderer.tokenizer.eos_token_id]
    examples: list[tuple[str, Example, bool]] = []
    for name, row in rows.items():
        example = fit(row, renderer, local.limit)
        if isinstance(example, str) or example.shortened:
            yield Outcome(name, None, flags=[f"rows {example}" if isinstance(example, str) else "rows too long"])
        elif (lost := losses(renderer, row)) and lost != losses(rival, row):
            yield Outcome(name, None, flags=[LOSSY])
        else:
            examples.append((name, example, bool(lost)))
    for index, parts in local.model.score([example.branches for _, example, _ in examples]):
        name, example, lossy = examples[index]
        sides = [(side.cpu().double().sum().item(), len(side)) for side in by_side(example, iter(parts))]
        if metric == "loss":
            # The size is taken from the row, so that it is the same under every tokenizer.
            nats, size = -sides[0][0], sum(len(text.encode()) for text in _scored(example.row))
            score, details = nats / math.log(2) / size, {"nats": nats, "tokens": sides[0][1], "bytes": size}
        elif metric == "feedback":
            score, details = weights[name] * sides[0][0] / sides[0][1], {"weight": weights[name]}
        else:
            chosen, rejected = (total / tokens for total, tokens in sides)
            score, details = chosen - rejected, {"chosen": chosen, "rejected": rejected}
        yield Outcome(name, score, flags=[LOSSY] * lossy, details=details | {"lossy": lossy})


def balanced(items: Sequence[Item], rows: Mapping[str, Row], king: LocalModel, limit: int) -> dict[str, float]:
    """Weights under which the mean score is the good answers' mean log-probability less the bad ones'.

    So a model gains nothing by finding every answer likelier, or less likely, however rare one kind is.
    """
    scored = [item for item in items if isinstance(fit_marked(rows[item.id], king.renderer, limit), Example)]
    sizes, shares = Counter(item.cluster for item in scored), {True: 0.0, False: 0.0}
    for item in scored:
        shares[bool(is_good(rows[item.id]))] += 1 / sizes[item.cluster] / len(sizes)
    if not all(shares.values()):
        raise NothingScored("The feedback metric needs both good and bad answers among its items. Give more rows.")
    return {name: 1 / shares[True] if is_good(row) else -1 / shares[False] for name, row in rows.items()}


def incomparable(metric: str, items: Sequence[Item], rows: Mapping[str, Row], *sides: Renderer) -> str | None:
    """Why a lead in a mean over tokens would prove nothing."""
    texts = (text for row in rows.values() for text in [*_scored(row), *map(message_text, row.rejected or ())])
    encoders = [BatchTokenizer(side.tokenizer) for side in sides]
    if any(len({len(encode(text[:PIECE_CHARS])) for encode in encoders}) > 1 for text in texts):
        return f"{metric} is a mean over tokens, and the sides cut answers into different ones. Use another --metric."
    kinds = [{item.cluster for item in items if is_good(rows[item.id]) is kind} for kind in (True, False)]
    if metric == "feedback" and min(map(len, kinds)) < _FEWEST_OF_A_KIND:
        return f"fewer than {_FEWEST_OF_A_KIND} of the items are of one kind, good or bad. Hold out more rows."
    return None


def _scored(row: Row) -> list[str]:
    said = (row.messages[turn] for turn in row.turns)
    return (
        [row.text] if row.text is not None else [one.get("reasoning_content", "") + message_text(one) for one in said]
    )


def losses(renderer: Renderer, row: Row) -> list[str]:
    """What comes back of each text that does not survive being tokenised. A decoder may add spaces."""
    found = []
    for text in [*_scored(row), *map(message_text, row.rejected or ())]:
        back = renderer.spell(renderer.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        text, back = (unicodedata.normalize("NFC", one).strip() for one in (text, back))
        if len(back) < len(text) or "".join(back.split()) != "".join(text.split()):
            found.append(back)
    return found
