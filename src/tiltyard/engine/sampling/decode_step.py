"""What one decode step computes, for running rows that each have a slot of the cache, and that step in torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltyard.engine.attention import Attend
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.projectors import Projector
from tiltyard.engine.sampling.kv_cache import KVCache, for_distinct_rows
from tiltyard.engine.sampling.request import ActiveRequest


class DecodeStep(NamedTuple):
    """The inputs of a decode step. Slots that are equal so far share one row of it, which is computed once."""

    positions: list[int]
    prefix_slots: list[int]
    prefix_lengths: list[int]
    """For each slot, the three entries of `KVCache.decode_attention`'s row table."""
    row_of_slot: list[int]
    first_slot_of_row: list[int]
    ids: list[int]
    """Each row's newest token."""

    @classmethod
    def of(cls, running: Sequence[ActiveRequest]) -> "DecodeStep":
        """Return the step that reads the newest token of the request in each slot."""
        # Slots with a shared prefix all read its keys from the first of them, which stays in the processor's cache.
        first_with_prefix: dict[bytes, int] = {}
        prefix_slots = [first_with_prefix.setdefault(one.shared_prefix, slot) for slot, one in enumerate(running)]

        # They often go on to write the same words too, as in a tool call.
        rows_by_text: dict[tuple[Any, ...], int] = {}
        row_of_slot = []
        first_slot_of_row: list[int] = []
        for slot, one in enumerate(running):
            row = rows_by_text.setdefault((one.shared_prefix, *one.ids[one.shared_length :]), len(rows_by_text))
            row_of_slot.append(row)
            if row == len(first_slot_of_row):
                first_slot_of_row.append(slot)

        return cls(
            positions=[len(one.ids) - 1 for one in running],
            prefix_slots=prefix_slots,
            prefix_lengths=[one.shared_length for one in running],
            row_of_slot=row_of_slot,
            first_slot_of_row=first_slot_of_row,
            ids=[running[slot].ids[-1] for slot in first_slot_of_row],
        )

    def by_slot(self, logits: Tensor) -> Tensor:
        """Return each slot's logits, from each row's."""
        return logits if len(self.ids) == len(self.positions) else logits[self.row_of_slot]

    def logits(self, model: LanguageModel, project: Projector, cache: KVCache) -> Tensor:
        """Run the step in torch, and return its logits, shaped [row, vocabulary]."""
        tensor = model.tensor
        row_table = tensor([self.positions, self.prefix_slots, self.prefix_lengths])
        attend = cache.decode_attention(row_table, length=max(self.positions) + 1)
        if len(self.ids) < len(self.positions):
            attend = for_distinct_rows(attend, tensor(self.first_slot_of_row), tensor(self.row_of_slot))
        positions = tensor([self.positions[slot] for slot in self.first_slot_of_row])
        every_row = torch.arange(len(self.ids), device=positions.device)
        return forward_logits(model, project, tensor(self.ids), positions, attend, every_row)


def forward_logits(
    model: LanguageModel, project: Projector, ids: Tensor, positions: Tensor, attend: Attend, keep: Tensor
) -> Tensor:
    """Run the model on `ids`, and return the logits at the indices `keep`, shaped [kept token, vocabulary]."""
    with model.hardware.autocast():
        hidden = model.hidden(ids, positions, attend, keep, project)
        return model.logits(hidden, project)
