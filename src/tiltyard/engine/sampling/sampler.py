"""The sampler: continuous batching over a key-value cache. It sees only token ids.

Requests join and leave between steps, each with its own settings and seed. In this file a "row" is a row of the
batch, which is an `ActiveRequest` and not a `Row` of data. It waits until the cache has a free slot, which is room for
one row's keys and values, and then runs in that slot until it ends. Each step is one forward pass, of one of two kinds:

- A prefill reads the prompts of waiting rows, and gives each its first token. The prompts form a prefix tree, so what
  they share is computed once, and a prefix that is still cached from an earlier request is not computed at all.
- A decode step gives every running row one more token.

A conversation's keys and values are also kept between its turns, in the `History` that its requests carry. The next
turn finds them as its row's `last_turn`, and computes only what is new.

A row that cannot use a tree, because of its model, its length or its images, takes the plain path (`padded.py`).
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.image_ref import any_images
from tiltyard.engine.attention import Attend
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.projectors import Projector, project_unmerged
from tiltyard.engine.sampling.c_step import CStep
from tiltyard.engine.sampling.cuda_graphs import DecodeGraphs
from tiltyard.engine.sampling.decode_step import DecodeStep, forward_logits
from tiltyard.engine.sampling.kv_cache import KVCache, bytes_per_token
from tiltyard.engine.sampling.merged_lora import MergedProjector
from tiltyard.engine.sampling.padded import generate, take_batch
from tiltyard.engine.sampling.prefix_cache import CachedPrefix, LayerKV, PrefixCache, side_by_side
from tiltyard.engine.sampling.request import ActiveRequest, Request, Token, append_next_tokens, append_tokens
from tiltyard.engine.tree import Tree, build_tree, common_prefix
from tiltyard.models.hardware import is_out_of_memory
from tiltyard.models.load import context_length

# The most rows in a batch, by device.
_ROWS = {"cpu": 64, "other": 256}
# A fixed allowance on a CPU keeps the batches, and so the rounding, the same from one run to the next.
_CPU_CACHE_BYTES = 1.5e9
# Tokens of room that a conversation is given to grow in, since growing the cache copies it.
_ROOM_FOR_NEXT_TURNS = 128
# With CUDA graphs, the cache's length is a multiple of this, since every new length needs new graphs.
_GRAPH_LENGTH_MULTIPLE = 256
# A prefill is worth a pass once one slot in this many is free.
_PREFILL_ONE_SLOT_IN = 8


class Sampler:
    """Answers requests, a token at a time. Call `add`, and then `step` until it returns no tokens, or use `complete`.

    `rows` caps the batch, which is otherwise as large as memory allows. A prompt's keys and values are cached for the
    requests that wait behind it and, with `remember`, for those yet to come.

    It changes the model's hooks as it works, so the sampler and its model must be used from a single thread.
    """

    def __init__(self, model: LanguageModel, rows: int | None = None, remember: bool = False) -> None:
        self.model = model
        self._max_rows = rows
        self._remember = remember
        self._request_numbers = count()
        self._running: list[ActiveRequest] = []  # The row at index i has slot i of the cache.
        self._waiting: deque[ActiveRequest] = deque()
        self._waiting_plain: deque[ActiveRequest] = deque()
        self._cancelled: set[int] = set()
        self._graphs: DecodeGraphs | None = None
        self.refresh()

    def refresh(self) -> None:
        """Forget all that was computed from the weights. Call this when they have changed.

        Running rows return to the queue, and later go on from the tokens that they have.
        """
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self._has_new_rows = True
        self._drop_cache()
        self._prefix_cache = PrefixCache()
        # The keys and values of conversations between their turns, by their tokens. Each `History` keeps its own alive.
        self._histories: WeakValueDictionary[bytes, CachedPrefix] = WeakValueDictionary()
        self._project: Projector = project_unmerged  # This frees the last merged weights before memory is counted.
        self._c_step: CStep | None = None
        if _can_merge_adapter(self.model):
            self._project = MergedProjector(self.model.route.sampling)
            if CStep.suits(self.model):
                self._c_step = CStep(self.model, self._project)

    def add(self, request: Request) -> int:
        """Queue a request, and return the number that its tokens will carry."""
        row = ActiveRequest(next(self._request_numbers), request, context_length(self.model.config))
        if not 0 < len(row.ids) < row.max_length:
            raise TiltyardError(f"A prompt of {len(row.ids):,} tokens cannot be answered within {row.max_length:,}.")
        if row.max_length <= self.model.route.tree_limit and self.model.vision.allows_tree(row.ids):
            self._waiting.append(row)
        else:
            self._waiting_plain.append(row)
        self._has_new_rows = True
        return row.number

    def has_room(self, request: Request) -> bool:
        """Return whether adding a request now would keep the cache within its allowance of memory."""
        rows = [*self._running, *self._waiting, *self._waiting_plain]
        max_length = min(len(request.prompt) + request.sampling.max_new_tokens, context_length(self.model.config))
        longest = max([max_length, *(row.max_length for row in rows)])
        return len(rows) < _rows_that_fit(self.model, longest)

    def cancel(self, request: int) -> None:
        """Drop the request that has this number, at the start of the next step."""
        self._cancelled.add(request)

    @torch.no_grad()
    def step(self) -> list[Token]:
        """Run one forward pass or, on the plain path, one batch to its end, and return the new tokens.

        The list is empty only when no request is left.
        """
        if self._cancelled:
            self._drop_cancelled()

        # The oldest request decides which path goes next.
        oldest = min((row.number for row in [*self._running, *islice(self._waiting, 1)]), default=None)
        if self._waiting_plain and (oldest is None or self._waiting_plain[0].number < oldest):
            return self._run_plain_batch()
        if oldest is None:
            return []

        admitted: list[ActiveRequest] = []
        try:
            if self._has_new_rows:
                self._grow_cache()
            admitted = self._admit()
            tokens = self._prefill(admitted) if admitted else self._decode()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._running += [row for row in admitted if row not in self._running]
            self._halve_batch(self._cache.slots)
            tokens = []
        if not tokens:  # Try again out here, where the error no longer holds the failed pass's tensors.
            return self.step()

        ended_slots = [slot for slot, row in enumerate(self._running) if row.ended]
        for slot in ended_slots:
            self._save_history(slot, self._running[slot])
        self._free_slots(ended_slots)
        return tokens

    # Prefill.

    def _admit(self) -> list[ActiveRequest]:
        """Take the rows to prefill next from the queue. It takes none until enough slots are free to be worth a pass.

        Rows with equal prompts go in together. It stops once there is a micro-batch of tokens to compute.
        """
        waiting = self._waiting
        slots = self._cache.slots
        free_slots = slots - len(self._running)
        if free_slots < min(len(waiting), max(1, slots // _PREFILL_ONE_SLOT_IN)):
            return []

        admitted: list[ActiveRequest] = []
        previous_prompt = np.empty(0, np.int32)
        new_tokens = 0
        while waiting and new_tokens < self.model.memory.tokens:
            group_size = _count_equal_prompts(waiting, limit=slots)
            if len(admitted) + group_size > free_slots:
                break
            prompt = np.array(waiting[0].ids, np.int32)
            last_turn = waiting[0].last_turn
            cached = last_turn.shared_with([prompt]) if last_turn else self._prefix_cache.cached_length([prompt])
            new_tokens += len(prompt) - max(common_prefix(previous_prompt, prompt), cached)
            previous_prompt = prompt
            admitted += [waiting.popleft() for _ in range(group_size)]
        return admitted

    def _prefill(self, rows: list[ActiveRequest]) -> list[Token]:
        """Read the rows' prompts into the cache, and return each row's first token.

        Rows that continue the same conversation make one tree behind it, and rows that continue none make another.
        All the trees lie side by side in one forward pass.
        """
        by_last_turn = defaultdict(list)
        for row in rows:
            by_last_turn[row.last_turn].append(row)
        first_slot = len(self._running)
        trees, attends = zip(*map(self._assign_slots, by_last_turn.values()), strict=True)

        last_nodes = []  # Of each prompt. They predict the rows' first tokens.
        tree_start = 0
        for tree in trees:
            last_nodes += [tree_start + path[-1] for path in tree.paths]
            tree_start += len(tree.tokens)
        ids = np.concatenate([tree.tokens for tree in trees])
        positions = np.concatenate([tree.positions for tree in trees])
        attend = side_by_side(attends, sizes=[len(tree.tokens) for tree in trees])
        first_row = self._running[first_slot]
        first_prompt = np.array(first_row.ids, np.int32)
        tokens = self._next_tokens(self._running[first_slot:], ids, positions, attend, last_nodes)

        # Later requests may start as the first of these does, with the same system prompt for example.
        if not first_row.last_turn and (self._remember or self._waiting):
            past = self._copy_if_room(first_slot, len(first_prompt))
            if past:
                self._prefix_cache.keep(first_prompt, past)
        return tokens

    def _assign_slots(self, rows: list[ActiveRequest]) -> tuple[Tree, Attend]:
        """Give the next free slots to rows that all continue the same conversation, or that all continue none.

        Returns the tree of their tokens that are not cached yet, and the attention that also fills their slots.
        """
        prompts = [np.array(row.ids, np.int32) for row in rows]
        last_turn = rows[0].last_turn
        if last_turn:
            cached = last_turn.shared_with(prompts)
            past = last_turn.truncated(cached)
        else:
            cached, past = self._prefix_cache.find(prompts)
        tree = build_tree([prompt[cached:] for prompt in prompts])
        tree.positions += cached

        # A row shares its whole prompt if another has the same one, and otherwise only the cached prefix.
        prompts_ending_at = Counter(path[-1] for path in tree.paths)
        for row, prompt, path in zip(rows, prompts, tree.paths, strict=True):
            row.shared_length = len(prompt) if prompts_ending_at[path[-1]] > 1 else cached
            row.shared_prefix = prompt[: row.shared_length].tobytes()

        attend = self._cache.prefill_attention(tree, len(self._running), past, self.model.hardware.device)
        self._running += rows
        return tree, attend

    # Decoding.

    def _decode(self) -> list[Token]:
        """Read each running row's last token, and return its next one."""
        rows = self._running
        recorder = self.model.route.recorder
        # Finding an image's tokens waits for the device, which a CUDA graph forbids.
        if recorder and not recorder.failed and not any_images():
            self._graphs = self._graphs or DecodeGraphs(self._cache, recorder, self.model.hardware.device)
            logits = self._graphs.logits(rows, partial(forward_logits, self.model, self._project))
            return append_next_tokens(rows, logits)

        step = DecodeStep.of(rows)
        if self._c_step:
            return append_tokens(rows, self._c_step.tokens(rows, step, self._cache))
        return append_next_tokens(rows, step.by_slot(step.logits(self.model, self._project, self._cache)))

    def _next_tokens(
        self, rows: list[ActiveRequest], ids: Any, positions: Any, attend: Attend, predictors: Any
    ) -> list[Token]:
        """Run the model on `ids`, and give each row its next token.

        `predictors` has for each row the index in `ids` of its last token. Equal rows have the same index.
        """
        tensor = self.model.tensor
        keep, logits_index = np.unique(predictors, return_inverse=True)
        logits = forward_logits(self.model, self._project, tensor(ids), tensor(positions), attend, tensor(keep))
        if not np.array_equal(logits_index, range(len(rows))):
            logits = logits[tensor(logits_index)]
        return append_next_tokens(rows, logits)

    def _run_plain_batch(self) -> list[Token]:
        """Answer the next rows on the plain path to their ends, and return all their tokens."""
        max_rows = self._max_rows or _rows_that_fit(self.model, self._waiting_plain[0].max_length)
        rows = take_batch(self.model, self._waiting_plain, max_rows)
        tokens: list[Token] = []
        try:
            generate(self.model, rows, self._project, tokens)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._waiting_plain.extendleft(row for row in reversed(rows) if not row.ended)
            self._halve_batch(len(rows))
        return tokens or self.step()

    # Rows that leave.

    def _drop_cancelled(self) -> None:
        cancelled = self._cancelled
        self._waiting = deque(row for row in self._waiting if row.number not in cancelled)
        self._waiting_plain = deque(row for row in self._waiting_plain if row.number not in cancelled)
        self._free_slots([slot for slot, row in enumerate(self._running) if row.number in cancelled])
        cancelled.clear()

    def _save_history(self, slot: int, row: ActiveRequest) -> None:
        """Leave an ended row's keys and values in its request's `History`, if it has one, for its next turn.

        Conversations that are equal so far share one copy, and so one tree at their next turn.
        """
        history = row.request.history
        if not history:
            return
        ids = np.array(row.ids[:-1], np.int32)  # The last token was drawn, and never read.
        saved = self._histories.get(ids.tobytes())
        if not saved:
            past = self._copy_if_room(slot, len(ids))
            if not past:
                return
            saved = CachedPrefix(ids, past)
            self._histories[ids.tobytes()] = saved
        history.kept = saved

    def _free_slots(self, slots: list[int]) -> None:
        """Remove the rows in these slots. Rows from the end move into the gaps, so that the first slots stay full."""
        rows = self._running
        remaining = len(rows) - len(slots)
        gaps = [slot for slot in slots if slot < remaining]
        sources = [slot for slot in range(remaining, len(rows)) if slot not in slots]
        self._cache.move(sources, gaps, length=max((len(rows[slot].ids) for slot in sources), default=0))
        for gap, source in zip(gaps, sources, strict=True):
            rows[gap] = rows[source]
        del rows[remaining:]

        # The cache stays while more work is in sight, since fresh memory is slow to touch.
        if rows or self._waiting or self._histories:
            return
        if self._graphs:  # The graphs hold the cache's addresses, and serve the next request too.
            self._cache.clear()
        else:
            self._drop_cache()

    # Memory.

    def _grow_cache(self) -> None:
        """Size the cache for the requests that were added since the last step."""
        self._has_new_rows = False
        cache = self._cache
        rows = [*self._running, *self._waiting]

        length = max(row.max_length for row in rows)
        if self.model.route.recorder:
            length += -length % _GRAPH_LENGTH_MULTIPLE
        max_slots = self._max_rows or _rows_that_fit(self.model, length)
        if length > cache.length and any(row.request.history for row in rows):
            length += _ROOM_FOR_NEXT_TURNS

        slots = cache.slots
        if len(rows) > slots:
            slots = max(len(rows), 2 * slots)  # Growing copies the cache, so slots double.
        slots = min(max_slots, slots)

        if length > cache.length or slots > cache.slots:
            self._graphs = None
            cache.resize(max(len(self._running), slots), length)

    def _drop_cache(self) -> None:
        self._cache = KVCache(self.model.route.windows)
        self._graphs = None

    def _copy_if_room(self, slot: int, length: int) -> LayerKV | None:
        """Return a copy of a slot's first keys and values, or None if memory runs out.

        The copy only saves work later, so the tokens that were just drawn must not be lost for it.
        """
        try:
            return self._cache.copy_of(slot, length)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _halve_batch(self, failed_rows: int) -> None:
        """Go on with half as many rows at a time, after a batch of `failed_rows` ran out of memory."""
        if failed_rows <= 1 or self.model.route.lockstep:
            raise TiltyardError("The device ran out of memory while sampling. Use shorter rows, or a smaller model.")
        self._max_rows = failed_rows // 2
        warn(f"out of memory. Sampling goes on in batches of {self._max_rows:,}.")
        self.refresh()


def complete(sampler: Sampler, requests: Sequence[Request]) -> Iterator[tuple[int, list[Token]]]:
    """Answer all the requests, and yield each one's index and tokens as it ends.

    Long prompts go first, and equal ones together. If the caller stops early, the other requests are cancelled.
    """

    def longest_first(index: int) -> tuple[int, list[int]]:
        prompt = requests[index].prompt
        return -len(prompt), list(prompt)

    unfinished: dict[int, tuple[int, list[Token]]] = {}  # By request number: its index, and its tokens so far.
    try:
        for index in sorted(range(len(requests)), key=longest_first):
            number = sampler.add(requests[index])
            unfinished[number] = (index, [])
        while unfinished:
            for token in sampler.step():
                _, tokens = unfinished[token.request]
                tokens.append(token)
                if token.ended:
                    yield unfinished.pop(token.request)
    finally:
        for number in unfinished:
            sampler.cancel(number)


def _count_equal_prompts(waiting: deque[ActiveRequest], limit: int) -> int:
    """Return how many rows at the front of the queue have the first one's tokens, up to `limit`."""
    for index, row in enumerate(waiting):
        if index == limit or row.ids != waiting[0].ids:
            return index
    return len(waiting)


def _can_merge_adapter(model: LanguageModel) -> bool:
    """Return whether there is memory to merge the adapter, which may copy every weight.

    A CPU always does it, so that its rounding never depends on the free memory.
    """
    return model.hardware.device.type == "cpu" or model.has_room_for_copies()


def _rows_that_fit(model: LanguageModel, length: int) -> int:
    """Return how many rows of `length` tokens the cache may hold. It is at least one."""
    hardware = model.hardware
    row_bytes = length * bytes_per_token(model.config, model.activation_dtype)
    if hardware.device.type == "cpu":
        max_rows = _ROWS["cpu"]
        allowance = _CPU_CACHE_BYTES
    else:
        max_rows = _ROWS["other"]
        allowance = hardware.free_memory() / 2
    return max(1, min(max_rows, int(allowance // row_bytes)))
