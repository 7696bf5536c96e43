"""Sampling on the plain path: transformers keeps the state of a left-padded batch, and we choose each token."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tiltyard.engine.decoder import Projector
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.request import ActiveRequest, Token, extend
from tiltyard.models.load import context_length

# Padding is computed like any token, so a batch ends where it would be over this share of the work.
_PADDING = 0.25


def take_batch(model: LanguageModel, waiting: deque[ActiveRequest], most: int) -> list[ActiveRequest]:
    rows = [waiting.popleft()]
    while waiting and len(rows) < most and _fit_together(model, [*rows, waiting[0]]):
        rows.append(waiting.popleft())
    return rows


def generate(model: LanguageModel, rows: Sequence[ActiveRequest], project: Projector, tokens: list[Token]) -> None:
    """Write the rows to their ends. Each token is added to `tokens` at once, so that an error loses none."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        slots = [slot for slot, row in enumerate(rows) if not row.ended]
        tokens.extend(extend([rows[slot] for slot in slots], logits if len(slots) == len(rows) else logits[slots]))
        return logits.scatter_(1, model.tensor([row.ids[-1:] for row in rows]), torch.inf)

    width, stock = max(len(row.ids) for row in rows), model.transformer
    ids = model.tensor([[0] * (width - len(row.ids)) + row.ids for row in rows])
    mask = model.tensor([[0] * (width - len(row.ids)) + [1] * len(row.ids) for row in rows])
    stop = StoppingCriteriaList([lambda *_, **__: model.tensor([row.ended for row in rows]).bool()])
    options = {"logits_processor": LogitsProcessorList([force]), "stopping_criteria": stop, "synced_gpus": False}
    # Whatever is left unset comes from the model's own config, so that is set aside for the call.
    own, stock.generation_config = (
        stock.generation_config,
        GenerationConfig(max_new_tokens=_most_owed(rows), pad_token_id=0),
    )
    try:
        with model.hardware.autocast(), model.using_projector(project):
            stock.generate(**model.sight.stock_inputs(ids), attention_mask=mask, **options)
    finally:
        stock.generation_config = own


def _most_owed(rows: Sequence[ActiveRequest]) -> int:
    return max(row.limit - len(row.ids) for row in rows)


def _fit_together(model: LanguageModel, rows: list[ActiveRequest]) -> bool:
    """Rows with images share a batch only if they have one length, and the same images."""
    sizes, owed = [len(row.ids) for row in rows], _most_owed(rows)
    first, last = ([token for token in row.ids if token < 0] for row in (rows[0], rows[-1]))
    if first != last or min(sizes) == max(sizes):
        return first == last
    slight = sum(max(sizes) - size for size in sizes) <= _PADDING * len(rows) * (max(sizes) + owed)
    # A row that has ended is still given tokens, and must not run past the last position.
    return model.route.allows_padding and not first and slight and max(sizes) + owed <= context_length(model.config)
