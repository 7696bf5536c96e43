"""How often a model's moves are legal, how often they are the human's, and how strongly it plays."""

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

from tiltyard.chess.data.games import read_games, trained_on
from tiltyard.chess.data.notation import moves_of
from tiltyard.chess.playing.ladder import Match, climb
from tiltyard.chess.playing.match import board_after, start_for
from tiltyard.chess.playing.opponents import arena_move, find_stockfish, random_move, uci_engine
from tiltyard.chess.playing.player import ARENA, TEMPLATE, Player
from tiltyard.chess.playing.puzzles import PuzzleRates, puzzle_rates, read_puzzles
from tiltyard.chess.settings import EvalSettings
from tiltyard.core.console import progress, warn
from tiltyard.core.hashing import seed_of

_ARENA_MOVES = 25


@dataclass
class ArenaRates:
    positions: int
    distinct: int
    """Both players are deterministic, so a model that never errs replays one game."""
    first_try: float
    with_retries: float


@dataclass
class PositionRates:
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
    parameters: int
    arena: ArenaRates
    random: PositionRates
    human: PositionRates | None
    matches: list[Match]
    """The two ends of the ladder."""
    ladder: list[Match] = field(default_factory=list)
    puzzles: PuzzleRates | None = None

    def lines(self) -> Iterator[str]:
        arena = self.arena
        yield f"{self.parameters:,} parameters."
        yield f"{'Legal moves':<18}positions   greedy  +retries   sampled  +retries"
        yield f"{'arena games':<18}{arena.positions:>9,}{arena.first_try:>9.1%}{arena.with_retries:>10.1%}"
        for name, rates in (("random positions", self.random), ("human games", self.human)):
            if rates:
                figures = f"{rates.with_retries:>10.1%}{rates.sampled:>10.1%}{rates.sampled_with_retries:>10.1%}"
                yield f"{name:<18}{rates.positions:>9,}{rates.greedy:>9.1%}{figures}"
        yield f"The arena's games held {arena.distinct:,} distinct positions."
        if self.human:
            yield f"The greedy move is the human's in {self.human.agreement:.1%} of positions."
        yield from self.puzzles.lines() if self.puzzles else ()
        yield from (match.line() for match in self.ladder)


def evaluate(model: str | Path | None = None, **options: Any) -> Evaluation:
    """Measure a challenge entry. Options are `tiltyard chess eval`'s flags."""
    settings = EvalSettings.parse(({} if model is None else {"model": model}) | options)
    program = find_stockfish(settings.stockfish) if settings.games else None
    player, seed = Player(settings.model, settings.cpu, settings.trust_remote_code), settings.seed
    games, start = _unseen_games(player, settings), start_for(player, settings.fen)
    puzzles = read_puzzles(settings.puzzles, settings.max_puzzles) if settings.puzzles else []
    solved = puzzle_rates(player, puzzles) if puzzles else None
    with uci_engine(program) if program else nullcontext() as engine:
        arena = _arena(player, settings.positions, Random(seed))
        scattered = [(board, None) for board in islice(random_positions(Random(seed)), settings.positions)]
        random = _rates("random positions", player, scattered, seed)
        human = _rates("human games", player, _human_positions(games, settings), seed) if games else None
        ladder = list(climb(player, engine, start, settings)) if engine else []
    parameters = sum(part.numel() for part in player.model.parameters())
    return Evaluation(parameters, arena, random, human, ladder[:1] + ladder[-1:], ladder, solved)


def random_positions(random: Random) -> Iterator[chess.Board]:
    """The template evaluator's: 5 to 40 random plies, passing over games that end."""
    while True:
        board, plies = chess.Board(), random.randint(5, 40)
        while board.ply() < plies and not board.is_game_over():
            board.push(random_move(board, random))
        if not board.is_game_over():
            yield board


def _unseen_games(player: Player, settings: EvalSettings) -> list[str]:
    source = player.held_out if settings.data is None else settings.data
    if source is None:
        warn("the model comes with no held-out games, so human positions are left out. Name some with --data.")
        return []
    games = read_games(source, settings.split, settings.max_games, settings.cache_dir).games
    if seen := trained_on(player.found, games):
        warn(f"the model was trained on {seen:,} of these {len(games):,} games, which flatters its figures on them.")
    return games


def _human_positions(games: list[str], settings: EvalSettings) -> list[tuple[chess.Board, chess.Move]]:
    """Every position of the games is equally likely, however late."""
    random = Random(settings.seed)
    games = random.sample(games, min(len(games), 20 * settings.positions))
    places = [(moves, ply) for moves in map(moves_of, games) for ply in range(len(moves))]
    chosen = random.sample(places, min(settings.positions, len(places)))
    return [(board_after(moves[:ply]), moves[ply]) for moves, ply in chosen]


def _rates(
    name: str, player: Player, positions: Sequence[tuple[chess.Board, chess.Move | None]], seed: int
) -> PositionRates:
    rows = []
    with progress(name, len(positions)) as advance:
        for number, (board, played) in enumerate(positions):
            random = Random(seed_of(seed, number))
            (move, failed), (sample, missed) = (player.move(board, random, one) for one in (ARENA, TEMPLATE))
            rows.append((not failed, bool(move), not missed, bool(sample), not failed and move == played))
            advance()
    greedy, retried, sampled, resampled, agreement = map(fmean, zip(*rows, strict=True))
    return PositionRates(len(rows), greedy, retried, sampled, resampled, agreement if positions[0][1] else None)


def _arena(player: Player, positions: int, random: Random) -> ArenaRates:
    """The model is White for 25 moves at most, game after game. A random move stands in for three failures."""
    board, failures, seen = chess.Board(), [], set()
    reply = cache(lambda moves: arena_move(board_after(moves)))
    with progress("arena games", positions) as advance:
        for _ in range(positions):
            seen.add(board.epd())
            move, failed = player.move(board, random)
            failures.append(failed)
            board.push(move or random_move(board, random))
            if board.fullmove_number < _ARENA_MOVES and not board.is_game_over():
                board.push(reply(tuple(board.move_stack)))
            if board.turn == chess.BLACK or board.is_game_over():
                board = chess.Board()
            advance()
    first_try, retried = (fmean(failed < tries for failed in failures) for tries in (1, len(ARENA.temperatures)))
    return ArenaRates(positions, len(seen), first_try, retried)
