"""Ask a model for a move exactly as the challenge's evaluators do: through text, with no move ruled out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import chess
import torch
from numpy.random import default_rng

from tiltyard.chess.data.notation import Dialect, read_as_arena, read_as_template, spell
from tiltyard.chess.models.entry import load_entry
from tiltyard.chess.models.model import BoardModel
from tiltyard.chess.models.squares import SquaresModel
from tiltyard.core.errors import TiltyardError
from tiltyard.engine.sampling.distribution import Sampling, draw
from tiltyard.models.hardware import choose_hardware
from tiltyard.models.locate import locate


@dataclass(frozen=True)
class Evaluator:
    """How one of the challenge's two evaluators prompts a model and reads its answer."""

    dialect: Dialect
    read: Callable[[str], tuple[str | None, bool]]
    """Returns the UCI move in a text, and whether more text could no longer change it."""
    temperatures: tuple[float, ...]
    """One for each attempt. 0 takes the likeliest token."""
    top_k: int
    """0 for no limit."""
    max_new_tokens: int
    """This many tokens of the context are kept free for the move."""


ARENA = Evaluator("arena", read_as_arena, temperatures=(0, 0.75, 1), top_k=0, max_new_tokens=20)
TEMPLATE = Evaluator("template", read_as_template, temperatures=(0.7, 0.7, 0.7), top_k=10, max_new_tokens=10)

_USUAL_START = chess.Board().epd()
_FLIP_RANK_DIGITS = str.maketrans("12345678", "87654321")


class Player:
    """A challenge entry, loaded from a folder or the Hub and ready to be asked for moves."""

    def __init__(self, name: str | Path, cpu: bool = False, trust_remote_code: bool = False) -> None:
        self.entry = locate(name)
        self.device = choose_hardware(cpu, "fp32").device
        self.model, self.tokenizer = load_entry(self.entry, trust_remote_code)
        self.model.to(self.device)

    @property
    def held_out(self) -> Path | None:
        """The file of games that its training held out, if the entry has one."""
        path = self.entry.folder / "holdout.jsonl"
        return path if path.exists() else None

    def require_start(self, start: chess.Board) -> None:
        """Raise an error unless the model can play a game that begins at `start`."""
        if start.epd() != _USUAL_START and not isinstance(self.model, SquaresModel):
            raise TiltyardError(
                f"{self.entry.name} reads a game's moves, so it cannot play from a set-up position. "
                "Train a model with --teacher."
            )

    def move(self, board: chess.Board, random: Random, evaluator: Evaluator = ARENA) -> tuple[chess.Move | None, int]:
        """Return the first legal attempt, if there is one, and how many attempts failed."""
        legal_moves = {move.uci(): move for move in board.legal_moves}
        for failures, attempt in enumerate(self.attempts(board, random, evaluator)):
            if attempt in legal_moves:
                return legal_moves[attempt], failures
        return None, len(evaluator.temperatures)

    def attempts(self, board: chess.Board, random: Random, evaluator: Evaluator = ARENA) -> Iterator[str | None]:
        """Yield the UCI move read from each attempt. The model sees the game's start and moves, and never `board`."""
        self.require_start(board.root())
        history, colours_swapped = _history_text(board, evaluator.dialect)
        prompt = f"{self.tokenizer.bos_token} {history}".rstrip()
        max_length = getattr(self.model.config, "n_ctx", 512) - evaluator.max_new_tokens
        prompt_ids = self.tokenizer(prompt, truncation=True, max_length=max_length)["input_ids"]
        # Tiltyard's own models need only one pass of their network for all the tokens of all the attempts.
        model_options = {"logits_to_keep": 1, "move_cache": {}} if isinstance(self.model, BoardModel) else {}
        for temperature in evaluator.temperatures:
            move = self._generate_move(prompt_ids, model_options, temperature, evaluator, random)
            if move and colours_swapped:
                move = move.translate(_FLIP_RANK_DIGITS)
            yield move

    @torch.inference_mode()
    def _generate_move(
        self,
        prompt_ids: list[int],
        model_options: dict[str, Any],
        temperature: float,
        evaluator: Evaluator,
        random: Random,
    ) -> str | None:
        """Sample one attempt, and return the move that the evaluator reads in it."""
        sampling = Sampling(evaluator.max_new_tokens, stop_ids=[], temperature=temperature, top_k=evaluator.top_k)
        generator = default_rng(random.getrandbits(64))
        new_ids: list[int] = []
        move = None
        for _ in range(evaluator.max_new_tokens):
            input_ids = torch.tensor([prompt_ids + new_ids], device=self.device)
            logits = self.model(input_ids=input_ids, **model_options).logits[0, -1]
            [token] = draw(logits[None], sampling, [generator], [new_ids])
            token_text = self.tokenizer.decode([token])
            if token_text.isspace() or token_text == self.tokenizer.eos_token:
                break
            new_ids.append(token)
            move, is_final = evaluator.read(self.tokenizer.decode(new_ids, skip_special_tokens=True))
            if is_final:  # The evaluators write on after a move can no longer change. Stopping gives the same move.
                break
        return move


def _history_text(board: chess.Board, dialect: Dialect) -> tuple[str, bool]:
    """Return the game as text, and whether its colours were swapped, since White must move first from a set-up."""
    start = board.root()
    moves = board.move_stack
    if start.epd() == _USUAL_START:
        return spell(moves, dialect), False

    # A right to take en passant shows only in the move before, so the game begins with that pawn's double step.
    if start.ep_square is not None and start.has_legal_en_passant():
        forward = 8 if start.turn == chess.WHITE else -8
        double_step = chess.Move(start.ep_square + forward, start.ep_square - forward)
        start.set_piece_at(double_step.from_square, start.remove_piece_at(double_step.to_square))
        start.turn = not start.turn
        start.ep_square = None
        moves = [double_step, *moves]

    colours_swapped = start.turn == chess.BLACK
    if colours_swapped:
        start = start.mirror()
        moves = [chess.Move.from_uci(move.uci().translate(_FLIP_RANK_DIGITS)) for move in moves]
    return f"{_set_up_text(start)} {spell(moves, dialect, start)}", colours_swapped


def _set_up_text(board: chess.Board) -> str:
    """Return a token for each square from a1 to h8, such as <.>, <q>, or <K0> for a piece that may still castle."""
    symbols = {square: piece.symbol() for square, piece in board.piece_map().items()}
    for rook in chess.SquareSet(board.clean_castling_rights()):
        king = chess.E1 if chess.square_rank(rook) == 0 else chess.E8
        for square in (rook, king):
            symbols[square] = f"{symbols[square][0]}0"
    return "".join(f"<{symbols.get(square, '.')}>" for square in chess.SQUARES)
