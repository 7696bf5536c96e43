"""Read a text that is longer than an encoder's context, in overlapping windows.

A text that fits is one window, so it gets just what transformers gives it. A longer one is cut into the fewest windows
of equal length that fit. Each has the text's first and last token around it, which are [CLS] and [SEP] in BERT.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tiltyard.models.load import context_length

Texts = Sequence[Sequence[int]]

# A token's state comes from a window in which it has at least this many neighbours on each side.
_MARGIN = 32
# Windows are computed about this many tokens at a time, so that memory does not grow with a text's length.
_GROUP_TOKENS = 4096


class Window(NamedTuple):
    """A part of a text, which the encoder reads at once."""

    ids: Sequence[int]
    own: slice
    """The positions in `ids` whose states this window supplies. Another window has a better view of the rest."""


def window_length(config: Any) -> int:
    """Return the most tokens that an encoder reads at once. RoBERTa's positions start after its padding's number."""
    counts_from_padding = "roberta" in config.model_type or config.pad_token_id == 1
    return context_length(config) - (config.pad_token_id + 1 if counts_from_padding else 0)


def margin_of(length: int) -> int:
    """Return how many neighbours a token has on each side in its own window, where windows have `length` tokens."""
    return min(_MARGIN, length // 8)


def split(ids: Sequence[int], length: int) -> list[Window]:
    """Return a text's windows, each of at most `length` tokens. Every token is the own of exactly one."""
    if len(ids) <= length:
        return [Window(ids, own=slice(None))]
    first, *body, last = ids
    margin = margin_of(length)
    inner = len(body) - 2 * margin
    count = math.ceil(inner / (length - 2 - 2 * margin))
    windows = []
    for start, stop in pairwise(inner * index // count for index in range(count + 1)):
        window = [first, *body[start : stop + 2 * margin], last]
        own_start = 0 if start == 0 else 1 + margin
        own_stop = len(window) if stop == inner else len(window) - 1 - margin
        windows.append(Window(window, own=slice(own_start, own_stop)))
    return windows


class Windows:
    """Applies a function of texts that fit an encoder to texts of any length."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.length = length
        self.device = device

    def mean(self, compute: Callable[[Texts], Tensor], texts: Texts) -> Tensor:
        """Return for each text the mean of what `compute` gives its windows, which is one row for each."""
        if max(map(len, texts)) <= self.length:
            return compute(texts)
        by_text = [split(text, self.length) for text in texts]
        results = self._in_groups(compute, [window.ids for windows in by_text for window in windows])
        return torch.stack([rows.mean(0) for rows in results.split(list(map(len, by_text)))])

    def joined(self, compute: Callable[[Texts], Tensor], texts: Texts) -> Tensor:
        """Return the row that `compute` gives each token in its own window, one text after another."""
        if max(map(len, texts)) <= self.length:
            return compute(texts)
        windows = [window for text in texts for window in split(text, self.length)]
        results = self._in_groups(compute, [window.ids for window in windows])
        by_window = results.split([len(window.ids) for window in windows])
        return torch.cat([rows[window.own] for rows, window in zip(by_window, windows, strict=True)])

    def _in_groups(self, compute: Callable[[Texts], Tensor], windows: Texts) -> Tensor:
        """Return `compute(windows)`. If they are several groups, the backward pass computes each group again."""
        size = max(1, _GROUP_TOKENS // self.length)
        groups = [windows[start : start + size] for start in range(0, len(windows), size)]
        if len(groups) == 1 or not torch.is_grad_enabled():
            return torch.cat([compute(group) for group in groups])
        # `checkpoint` repeats dropout on the devices of the tensors that it is given.
        marker = torch.empty(0, device=self.device)
        return torch.cat([checkpoint(lambda _, ids: compute(ids), marker, ids, use_reentrant=False) for ids in groups])
