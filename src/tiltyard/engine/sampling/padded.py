"""Sampling on the plain path: transformers' `generate` keeps a left-padded batch's state, and we choose each token."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tiltyard.engine.fast_linear import skipping_padding
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.projectors import Projector
from tiltyard.engine.sampling.request import ActiveRequest, Token, append_next_tokens
from tiltyard.models.load import context_length

# Only the linear layers skip padding, so a batch ends where it would be over this share of the tokens.
_MAX_PADDING_SHARE = 0.25
_PAD_ID = 0


def take_batch(model: LanguageModel, waiting: deque[ActiveRequest], max_rows: int) -> list[ActiveRequest]:
    """Take the first row from the queue, with as many of the next as can share its batch."""
    rows = [waiting.popleft()]
    while waiting and len(rows) < max_rows and _can_share_batch(model, [*rows, waiting[0]]):
        rows.append(waiting.popleft())
    return rows


def generate(model: LanguageModel, rows: Sequence[ActiveRequest], project: Projector, tokens: list[Token]) -> None:
    """Answer the rows to their ends. Each token is added to `tokens` at once, so that an error loses none."""

    def choose_tokens(_: Tensor, logits: Tensor) -> Tensor:
        """Draw the next tokens, and make transformers' greedy choice take them."""
        unfinished = [index for index, row in enumerate(rows) if not row.ended]
        unfinished_logits = logits if len(unfinished) == len(rows) else logits[unfinished]
        tokens.extend(append_next_tokens([rows[index] for index in unfinished], unfinished_logits))
        return logits.scatter_(1, model.tensor([row.ids[-1:] for row in rows]), torch.inf)

    def have_ended(*_args: Any, **_kwargs: Any) -> Tensor:
        return model.tensor([row.ended for row in rows]).bool()

    length = max(len(row.ids) for row in rows)
    ids = model.tensor([[_PAD_ID] * (length - len(row.ids)) + row.ids for row in rows])
    mask = model.tensor([[0] * (length - len(row.ids)) + [1] * len(row.ids) for row in rows])

    # Whatever is left unset comes from the model's own generation config, so that is set aside for the call.
    transformer = model.transformer
    saved_config = transformer.generation_config
    transformer.generation_config = GenerationConfig(max_new_tokens=_max_tokens_left(rows), pad_token_id=_PAD_ID)
    try:
        with model.hardware.autocast(), model.using_projector(project), skipping_padding(mask.bool()):
            transformer.generate(
                **model.vision.stock_inputs(ids),
                attention_mask=mask,
                logits_processor=LogitsProcessorList([choose_tokens]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
                synced_gpus=False,
            )
    finally:
        transformer.generation_config = saved_config


def _max_tokens_left(rows: Sequence[ActiveRequest]) -> int:
    return max(row.max_length - len(row.ids) for row in rows)


def _can_share_batch(model: LanguageModel, rows: list[ActiveRequest]) -> bool:
    """Return whether the last row may join the others, which already share a batch.

    Rows with images share one only if they have the same images and the same length.
    """
    image_ids = _image_ids(rows[0])
    if image_ids != _image_ids(rows[-1]):
        return False
    lengths = [len(row.ids) for row in rows]
    longest = max(lengths)
    if min(lengths) == longest:
        return True
    if image_ids or not model.route.allows_padding:
        return False

    final_length = longest + _max_tokens_left(rows)
    padding = sum(longest - length for length in lengths)
    # A row that has ended is still given tokens, and must not run past the last position.
    return padding <= _MAX_PADDING_SHARE * len(rows) * final_length and final_length <= context_length(model.config)


def _image_ids(row: ActiveRequest) -> list[int]:
    return [token for token in row.ids if token < 0]
