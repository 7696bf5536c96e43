from random import Random

import chess
import numpy as np
import pytest
import torch

from tiltyard.chess.data.boards import plies_of
from tiltyard.chess.data.notation import spell
from tiltyard.chess.data.positions import boards_of, cells_with_castling, fens, positions_in, sample_positions
from tiltyard.chess.models.entry import save_entry
from tiltyard.chess.models.model import PAIRS
from tiltyard.chess.models.squares import Geometry, SquareNetwork, SquaresConfig, SquaresModel
from tiltyard.chess.models.tokenizer import spelled_tokenizer
from tiltyard.chess.playing.match import board_after
from tiltyard.chess.playing.player import Player
from tiltyard.chess.training.self_play import self_play
from tiltyard.chess.training.teacher_objective import augment


@pytest.fixture(scope="module")
def plies(games):
    return [plies_of(spell(moves)) for moves in games]


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    torch.manual_seed(0)
    model = SquaresModel(SquaresConfig(n_embd=16, n_layer=1, n_head=1, n_inner=16))
    torch.nn.init.normal_(model.network.memory.start.weight)
    torch.nn.init.constant_(model.network.memory.writes.bias[:64], -99)  # So that no ply changes its board.
    save_entry(model, spelled_tokenizer(True), folder := tmp_path_factory.mktemp("squares"))
    return Player(folder, cpu=True)


def assert_true(positions):
    """Each is a position that the rules allow, and its ply is legal there."""
    for fen, (piece, origin, target, promotion, check) in zip(fens(positions), positions["ply"].tolist(), strict=True):
        board, move = chess.Board(fen), chess.Move(origin, target, promotion or None)
        assert board.is_valid() and board.is_legal(move), fen
        assert (board.piece_type_at(origin), board.gives_check(move)) == (piece, check)


def test_the_geometry_is_python_chesss():
    geometry = Geometry(torch.device("cpu"))
    for pair in range(4096):
        origin, target = divmod(pair, 64)
        assert geometry.between[:, pair].nonzero()[:, 0].tolist() == [*chess.SquareSet.between(origin, target)]
        assert geometry.relations[origin, :4, target].sum() == bool(chess.ray(origin, target) and origin != target)
    assert len(geometry.outputs.unique()) == len(PAIRS) and (geometry.outputs // 64).equal(geometry.pairs // 64)


def test_a_table_holds_python_chesss_positions_from_the_movers_side(games, plies):
    boards = [board_after(moves[:at]) for moves in games[:9] for at in range(len(moves))]
    expected = [(board if board.turn else board.mirror()).epd(en_passant="fen") + " 0 1" for board in boards]
    assert fens(positions_in(plies[:9])) == expected


def test_chosen_positions_are_true_distinct_and_follow_the_seed(plies):
    positions = sample_positions(plies, 600, 0)
    assert_true(positions)
    assert len(set(fens(positions))) == len(positions) == 600
    assert np.array_equal(positions, sample_positions(plies, 600, 0)) and not np.array_equal(
        positions, sample_positions(plies, 600, 1)
    )


def test_a_varied_position_keeps_its_moves(plies):
    positions = sample_positions(plies, 600, 0)
    labels = np.full((600, 2, 2), -1, np.int16)
    labels[:, 0, 0] = positions["ply"][:, 1:3] @ np.array([64, 1])
    other, moved = augment(positions, labels, np.random.default_rng(0))
    assert_true(other)
    assert np.array_equal(moved[:, 0, 0], other["ply"][:, 1:3] @ np.array([64, 1])) and (moved[:, 0, 1] == -1).all()
    assert np.array_equal(*(np.bincount(boards_of(one).legal_moves()[0]) for one in (positions, other)))
    assert 100 < (moved != labels).any((1, 2)).sum() < 320


def test_practice_follows_the_policy_and_reaches_true_positions(plies):
    def pawns_first(last, cells):
        return 99.0 * (cells[:, np.array(PAIRS) // 64] == chess.PAWN)

    starts = positions_in(plies[:1])[:4]
    positions = self_play(pawns_first, starts, np.arange(4) == 1, 200, np.random.default_rng(0))
    assert_true(positions)
    for fen, piece in zip(fens(positions), positions["ply"][:, 0], strict=True):
        board = chess.Board(fen)
        assert (piece == chess.PAWN) == any(board.generate_legal_moves(board.pawns))
    assert len(positions) > 100


@pytest.fixture
def seen(monkeypatch):
    """What the network is given and gives, for each of its passes."""
    passes, forward = [], SquareNetwork.forward
    monkeypatch.setattr(
        SquareNetwork, "forward", lambda self, *given: passes.append((*given, *forward(self, *given))) or passes[-1][2:]
    )
    return passes


def test_a_set_up_gives_the_network_the_board_that_training_would(player, games, plies, seen):
    """With Black to move or White, and with each right to castle."""
    for at in (0, 1, 11, 12, 13, 20, 21):
        board, place = chess.Board(board_after(games[0][:at]).fen()), positions_in(plies[:1])[at : at + 1]
        board.remove_piece_at(chess.H2 if at == 0 else chess.H4)
        next(player.attempts(board, Random(0)))
        expected = cells_with_castling(boards_of(place))[0]
        expected[chess.H2] *= at > 0
        # A rook whose king has moved is an ordinary one in a FEN.
        for side, kings in ((1, 8 in expected), (-1, -8 in expected)):
            expected[expected == 7 * side] = (7 if kings else 4) * side
        assert seen[-1][1].tolist() == [expected.tolist()]


@pytest.mark.parametrize("turned", [False, True])
def test_en_passant_in_a_fen_becomes_the_move_before(player, seen, turned):
    board = chess.Board("4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 1")
    next(player.attempts(board.mirror() if turned else board, Random(0)))
    assert seen[-1][0].tolist() == [[chess.PAWN, chess.D2, chess.D4, 0, 0]]


def test_the_greedy_tokens_spell_the_heads_best_pair_in_one_pass(player, games, seen):
    """No rule is consulted: an untrained model's choices are nearly all illegal."""
    legal = []
    for moves in games[4:12]:
        for board in (played := board_after(moves[: 9 + len(legal) // 2]), chess.Board(played.fen())):
            attempt = next(player.attempts(board, Random(0)))
            ((_, _, _, logits, doubts),) = seen
            best = PAIRS[(logits + 2 * torch.nn.functional.logsigmoid(doubts))[0].argmax()]
            assert attempt[:4] == "".join(chess.square_name(one ^ 56 * (not board.turn)) for one in divmod(best, 64))
            legal.append(attempt in map(chess.Move.uci, board.legal_moves))
            seen.clear()
    assert sum(legal) < 4


@torch.no_grad()
def test_the_last_logits_alone_are_those_of_the_whole_pass(player, games):
    ids = torch.tensor([player.tokenizer(f"[BOS] {spell(games[2], 'arena')}")["input_ids"]])
    whole = player.model(ids).logits[0].exp()
    for length in range(1, ids.shape[1]):
        torch.testing.assert_close(
            player.model(ids[:, :length], logits_to_keep=1).logits[0, 0].exp(), whole[length - 1]
        )
