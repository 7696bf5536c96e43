"""`tiltyard chess eval`: how often a model's moves are legal, how often they are the human's, and how well it plays."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import chess

from tiltyard.chess.data.games import read_games, without_trained
from tiltyard.chess.data.notation import moves_of
from tiltyard.chess.playing.ladder import Match, play_ladder
from tiltyard.chess.playing.match import board_after, starting_board
from tiltyard.chess.playing.opponents import arena_move, random_move
from tiltyard.chess.playing.player import ARENA, TEMPLATE, Player
from tiltyard.chess.playing.puzzles import PuzzleRates, puzzle_rates, read_puzzles
from tiltyard.chess.settings import EvalSettings
from tiltyard.chess.stockfish import find_stockfish, uci_engine
from tiltyard.core.console import progress, say, warn
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import seed_of

_ARENA_GAME_MOVES = 25
# At most this many games are parsed for each human position that is wanted.
_GAMES_PER_POSITION = 20

# A position, and the move that a human played there, if one did.
EvalPosition = tuple[chess.Board, chess.Move | None]


@dataclass
class ArenaRates:
    """The shares of legal moves in games against the arena's own opponent."""

    positions: int
    distinct: int
    """Both players are deterministic, so a model that never errs replays one game."""
    first_try: float
    with_retries: float


@dataclass
class PositionRates:
    """The shares of legal moves in a set of positions, by the attempts of each evaluator."""

    positions: int
    greedy: float
    """The arena's first attempt."""
    with_retries: float
    """Any of the arena's three."""
    sampled: float
    """The template evaluator's first attempt: temperature 0.7 among the ten likeliest tokens."""
    sampled_with_retries: float
    agreement: float | None
    """How often the greedy move is the one the human played."""


@dataclass
class Evaluation:
    """Everything that was measured of one model."""

    parameters: int
    arena: ArenaRates
    random: PositionRates
    human: PositionRates | None
    matches: list[Match]
    """The two ends of the ladder."""
    ladder: list[Match] = field(default_factory=list)
    puzzles: PuzzleRates | None = None

    def lines(self) -> Iterator[str]:
        """Yield the lines that the command prints."""
        arena = self.arena
        yield f"{self.parameters:,} parameters."
        yield f"{'Legal moves':<18}positions   greedy  +retries   sampled  +retries"
        yield f"{'arena games':<18}{arena.positions:>9,}{arena.first_try:>9.1%}{arena.with_retries:>10.1%}"
        for name, rates in (("random positions", self.random), ("human games", self.human)):
            if rates:
                greedy = f"{rates.greedy:>9.1%}{rates.with_retries:>10.1%}"
                sampled = f"{rates.sampled:>10.1%}{rates.sampled_with_retries:>10.1%}"
                yield f"{name:<18}{rates.positions:>9,}{greedy}{sampled}"
        yield f"The arena's games held {arena.distinct:,} distinct positions."
        if self.human:
            yield f"The greedy move is the human's in {self.human.agreement:.1%} of positions."
        if self.puzzles:
            yield from self.puzzles.lines()
        for match in self.ladder:
            yield match.line()


def evaluate(model: str | Path | None = None, **options: Any) -> Evaluation:
    """Measure a challenge entry. Options are `tiltyard chess eval`'s flags."""
    arguments = {} if model is None else {"model": model}
    settings = EvalSettings.parse(arguments | options)
    seed = settings.seed

    # Every input is opened first, so that a mistake in one shows before the slow tests.
    program = find_stockfish(settings.stockfish) if settings.games else None
    player = Player(settings.model, settings.cpu, settings.trust_remote_code)
    games = _human_games(player, settings)
    start = starting_board(player, settings.fen)
    puzzles = read_puzzles(settings.puzzles, settings.max_puzzles) if settings.puzzles else []

    puzzle_results = puzzle_rates(player, puzzles) if puzzles else None
    with uci_engine(program) if program else nullcontext() as engine:
        arena_rates = _arena_rates(player, settings.positions, Random(seed))
        random_boards = islice(random_positions(Random(seed)), settings.positions)
        random_rates = _position_rates("random positions", player, [(board, None) for board in random_boards], seed)
        human_rates = None
        if games:
            human_rates = _position_rates("human games", player, _human_positions(games, settings), seed)
        ladder = list(play_ladder(player, engine, start, settings)) if engine else []

    return Evaluation(
        parameters=sum(weight.numel() for weight in player.model.parameters()),
        arena=arena_rates,
        random=random_rates,
        human=human_rates,
        matches=ladder[:1] + ladder[-1:],
        ladder=ladder,
        puzzles=puzzle_results,
    )


def random_positions(random: Random) -> Iterator[chess.Board]:
    """Yield positions as the template's evaluator makes them: after 5 to 40 random plies that do not end the game."""
    while True:
        board = chess.Board()
        plies = random.randint(5, 40)
        while board.ply() < plies and not board.is_game_over():
            board.push(random_move(board, random))
        if not board.is_game_over():
            yield board


def _human_games(player: Player, settings: EvalSettings) -> list[str]:
    """Return the games of `--data`, less any that the model was trained on, or else those that it held out."""
    source = player.held_out if settings.data is None else settings.data
    if source is None:
        warn("the model comes with no held-out games, so human positions are left out. Name some with --data.")
        return []
    games = read_games(source, settings.split, settings.max_games, settings.cache_dir).games
    new_games = without_trained(player.entry, games)
    if not new_games:
        raise TiltyardError(
            f"The model was trained on all {len(games):,} games of --data. Leave it out, or name others."
        )
    if trained := len(games) - len(new_games):
        say(f"Left out {trained:,} of the {len(games):,} games, which the model was trained on.")
    return new_games


def _human_positions(games: list[str], settings: EvalSettings) -> list[EvalPosition]:
    """Sample positions of the games. Every position is equally likely, however late in its game."""
    random = Random(settings.seed)
    games = random.sample(games, min(len(games), _GAMES_PER_POSITION * settings.positions))
    candidates = [(moves, ply) for moves in map(moves_of, games) for ply in range(len(moves))]
    chosen = random.sample(candidates, min(settings.positions, len(candidates)))
    return [(board_after(moves[:ply]), moves[ply]) for moves, ply in chosen]


def _position_rates(name: str, player: Player, positions: Sequence[EvalPosition], seed: int) -> PositionRates:
    """Ask for a move in each position, once as each evaluator does."""
    arena_failures = []
    template_failures = []
    agreements = []
    with progress(name, len(positions)) as advance:
        for number, (board, human_move) in enumerate(positions):
            random = Random(seed_of(seed, number))
            move, failures = player.move(board, random, ARENA)
            arena_failures.append(failures)
            if human_move:
                agreements.append(failures == 0 and move == human_move)
            _, failures = player.move(board, random, TEMPLATE)
            template_failures.append(failures)
            advance()
    return PositionRates(
        positions=len(positions),
        greedy=_legal_within(arena_failures, attempts=1),
        with_retries=_legal_within(arena_failures, attempts=len(ARENA.temperatures)),
        sampled=_legal_within(template_failures, attempts=1),
        sampled_with_retries=_legal_within(template_failures, attempts=len(TEMPLATE.temperatures)),
        agreement=fmean(agreements) if agreements else None,
    )


def _arena_rates(player: Player, positions: int, random: Random) -> ArenaRates:
    """Play White as in the arena, in games of 25 moves at most. A random move stands in for three failures."""

    @cache  # The games repeat, and the search is slow.
    def reply_to(moves: tuple[chess.Move, ...]) -> chess.Move:
        return arena_move(board_after(moves))

    board = chess.Board()
    failure_counts = []
    seen = set()
    with progress("arena games", positions) as advance:
        for _ in range(positions):
            seen.add(board.epd())
            move, failures = player.move(board, random)
            failure_counts.append(failures)
            board.push(move or random_move(board, random))
            if board.fullmove_number < _ARENA_GAME_MOVES and not board.is_game_over():
                board.push(reply_to(tuple(board.move_stack)))
            if board.turn == chess.BLACK or board.is_game_over():
                board = chess.Board()
            advance()
    return ArenaRates(
        positions=positions,
        distinct=len(seen),
        first_try=_legal_within(failure_counts, attempts=1),
        with_retries=_legal_within(failure_counts, attempts=len(ARENA.temperatures)),
    )


def _legal_within(failure_counts: Sequence[int], attempts: int) -> float:
    """Return the share of turns that had a legal move among their first `attempts`."""
    return fmean(failures < attempts for failures in failure_counts)
