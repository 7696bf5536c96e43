"""A UCI engine that values a move by what it takes, so that tests need no Stockfish."""

import sys

ENGINE = """#!{python}
import sys, chess
for line in sys.stdin:
    command, *words = line.split()
    if command == "uci":
        print("id name {name}\\n{options}uciok")
    elif command == "isready":
        print("readyok")
    elif command == "position":
        board = chess.Board(" ".join(words[1:]))
    elif command == "go":
        worth = {{move: 100 * (board.piece_type_at(move.to_square) or 0) for move in board.legal_moves}}
        for at, move in enumerate(sorted(worth, key=worth.get, reverse=True), 1):
            print("info depth 1 multipv", at, "score cp", worth[move], "nodes 1 pv", move)
        print("bestmove", move)
    elif command == "quit":
        break
    sys.stdout.flush()
"""


def engine_at(path, name="Taker", options="option name MultiPV type spin default 1 min 1 max 500\\n"):
    path.write_text(ENGINE.format(python=sys.executable, name=name, options=options))
    path.chmod(0o755)
    return str(path)
