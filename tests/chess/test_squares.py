from random import Random

import chess
import numpy as np
import pytest
import torch

from tiltyard.chess.data.boards import plies_of
from tiltyard.chess.data.notation import spell
from tiltyard.chess.data.positions import boards_of, cells_with_castling, fens, positions_in
from tiltyard.chess.data.selection import begins_combination, sample_positions, with_knight_promotion
from tiltyard.chess.models.entry import save_entry
from tiltyard.chess.models.model import PAIRS
from tiltyard.chess.models.squares import Geometry, SquareNetwork, SquaresConfig, SquaresModel, repeating_pairs
from tiltyard.chess.models.tokenizer import spelled_tokenizer
from tiltyard.chess.playing.match import board_after
from tiltyard.chess.playing.player import Player
from tiltyard.chess.training.augmentation import augment, pretend_repetitions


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
    positions, again, other = (np.concatenate(sample_positions(plies, 600, seed)) for seed in (0, 0, 1))
    assert_true(positions)
    assert len(set(fens(positions))) == len(positions) == 600
    assert np.array_equal(positions, again) and not np.array_equal(positions, other)


def plies_from(text):
    board = chess.Board()
    return plies_of(spell([board.push_san(move) for move in text.split()]))


def test_a_combination_wins_material_later_or_mates_and_an_exchange_is_none():
    games = [
        plies_from("d4 e6 c4 Nc6 a3 Nb4 h3 h6 g3 g6"),  # The knight is left hanging, and is never taken.
        plies_from("e4 c6 d4 d6 Bg5 Qa5+ c3 Qxg5 Nf3 Qh5 Be2"),  # A check forks the bishop.
        plies_from("e4 d5 exd5 Qxd5 Nc3 Qa5 d4 c6"),
        plies_from("f3 e5 g4 Qh4#"),
    ]
    found = begins_combination(positions_in(games), list(map(len, games)))
    assert np.flatnonzero(found).tolist() == [10 + 5, 10 + 11 + 8 + 3]


def test_a_placed_pawn_gives_check_as_a_knight(plies):
    positions = with_knight_promotion(positions_in(plies), np.random.default_rng(0))
    assert len(positions) > 10
    assert_true(positions)
    for board in map(chess.Board, fens(positions)):
        knights = (move for move in board.pseudo_legal_moves if move.promotion == chess.KNIGHT)
        assert any(map(board.gives_check, knights))


def test_attackers_are_python_chesss(plies):
    positions = positions_in(plies)[::23]
    boards = boards_of(positions)
    for fen, own, enemies in zip(fens(positions), boards.attackers(), boards.passed().attackers(), strict=True):
        board = chess.Board(fen)
        for square in chess.SQUARES:
            for colour, kinds in ((chess.WHITE, own[square]), (chess.BLACK, enemies[square ^ 56])):
                assert {*np.flatnonzero(kinds) + 1} == set(map(board.piece_type_at, board.attackers(colour, square)))


def test_the_repeating_moves_are_python_chesss():
    text = "e3 e6 Ke2 Ke7 Nf3 Nf6 Ng1 Ng8 Nc3 Nc6 Nb1 Nf6 Nf3 Nb8 Ng1 Ng8 Kf3 Kf6 Ke2 Ke7 a3"
    found = repeating_pairs(torch.tensor(cells_with_castling(boards_of(positions_in([plies_from(text)]))))[None], 3)[0]
    board, expected = chess.Board(), []
    for played in text.split():
        expected.append(set())
        for move in list(board.legal_moves):
            flip = 0 if board.turn else 56
            board.push(move)
            if board.is_repetition(2):
                expected[-1].add((move.from_square ^ flip) * 64 + (move.to_square ^ flip))
            board.pop()
        board.push_san(played)
    legal = [
        set(np.dot(np.transpose(boards_of(one[None]).legal_moves()[1:]), [64, 1]))
        for one in positions_in([plies_from(text)])
    ]
    marked = [set(np.array(PAIRS)[row.numpy()]) & moves for row, moves in zip(found, legal[3:], strict=True)]
    assert marked == expected[3:] and sum(map(len, marked)) > 5


def test_a_varied_position_keeps_its_moves(plies):
    positions = np.concatenate(sample_positions(plies, 600, 0))
    labels = np.full((600, 4, 2), -1, np.int16)
    labels[:, 0, 0] = labels[:, 2, 0] = positions["ply"][:, 1:3] @ np.array([64, 1])
    other, moved = augment(positions, labels, np.random.default_rng(0))
    assert_true(other)
    assert np.array_equal(moved[:, 0, 0], other["ply"][:, 1:3] @ np.array([64, 1])) and (moved[:, 0, 1] == -1).all()
    assert np.array_equal(moved[:, 0], moved[:, 2])
    assert np.array_equal(*(np.bincount(boards_of(one).legal_moves()[0]) for one in (positions, other)))
    assert 100 < (moved != labels).any((1, 2)).sum() < 320


@pytest.fixture
def seen(monkeypatch):
    """What the network is given and gives, for each of its passes."""
    passes, forward = [], SquareNetwork.forward
    monkeypatch.setattr(
        SquareNetwork, "forward", lambda self, *given: passes.append((*given, *forward(self, *given))) or passes[-1][3:]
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
            ((*_, logits, doubts),) = seen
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


def test_only_a_quiet_move_of_a_piece_is_taken_for_a_repetition():
    positions = positions_in([plies_from("e4 d5 Nc3 a6 a3")])[[4] * 200]
    labels = np.zeros((200, 4, 3), np.int16)
    labels[:, 0] = chess.C3 * 64 + chess.D5, chess.G1 * 64 + chess.F3, chess.D2 * 64 + chess.D4
    assert pretend_repetitions(positions, labels, np.random.default_rng(0)).any(axis=0).tolist() == [False, True, False]
