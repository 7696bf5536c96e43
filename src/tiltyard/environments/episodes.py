"""An episode is a contestant's whole attempt at one row, and `play` is the one loop that runs episodes.

With an environment, an episode has several turns: the contestant answers, the environment replies with an observation
such as a tool's result, and so on until the environment ends it. With none, an episode is a single answer. Duels,
predictions, chats, GRPO and agents all call `play`, so a task behaves the same in training as when it is scored.
"""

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

# Keys of an episode's `counts`. An environment may add its own, such as one for each way that a call can fail.
CALLS = "calls"
FAILED_CALLS = "failed calls"
OUT_OF_TURNS = "out of turns"
TIMED_OUT = "tool timed out"

# Once one environment has finished its step, a round waits this long for the others. Quick environments then always
# make the next round, which keeps the batches the same from run to run, while a slow one does not delay the rest.
_STRAGGLER_SECONDS = 0.25


class EnvironmentFailed(Exception):
    """The environment could give no observation. The episode ends as an error, and is never scored."""


class Environment(ABC):
    """What a contestant interacts with during one episode.

    `play` calls `reset`, then `read` and `step` for each answer, then `reward`, and last `close`. All but `reset` and
    `close` run in a worker thread.
    """

    max_open = 16
    """How many environments of this kind may be open together. Each may hold something costly, such as a sandbox."""
    max_turns: float = math.inf
    """The most answers in an episode."""

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each event, such as `CALLS`, has happened in the episode."""
        return Counter()

    @abstractmethod
    def reset(self, row: Row) -> Row:
        """Open whatever is needed, and return the row that the contestant is first asked."""

    def read(self, said: Answer) -> Message:
        """Return the contestant's answer as the message that the conversation will hold."""
        return {"role": "assistant", "content": said.full_text}

    @abstractmethod
    def step(self, answer: Answer) -> list[Message] | None:
        """Act on an answer. Return the observation that the contestant sees next, or None to end the episode."""

    def reward(self) -> float | None:
        """Return the episode's reward, or None if this environment gives none. It is called once, at the end."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what `reset` opened. It is called once for each `reset` that returned, however the episode ends."""


@dataclass
class Episode:
    """The record of one attempt at a row. Each call of `add_turn` adds one turn."""

    index: int
    """The position of its row among those that were played together."""
    row: Row
    """The row as it was first asked, with anything that the environment added to its prompt."""
    answers: list[Answer] = field(default_factory=list)
    """The contestant's answer in each turn."""
    environment: Environment | None = None
    messages: list[Message] = field(default_factory=list)
    """The conversation after the row's prompt: both the answers and the observations."""
    error: str | None = None
    """Why the episode could not be played to its end."""
    reward: float | None = None
    """The environment's own reward, if it gives one."""
    counts: Counter[str] = field(default_factory=Counter)
    """The environment's counts of events."""

    @property
    def figures(self) -> dict[str, float]:
        """The numbers of turns, calls and failed calls. They are reported for every episode, even where they are 0."""
        return {"turns": len(self.answers), CALLS: self.counts[CALLS], FAILED_CALLS: self.counts[FAILED_CALLS]}

    @property
    def usage(self) -> dict[str, Any]:
        """The contestant's seconds, and its input and output tokens if they are known, summed over the turns."""
        seconds = sum(answer.seconds or 0 for answer in self.answers)
        token_counts = [answer.tokens for answer in self.answers if answer.tokens]
        if not token_counts:
            return {"seconds": seconds, "tokens": None}
        input_tokens, output_tokens = zip(*token_counts, strict=True)
        return {"seconds": seconds, "tokens": (sum(input_tokens), sum(output_tokens))}

    def add_turn(self, answer: Answer) -> bool:
        """Record an answer and let the environment act on it. Return whether the episode goes on."""
        self.answers.append(answer)
        if answer.text is None:
            self.error = "the prompt leaves no room for an answer; raise --max-seq-len"
        if not self.environment:
            if answer.text is not None:
                self.messages.append({"role": "assistant", "content": answer.full_text})
            return False
        try:
            return self._step(self.environment, answer)
        except EnvironmentFailed as error:
            self.error = str(error)
            return False

    def _step(self, environment: Environment, answer: Answer) -> bool:
        """Add the environment's observation or, if the episode is over, its reward. Return whether it goes on."""
        self.counts = environment.counts
        observation = None
        if answer.text is not None and not answer.failure and not answer.refused:
            self.messages.append(environment.read(answer))
            observation = environment.step(answer)

        if observation is not None:
            self.messages += observation
            if len(self.answers) < environment.max_turns:
                return True
            self.counts[OUT_OF_TURNS] += 1
        self.reward = environment.reward()
        return False


def play(
    contestant: Contestant,
    rows: Sequence[Row],
    seeds: Sequence[tuple[Any, ...]],
    environments: Sequence[Environment] | None = None,
    workers: int | None = None,
) -> Iterator[Episode]:
    """Play an episode for each row, and yield the episodes as they end.

    Each row has a tuple in `seeds`, such as (the run's seed, the row's number). Its random draws follow from that
    tuple and the turn alone, so they do not depend on which rows share its batch. `environments`, if given, has one
    for each row. Their steps run in `workers` threads, by default one for each environment that may be open.
    """
    if environments:
        yield from _play_in_rounds(contestant, rows, seeds, environments, workers)
        return
    for answer in timed(contestant, rows, [seed_of(*parts) for parts in seeds]):
        episode = Episode(answer.index, rows[answer.index])
        episode.add_turn(answer)
        yield episode


def _play_in_rounds(
    contestant: Contestant,
    rows: Sequence[Row],
    seeds: Sequence[tuple[Any, ...]],
    environments: Sequence[Environment],
    workers: int | None,
) -> Iterator[Episode]:
    """Play many episodes side by side, so that the contestant can answer them in batches.

    In each round, every episode that is ready gets an answer. One whose environment is still busy joins a later round.
    """
    max_open = environments[0].max_open
    unopened = enumerate(environments)
    pool = ThreadPoolExecutor(workers or max_open)
    # The key of each of these is an episode's index.
    open_episodes: dict[int, Episode] = {}
    notes: dict[int, dict[str, Any]] = {}  # What the contestant keeps between turns, such as its place in a KV cache.
    steps: dict[int, Future[bool]] = {}  # The calls of `Episode.add_turn` whose results have not been read yet.
    try:
        while True:
            # Start new episodes in place of those that have ended.
            for index, environment in islice(unopened, max_open - len(open_episodes)):
                open_episodes[index] = Episode(index, environment.reset(rows[index]), environment=environment)
                notes[index] = {}
            if not open_episodes:
                return

            # Answer the ready ones as a batch. Each environment gets its answer while the rest are still being written.
            ready = [episode for episode in open_episodes.values() if episode.index not in steps]
            if ready:
                prompts = [_next_prompt(episode, notes[episode.index]) for episode in ready]
                turn_seeds = [seed_of(*seeds[episode.index], len(episode.answers)) for episode in ready]
                for answer in timed(contestant, prompts, turn_seeds):
                    episode = ready[answer.index]
                    steps[episode.index] = pool.submit(episode.add_turn, answer)

            # Collect the steps that have finished, and yield the episodes that they ended.
            for index in _wait_for_steps(steps):
                goes_on = steps.pop(index).result()
                if not goes_on:
                    episode = open_episodes.pop(index)
                    del notes[index]
                    environments[index].close()
                    yield episode
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After an error, no slow tool is waited for.
        for index in open_episodes:
            environments[index].close()


def _next_prompt(episode: Episode, notes: dict[str, Any]) -> Row:
    """Return the episode's row with the whole conversation so far as its prompt."""
    conversation = episode.row.prompt + episode.messages
    return replace(episode.row, messages=conversation, text=None, start=len(conversation), notes=notes)


def _wait_for_steps(steps: dict[int, Future[bool]]) -> list[int]:
    """Wait for one step to finish, and briefly for the rest. Return the indices of the finished ones, in order."""
    wait(steps.values(), return_when=FIRST_COMPLETED)
    finished = wait(steps.values(), timeout=_STRAGGLER_SECONDS).done
    return sorted(index for index, step in steps.items() if step in finished)
