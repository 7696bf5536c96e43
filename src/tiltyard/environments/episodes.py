"""The one driver: a contestant plays rows to their end. A single answer is an episode with no environment."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from tiltyard.contestants.contestant import Answer, Contestant, timed
from tiltyard.core.hashing import seed_of
from tiltyard.data.rows.row import Message, Row

# What an episode counts. Each of its failures has a name of its own too.
CALLS, FAILED_CALLS, OUT_OF_TURNS, TIMED_OUT = "calls", "failed calls", "out of turns", "tool timed out"
# Seconds that a round waits for its environments. Quick ones then keep the batches the same from run to run.
_PATIENCE = 0.25


class EnvironmentFailed(Exception):
    """No observation could be had. The episode ends as an error, and is never scored."""


class Environment(ABC):
    """Serves one episode. All but `reset` and `close` run in a worker thread."""

    at_once = 16
    """The most that may be open together. One may hold a sandbox."""
    max_turns: float = math.inf

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter()

    @abstractmethod
    def reset(self, row: Row) -> Row:
        """Open whatever is needed, and return the row that the contestant is first asked."""

    def read(self, said: Answer) -> Message:
        """An answer as the conversation will hold it."""
        return {"role": "assistant", "content": said.whole}

    @abstractmethod
    def step(self, said: Answer) -> list[Message] | None:
        """What the contestant hears next, or None to end."""

    def reward(self) -> float | None:
        """Called once, when the episode has ended."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called once for each `reset` that returned, however the episode ends."""


@dataclass
class Episode:
    index: int
    row: Row
    answers: list[Answer] = field(default_factory=list)
    environment: Environment | None = None
    messages: list[Message] = field(default_factory=list)
    """All that was said after the row's prompt, on both sides."""
    error: str | None = None
    reward: float | None = None
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def figures(self) -> dict[str, float]:
        return {"turns": len(self.answers), CALLS: self.counts[CALLS], FAILED_CALLS: self.counts[FAILED_CALLS]}

    @property
    def spent(self) -> dict[str, Any]:
        """The contestant's seconds and tokens, over all its turns."""
        counted = [one.tokens for one in self.answers if one.tokens]
        tokens = tuple(map(sum, zip(*counted, strict=True))) or None
        return {"seconds": sum(one.seconds or 0 for one in self.answers), "tokens": tokens}

    def take(self, said: Answer) -> bool:
        """Returns whether the episode goes on."""
        self.answers.append(said)
        if said.text is None:
            self.error = "the prompt leaves no room for an answer; raise --max-seq-len"
        elif not self.environment:
            self.messages.append({"role": "assistant", "content": said.whole})
        try:
            return bool(self.environment and self._step(self.environment, said))
        except EnvironmentFailed as error:
            self.error = str(error)
            return False

    def _step(self, environment: Environment, said: Answer) -> bool:
        heard, self.counts = None, environment.counts
        if said.text is not None and not (said.failure or said.refused):
            self.messages.append(environment.read(said))
            self.messages += (heard := environment.step(said)) or []
        if heard is not None and len(self.answers) < environment.max_turns:
            return True
        self.counts.update([OUT_OF_TURNS] * (heard is not None))
        self.reward = environment.reward()
        return False


def play(
    contestant: Contestant,
    rows: Sequence[Row],
    seeds: Sequence[tuple[Any, ...]],
    environments: Sequence[Environment] | None = None,
    workers: int | None = None,
) -> Iterator[Episode]:
    """Yield episodes as they end. A row's randomness comes from its tuple in `seeds` and the turn alone.

    In each round, every episode that is ready gets an answer. One whose environment is still at work joins a later one.
    """
    if not environments:
        for said in timed(contestant, rows, [seed_of(*parts) for parts in seeds]):
            (episode := Episode(said.index, rows[said.index])).take(said)
            yield episode
        return
    waiting, most = iter(enumerate(environments)), environments[0].at_once
    live, notes, busy = dict[int, Episode](), dict[int, dict[str, Any]](), dict[int, Future[bool]]()
    pool = ThreadPoolExecutor(workers or most)
    try:
        while True:
            for at, environment in islice(waiting, most - len(live)):
                live[at], notes[at] = Episode(at, environment.reset(rows[at]), environment=environment), {}
            if not live:
                return
            ready = [one for one in live.values() if one.index not in busy]
            asked = [_next_turn(one, notes[one.index]) for one in ready]
            drawn = [seed_of(*seeds[one.index], len(one.answers)) for one in ready]
            # An environment works on its answer while the rest are still being written.
            for said in timed(contestant, asked, drawn) if ready else ():
                busy[ready[said.index].index] = pool.submit(ready[said.index].take, said)
            wait(busy.values(), return_when=FIRST_COMPLETED)
            done = wait(busy.values(), _PATIENCE).done
            for at in sorted(at for at, turn in busy.items() if turn in done):
                if not busy.pop(at).result():
                    ended, _ = live.pop(at), notes.pop(at)
                    environments[at].close()
                    yield ended
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After an error, no slow tool is waited for.
        for at in live:
            environments[at].close()


def _next_turn(episode: Episode, notes: dict[str, Any]) -> Row:
    talk = episode.row.prompt + episode.messages
    return replace(episode.row, messages=talk, text=None, start=len(talk), notes=notes)
