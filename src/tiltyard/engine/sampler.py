"""The one sampler. It sees only token ids, and requests join and leave between its steps.

Waiting prompts are prefilled together as a tree, so what they share is computed once. A row that ends gives up its slot
at once, and waiting rows are admitted as slots come free.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice, takewhile
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tiltyard.core.errors import TiltyardError
from tiltyard.engine.attention import Attend
from tiltyard.engine.cache import Cache, spread_out
from tiltyard.engine.folded import ProjectFolded
from tiltyard.engine.model import LanguageModel
from tiltyard.engine.prefixes import Kept, Prefixes, side_by_side
from tiltyard.engine.request import Active, Request, Token, extend
from tiltyard.engine.tree import Tree, build_tree, common_prefix
from tiltyard.models.load import context_length

_ROWS = {"cpu": 64, "other": 256}
# Room that a conversation is given to grow in, since growing the cache copies it.
_NEXT_TURNS = 128


class Sampler:
    """`rows` caps the batch. It changes the model's hooks as it works, so one thread must own both.

    A prompt's start is kept for the requests that wait behind it and, with `remember`, for those yet to come.
    """

    def __init__(self, model: LanguageModel, rows: int | None = None, remember: bool = False) -> None:
        self.model, self._rows, self._numbers, self._remember = model, rows, count(), remember
        self._live: list[Active] = []
        self._waiting, self._plain, self._cancelled = deque[Active](), deque[Active](), set[int]()
        self.refresh()

    def add(self, request: Request) -> int:
        """Returns the number that the request's tokens will carry."""
        row = Active(next(self._numbers), request, context_length(self.model.config))
        if not 0 < len(row.ids) < row.limit:
            raise TiltyardError(f"A prompt of {len(row.ids):,} tokens cannot be answered within {row.limit:,}.")
        fits = row.limit <= self.model.route.tree_limit and self.model.sight.allows_tree(row.ids)
        (self._waiting if fits else self._plain).append(row)
        self._added = True
        return row.number

    def has_room(self, request: Request) -> bool:
        """Whether adding it now would keep the cache within its allowance."""
        rows = [*self._live, *self._waiting, *self._plain]
        length = min(len(request.prompt) + request.sampling.max_new_tokens, context_length(self.model.config))
        return len(rows) < _rows_that_fit(self.model, max(length, self._cache.length, *(row.limit for row in rows)))

    def cancel(self, request: int) -> None:
        self._cancelled.add(request)

    def refresh(self) -> None:
        """Call this when the weights have changed. Requests under way go on from the tokens that they have."""
        self._waiting.extendleft(reversed(self._live))
        self._live, self._cache, self._added = [], Cache(self.model.route.windows), True
        self._prefixes, self._histories = Prefixes(), WeakValueDictionary[bytes, Kept]()
        self._project = ProjectFolded(self.model.route.int8)

    @torch.no_grad()
    def step(self) -> list[Token]:
        """One forward pass or, on the plain path, one batch to its end. It gives no tokens only when none is owed."""
        if gone := self._cancelled:
            self._waiting = deque(row for row in self._waiting if row.number not in gone)
            self._plain = deque(row for row in self._plain if row.number not in gone)
            self._evict([slot for slot, row in enumerate(self._live) if row.number in gone])
            gone.clear()
        oldest = min((row.number for row in [*self._live, *islice(self._waiting, 1)]), default=None)
        if self._plain and (oldest is None or self._plain[0].number < oldest):
            return self._generate()
        if oldest is None:
            return []
        if self._added:
            self._make_room()
        slots = self._cache.slots
        admitted = _admit(self._waiting, slots - len(self._live), slots, self.model.memory.tokens)
        tokens = self._prefill(admitted) if admitted else self._decode()
        ended = [slot for slot, row in enumerate(self._live) if row.ended]
        for slot in ended:
            self._leave_history(slot, self._live[slot])
        self._evict(ended)
        return tokens

    def _make_room(self) -> None:
        """Size the cache for the requests that were added since the last step."""
        rows, cache, self._added = [*self._live, *self._waiting], self._cache, False
        length = max(row.limit for row in rows)
        most = self._rows or _rows_that_fit(self.model, length)
        if length > cache.length and any(row.request.history for row in rows):
            length += _NEXT_TURNS
        if length > cache.length or min(most, len(rows)) > cache.slots:  # Growing copies it, so slots double.
            cache.resize(max(len(self._live), min(most, max(len(rows), 2 * cache.slots))), length)

    def _prefill(self, rows: list[Active]) -> list[Token]:
        """Rows with one history make one tree behind it. All the trees share a pass."""
        families = defaultdict(list)
        for row in rows:
            families[row.kept].append(row)
        first = len(self._live)
        trees, attends = zip(*map(self._seat, families.values()), strict=True)
        sizes = [len(tree.tokens) for tree in trees]
        ends = [at + path[-1] for at, tree in zip(accumulate([0, *sizes]), trees, strict=False) for path in tree.paths]
        ids, places = (np.concatenate([getattr(tree, name) for tree in trees]) for name in ("tokens", "positions"))
        leader, prompt = self._live[first], np.array(self._live[first].ids, np.int32)
        tokens = self._advance(self._live[first:], ids, places, side_by_side(attends, sizes), ends)
        if not leader.kept and (self._remember or self._waiting):
            self._prefixes.keep(prompt, self._cache.copy_of(first, len(prompt)))
        return tokens

    def _seat(self, rows: list[Active]) -> tuple[Tree, Attend]:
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
        attend = self._cache.prefill(tree, len(self._live), past)
        self._live += rows
        return tree, attend

    def _leave_history(self, slot: int, row: Active) -> None:
        """Conversations that are alike so far share one copy, and so one tree at their next turn."""
        if row.request.history:
            ids = np.array(row.ids[:-1], np.int32)  # The last token was drawn, and never read.
            kept = self._histories.get(ids.tobytes()) or Kept(ids, self._cache.copy_of(slot, len(ids)))
            self._histories[ids.tobytes()] = row.request.history.kept = kept

    def _decode(self) -> list[Token]:
        live, firsts = self._live, dict[bytes, int]()
        # A row reads its prompt's keys from its twin, the first row of its group, so that they stay in the cache.
        twins = [firsts.setdefault(row.group, slot) for slot, row in enumerate(live)]
        places = self.model.tensor([[len(row.ids) - 1 for row in live], twins, [row.shared for row in live]])
        # A group often writes the same words, as in a tool call. Rows that are alike so far are computed once.
        texts = dict[tuple[Any, ...], int]()
        alike = [texts.setdefault((row.group, *row.ids[row.shared :]), slot) for slot, row in enumerate(live)]
        distinct, spread = map(self.model.tensor, np.unique(alike, return_inverse=True))
        attend, tokens = self._cache.step(places), self.model.tensor([row.ids[-1] for row in live])
        attend = spread_out(attend, distinct, spread) if len(distinct) < len(live) else attend
        return self._advance(live, tokens[distinct], places[0, distinct], attend, spread)

    def _advance(self, rows: list[Active], tokens: Any, positions: Any, attend: Attend, keep: Any) -> list[Token]:
        """`keep` names each row's token."""
        model, tensor = self.model, self.model.tensor
        keep, spread = tensor(keep).unique(return_inverse=True)
        with model.hardware.autocast():
            hidden = model.hidden(tensor(tokens), tensor(positions), attend, keep, self._project)
            lean = model.route.path == "lean" and model.route.linear_head
            logits = self._project(hidden, model.transformer.lm_head)[0] if lean else model.logits(hidden)
        return extend(rows, logits[spread])

    def _evict(self, slots: list[int]) -> None:
        """Rows from the end fill the holes."""
        live, left = self._live, len(self._live) - len(slots)
        holes = [slot for slot in slots if slot < left]
        movers = [slot for slot in range(left, len(live)) if slot not in slots]
        self._cache.move(movers, holes, max((len(live[slot].ids) for slot in movers), default=0))
        for hole, mover in zip(holes, movers, strict=True):
            live[hole] = live[mover]
        del live[left:]
        if not live and not self._waiting and not self._histories:  # Fresh memory is slow to touch.
            self._cache = Cache(self.model.route.windows)

    def _generate(self) -> list[Token]:
        """The plain path, for prompts of one length: transformers keeps the model's state, and we choose each token."""
        model, first, tokens = self.model, self._plain[0], list[Token]()
        equal = takewhile(lambda row: _shape(row) == _shape(first), self._plain)
        size = len(list(islice(equal, self._rows or _rows_that_fit(model, first.limit))))
        rows = [self._plain.popleft() for _ in range(size)]

        def force(_: Tensor, logits: Tensor) -> Tensor:
            slots = [slot for slot, row in enumerate(rows) if not row.ended]
            tokens.extend(extend([rows[slot] for slot in slots], logits[slots]))
            return torch.full_like(logits, -torch.inf).scatter_(1, model.tensor([row.ids[-1:] for row in rows]), 0)

        ids, stock = model.tensor([row.ids for row in rows]), model.transformer
        stop = StoppingCriteriaList([lambda *_, **__: model.tensor([row.ended for row in rows]).bool()])
        options = {"logits_processor": LogitsProcessorList([force]), "stopping_criteria": stop, "synced_gpus": False}
        # Whatever is left unset comes from the model's own config, so that is set aside for the call.
        own, longest = stock.generation_config, max(row.limit for row in rows) - len(first.ids)
        stock.generation_config = GenerationConfig(max_new_tokens=longest, pad_token_id=0)
        try:
            with model.hardware.autocast():
                stock.generate(**model.sight.stock_inputs(ids), attention_mask=torch.ones_like(ids), **options)
        finally:
            stock.generation_config = own
        return tokens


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


def _shape(row: Active) -> tuple[int, list[int]]:
    """Rows can share a batch of the plain path if they have one length, and the same images."""
    return len(row.ids), [token for token in row.ids if token < 0]


def _rows_that_fit(model: LanguageModel, length: int) -> int:
    config, hardware = model.config, model.hardware
    heads = getattr(config, "num_attention_heads", 1)
    width = (getattr(config, "num_key_value_heads", None) or heads) * config.hidden_size // heads
    row = 2 * config.num_hidden_layers * width * length * hardware.dtype.itemsize
    # A fixed allowance on a CPU keeps the batches, and so the rounding, the same from one run to the next.
    cpu = hardware.device.type == "cpu"
    return max(1, min(_ROWS["cpu" if cpu else "other"], int((1.5e9 if cpu else hardware.free_memory() / 2) // row)))


def _admit(waiting: deque[Active], free: int, slots: int, budget: int) -> list[Active]:
    """The next rows to prefill. Equal prompts go in together, and a prefill waits until it is worth a pass."""
    if free < min(len(waiting), max(1, slots // 8)):
        return []
    admitted: list[Active] = []
    previous, tokens = np.empty(0, np.int32), 0
    while waiting and tokens < budget:
        group = next((n for n, row in enumerate(waiting) if n == slots or row.ids != waiting[0].ids), len(waiting))
        if len(admitted) + group > free:
            break
        ids = np.array(waiting[0].ids, np.int32)
        kept = waiting[0].kept
        known = max(common_prefix(previous, ids), kept.shared_with([ids]) if kept else 0)
        previous, tokens = ids, tokens + len(ids) - known
        admitted += [waiting.popleft() for _ in range(group)]
    return admitted
