"""`tiltyard chess play`: a game against a model, in the terminal or through a chess GUI."""

from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import chess

from tiltyard.chess.playing.match import game_over_reason, starting_board
from tiltyard.chess.playing.opponents import random_move
from tiltyard.chess.playing.player import Player
from tiltyard.chess.playing.uci import serve_uci
from tiltyard.chess.settings import PlaySettings


def play(model: str | Path | None = None, **options: Any) -> None:
    """Play on standard input and output. Options are `tiltyard chess play`'s flags."""
    arguments = {} if model is None else {"model": model}
    settings = PlaySettings.parse(arguments | options)
    player = Player(settings.model, settings.cpu, settings.trust_remote_code)
    random = Random(settings.seed)
    if settings.uci:
        serve_uci(player, random)
        return

    board = starting_board(player, settings.fen)
    human = chess.WHITE if settings.color == "white" else chess.BLACK
    print("Type a move such as Nf3 or g1f3, or undo, or quit.")
    while not game_over_reason(board):
        if board.turn != human:
            _model_turn(player, board, random)
        elif not _human_turn(board):
            break
    if reason := game_over_reason(board):
        print(_diagram(board, human))
        print(f"{board.result(claim_draw=True)}, by {reason}.")
    print(board.root().variation_san(board.move_stack))


def _model_turn(player: Player, board: chess.Board, random: Random) -> None:
    move, _ = player.move(board, random)
    note = ""
    if move is None:
        move = random_move(board, random)
        note = " (at random, after three illegal attempts)"
    san = board.san_and_push(move)
    print(f"The model plays {san}{note}.")


def _human_turn(board: chess.Board) -> bool:
    """Ask until the human moves or takes a move back. Return False if they leave instead."""
    print(_diagram(board, board.turn))
    while True:
        try:
            typed = input(f"Move {board.fullmove_number}> ").strip()
        except EOFError:
            return False
        if typed.lower() in ("quit", "exit", "resign"):
            return False
        if typed.lower() == "undo":
            if len(board.move_stack) >= 2:
                board.pop()  # The model's reply.
                board.pop()  # The human's move.
            return True
        if move := _parse_typed_move(board, typed):
            board.push(move)
            return True
        print(f"That is not one of: {' '.join(sorted(map(board.san, board.legal_moves)))}")


def _parse_typed_move(board: chess.Board, typed: str) -> chess.Move | None:
    """Return the legal move that was typed as g1f3, Nf3 or nf3, if there is one."""
    with suppress(ValueError):
        return board.parse_uci(typed.lower())
    for san in (typed, typed.capitalize()):
        with suppress(ValueError):
            return board.parse_san(san)
    return None


def _diagram(board: chess.Board, side: chess.Color) -> str:
    """Return the board as text, seen from `side`. Capitals are White's pieces, as in a FEN."""
    direction = 1 if side == chess.WHITE else -1
    ranks = [f"{8 - row}  {line[::direction]}" for row, line in enumerate(str(board).splitlines())]
    files = " ".join(chess.FILE_NAMES[::direction])
    return "\n".join(["", *ranks[::direction], f"   {files}", ""])
