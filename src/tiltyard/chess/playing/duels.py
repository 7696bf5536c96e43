"""`tiltyard chess duel`: two models play each other, as a task for the common duel.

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
from tiltyard.chess.playing.match import (
    Game,
    board_after,
    describe_elo,
    elo,
    game_over_reason,
    play_game,
    random_opening,
)
from tiltyard.chess.playing.player import Player
from tiltyard.chess.settings import DuelSettings
from tiltyard.core.console import counted, say
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest, seed_of
from tiltyard.core.storage import read_log, write_text

Opening = tuple[chess.Move, ...]

_OTHER_SIDE: dict[Side, Side] = {"challenger": "king", "king": "challenger"}
_PGN_FILE = "games.pgn"
# Random openings may repeat, so up to this many are drawn for each one that is wanted.
_DRAWS_PER_OPENING = 20


@dataclass
class MatchResult(DuelResult):
    """A duel's result, also given in the terms of a chess match."""

    score: float
    """The challenger's share of the points."""
    elo: float | None
    """The challenger's lead. None, here and in the interval, is unbounded."""
    elo_interval: tuple[float | None, float | None]
    pgn: Path
    """The file that holds every game."""

    def lines(self) -> list[str]:
        """Return the lines that the command prints after the verdict."""
        share = f"The challenger took {self.score:.1%} of the points in {counted(2 * self.n, 'game')}."
        return [f"{share} {describe_elo(self.elo, self.elo_interval)}.", f"Games: {self.pgn}"]


def duel(challenger: str | Path, king: str | Path, out: str | Path, **options: Any) -> MatchResult:
    """Play two challenge entries against each other. Options are `tiltyard chess duel`'s flags."""
    settings = DuelSettings.parse({"challenger": challenger, "king": king, "out": out} | options)
    players = {side: Player(getattr(settings, side), settings.cpu, settings.trust_remote_code) for side in SIDES}
    openings = _choose_openings(players["challenger"], settings)
    warnings = []
    if len(openings) < settings.pairs:
        count = counted(len(openings), "distinct opening")
        warnings.append(f"there are only {count}. Raise --opening-plies, or give more --openings.")

    task = ChessTask(players, openings, settings)
    result = run_duel(task, settings.out, settings, settings.margin, warnings, overwrite=settings.overwrite)
    pgn = _write_games(settings.out)

    # A lead runs from -1 to 1, and a share of the points from 0 to 1.
    score = (1 + result.difference) / 2
    low, high = (None if lead is None else (1 + lead) / 2 for lead in result.interval)
    return MatchResult(**vars(result), score=score, elo=elo(score), elo_interval=(elo(low), elo(high)), pgn=pgn)


class ChessTask(Task):
    """The duel's task: each side plays White against the other, from every opening."""

    metric = "score as White"
    bounds = (0, 1)
    writes = (_PGN_FILE,)

    def __init__(self, players: dict[Side, Player], openings: list[Opening], settings: DuelSettings) -> None:
        self.players = players
        self.settings = settings
        self.names = {side: str(getattr(settings, side)) for side in SIDES}
        self.openings = {str(number): opening for number, opening in enumerate(openings, start=1)}
        self.items = [
            Item(id=number, cluster=number, prompt=chess.Board().variation_san(moves))
            for number, moves in self.openings.items()
        ]

    def identity(self, side: Side) -> str:
        """Return the hash under which games are reused. Both models play each game, so both sides share it."""
        fingerprints = [self.players[name].entry.fingerprint for name in SIDES]
        return digest("chess", fingerprints, self.settings.seed, self.settings.on_illegal)

    def unfair(self) -> str | None:
        return broken_weights(self.players["king"].entry)

    def play(self, side: Side, items: Sequence[Item]) -> Iterator[Outcome]:
        white = self.players[side]
        black = self.players[_OTHER_SIDE[side]]
        for item in items:
            random = Random(seed_of(self.settings.seed, item.prompt))
            game = play_game(white, black, board_after(self.openings[item.id]), random, self.settings.on_illegal)
            image = f"boards/{side}-{item.id}.svg"
            write_text(self.settings.out / image, _board_svg(game.board))
            flags = []
            if game.failed_turns[chess.WHITE]:
                flags.append("it found no legal move")
            if game.failed_turns[chess.BLACK]:
                flags.append("its opponent found no legal move")
            yield Outcome(
                id=item.id,
                score=game.score,
                output=f"{game.result}, by {game.ending}.\n{chess.Board().variation_san(game.board.move_stack)}",
                flags=flags,
                details={"picture": image, "pgn": self._pgn(game, side, item)},
            )

    def _pgn(self, game: Game, white: Side, item: Item) -> str:
        record = chess.pgn.Game.from_board(game.board)
        record.headers.update(Event="Tiltyard duel", Round=f"{item.id}.{1 + SIDES.index(white)}", Result=game.result)
        for colour, side in (("White", white), ("Black", _OTHER_SIDE[white])):
            # python-chess writes a tag's value unescaped.
            name = " ".join(self.names[side].split()).replace("\\", "/").replace('"', "'")
            record.headers[colour] = f"{side}: {name}"
        record.end().comments = [game.ending]
        return record.accept(chess.pgn.StringExporter())


def _board_svg(board: chess.Board) -> str:
    checked_king = board.king(board.turn) if board.is_check() else None
    return chess.svg.board(board, lastmove=board.peek(), check=checked_king, size=280)


def _write_games(out: Path) -> Path:
    """Gather both sides' stored games into one PGN file, in order of opening, and return its path."""
    outcomes = [outcome for side in SIDES for outcome in read_log(out / f"{side}.jsonl")]
    outcomes.sort(key=lambda outcome: int(outcome["id"]))
    write_text(out / _PGN_FILE, "".join(f"{outcome['details']['pgn']}\n\n" for outcome in outcomes))
    return out / _PGN_FILE


def _choose_openings(challenger: Player, settings: DuelSettings) -> list[Opening]:
    """Return up to `--pairs` openings. No two reach the same position, so that no pair of games repeats another."""
    random = Random(settings.seed)
    plies = settings.opening_plies
    source = challenger.held_out if settings.openings is None else settings.openings
    if source is None:
        say("The challenger comes with no held-out games, so the openings are random moves.")
        candidates = (random_opening(plies, random) for _ in range(_DRAWS_PER_OPENING * settings.pairs))
    else:
        games = read_games(source, settings.split, settings.max_games, settings.cache_dir).games
        candidates = (tuple(moves_of(game)[:plies]) for game in random.sample(games, len(games)))

    by_position: dict[str, Opening] = {}
    for opening in candidates:
        board = board_after(opening)
        if not game_over_reason(board):
            by_position.setdefault(board.epd(), opening)
        if len(by_position) == settings.pairs:
            break
    if not by_position:
        raise TiltyardError("Every game is over by the end of its opening. Lower --opening-plies.")
    return list(by_position.values())
