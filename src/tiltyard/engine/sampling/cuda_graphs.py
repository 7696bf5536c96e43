"""Decode steps as CUDA graphs, which a GPU records once and then replays with no Python between its kernels.

A graph has fixed shapes and fixed addresses. So a step's rows and length are rounded up to one of a few sizes, each
with its own graph, and its inputs are copied into a tensor that all the graphs read.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tiltyard.core.console import say
from tiltyard.core.errors import first_line
from tiltyard.engine.attention import Attend
from tiltyard.engine.sampling.kv_cache import KVCache
from tiltyard.engine.sampling.request import ActiveRequest
from tiltyard.models.hardware import is_out_of_memory

Step = Callable[[], Tensor]
"""Runs one decode step on inputs that it already holds, and returns the logits."""
Forward = Callable[[Tensor, Tensor, Attend, Tensor], Tensor]
"""From (token ids, their positions, their attention, the indices to keep) to logits."""

# Below these sizes, a step is no faster.
_MIN_ROWS = 16
_MIN_LENGTH = 512
# Recording costs about as much as fifty replays, so each size is this many times the one before.
_ROWS_FACTOR = 4
_LENGTH_FACTOR = 2
# How far a replay's logits may be from the step's own, as a share of their size.
_TOLERANCE = 0.02


def cuda_graph(step: Step) -> Step:
    """Record a step, and return a function that replays it. Each replay overwrites the logits of the one before."""
    # A step that waits for the device would break the recording halfway, which torch does not wholly recover from. So
    # it first runs in a mode that makes any wait an error.
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)

    graph = torch.cuda.CUDAGraph()
    restore_stream = torch.cuda.stream(torch.cuda.current_stream())
    # Tools and the server have threads, whose own use of the GPU must not break the recording.
    with restore_stream, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class GraphRecorder:
    """Records steps, and checks that each recording gives the step's own logits. Its user stops once it has failed."""

    def __init__(self, record: Callable[[Step], Step] = cuda_graph) -> None:
        self.record = record
        self.failed = False

    def __call__(self, step: Step) -> Step:
        """Return the step's replay or, if recording fails, the step itself."""
        expected = step().float()  # This also prepares the weights, which must not be part of the recording.
        try:
            replay = self.record(step)
            if (replay() - expected).norm() <= _TOLERANCE * expected.norm():
                return replay
            reason = "its logits differ"
        except Exception as error:  # A layer may wait for the device, which a recording forbids.
            if is_out_of_memory(error):
                raise
            reason = first_line(error)
        say(f"Sampling uses no CUDA graph, so it runs more slowly: {reason}.")
        self.failed = True
        return step


class DecodeGraphs:
    """The recorded decode steps of one cache. They hold its tensors' addresses, so they serve until it is resized."""

    def __init__(self, cache: KVCache, recorder: GraphRecorder, device: torch.device) -> None:
        self._cache = cache
        self._recorder = recorder
        # For each slot: the three entries of `KVCache.decode_attention`'s row table, and then the token's id.
        self._inputs = torch.zeros(4, cache.slots, dtype=torch.long, device=device)
        self._steps: dict[tuple[int, int], Step] = {}  # By rows and length.

    def logits(self, running: Sequence[ActiveRequest], forward: Forward) -> Tensor:
        """Run a decode step, recording it first if its size is new, and return logits shaped [row, vocabulary].

        Dummy rows fill the graph's shape. They write into free slots, which a prefill overwrites.
        """
        slots = self._cache.slots
        dummies = [0] * (slots - len(running))
        positions = [len(row.ids) - 1 for row in running]
        last_ids = [row.ids[-1] for row in running]
        # No prefix is shared: each row reads its own slot alone.
        prefix_slots = list(range(slots))
        prefix_lengths = [0] * slots
        self._inputs.copy_(torch.tensor([positions + dummies, prefix_slots, prefix_lengths, last_ids + dummies]))

        rows = min(slots, _round_up(len(running), _MIN_ROWS, _ROWS_FACTOR))
        length = min(self._cache.length, _round_up(max(positions) + 1, _MIN_LENGTH, _LENGTH_FACTOR))
        if (rows, length) not in self._steps:
            step = partial(_decode_step, forward, self._cache, self._inputs[:, :rows], length)
            self._steps[rows, length] = self._recorder(step)
        return self._steps[rows, length]()[: len(running)]


def _decode_step(forward: Forward, cache: KVCache, inputs: Tensor, length: int) -> Tensor:
    positions, slots, _, ids = inputs
    attend = cache.decode_attention(inputs[:3], length)
    return forward(ids, positions, attend, slots)  # The slots count up from 0, so they keep every row.


def _round_up(size: int, minimum: int, factor: int) -> int:
    """Return the first of `minimum`, `minimum * factor`, `minimum * factor**2` and so on that is at least `size`."""
    rounded = minimum
    while rounded < size:
        rounded *= factor
    return rounded
