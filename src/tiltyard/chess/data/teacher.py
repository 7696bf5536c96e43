"""Label positions with an engine's values for their best moves, on every core and through a cache.

The labels of N positions are an int16 array (N, 4, moves), best move first:

    PAIR      the move, as origin * 64 + target, or -1 in an unused column
    VALUE     its value in centipawns, or -MATE in an unused column
    REPLY     the opponent's best reply in the same form, or -1 if the search ended before one
    PROMOTED  the best piece to promote to, or 0

python-chess takes longer to parse an engine's lines than a shallow search takes to write them, so they are read here.
"""

import io
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

import chess
import numpy as np

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.games import cache_folder
from tiltyard.chess.data.positions import fens
from tiltyard.chess.stockfish import find_stockfish, uci_engine
from tiltyard.core import safe_files
from tiltyard.core.console import progress
from tiltyard.core.disk import CannotWrite
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.cache.entries import warn_unwritable

# The rows of a position's labels.
PAIR, VALUE, REPLY, PROMOTED = range(4)
Column = tuple[int, int, int, int]
MATE = 30_000
"""The value of a mate in centipawns, less 100 for each move that it takes. Any other value is within half of this."""

# Part of the cache's key. Raise it when a change here would label a position differently.
_FORMAT = 2
# An engine starts each chunk afresh, so a label does not depend on the number of cores or on an interruption.
_CHUNK_SIZE = 8192
# With this few pieces a search is cheap, and a shallow one cannot see the mate.
_ENDGAME_PIECES = 8
_ENDGAME_EXTRA_DEPTH = 2
# A deep search goes this many plies further, for only this many moves.
_DEEP_EXTRA_DEPTH = 5
_DEEP_MOVES = 3
# A pawn becomes a queen unless another piece is better by this many centipawns.
_UNDERPROMOTION_MARGIN = 200
# A line's score, its first move with any promotion, and the reply to that.
_INFO_LINE = re.compile(rb"score (cp|mate) (-?\d+) [^\n]*? pv (\w{4})([qrbn]?)(?: (\w{4}))?")
_PIECE_OF_LETTER = {b"": 0} | {chess.piece_symbol(piece).encode(): piece for piece in chess.PIECE_TYPES}
_PAIR_OF_MOVE = {"".join(squares).encode(): pair for pair, squares in enumerate(product(chess.SQUARE_NAMES, repeat=2))}


class TeacherEngine:
    """A UCI engine that values the best `moves` moves of a position, by a search of `depth` plies."""

    def __init__(self, name: str, depth: int, moves: int, cache: Path | None = None) -> None:
        self.program = find_stockfish(name, flag="--teacher")
        self.depth = depth
        self.moves = moves
        self.folder = cache_folder(cache) / "labels"
        self._cache_error: CannotWrite | None = None
        with uci_engine(self.program, flag="--teacher") as engine:
            self.name = engine.id.get("name", name)
            if "MultiPV" not in engine.options:
                raise TiltyardError(f"--teacher: {self.name} cannot value several moves (MultiPV). Use Stockfish.")

    def label(self, positions: Array, deep: bool = False) -> Array:
        """Return the (N, 4, moves) labels of a table of positions. A `deep` search values only a few of the moves."""
        chunks = np.split(positions, range(_CHUNK_SIZE, len(positions), _CHUNK_SIZE))
        pool = ThreadPoolExecutor(os.cpu_count())
        labelled = []
        try:
            with progress(f"labelling with {self.name}", len(chunks)) as advance:
                for labels in pool.map(partial(self._label_chunk, deep=deep), chunks):
                    labelled.append(labels)
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
        if self._cache_error:
            warn_unwritable("these positions will be labelled again next time", self._cache_error)
        return np.concatenate(labelled)

    def _label_chunk(self, positions: Array, deep: bool) -> Array:
        """Return a chunk's labels from the cache, or else search for them and store them."""
        is_endgame = (positions["cells"] != 0).sum(axis=1) <= _ENDGAME_PIECES
        depths = self.depth + _ENDGAME_EXTRA_DEPTH * is_endgame + _DEEP_EXTRA_DEPTH * deep
        moves = min(self.moves, _DEEP_MOVES) if deep else self.moves
        queries = [
            f"position fen {fen}\ngo depth {depth}\n" for fen, depth in zip(fens(positions), depths, strict=True)
        ]
        cache_file = self.folder / f"{digest(_FORMAT, self.name, self.moves, moves, queries)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(cache_file, allow_pickle=False))

        labels = self._search(queries, moves)
        buffer = io.BytesIO()
        np.save(buffer, labels, allow_pickle=False)
        try:
            safe_files.put(cache_file, buffer.getvalue(), None)
        except CannotWrite as error:
            self._cache_error = error
        return labels

    def _search(self, queries: Sequence[str], moves: int) -> Array:
        """Return the labels that a fresh engine gives to the best `moves`, for one UCI query to each position."""
        labels = np.zeros((len(queries), 4, self.moves), np.int16)
        labels[:, [PAIR, REPLY]] = -1
        labels[:, VALUE] = -MATE
        if not queries:
            return labels
        with self._engine_process() as engine:
            self._ask(engine, f"uci\nsetoption name MultiPV value {moves}\nucinewgame\nisready\n", until=b"readyok")
            for label, query in zip(labels, queries, strict=True):
                output = self._ask(engine, query, until=b"bestmove")
                # The engine lists its moves again at each depth, and only the last list counts.
                last_list = max(0, output.rfind(b"multipv 1 "))
                lines = _INFO_LINE.findall(output, last_list)[:moves]
                columns = _one_for_each_pair([_column(*line) for line in lines])
                if columns:
                    label.T[: len(columns)] = columns
        unlabelled = (labels[:, PAIR, 0] < 0).sum()
        if 2 * unlabelled > len(labels):
            raise TiltyardError(f"--teacher: {self.name} does not report its values as Stockfish does. Use Stockfish.")
        return labels

    @contextmanager
    def _engine_process(self) -> Iterator["subprocess.Popen[bytes]"]:
        # In a session of its own, so that Ctrl-C lets the chunks that are under way reach the cache.
        with subprocess.Popen(
            [self.program], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        ) as engine:
            try:
                yield engine
            finally:
                engine.kill()

    def _ask(self, engine: "subprocess.Popen[bytes]", query: str, until: bytes) -> bytes:
        """Send a query, and return the engine's output up to the end of the line that holds `until`."""
        assert engine.stdin and engine.stdout
        with suppress(BrokenPipeError):
            engine.stdin.write(query.encode())
        output = b""
        while until not in output or not output.endswith(b"\n"):
            more = engine.stdout.read(65536)
            if not more:
                raise TiltyardError(f"{self.name} stopped at `{query.splitlines()[0]}`. Repeat the command to go on.")
            output += more
        return output


def _column(unit: bytes, score: bytes, move: bytes, promotion: bytes, reply: bytes) -> Column:
    """Return the label's column for the parts of an engine's line."""
    return _PAIR_OF_MOVE[move], _centipawns(unit, int(score)), _PAIR_OF_MOVE.get(reply, -1), _PIECE_OF_LETTER[promotion]


def _one_for_each_pair(columns: list[Column]) -> list[Column]:
    """Return the columns with only the best of each pawn's promotions on a square, since the move head has one row."""
    by_pair: dict[int, Column] = {}
    for column in columns:
        by_pair.setdefault(column[PAIR], column)
    for pair, value, reply, promoted in list(by_pair.values()):
        if promoted not in (0, chess.QUEEN):
            # A queen that is not listed is no better than the last move that is.
            queen = next((one for one in columns if (one[PAIR], one[PROMOTED]) == (pair, chess.QUEEN)), columns[-1])
            if value - queen[VALUE] < _UNDERPROMOTION_MARGIN:
                by_pair[pair] = pair, value, reply, chess.QUEEN
    return list(by_pair.values())


def _centipawns(unit: bytes, score: int) -> int:
    """Return a UCI score, which is in centipawns (`cp`) or in moves to mate, on the labels' one scale."""
    if unit == b"cp":
        return max(-MATE // 2, min(MATE // 2, score))
    value = MATE - 100 * min(abs(score), 100)
    return value if score > 0 else -value
