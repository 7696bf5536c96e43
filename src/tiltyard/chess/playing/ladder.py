"""Matches against a ladder of ever stronger opponents, so that progress shows at every strength.

Only the last opponent, which thinks for a fixed time, depends on the machine's speed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from statistics import fmean

import chess
from chess.engine import Limit, SimpleEngine

from tiltyard.arena.statistics.paired import wilson
from tiltyard.chess.playing.match import board_after, describe_elo, elo, play_game, random_opening
from tiltyard.chess.playing.opponents import Opponent, engine_opponent, greedy_move, random_move
from tiltyard.chess.playing.player import Player
from tiltyard.chess.settings import EvalSettings
from tiltyard.core.console import progress
from tiltyard.core.hashing import seed_of

_OPENING_PLIES = 4


@dataclass
class Match:
    """A model's results against one opponent."""

    opponent: str
    wins: int
    draws: int
    losses: int
    stuck: int
    """Turns on which all three attempts were illegal."""
    score: float
    """The model's share of the points."""
    elo: float | None
    """The model's lead over this opponent. None, here and in the interval, is unbounded."""
    interval: tuple[float | None, float | None]

    def line(self) -> str:
        """Return the line that the command prints."""
        return (
            f"Against {self.opponent}: {self.score:.1%} of the points; won {self.wins}, drew {self.draws}, "
            f"lost {self.losses}; turns with no legal attempt: {self.stuck}. {describe_elo(self.elo, self.interval)}."
        )


def play_ladder(player: Player, engine: SimpleEngine, start: chess.Board, settings: EvalSettings) -> Iterator[Match]:
    """Yield a match against each opponent of the ladder in turn."""
    engine_name = engine.id.get("name", "the engine")
    yield play_match(player, "a random mover", random_move, start, settings)
    yield play_match(player, "a greedy mover", greedy_move, start, settings)
    for nodes in settings.nodes:
        opponent = engine_opponent(engine, Limit(nodes=nodes))
        yield play_match(player, f"{engine_name} at {nodes:,} nodes", opponent, start, settings, deterministic=True)
    opponent = engine_opponent(engine, Limit(time=settings.move_seconds), settings.skill)
    yield play_match(player, f"{engine_name} at skill {settings.skill}", opponent, start, settings)


def play_match(
    player: Player,
    name: str,
    opponent: Opponent,
    start: chess.Board,
    settings: EvalSettings,
    deterministic: bool = False,
) -> Match:
    """Play `settings.games` games with colours alternating.

    Against a `deterministic` opponent, every game from one start would be the same. So each opens with random moves,
    and a set-up position, which is played as it is, gets only one game with each colour.
    """
    game_count = settings.games
    if deterministic and settings.fen:
        game_count = min(2, game_count)

    scores = []
    failed_turns = 0
    with progress(f"against {name}", game_count) as advance:
        for number in range(game_count):
            random = Random(seed_of(settings.seed, number))
            board = start
            if deterministic and not settings.fen:
                board = board_after(random_opening(_OPENING_PLIES, random))
            if number % 2 == 0:
                game = play_game(player, opponent, board, random, settings.on_illegal)
                scores.append(game.score)
                failed_turns += game.failed_turns[chess.WHITE]
            else:
                game = play_game(opponent, player, board, random, settings.on_illegal)
                scores.append(1 - game.score)
                failed_turns += game.failed_turns[chess.BLACK]
            advance()

    score = fmean(scores)
    low, high = wilson(score, len(scores))
    return Match(
        opponent=name,
        wins=scores.count(1),
        draws=scores.count(0.5),
        losses=scores.count(0),
        stuck=failed_turns,
        score=score,
        elo=elo(score),
        interval=(elo(low), elo(high)),
    )
