"""Serve a model over the Universal Chess Interface, which chess GUIs speak.

A model does not search, so it has its move at once, whatever the clock says.
"""

import sys
from random import Random

import chess

from tiltyard.chess.playing.match import board_from_fen
from tiltyard.chess.playing.player import Player
from tiltyard.core.errors import TiltyardError, first_line

_COMMANDS = ("uci", "isready", "ucinewgame", "position", "go", "stop", "ponderhit", "setoption", "quit")
_NULL_MOVE = "0000"


def serve_uci(player: Player, random: Random) -> None:
    """Answer commands on standard input until `quit`, or until the input ends."""
    position: chess.Board | str = chess.Board()  # A string says why there is no board.
    pending_move = None
    for line in sys.stdin:
        command, arguments = _split_command(line)
        move_is_due = command in ("stop", "ponderhit")
        if command == "quit":
            return
        if command == "uci":
            _send("id name Tiltyard", "id author Tiltyard", "uciok")
        elif command == "isready":
            _send("readyok")
        elif command == "position":
            position = _parse_position(player, arguments)
        elif command == "go":
            pending_move = _choose_move(player, position, arguments, random)
            # These two kinds of search must not answer until they are stopped.
            move_is_due = "infinite" not in arguments and "ponder" not in arguments
        if pending_move and move_is_due:
            _send(f"bestmove {pending_move}")
            pending_move = None


def _split_command(line: str) -> tuple[str, list[str]]:
    """Return a line's command and arguments. The protocol has an engine pass over words that it does not know."""
    words = line.split()
    for index, word in enumerate(words):
        if word in _COMMANDS:
            return word, words[index + 1 :]
    return "", []


def _parse_position(player: Player, arguments: list[str]) -> chess.Board | str:
    """Return the board of a `position` command, or a sentence that says what is wrong with it."""
    moves_index = arguments.index("moves") if "moves" in arguments else len(arguments)
    start = arguments[:moves_index]
    if start == ["startpos"]:
        fen = None
    elif start[:1] == ["fen"]:
        fen = " ".join(start[1:])
    else:
        return "A position begins with startpos or fen."
    try:
        board = board_from_fen(fen)
        player.require_start(board)
    except (ValueError, TiltyardError) as error:
        return f"The position cannot be played: {first_line(error)}."

    for word in arguments[moves_index + 1 :]:
        try:
            move = board.push_uci(word)
        except ValueError:
            return f"Move {board.fullmove_number} of the position is not legal."
        if not move:
            return "A null move cannot be played."
    return board


def _choose_move(player: Player, position: chess.Board | str, arguments: list[str], random: Random) -> str:
    """Return the answer to a `go` command: the model's move, a random one if it fails, or the null move."""
    if isinstance(position, str):
        _send(f"info string {position}")
        return _NULL_MOVE
    legal_moves = sorted(move.uci() for move in position.legal_moves)
    if not legal_moves:
        return _NULL_MOVE
    search_moves = [move for move in legal_moves if move in arguments]  # Those that follow `searchmoves`.
    allowed = search_moves or legal_moves
    for attempt in player.attempts(position, random):
        if attempt in allowed:
            return attempt
    _send("info string Three attempts failed, so this move is random.")
    return random.choice(allowed)


def _send(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)
