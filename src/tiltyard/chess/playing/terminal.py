"""A game against a model, in the terminal or through a chess GUI."""

from pathlib import Path
from random import Random
from typing import Any

import chess

from tiltyard.chess.playing.match import ending, start_for
from tiltyard.chess.playing.opponents import random_move
from tiltyard.chess.playing.player import Player
from tiltyard.chess.playing.uci import serve
from tiltyard.chess.settings import PlaySettings


def play(model: str | Path | None = None, **options: Any) -> None:
    """Play on standard input and output. Options are `tiltyard chess play`'s flags."""
    settings = PlaySettings.parse(({} if model is None else {"model": model}) | options)
    player, random = Player(settings.model, settings.cpu, settings.trust_remote_code), Random(settings.seed)
    if settings.uci:
        serve(player, random)
        return
    board, human = start_for(player, settings.fen), settings.color == "white"
    print("Type a move such as Nf3 or g1f3, or undo, or quit.")
    while not ending(board):
        if board.turn != human:
            move, _ = player.move(board, random)
            note = "" if move else " (at random, after three illegal attempts)"
            print(f"The model plays {board.san_and_push(move or random_move(board, random))}{note}.")
        elif not _take_turn(board):
            break
    if ending(board):
        print(f"{_draw(board, human)}\n{board.result(claim_draw=True)}, by {ending(board)}.")
    print(board.root().variation_san(board.move_stack))


def _take_turn(board: chess.Board) -> bool:
    """False when the human leaves."""
    print(_draw(board, board.turn))
    while True:
        try:
            typed = input(f"Move {board.fullmove_number}> ").strip()
        except EOFError:
            return False
        if typed.lower() in ("quit", "exit", "resign"):
            return False
        if typed.lower() == "undo":
            for _ in range(2 if len(board.move_stack) >= 2 else 0):
                board.pop()
            return True
        if move := _understood(board, typed):
            board.push(move)
            return True
        print(f"That is not one of: {' '.join(sorted(map(board.san, board.legal_moves)))}")


def _understood(board: chess.Board, typed: str) -> chess.Move | None:
    for read, text in (
        (board.parse_uci, typed.lower()),
        (board.parse_san, typed),
        (board.parse_san, typed.capitalize()),
    ):
        try:
            return read(text)
        except ValueError:
            continue
    return None


def _draw(board: chess.Board, side: chess.Color) -> str:
    """Capitals are White's, as in a FEN."""
    order = 1 if side else -1
    ranks = [f"{8 - row}  {line[::order]}" for row, line in enumerate(str(board).splitlines())]
    return "\n".join(["", *ranks[::order], f"   {' '.join(chess.FILE_NAMES[::order])}", ""])
