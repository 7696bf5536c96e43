import chess
import numpy as np
import pytest
import torch

from tiltyard.chess.data.boards import plies_of, random_games, replay
from tiltyard.chess.data.notation import spell
from tiltyard.chess.models.model import PAIRS, TOKENS, BoardConfig, BoardModel, Memory, fold
from tiltyard.chess.models.tokenizer import spelled_tokenizer
from tiltyard.chess.training.board_losses import GameBatch

CPU = torch.device("cpu")
# En passant that would expose the king, en passant out of check, and castling through check, then after a rook's trip.
TRAPS = [
    "e4 a5 e5 a4 Ke2 Ra5 Kf3 b6 Kg4 Ba6 Kh5 d5 a3",
    "e4 a6 e5 a5 Ke2 b6 Ke3 c6 Ke4 d5+ exd6",
    "e4 b6 g3 Ba6 Bg2 Nc6 Nf3 e6 d3 Qe7 Rg1 O-O-O Rh1 h6 a3",
]


def traps():
    boards = [chess.Board() for _ in TRAPS]
    return [[board.push_san(word) for word in line.split()] for board, line in zip(boards, TRAPS, strict=True)]


def from_the_mover(board):
    """(cells, legal pairs), by python-chess."""
    seen = board if board.turn else board.mirror()
    pieces = map(seen.piece_at, chess.SQUARES)
    cells = [piece.piece_type * (1 if piece.color else -1) if piece else 0 for piece in pieces]
    return cells, sorted({move.from_square * 64 + move.to_square for move in seen.legal_moves})


def test_batched_rules_agree_with_python_chess_in_every_position(games):
    games, at = games + traps(), 0
    batch = GameBatch.of([plies_of(spell(moves)) for moves in games], True, CPU)
    position, row = batch.legal_moves.numpy()
    for moves in games:
        board = chess.Board()
        for move in moves:
            found = batch.boards[at].tolist(), [PAIRS[one] for one in row[position == at]]
            assert found == from_the_mover(board), board.fen()
            board.push(move)
            at += 1
    assert at == len(batch.boards)


def test_random_games_are_legal_with_true_pieces_and_checks_and_end_only_when_stuck():
    made = random_games(60, 150, np.random.default_rng(0))
    for game in made:
        board = chess.Board()
        for ply, (_, origin, target, promotion, _) in enumerate(game.tolist()):
            move = chess.Move(origin ^ 56 * (ply % 2), target ^ 56 * (ply % 2), promotion or None)
            assert board.is_legal(move)
            board.push(move)
        assert np.array_equal(plies_of(spell(board.move_stack)), game)
        assert len(game) == 150 or not any(board.legal_moves)
    assert min(map(len, made)) < 150 and set(np.concatenate(made)[:, 3]) == {0, 2, 3, 4, 5}


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = BoardModel(BoardConfig(n_embd=16, n_layer=2, n_inner=16)).eval()
    torch.nn.init.normal_(model.network.memory.start.weight)
    return model


def encode(moves):
    return torch.tensor([spelled_tokenizer().encode(f"[BOS] {spell(moves, 'arena')}").ids])


def test_tokens_fold_into_the_plies_that_training_uses(games):
    for moves in games:
        assert fold(encode(moves))[0][0].tolist() == [[0] * 5, *plies_of(spell(moves)).tolist()]


def test_a_memory_that_is_right_about_each_move_gives_the_true_boards(games):
    plies = plies_of(spell(games[0]))
    batch, true = GameBatch.of([plies], True, CPU), replay(plies[None]).cells
    cells = torch.nn.functional.one_hot(batch.boards_after + 6, 13)[None].float()
    memory = Memory()
    memory.start.weight.data = torch.eye(13)[batch.boards[0] + 6]
    memory.roles.weight.data = torch.eye(13)
    memory.forward = lambda *_: (
        (batch.boards != batch.boards_after)[None].float() - 0.5,
        cells,
        torch.zeros(1, len(plies), 13),
    )
    assert np.array_equal(memory.boards(fold(encode(games[0]))[0]), true)


@torch.no_grad()
def test_logits_depend_only_on_earlier_tokens_and_not_on_padding(model, games):
    ids = encode(games[2])
    whole = model(ids).logits[0].exp()
    for length in range(1, ids.shape[1]):
        torch.testing.assert_close(model(ids[:, :length]).logits[0, -1].exp(), whole[length - 1])
    longer = encode(games[0])
    left, right = (torch.nn.functional.pad(ids, (n, longer.shape[1] - len(whole) - n)) for n in (3, 0))
    padded = model(torch.cat([longer, left, right])).logits.exp()
    torch.testing.assert_close(padded[1, 3 : 3 + len(whole)], whole)
    torch.testing.assert_close(padded[2, : len(whole)], whole)


@pytest.mark.parametrize("plies", [6, 7])
@torch.no_grad()
def test_spelling_a_move_token_by_token_keeps_the_heads_probability(model, games, plies):
    """Summed over the piece's letter, which no evaluator reads. So no move, legal or not, is masked."""
    history = encode(games[0][:plies])
    folded, real = fold(history)[0], torch.ones(1, plies + 1, dtype=torch.bool)
    head = model.network(folded[0], model.network.memory.boards(folded)[0], real)[1][-1].softmax(-1)
    for row in (0, 500, 1791):
        squares = [chess.square_name(square ^ 56 * (plies % 2)) for square in divmod(PAIRS[row], 64)]
        moves = torch.tensor([[TOKENS.index(t) for t in (c + p, *squares)] for c in "WB" for p in "PNBRQK"])
        p = model(torch.cat([history.expand(12, -1), moves], 1)).logits[:, -4:-1].exp().gather(-1, moves[..., None])
        assert p.prod(1).sum().item() == pytest.approx(head[row].item(), rel=1e-4)
