from random import Random

import pytest

chess = pytest.importorskip("chess")

# Castling on both wings, once with check; en passant; promotions, one with a capture and one with check; and mate.
SPECIAL = [
    "e4 a6 e5 d5 exd6 Nf6 dxc7 e6 cxb8=N Be7 Nf3 O-O Nc3 Rxb8 d3 h6 Be3 b5 Qd2 b4 O-O-O bxc3 Kb1 cxd2 a3 Qa5 Rc1 d1=R",
    "d4 e5 dxe5 d6 exd6 Qxd6 Qxd6 Bxd6 Nc3 Bb4 Bf4 Kd7 O-O-O+",
    "h4 g5 hxg5 Bg7 g6 Nf6 gxh7 Ng8 hxg8=Q+ Rxg8",
    "f3 e5 g4 Qh4#",
]


@pytest.fixture(scope="session")
def games():
    """Lists of moves: the games above, then random ones."""
    found = []
    for line in SPECIAL:
        board = chess.Board()
        found.append([board.push_san(word) for word in line.split()])
    for seed in range(24):
        board, random = chess.Board(), Random(seed)
        while board.ply() < 20 + 8 * seed and not board.is_game_over():
            board.push(random.choice(list(board.legal_moves)))
        found.append(board.move_stack)
    return found


@pytest.fixture(scope="session")
def data(games, tmp_path_factory):
    from tiltyard.chess.data.notation import spell

    path = tmp_path_factory.mktemp("games") / "games.txt"
    path.write_text("".join(f"{spell(moves[:40])}\n" for moves in games))
    return path


@pytest.fixture(scope="session")
def tiny_shape():
    return {"width": 32, "layers": 1, "heads": 1, "mlp": 32, "batch_size": 4, "precision": "fp32", "cpu": True}


@pytest.fixture(scope="session")
def entries(data, tiny_shape, tmp_path_factory):
    """A briefly trained entry of each preset."""
    from tiltyard.chess import train

    steps = {"board": 60, "template": 3}
    return {
        preset: train(
            data, tmp_path_factory.mktemp(preset), preset=preset, max_steps=count, holdout=8, **tiny_shape
        ).out
        for preset, count in steps.items()
    }
