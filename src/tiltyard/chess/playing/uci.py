"""The Universal Chess Interface. A model does not search, so it has its move at once, whatever the clock says."""

import sys
from random import Random

import chess

from tiltyard.chess.playing.match import board_from
from tiltyard.chess.playing.player import Player
from tiltyard.core.errors import TiltyardError, first_line

_COMMANDS = ("uci", "isready", "ucinewgame", "position", "go", "stop", "ponderhit", "setoption", "quit")


def serve(player: Player, random: Random) -> None:
    board: chess.Board | str = chess.Board()  # Or why there is none.
    waiting = None
    for line in sys.stdin:
        words = line.split()
        # The protocol has an engine pass over words that it does not know.
        command, *rest = words[next((at for at, word in enumerate(words) if word in _COMMANDS), len(words)) :] or [""]
        if command == "quit":
            return
        if command == "uci":
            _send("id name Tiltyard", "id author Tiltyard", "uciok")
        elif command == "isready":
            _send("readyok")
        elif command == "position":
            board = _position(player, rest)
        elif command == "go":
            waiting = _choose(player, board, rest, random)
        if waiting and (command in ("stop", "ponderhit") or (command == "go" and not {"infinite", "ponder"} & {*rest})):
            _send(f"bestmove {waiting}")
            waiting = None


def _position(player: Player, words: list[str]) -> chess.Board | str:
    at = words.index("moves") if "moves" in words else len(words)
    if words[:at] != ["startpos"] and words[:1] != ["fen"]:
        return "A position begins with startpos or fen."
    try:
        board = board_from(" ".join(words[1:at]) if words[0] == "fen" else None)
        player.require_start(board)
    except (ValueError, TiltyardError) as error:
        return f"The position cannot be played: {first_line(error)}."
    try:
        return board if all(board.push_uci(word) for word in words[at + 1 :]) else "A null move cannot be played."
    except ValueError:
        return f"Move {board.fullmove_number} of the position is not legal."


def _choose(player: Player, board: chess.Board | str, words: list[str], random: Random) -> str:
    if isinstance(board, str):
        _send(f"info string {board}")
        return "0000"
    legal = sorted(move.uci() for move in board.legal_moves)
    allowed = [move for move in legal if move in words] or legal  # Those after searchmoves, if any.
    if not allowed:
        return "0000"
    move = next((attempt for attempt in player.attempts(board, random) if attempt in allowed), None)
    if not move:
        _send("info string Three attempts failed, so this move is random.")
    return move or random.choice(allowed)


def _send(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)
