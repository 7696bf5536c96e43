"""A ladder of opponents, so that progress shows at every strength. Only the last depends on the machine's speed."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from statistics import fmean

import chess
from chess.engine import Limit, SimpleEngine

from tiltyard.arena.statistics import wilson
from tiltyard.chess.playing.match import board_after, elo, in_elo, play_game, random_opening
from tiltyard.chess.playing.opponents import Opponent, engine_move, greedy_move, random_move
from tiltyard.chess.playing.player import Player
from tiltyard.chess.settings import EvalSettings
from tiltyard.core.console import progress
from tiltyard.core.hashing import seed_of

_OPENING_PLIES = 4


@dataclass
class Match:
    opponent: str
    wins: int
    draws: int
    losses: int
    stuck: int
    """Turns on which all three attempts were illegal."""
    score: float
    elo: float | None
    """The model's lead over this opponent. None, here and in the interval, is unbounded."""
    interval: tuple[float | None, float | None]

    def line(self) -> str:
        return (
            f"Against {self.opponent}: {self.score:.1%} of the points; won {self.wins}, drew {self.draws}, "
            f"lost {self.losses}; turns with no legal attempt: {self.stuck}. {in_elo(self.elo, self.interval)}."
        )


def climb(player: Player, engine: SimpleEngine, start: chess.Board, settings: EvalSettings) -> Iterator[Match]:
    name = engine.id.get("name", "the engine")
    yield play_match(player, "a random mover", random_move, start, settings)
    yield play_match(player, "a greedy mover", greedy_move, start, settings)
    for nodes in settings.nodes:
        # Neither side draws at random here, so every game from one start would be the same.
        yield play_match(
            player, f"{name} at {nodes:,} nodes", engine_move(engine, Limit(nodes=nodes)), start, settings, True
        )
    challenge = engine_move(engine, Limit(time=settings.move_seconds), settings.skill)
    yield play_match(player, f"{name} at skill {settings.skill}", challenge, start, settings)


def play_match(
    player: Player, name: str, opponent: Opponent, start: chess.Board, settings: EvalSettings, vary: bool = False
) -> Match:
    """With `vary`, a game opens with random moves. A set-up position is played as it is, once a colour."""
    scores, stuck, games = [], 0, min(2, settings.games) if vary and settings.fen else settings.games
    with progress(f"against {name}", games) as advance:
        for number in range(games):
            random, is_white = Random(seed_of(settings.seed, number)), number % 2 == 0
            white, black = (player, opponent) if is_white else (opponent, player)
            board = board_after(random_opening(_OPENING_PLIES, random)) if vary and not settings.fen else start
            game = play_game(white, black, board, random, settings.on_illegal)
            scores.append(game.score if is_white else 1 - game.score)
            stuck += game.stuck[is_white]
            advance()
    score, (low, high) = fmean(scores), wilson(fmean(scores), len(scores))
    return Match(
        name, scores.count(1), scores.count(0.5), scores.count(0), stuck, score, elo(score), (elo(low), elo(high))
    )
