"""The environment in which an agent continues a sample: it writes commands, and a terminal answers them."""

from collections.abc import Iterator, Sequence

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.envs.terminals import TerminalFactory
from tiltyard.agent.turns.protocol import (
    NO_COMMAND,
    NO_COMMAND_EXIT_CODE,
    TRUNCATED,
    command_of,
    is_submission,
    observation,
)
from tiltyard.contestants.contestant import Answer, Contestant
from tiltyard.data.rows.row import Message, Row, as_prompt
from tiltyard.environments.episodes import Environment, Episode, play


class ShellEnvironment(Environment):
    """One rollout, as a duel plays it. It ends at an exact submit, a turn that is cut off, or `horizon` turns."""

    def __init__(self, sample: Sample, horizon: int, open_terminal: TerminalFactory) -> None:
        self.sample = sample
        self.horizon = horizon
        self.open_terminal = open_terminal
        self.ended = False
        self.rollout: list[Message] = []
        """The messages after the prefix, with the keys that the competition records."""

    @property
    def messages(self) -> list[Message]:
        """The whole conversation."""
        return self.sample.messages + self.rollout

    @property
    def turn_count(self) -> int:
        """How many turns the agent has taken after the prefix."""
        return sum(message["role"] == "assistant" for message in self.rollout)

    def reset(self, row: Row) -> Row:
        """Open the terminal, and return the conversation so far. The sample takes the place of `row`."""
        self.terminal = self.open_terminal(self.sample)
        return as_prompt(self.messages)

    def step(self, answer: Answer) -> list[Message] | None:
        """Take the agent's turn, and return the messages that answer it, or None to end."""
        turn_index = len(self.rollout)
        self._handle_turn(answer.full_text, truncated=answer.cut_short)
        if self.ended or self.turn_count >= self.horizon:
            return None
        return self.rollout[turn_index + 1 :]

    def close(self) -> None:
        """Close the terminal."""
        self.terminal.close()

    def _handle_turn(self, text: str, truncated: bool) -> None:
        """Add the turn and what answers it to the rollout, and set `ended`."""
        if truncated:
            self.ended = True
            self.rollout.append({"role": "assistant", "content": TRUNCATED, "score_target": True, "discarded": text})
            return
        self.rollout.append({"role": "assistant", "content": text, "score_target": True})
        self.ended = is_submission(text, self.sample.contract.command)
        if self.ended:
            self._add_observation(observation(self.sample.format, self.sample.contract.marker))
        else:
            self._run_command(text)

    def _run_command(self, turn_text: str) -> None:
        if command := command_of(turn_text):
            self._add_observation(self.terminal.run(command, self.messages[:-1]))
        else:
            self._add_observation(observation(self.sample.format, NO_COMMAND, NO_COMMAND_EXIT_CODE))

    def _add_observation(self, text: str) -> None:
        self.rollout.append({"role": "user", "content": text, "environment_observation": True})


def play_rollouts(
    contestant: Contestant, environments: Sequence[ShellEnvironment], seed: str, workers: int
) -> Iterator[Episode]:
    """Yield each environment's episode as it ends, then release the contestant.

    A turn's randomness depends on the seed, the sample and the turn alone.
    """
    rows = [Row() for _ in environments]
    seeds = [(seed, environment.sample.id) for environment in environments]
    yield from play(contestant, rows, seeds, environments, workers)
    contestant.release()
