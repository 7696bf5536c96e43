"""Share one sampler among requests, so that a long one cannot keep a short one waiting.

The sampler serves first come, first served, and reserves room for all that a request may write. So each answer is
given to it in *turns*, and a turn is an ordinary request whose prompt is all the answer's tokens so far:

- Chunked prefill: a long prompt is read a chunk a turn, and the other requests decode in between.
- A turn reserves room for at most as many tokens again as the answer has, whatever `max_tokens` allows.
- Preemption: when the batch is full, a request that has had many tokens gives way to one that has had few.

An answer keeps its random generator and its grammar's state from turn to turn, so turns change nothing but rounding.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tiltyard.contestants.language_model import LocalModel
from tiltyard.engine.sampling.distribution import Sampling
from tiltyard.engine.sampling.prefix_cache import CachedPrefix, History, PrefixCache
from tiltyard.engine.sampling.request import Request, Token
from tiltyard.engine.sampling.sampler import Sampler
from tiltyard.models.load import context_length
from tiltyard.serving.choices import Choice, Writer
from tiltyard.serving.pending import PendingRequest, Piece
from tiltyard.serving.requests import ApiError, CompletionRequest

# The most prompt tokens of one request that a step reads.
PREFILL_CHUNK = 512
# The steps that other requests get between two chunks.
STEPS_BETWEEN_CHUNKS = 8
# Each half-read prompt holds its keys and values outside the sampler's allowance, so there may be only a few.
MAX_HALF_READ = 4
# The tokens for which an answer's first turn reserves room.
FIRST_RESERVATION = 512
# The tokens that a turn writes before it can be preempted. Taking an answer up again costs a prefill.
SHORTEST_TURN = 32
# A request gives way only if it has had this many times another's tokens, so that those of like length do not preempt
# each other again and again.
PREEMPTION_RATIO = 4


@dataclass(eq=False)
class _Job:
    """A request, with the work that it has had."""

    pending: PendingRequest
    request: CompletionRequest
    """It also keeps the request's images alive, which the model finds by their tokens."""
    waiting: deque["_Answer"] = field(default_factory=deque)
    unfinished_answers: int = 0
    tokens_read: int = 0
    tokens_written: int = 0
    last_draw: tuple[int, int] = (0, 0)
    """The step at which it last got a token, and that token's number in its turn."""


@dataclass(eq=False)
class _Answer:
    """One choice of a request, as far as it has come."""

    job: _Job
    choice: Choice
    ids: list[int]
    """The prompt, and the tokens written since."""
    limit: int
    """The length of `ids` at which the answer is cut short."""
    generator: np.random.Generator
    kept: CachedPrefix | None = None
    """The keys and values of a half-read prompt."""


@dataclass(eq=False)
class _Turn:
    """An answer's time in the sampler."""

    answer: _Answer
    sampler_request: Request
    cost: int
    """The prompt tokens that it reads."""
    only_reads: bool = False
    """Whether it reads a chunk of the prompt, and writes nothing."""
    tokens_written: int = 0


class _StopIds(list[int]):
    """Stop ids among which any token counts while `interrupt` says so.

    On the plain path one step writes a whole batch to its end, and this is how that step is ended early.
    """

    def __init__(self, ids: Sequence[int], interrupt: Callable[[], bool]) -> None:
        super().__init__(ids)
        self._interrupt = interrupt

    def __contains__(self, token: object) -> bool:
        return super().__contains__(token) or self._interrupt()


class Scheduler:
    """Writes a language model's answers. Only `prepare` may be called from outside the model's thread.

    `on_progress` is called for each token, and `has_arrivals` says whether requests are waiting to be added.
    """

    def __init__(
        self, contestant: LocalModel, on_progress: Callable[[], None], has_arrivals: Callable[[], bool]
    ) -> None:
        self._model = contestant.model
        self._writer = Writer(contestant)
        self._on_progress = on_progress
        self._has_arrivals = has_arrivals
        self._jobs: list[_Job] = []
        self._steps = 0
        self._last_chunk_step = -STEPS_BETWEEN_CHUNKS
        self._reset_sampler()

    @property
    def unfinished_requests(self) -> list[PendingRequest]:
        """The requests that have been added, and still have answers to write."""
        return [job.pending for job in self._jobs]

    def prepare(self, request: CompletionRequest, pending: PendingRequest) -> _Job:
        """Return the job for a request. Tokenising and compiling its grammar here spares the whole batch a wait."""
        job = _Job(pending, request)
        context = context_length(self._model.config)
        choices = self._writer.begin(request)
        if allowed := choices[0].sampler_request.allowed:
            allowed([])  # The first mask compiles the grammar, which all the choices share.
        if choices[0].fault:
            raise ApiError(choices[0].fault)
        for choice in choices:
            whole = choice.sampler_request
            limit = min(len(whole.prompt) + whole.sampling.max_new_tokens, context)
            generator = np.random.default_rng(whole.seed)
            job.waiting.append(_Answer(job, choice, list(whole.prompt), limit, generator))
        job.unfinished_answers = len(job.waiting)
        return job

    def add(self, job: _Job) -> None:
        """Queue a job that `prepare` returned."""
        self._jobs.append(job)

    def step(self) -> None:
        """Start the turns that have room, make one step of the sampler, and send out its tokens."""
        self._steps += 1
        self._start_turns()
        try:
            tokens = self._sampler.step()
        except Exception as error:  # The server outlives any one batch.
            tokens = []
            fault = RuntimeError(f"the model failed on a batch ({type(error).__name__}: {error})")
            for pending in {turn.answer.job.pending for turn in self._turns.values()}:
                pending.fail(fault)
            self._reset_sampler()
        for token in tokens:
            turn = self._turns.get(token.request)
            if turn is None or turn.answer.job.pending.cancelled:  # The plain path writes on past a stop string.
                continue
            try:
                self._add_token(turn, token)
            except Exception as error:
                turn.answer.job.pending.fail(error)
        self._jobs = [job for job in self._jobs if job.unfinished_answers and not job.pending.cancelled]
        for number, turn in list(self._turns.items()):
            if turn.answer.job.pending.cancelled:
                self._end_turn(number)

    def _reset_sampler(self) -> None:
        self._sampler = Sampler(self._model, remember=True)
        self._turns: dict[int, _Turn] = {}
        # The sampler remembers only the prompts that it read in one piece.
        self._long_prefixes = PrefixCache()

    def _start_turns(self) -> None:
        """Start the turns that have room. The requests that have had the fewest tokens go first."""
        for job in sorted(self._jobs, key=lambda job: (job.tokens_written, job.tokens_read)):
            try:
                if not job.pending.cancelled and not self._start_turns_of(job):
                    return
            except Exception as error:
                job.pending.fail(error)

    def _start_turns_of(self, job: _Job) -> bool:
        """Start as many of a request's answers as may start now. Returns False if the batch is full."""
        if self._is_reading(job):
            return True
        read_now = 0
        previous: list[int] = []
        while job.waiting:
            answer = job.waiting[0]
            turn = self._next_turn(answer)
            cost = 0 if answer.ids == previous else turn.cost  # Equal prompts are read once.
            # A request's first chunk of prompt is read at once. All beyond that leaves steps for the others.
            beyond_first = turn.only_reads or (job.tokens_read > 0 and job.tokens_read + cost > PREFILL_CHUNK)
            if read_now and cost and read_now + cost > PREFILL_CHUNK:
                break
            if beyond_first and not previous and not self._may_read_chunk(turn):
                break
            if not self._sampler.has_room(turn.sampler_request):
                self._preempt_for(job)
                return False
            self._turns[self._sampler.add(turn.sampler_request)] = turn
            job.waiting.popleft()
            job.tokens_read += cost
            read_now += cost
            previous = answer.ids
            if beyond_first:
                self._last_chunk_step = self._steps
            if turn.only_reads:
                break
        return True

    def _is_reading(self, job: _Job) -> bool:
        return bool(job.waiting) and any(turn.only_reads and turn.answer.job is job for turn in self._turns.values())

    def _may_read_chunk(self, turn: _Turn) -> bool:
        """Return whether more of a long prompt may be read in this step."""
        if turn.only_reads and not turn.answer.kept:
            half_read = sum(1 for job in self._jobs if job.waiting and job.waiting[0].kept)
            if half_read >= MAX_HALF_READ:
                return False
        job = turn.answer.job
        alone = all(other.answer.job is job for other in self._turns.values())
        return alone or self._steps - self._last_chunk_step > STEPS_BETWEEN_CHUNKS

    def _next_turn(self, answer: _Answer) -> _Turn:
        """Return the turn that reads an answer's next chunk of prompt or, if no more than one is left, writes it."""
        whole: Request = answer.choice.sampler_request
        ids = answer.ids
        written = ids[len(whole.prompt) :]
        new_tokens = min(answer.limit - len(ids), max(FIRST_RESERVATION, len(written)))
        plain = len(ids) + new_tokens > self._model.route.tree_limit or not self._model.vision.allows_tree(ids)

        history = None
        cost = len(ids)
        if len(ids) > PREFILL_CHUNK and not plain and min(ids) >= 0:  # An image's tokens are read together.
            history = History(self._known_start(answer))
            known = len(history.kept.ids) if history.kept else 0
            cost = len(ids) - known
            if cost > PREFILL_CHUNK:
                chunk = Request(
                    ids[: known + PREFILL_CHUNK], 0, Sampling(max_new_tokens=1, stop_ids=[]), history=history
                )
                return _Turn(answer, chunk, PREFILL_CHUNK, only_reads=True)

        # NumPy takes a generator for a seed, and goes on drawing from it.
        seed: Any = answer.generator
        sampler_request = replace(whole, prompt=list(ids), seed=seed, history=history)
        turn = _Turn(answer, sampler_request, cost)
        stop_ids = whole.sampling.stop_ids
        if plain:
            stop_ids = _StopIds(stop_ids, lambda: self._should_interrupt(turn))
        sampler_request.sampling = replace(whole.sampling, max_new_tokens=new_tokens, stop_ids=stop_ids)
        sampler_request.on_token = lambda _: self._count_token(turn)
        if allowed := whole.allowed:
            sampler_request.allowed = lambda more: allowed(written + more)
        return turn

    def _known_start(self, answer: _Answer) -> CachedPrefix | None:
        """Return the longest start of the answer's tokens whose keys and values are at hand."""
        ids = np.array(answer.ids, np.int32)
        known, past = self._long_prefixes.find([ids])
        if answer.kept and len(answer.kept.ids) >= known:
            return answer.kept
        return CachedPrefix(ids[:known], past) if known else None

    def _count_token(self, turn: _Turn) -> None:
        job = turn.answer.job
        turn.tokens_written += 1
        job.tokens_written += 1
        job.last_draw = (self._steps, turn.tokens_written)
        self._on_progress()

    def _preempt_for(self, job: _Job) -> None:
        """End the longest turn that should give way to `job`, if there is one. Its room is free after the next step."""
        numbers = [number for number, turn in self._turns.items() if _gives_way(turn, job.tokens_written)]
        if numbers:
            longest = max(numbers, key=lambda number: len(self._turns[number].answer.ids))
            answer = self._end_turn(longest).answer
            answer.job.waiting.append(answer)

    def _should_interrupt(self, turn: _Turn) -> bool:
        """Return whether a turn on the plain path should end, because another request waits for it."""
        if turn.answer.job.pending.cancelled:
            return True
        if turn.tokens_written < SHORTEST_TURN:
            return False
        now = (self._steps, turn.tokens_written)
        waiting = [job.tokens_written for job in self._jobs if job.last_draw < now]
        if self._has_arrivals():
            waiting.append(0)
        return bool(waiting) and _gives_way(turn, min(waiting))

    def _end_turn(self, number: int) -> _Turn:
        """Take a turn out of the sampler, and keep the keys and values of any long prompt that it read."""
        self._sampler.cancel(number)
        turn = self._turns.pop(number)
        turn.answer.kept = None
        if turn.sampler_request.history and (kept := turn.sampler_request.history.kept):
            self._long_prefixes.keep(kept.ids, kept.past)
            if turn.only_reads:
                turn.answer.kept = CachedPrefix(kept.ids, kept.past)
        turn.sampler_request.history = None
        return turn

    def _add_token(self, turn: _Turn, token: Token) -> None:
        """Add a token to its answer, and send the text that it completes."""
        answer = turn.answer
        job = answer.job
        choice = answer.choice
        if turn.only_reads:
            self._end_turn(token.request)
            job.waiting.appendleft(answer)
            return
        if math.isnan(token.logprob):
            raise ArithmeticError("the model's probabilities are NaN")

        answer.ids.append(token.id)
        finished = token.id in choice.sampler_request.sampling.stop_ids or len(answer.ids) >= answer.limit
        text = self._writer.extend(choice, token._replace(ended=finished))
        if choice.fault:
            raise ApiError(choice.fault)
        if choice.finish_reason:
            self._end_turn(token.request)
            job.unfinished_answers -= 1
        elif token.ended:
            self._end_turn(token.request)
            job.waiting.append(answer)
        if choice.finish_reason or (text and job.request.options.stream):
            job.pending.emit(Piece(choice, text, last=bool(choice.finish_reason)))


def _gives_way(turn: _Turn, others_tokens: int) -> bool:
    """Return whether a turn should end for a request that has had `others_tokens`."""
    return turn.tokens_written >= SHORTEST_TURN and turn.answer.job.tokens_written > PREEMPTION_RATIO * others_tokens
