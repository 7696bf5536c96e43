"""Two models over the board, as a task for the common duel.

An item is an opening, and a side's outcome is the game in which it has White from there. So every opening is played
twice with colours swapped, and the paired difference is the challenger's points less the king's, per game.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import chess
import chess.pgn
import chess.svg

from tiltyard.arena.duel import run_duel
from tiltyard.arena.fairness import broken_weights
from tiltyard.arena.result import DuelResult
from tiltyard.arena.task import SIDES, Item, Outcome, Side, Task
from tiltyard.chess.data.games import read_games
from tiltyard.chess.data.notation import moves_of
from tiltyard.chess.playing.match import Game, board_after, elo, ending, in_elo, play_game, random_opening
from tiltyard.chess.playing.player import Player
from tiltyard.chess.settings import DuelSettings
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import read_log, write_text

Opening = tuple[chess.Move, ...]
_OTHER: dict[Side, Side] = {"challenger": "king", "king": "challenger"}


@dataclass
class MatchResult(DuelResult):
    score: float
    """The challenger's share of the points."""
    elo: float | None
    """The challenger's lead. None, here and in the interval, is unbounded."""
    elo_interval: tuple[float | None, float | None]
    pgn: Path

    def lines(self) -> list[str]:
        share = f"The challenger took {self.score:.1%} of the points in {counted(2 * self.n, 'game')}."
        return [f"{share} {in_elo(self.elo, self.elo_interval)}.", f"Games: {self.pgn}"]


def duel(challenger: str | Path, king: str | Path, out: str | Path, **options: Any) -> MatchResult:
    """Play two challenge entries against each other. Options are `tiltyard chess duel`'s flags."""
    settings = DuelSettings.parse({"challenger": challenger, "king": king, "out": out} | options)
    players = {side: Player(getattr(settings, side), settings.cpu, settings.trust_remote_code) for side in SIDES}
    openings = _openings(players["challenger"], settings)
    few = (
        f"there are only {counted(len(openings), 'distinct opening')}. Raise --opening-plies, or give more --openings."
    )
    task, warnings = OverTheBoard(players, openings, settings), [few] if len(openings) < settings.pairs else []
    result = run_duel(task, settings.out, settings, settings.margin, warnings, overwrite=settings.overwrite)
    outcomes = [row for side in SIDES for row in read_log(settings.out / f"{side}.jsonl")]
    games = [row["details"]["pgn"] for row in sorted(outcomes, key=lambda row: int(row["id"]))]
    write_text(settings.out / "games.pgn", "".join(f"{game}\n\n" for game in games))
    score, (low, high) = (1 + result.difference) / 2, (end if end is None else (1 + end) / 2 for end in result.interval)
    pgn = settings.out / "games.pgn"
    return MatchResult(**vars(result), score=score, elo=elo(score), elo_interval=(elo(low), elo(high)), pgn=pgn)


class OverTheBoard(Task):
    metric, bounds = "score as White", (0, 1)
    writes = ("games.pgn",)

    def __init__(self, players: dict[Side, Player], openings: list[Opening], settings: DuelSettings) -> None:
        self.players, self.settings = players, settings
        self.openings = {str(number): opening for number, opening in enumerate(openings, 1)}
        self.items = [Item(key, key, chess.Board().variation_san(moves)) for key, moves in self.openings.items()]
        self.names = {side: str(getattr(settings, side)) for side in SIDES}

    def identity(self, side: Side) -> str:
        weights = [self.players[one].found.fingerprint for one in SIDES]
        return digest("chess", weights, self.settings.seed, self.settings.on_illegal)

    def unfair(self) -> str | None:
        return broken_weights(self.players["king"].found)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        white, black, settings = self.players[side], self.players[_OTHER[side]], self.settings
        for item in items:
            random = Random(seed_of(settings.seed, item.prompt))
            game = play_game(white, black, board_after(self.openings[item.id]), random, settings.on_illegal)
            picture, board = f"boards/{side}-{item.id}.svg", game.board
            king = board.king(board.turn) if board.is_check() else None
            write_text(settings.out / picture, chess.svg.board(board, lastmove=board.peek(), check=king, size=280))
            stuck = {chess.WHITE: "it found no legal move", chess.BLACK: "its opponent found no legal move"}
            yield Outcome(
                item.id,
                game.score,
                f"{game.result}, by {game.ending}.\n{chess.Board().variation_san(board.move_stack)}",
                [flag for colour, flag in stuck.items() if game.stuck[colour]],
                {"picture": picture, "pgn": self._pgn(game, side, item)},
            )

    def _pgn(self, game: Game, white: Side, item: Item) -> str:
        record = chess.pgn.Game.from_board(game.board)
        record.headers.update(Event="Tiltyard duel", Round=f"{item.id}.{1 + SIDES.index(white)}", Result=game.result)
        for colour, side in (("White", white), ("Black", _OTHER[white])):
            # python-chess writes a tag's value unescaped.
            name = " ".join(self.names[side].split()).replace("\\", "/").replace('"', "'")
            record.headers[colour] = f"{side}: {name}"
        record.end().comments = [game.ending]
        return record.accept(chess.pgn.StringExporter())


def _openings(challenger: Player, settings: DuelSettings) -> list[Opening]:
    """No two reach the same position, so that no pair of games repeats another."""
    random, plies = Random(settings.seed), settings.opening_plies
    source = challenger.held_out if settings.openings is None else settings.openings
    if source is None:
        say("The challenger comes with no held-out games, so the openings are random moves.")
        lines = (random_opening(plies, random) for _ in range(20 * settings.pairs))
    else:
        games = read_games(source, settings.split, settings.max_games, settings.cache_dir).games
        lines = (tuple(moves_of(game)[:plies]) for game in random.sample(games, len(games)))
    found: dict[str, Opening] = {}
    for line in lines:
        if not ending(board := board_after(line)):
            found.setdefault(board.epd(), line)
        if len(found) == settings.pairs:
            break
    if not found:
        raise TiltyardError("Every game is over by the end of its opening. Lower --opening-plies.")
    return list(found.values())
