"""The environment of a coding agent: it writes commands, and a terminal answers them."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.envs.sandbox import SandboxTerminal
from tiltyard.agent.envs.terminals import ReplayTerminal, SimulatedTerminal, Terminal
from tiltyard.agent.profile import Profile
from tiltyard.agent.settings import ChainSettings, DuelSettings, JudgeSettings
from tiltyard.agent.turns.protocol import NO_COMMAND, TRUNCATED, command_of, is_submission, observation
from tiltyard.core.errors import TiltyardError
from tiltyard.data.rows import Message, Row, as_prompt
from tiltyard.generation.client import Client
from tiltyard.generation.contestant import Answer, Contestant
from tiltyard.generation.episodes import Environment, Episode, play

TerminalFactory = Callable[[Sample], Terminal]


class ShellEnvironment(Environment):
    """As a duel plays it: it ends at an exact submit, a turn that is cut off, or the horizon."""

    def __init__(self, sample: Sample, horizon: int, open_terminal: TerminalFactory) -> None:
        self.sample, self.horizon, self.open_terminal, self.ended = sample, horizon, open_terminal, False
        self.turns: list[Message] = []
        """As the competition records them."""

    @property
    def messages(self) -> list[Message]:
        return self.sample.messages + self.turns

    @property
    def played(self) -> int:
        return sum(turn["role"] == "assistant" for turn in self.turns)

    def reset(self, row: Row) -> Row:
        self.terminal = self.open_terminal(self.sample)
        return as_prompt(self.messages)

    def step(self, said: Answer) -> list[Message] | None:
        before = len(self.turns)
        self.respond(said.whole, said.cut_short)
        return None if self.ended or self.played >= self.horizon else self.turns[before + 1 :]

    def close(self) -> None:
        self.terminal.close()

    def respond(self, text: str, truncated: bool) -> None:
        self.ended = truncated or is_submission(text, self.sample.contract.command)
        if truncated:
            self.turns.append({"role": "assistant", "content": TRUNCATED, "score_target": True, "discarded": text})
            return
        self.turns.append({"role": "assistant", "content": text, "score_target": True})
        if self.ended:
            self.observe(observation(self.sample.format, self.sample.contract.marker))
        else:
            self.execute(text)

    def execute(self, text: str) -> None:
        command, refusal = command_of(text), observation(self.sample.format, NO_COMMAND, 2)
        self.observe(self.terminal.run(command, self.messages[:-1]) if command else refusal)

    def observe(self, text: str) -> None:
        self.turns.append({"role": "user", "content": text, "environment_observation": True})


def terminal_factory(
    settings: DuelSettings | ChainSettings | JudgeSettings, profile: Profile, cache: Path, client: Client | None = None
) -> TerminalFactory:
    if settings.repository and settings.environment != "sandbox":
        raise TiltyardError("--repository is for a real shell. Add --environment sandbox.")
    if settings.environment == "sandbox":
        return lambda sample: SandboxTerminal(sample, profile, settings)
    if settings.environment == "llm":
        speaker = client or Client(settings, cache)
        speaker.connect()
        model = settings.terminal_model or (None if settings.openrouter else settings.judge_model)
        return lambda sample: SimulatedTerminal(sample, profile, speaker, model, settings.output_chars)
    return lambda sample: ReplayTerminal(sample, profile)


def play_shells(player: Contestant, shells: Sequence[ShellEnvironment], seed: str, workers: int) -> Iterator[Episode]:
    """A turn's randomness depends on the seed, the sample and the turn alone."""
    yield from play(player, [Row() for _ in shells], [(seed, shell.sample.id) for shell in shells], shells, workers)
    player.release()
