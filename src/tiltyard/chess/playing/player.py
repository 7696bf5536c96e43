"""Ask a model for a move exactly as the challenge's evaluators do: through text, with nothing ruled out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import chess
import torch
from numpy.random import default_rng

from tiltyard.chess.data.notation import Dialect, as_the_arena_reads, as_the_template_reads, spell
from tiltyard.chess.models.entry import ROOM_FOR_A_MOVE, load_entry
from tiltyard.chess.models.model import BoardModel
from tiltyard.chess.models.squares import SquaresModel
from tiltyard.core.errors import TiltyardError
from tiltyard.engine.draw import Sampling, draw
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate


@dataclass(frozen=True)
class Protocol:
    dialect: Dialect
    read: Callable[[str], tuple[str | None, bool]]
    temperatures: tuple[float, ...]
    """One for each attempt. 0 takes the likeliest token."""
    top_k: int | None = None
    room: int = ROOM_FOR_A_MOVE


ARENA = Protocol("arena", as_the_arena_reads, (0, 0.75, 1))
TEMPLATE = Protocol("template", as_the_template_reads, (0.7, 0.7, 0.7), top_k=10, room=10)
_USUAL_START, _OTHER_RANK = chess.Board().epd(), str.maketrans("12345678", "87654321")


class Player:
    def __init__(self, name: str | Path, cpu: bool = False, trust_remote_code: bool = False) -> None:
        self.found, self.device = locate(name), choose_hardware(cpu, "fp32").device
        self.model, self.tokenizer = load_entry(self.found, trust_remote_code)
        self.model.to(self.device)

    @property
    def held_out(self) -> Path | None:
        """The games that its training set aside, if they are beside it."""
        path = self.found.folder / "holdout.jsonl"
        return path if path.exists() else None

    def require_start(self, start: chess.Board) -> None:
        if start.epd() != _USUAL_START and not isinstance(self.model, SquaresModel):
            raise TiltyardError(
                f"{self.found.name} reads a game's moves, so it cannot play from a set-up position. "
                "Train a model with --teacher."
            )

    def move(self, board: chess.Board, random: Random, protocol: Protocol = ARENA) -> tuple[chess.Move | None, int]:
        """The first legal attempt, if any, and how many failed."""
        legal = {move.uci(): move for move in board.legal_moves}
        for failed, attempt in enumerate(self.attempts(board, random, protocol)):
            if attempt in legal:
                return legal[attempt], failed
        return None, len(protocol.temperatures)

    def attempts(self, board: chess.Board, random: Random, protocol: Protocol = ARENA) -> Iterator[str | None]:
        """The move read from each attempt. The model sees where the game began and its moves, and never `board`."""
        self.require_start(board.root())
        text, turned = _history(board, protocol.dialect)
        prompt = f"{self.tokenizer.bos_token} {text}".rstrip()
        context = getattr(self.model.config, "n_ctx", 512)
        ids = self.tokenizer(prompt, truncation=True, max_length=context - protocol.room)["input_ids"]
        hints = {"logits_to_keep": 1, "thoughts": {}} if isinstance(self.model, BoardModel) else {}
        for temperature in protocol.temperatures:
            move = self._attempt(ids, hints, temperature, protocol, random)
            yield move.translate(_OTHER_RANK) if move and turned else move

    @torch.inference_mode()
    def _attempt(
        self, prompt: list[int], hints: dict[str, Any], temperature: float, protocol: Protocol, random: Random
    ) -> str | None:
        written: list[int] = []
        move, settled = None, False
        sampling = Sampling(protocol.room, [], temperature, protocol.top_k or 0)
        generator = default_rng(random.getrandbits(64))
        # The evaluators write on after a move can no longer change. Stopping there gives the same move.
        while not settled and len(written) < protocol.room:
            logits = self.model(input_ids=torch.tensor([prompt + written], device=self.device), **hints).logits[0, -1]
            [token] = draw(logits[None], sampling, [generator], [written])
            text = self.tokenizer.decode([token])
            if text.isspace() or text == self.tokenizer.eos_token:
                break
            written.append(token)
            move, settled = protocol.read(self.tokenizer.decode(written, skip_special_tokens=True))
        return move


def _history(board: chess.Board, dialect: Dialect) -> tuple[str, bool]:
    """The game as text, and whether its colours were swapped. In a set-up, White must be the first to move."""
    start, moves = board.root(), board.move_stack
    if start.epd() == _USUAL_START:
        return spell(moves, dialect), False
    if start.ep_square is not None and start.has_legal_en_passant():  # That shows only in the move before.
        forward = 8 if start.turn else -8
        step = chess.Move(start.ep_square + forward, start.ep_square - forward)
        start.set_piece_at(step.from_square, start.remove_piece_at(step.to_square))
        start.turn, start.ep_square, moves = not start.turn, None, [step, *moves]
    if turned := start.turn == chess.BLACK:
        start, moves = start.mirror(), [chess.Move.from_uci(move.uci().translate(_OTHER_RANK)) for move in moves]
    names = {square: piece.symbol() for square, piece in start.piece_map().items()}
    for rook in chess.SquareSet(start.clean_castling_rights()):
        king = rook // 8 * 8 + 4
        names[rook], names[king] = f"{names[rook]}0", f"{names[king][0]}0"
    return "".join(
        f"<{names.get(square, '.')}>" for square in chess.SQUARES
    ) + f" {spell(moves, dialect, start)}", turned
