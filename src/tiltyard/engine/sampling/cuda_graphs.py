"""A sampling step of a fixed shape, which a GPU records once and then replays with no Python between its kernels."""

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
# From tokens, positions, their attention and the places to keep, to logits.
Forward = Callable[[Tensor, Tensor, Attend, Tensor], Tensor]
# Recording costs about as much as fifty replays, so shapes lie far apart. Below these, a step is no faster.
_MIN_ROWS, _MIN_WIDTH = 16, 512


def cuda_graph(step: Step) -> Step:
    # A step that waits for the device would break the recording halfway, which torch does not wholly recover from.
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    graph, own = torch.cuda.CUDAGraph(), torch.cuda.stream(torch.cuda.current_stream())
    with own, torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Tools and the server have threads.
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class GraphRecorder:
    """A recording is used only if it gives the step's own logits. After a failure, nothing more is recorded."""

    def __init__(self, record: Callable[[Step], Step] = cuda_graph) -> None:
        self.record, self.failed = record, False

    def __call__(self, step: Step) -> Step:
        expected = step().float()  # This also prepares the weights, which must not be part of the recording.
        try:
            replay = self.record(step)
            if (replay() - expected).norm() <= 0.02 * expected.norm():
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
    """A recording holds the addresses of the cache's tensors, so it serves only until the cache is resized."""

    def __init__(self, cache: KVCache, recorder: GraphRecorder, device: torch.device) -> None:
        self._cache, self._recorder = cache, recorder
        self._inputs = torch.zeros(4, cache.slots, dtype=torch.long, device=device)
        self._steps: dict[tuple[int, int], Step] = {}

    def logits(self, live: Sequence[ActiveRequest], forward: Forward) -> Tensor:
        """Rows are added to fill the shape. They write into free slots, which a prefill overwrites."""
        slots, spare = self._cache.slots, [0] * (self._cache.slots - len(live))
        positions, tokens = [len(row.ids) - 1 for row in live], [row.ids[-1] for row in live]
        self._inputs.copy_(torch.tensor([positions + spare, [*range(slots)], [0] * slots, tokens + spare]))
        rows = min(slots, _rounded_up(len(live), _MIN_ROWS, 4))
        width = min(self._cache.length, _rounded_up(max(positions) + 1, _MIN_WIDTH, 2))
        if (rows, width) not in self._steps:
            self._steps[rows, width] = self._recorder(
                partial(_step, forward, self._cache, self._inputs[:, :rows], width)
            )
        return self._steps[rows, width]()[: len(live)]


def _step(forward: Forward, cache: KVCache, inputs: Tensor, width: int) -> Tensor:
    positions, slots, _, tokens = inputs
    return forward(tokens, positions, cache.step(inputs[:3], width), slots)


def _rounded_up(size: int, least: int, factor: int) -> int:
    return least if size <= least else _rounded_up(size, least * factor, factor)
