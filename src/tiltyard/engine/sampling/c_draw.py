"""Draw tokens in C, inside a decode step. `request.draw_tokens` defines the result, from the same random numbers."""

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.engine.kernels.native.build import call, library
from tiltyard.engine.sampling.c_structs import Draw
from tiltyard.engine.sampling.distribution import PENALTY_RANGE, TEMPERATURE_RANGE, Sampling, clamped
from tiltyard.engine.sampling.request import ActiveRequest, Request, Token, draw_tokens

# The C function by which each of numpy's default generators gives its next number.
_NEXT_DOUBLE = ctypes.cast(np.random.default_rng().bit_generator.ctypes.next_double, ctypes.c_void_p).value
_TOLERANCE = 1e-3


class CDraws:
    """The next draw of each of some rows, laid out for C, which writes the results into them."""

    def __init__(self, rows: Sequence[ActiveRequest], vocabulary: int) -> None:
        self._rows = rows
        self._draws = (Draw * len(rows))()
        self._inputs: list[Tensor] = []  # This keeps alive what the draws point to.
        self.address = ctypes.addressof(self._draws)
        for row, draw in zip(rows, self._draws, strict=True):
            self._fill(draw, row, vocabulary)

    def tokens(self) -> list[Token]:
        """Return each row's token, once C has drawn them."""
        pairs = zip(self._rows, self._draws, strict=True)
        return [row.token(draw.token, draw.logprob, draw.entropy) for row, draw in pairs]

    def _fill(self, draw: Draw, row: ActiveRequest, vocabulary: int) -> None:
        sampling = row.request.sampling
        draw.measure = sampling.measure
        if sampling.temperature:
            draw.uniform = _NEXT_DOUBLE
            draw.generator = row.generator.bit_generator.ctypes.state_address
            draw.temperature = clamped(sampling.temperature, *TEMPERATURE_RANGE)
            draw.top_k = min(sampling.top_k, vocabulary)
            draw.top_p = sampling.top_p
            draw.min_p = sampling.min_p
        if sampling.repetition_penalty != 1:
            draw.penalty = clamped(sampling.repetition_penalty, *PENALTY_RANGE)
            draw.seen = self._address(torch.tensor(row.ids, dtype=torch.long))
            draw.seen_count = len(row.ids)
        if (allowed := row.allowed_tokens()) is not None:
            draw.allowed = self._address(allowed.bool().expand(vocabulary))

    def _address(self, tensor: Tensor) -> int:
        self._inputs.append(tensor.contiguous())
        return self._inputs[-1].data_ptr()


def draw_in_c(rows: Sequence[ActiveRequest], logits: Tensor, head_size: int) -> list[Token]:
    """`draw_tokens` in C. `head_size` only says which build of the kernels is at hand."""
    draws = CDraws(rows, logits.shape[1])
    call(library("step", head_size).draw, draws.address, logits, torch.arange(len(rows)), *logits.shape)
    return draws.tokens()


@cache
def c_draws_agree(head_size: int) -> bool:
    """Return whether C draws what torch does from some fixed logits, under each setting."""
    settings = [
        Sampling(2, [], measure=True, repetition_penalty=2),
        Sampling(2, [], temperature=0.7, top_p=0.5, measure=True),
        Sampling(2, [], temperature=2, top_k=5),
        Sampling(2, [], temperature=1, min_p=0.1),
    ]
    logits = 3 * torch.randn(len(settings), 1000, generator=torch.Generator().manual_seed(0))
    prompt = [int(logits[0].argmax())]

    def rows() -> list[ActiveRequest]:
        return [ActiveRequest(seed, Request(prompt, seed, one), context=9) for seed, one in enumerate(settings)]

    pairs = zip(draw_in_c(rows(), logits, head_size), draw_tokens(rows(), logits), strict=True)
    agree = all(ours.id == theirs.id and abs(ours.logprob - theirs.logprob) < _TOLERANCE for ours, theirs in pairs)
    if not agree:
        say("The C kernel that draws tokens is not used: it differs from torch's result.")
    return agree
