"""The one sampler. It sees only token ids, and requests join and leave between its steps.

Waiting prompts are prefilled together as a tree, so what they share is computed once. A row that ends gives up its slot
at once, and waiting rows are admitted as slots come free.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, count, islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from tiltyard.core.console import warn
from tiltyard.core.errors import TiltyardError
from tiltyard.data.images.image_ref import any_images
from tiltyard.engine.attention import Attend
from tiltyard.engine.decoder import Projector, project_unmerged
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.sampling.cuda_graphs import DecodeGraphs
from tiltyard.engine.sampling.kv_cache import KVCache, spread_out
from tiltyard.engine.sampling.merged_lora import MergedProjector
from tiltyard.engine.sampling.padded import generate, take_batch
from tiltyard.engine.sampling.prefix_cache import Kept, LayerKV, Prefixes, side_by_side
from tiltyard.engine.sampling.request import ActiveRequest, Request, Token, extend
from tiltyard.engine.tree import Tree, build_tree, common_prefix
from tiltyard.models.hardware import is_out_of_memory
from tiltyard.models.load import context_length

_ROWS = {"cpu": 64, "other": 256}
# Room that a conversation is given to grow in, since growing the cache copies it.
_NEXT_TURNS = 128
# Where steps are recorded, the cache's length is a multiple of this, since every new length needs new recordings.
_RECORDED_LENGTH = 256


class Sampler:
    """`rows` caps the batch. It changes the model's hooks as it works, so one thread must own both.

    A prompt's start is kept for the requests that wait behind it and, with `remember`, for those yet to come.
    """

    def __init__(self, model: LanguageModel, rows: int | None = None, remember: bool = False) -> None:
        self.model, self._rows, self._numbers, self._remember = model, rows, count(), remember
        self._running: list[ActiveRequest] = []
        self._waiting, self._plain, self._cancelled = deque[ActiveRequest](), deque[ActiveRequest](), set[int]()
        self.refresh()

    def add(self, request: Request) -> int:
        """Returns the number that the request's tokens will carry."""
        row = ActiveRequest(next(self._numbers), request, context_length(self.model.config))
        if not 0 < len(row.ids) < row.limit:
            raise TiltyardError(f"A prompt of {len(row.ids):,} tokens cannot be answered within {row.limit:,}.")
        fits = row.limit <= self.model.route.tree_limit and self.model.sight.allows_tree(row.ids)
        (self._waiting if fits else self._plain).append(row)
        self._added = True
        return row.number

    def has_room(self, request: Request) -> bool:
        """Whether adding it now would keep the cache within its allowance."""
        rows = [*self._running, *self._waiting, *self._plain]
        length = min(len(request.prompt) + request.sampling.max_new_tokens, context_length(self.model.config))
        return len(rows) < _rows_that_fit(self.model, max([length, *(row.limit for row in rows)]))

    def cancel(self, request: int) -> None:
        self._cancelled.add(request)

    def refresh(self) -> None:
        """Call this when the weights have changed. Requests under way go on from the tokens that they have."""
        self._waiting.extendleft(reversed(self._running))
        self._running, self._added = [], True
        self._drop_cache()
        self._prefixes, self._histories = Prefixes(), WeakValueDictionary[bytes, Kept]()
        self._project: Projector = (
            project_unmerged  # So that the last folded weights are freed before memory is counted.
        )
        self._project = MergedProjector(self.model.route.int8) if _can_fold(self.model) else project_unmerged

    @torch.no_grad()
    def step(self) -> list[Token]:
        """One forward pass or, on the plain path, one batch to its end. It gives no tokens only when none is owed."""
        if gone := self._cancelled:
            self._waiting = deque(row for row in self._waiting if row.number not in gone)
            self._plain = deque(row for row in self._plain if row.number not in gone)
            self._evict([slot for slot, row in enumerate(self._running) if row.number in gone])
            gone.clear()
        oldest = min((row.number for row in [*self._running, *islice(self._waiting, 1)]), default=None)
        if self._plain and (oldest is None or self._plain[0].number < oldest):
            return self._generate()
        if oldest is None:
            return []
        admitted: list[ActiveRequest] = []
        try:
            if self._added:
                self._make_room()
            slots = self._cache.slots
            admitted = _admit(
                self._waiting, slots - len(self._running), slots, self.model.memory.tokens, self._prefixes
            )
            tokens = self._prefill(admitted) if admitted else self._decode()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._running += [row for row in admitted if row not in self._running]
            self._halve(self._cache.slots)
            tokens = []
        if not tokens:  # Out here, the error no longer holds the failed pass's tensors.
            return self.step()
        ended = [slot for slot, row in enumerate(self._running) if row.ended]
        for slot in ended:
            self._leave_history(slot, self._running[slot])
        self._evict(ended)
        return tokens

    def _halve(self, rows: int) -> None:
        if rows <= 1 or self.model.route.lockstep:
            raise TiltyardError("The device ran out of memory while sampling. Use shorter rows, or a smaller model.")
        self._rows = rows // 2
        warn(f"out of memory. Sampling goes on in batches of {self._rows:,}.")
        self.refresh()

    def _drop_cache(self) -> None:
        self._cache = KVCache(self.model.route.windows)
        self._replays: DecodeGraphs | None = None

    def _make_room(self) -> None:
        """Size the cache for the requests that were added since the last step."""
        rows, cache, self._added = [*self._running, *self._waiting], self._cache, False
        length = max(row.limit for row in rows)
        if self.model.route.recorder:
            length += -length % _RECORDED_LENGTH
        most = self._rows or _rows_that_fit(self.model, length)
        if length > cache.length and any(row.request.history for row in rows):
            length += _NEXT_TURNS
        slots = cache.slots
        if len(rows) > slots:
            slots = max(len(rows), 2 * slots)  # Growing copies the cache, so slots double.
        slots = min(most, slots)
        if length > cache.length or slots > cache.slots:
            self._replays = None
            cache.resize(max(len(self._running), slots), length)

    def _prefill(self, rows: list[ActiveRequest]) -> list[Token]:
        """Rows with one history make one tree behind it. All the trees share a pass."""
        families = defaultdict(list)
        for row in rows:
            families[row.kept].append(row)
        first = len(self._running)
        trees, attends = zip(*map(self._seat, families.values()), strict=True)
        sizes = [len(tree.tokens) for tree in trees]
        ends = [at + path[-1] for at, tree in zip(accumulate([0, *sizes]), trees, strict=False) for path in tree.paths]
        ids, places = (np.concatenate([getattr(tree, name) for tree in trees]) for name in ("tokens", "positions"))
        leader, prompt = self._running[first], np.array(self._running[first].ids, np.int32)
        tokens = self._advance(self._running[first:], ids, places, side_by_side(attends, sizes), ends)
        worth_keeping = not leader.kept and (self._remember or self._waiting)
        if worth_keeping and (past := self._copy_if_room(first, len(prompt))):
            self._prefixes.keep(prompt, past)
        return tokens

    def _seat(self, rows: list[ActiveRequest]) -> tuple[Tree, Attend]:
        """Give the rows slots. Returns the tree of their tokens that are not known yet."""
        prompts = [np.array(row.ids, np.int32) for row in rows]
        if kept := rows[0].kept:
            past = kept.start(known := kept.shared_with(prompts))
        else:
            known, past = self._prefixes.find(prompts)
        tree = build_tree([ids[known:] for ids in prompts])
        tree.positions += known
        twins = Counter(path[-1] for path in tree.paths)
        for row, ids, path in zip(rows, prompts, tree.paths, strict=True):
            row.shared = len(ids) if twins[path[-1]] > 1 else known
            row.group = ids[: row.shared].tobytes()
        attend = self._cache.prefill(tree, len(self._running), past)
        self._running += rows
        return tree, attend

    def _leave_history(self, slot: int, row: ActiveRequest) -> None:
        """Conversations that are alike so far share one copy, and so one tree at their next turn."""
        if row.request.history:
            ids = np.array(row.ids[:-1], np.int32)  # The last token was drawn, and never read.
            kept = self._histories.get(ids.tobytes())
            if not kept and (past := self._copy_if_room(slot, len(ids))):
                kept = Kept(ids, past)
            if kept:
                self._histories[ids.tobytes()] = row.request.history.kept = kept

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

    def _decode(self) -> list[Token]:
        live, firsts, recorder = self._running, dict[bytes, int](), self.model.route.recorder
        if recorder and not recorder.failed and not any_images():  # Finding an image's tokens waits for the device.
            self._replays = self._replays or DecodeGraphs(self._cache, recorder, self.model.hardware.device)
            return extend(live, self._replays.logits(live, partial(_logits, self.model, self._project)))
        # A row reads its prompt's keys from its twin, the first row of its group, so that they stay in the cache.
        twins = [firsts.setdefault(row.group, slot) for slot, row in enumerate(live)]
        places = self.model.tensor([[len(row.ids) - 1 for row in live], twins, [row.shared for row in live]])
        # A group often writes the same words, as in a tool call. Rows that are alike so far are computed once.
        texts = dict[tuple[Any, ...], int]()
        alike = [texts.setdefault((row.group, *row.ids[row.shared :]), slot) for slot, row in enumerate(live)]
        distinct, spread = np.unique(alike, return_inverse=True)
        attend, rows = self._cache.step(places, max(len(row.ids) for row in live)), [live[at] for at in distinct]
        if len(rows) < len(live):
            attend = spread_out(attend, self.model.tensor(distinct), self.model.tensor(spread))
        return self._advance(live, [row.ids[-1] for row in rows], [len(row.ids) - 1 for row in rows], attend, spread)

    def _advance(
        self, rows: list[ActiveRequest], tokens: Any, positions: Any, attend: Attend, keep: Any
    ) -> list[Token]:
        """`keep` names each row's token."""
        tensor, (keep, spread) = self.model.tensor, np.unique(keep, return_inverse=True)
        logits = _logits(self.model, self._project, tensor(tokens), tensor(positions), attend, tensor(keep))
        return extend(rows, logits if np.array_equal(spread, range(len(rows))) else logits[tensor(spread)])

    def _evict(self, slots: list[int]) -> None:
        """Rows from the end fill the holes."""
        live, left = self._running, len(self._running) - len(slots)
        holes = [slot for slot in slots if slot < left]
        movers = [slot for slot in range(left, len(live)) if slot not in slots]
        self._cache.move(movers, holes, max((len(live[slot].ids) for slot in movers), default=0))
        for hole, mover in zip(holes, movers, strict=True):
            live[hole] = live[mover]
        del live[left:]
        if live or self._waiting or self._histories:  # Fresh memory is slow to touch.
            return
        if self._replays:  # The recordings hold the cache's addresses, and serve the next request too.
            self._cache.clear()
        else:
            self._drop_cache()

    def _generate(self) -> list[Token]:
        most, tokens = self._rows or _rows_that_fit(self.model, self._plain[0].limit), list[Token]()
        rows = take_batch(self.model, self._plain, most)
        try:
            generate(self.model, rows, self._project, tokens)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._plain.extendleft(row for row in reversed(rows) if not row.ended)
            self._halve(len(rows))
        return tokens or self.step()


def complete(sampler: Sampler, requests: Sequence[Request]) -> Iterator[tuple[int, list[Token]]]:
    """(A request's index, its tokens), as each ends. Long prompts go first, and equal ones together."""
    order = sorted(range(len(requests)), key=lambda at: (-len(requests[at].prompt), list(requests[at].prompt)))
    owed: dict[int, tuple[int, list[Token]]] = {}
    try:
        owed.update((sampler.add(requests[at]), (at, [])) for at in order)
        while owed:
            for token in sampler.step():
                owed[token.request][1].append(token)
                if token.ended:
                    yield owed.pop(token.request)
    finally:
        for number in owed:
            sampler.cancel(number)


def _logits(
    model: LanguageModel, project: Projector, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor
) -> Tensor:
    with model.hardware.autocast():
        return model.logits(model.hidden(tokens, positions, attend, keep, project), project)


def _can_fold(model: LanguageModel) -> bool:
    """Folding may copy every weight. A CPU always does it, so that its rounding never depends on the free memory."""
    return model.hardware.device.type == "cpu" or model.has_room_for_copies()


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int((getattr(config, "num_key_value_heads", None) or heads) * size)


def _rows_that_fit(model: LanguageModel, length: int) -> int:
    config, hardware = model.config, model.hardware
    # Gemma 4's layers differ, and its config refuses to answer for them all.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", 0) else [config] * config.num_hidden_layers
    row = 2 * sum(map(_key_width, layers)) * length * hardware.dtype.itemsize
    # A fixed allowance on a CPU keeps the batches, and so the rounding, the same from one run to the next.
    cpu = hardware.device.type == "cpu"
    return max(1, min(_ROWS["cpu" if cpu else "other"], int((1.5e9 if cpu else hardware.free_memory() / 2) // row)))


def _admit(
    waiting: deque[ActiveRequest], free: int, slots: int, budget: int, prefixes: Prefixes
) -> list[ActiveRequest]:
    """The next rows to prefill. Equal prompts go in together, and a prefill waits until it is worth a pass."""
    if free < min(len(waiting), max(1, slots // 8)):
        return []
    admitted: list[ActiveRequest] = []
    previous, tokens = np.empty(0, np.int32), 0
    while waiting and tokens < budget:
        group = next((n for n, row in enumerate(waiting) if n == slots or row.ids != waiting[0].ids), len(waiting))
        if len(admitted) + group > free:
            break
        ids = np.array(waiting[0].ids, np.int32)
        kept = waiting[0].kept
        known = max(common_prefix(previous, ids), kept.shared_with([ids]) if kept else prefixes.known([ids]))
        previous, tokens = ids, tokens + len(ids) - known
        admitted += [waiting.popleft() for _ in range(group)]
    return admitted
