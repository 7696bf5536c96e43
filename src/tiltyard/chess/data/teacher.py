"""An engine's values for the best moves of many positions, made on every core and kept in a cache.

python-chess takes longer to parse an engine's lines than a shallow search takes to write them, so they are read here.
"""

import io
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import chess
import numpy as np

from tiltyard.chess.data.boards import Array
from tiltyard.chess.data.games import cache_folder
from tiltyard.chess.data.positions import fens
from tiltyard.chess.playing.opponents import find_stockfish, uci_engine
from tiltyard.core import owned
from tiltyard.core.console import progress
from tiltyard.core.disk import CannotWrite
from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.cache import warn_unwritable

MATE = 30_000
"""In hundredths of a pawn, less 100 for each move that the mate takes."""
# Raise it when a change here would label a position differently.
_FORMAT = 1
# An engine starts each chunk afresh, so a label does not depend on the number of cores or on an interruption.
_CHUNK = 8192
# With this few pieces a search is cheap, and a shallow one cannot see the mate.
_ENDING_PIECES, _ENDING_PLIES = 8, 2
_LINE = re.compile(rb"score (cp|mate) (-?\d+) [^\n]*?pv ([a-h][1-8][a-h][1-8])q?\s")
_PAIRS = {
    f"{origin}{target}".encode(): at
    for at, (origin, target) in enumerate((one, other) for one in chess.SQUARE_NAMES for other in chess.SQUARE_NAMES)
}


class Teacher:
    def __init__(self, name: str, depth: int, moves: int, cache: Path | None = None) -> None:
        self.program, self.depth, self.moves = find_stockfish(name, "--teacher"), depth, moves
        self._refusal: CannotWrite | None = None
        with uci_engine(self.program, "--teacher") as engine:
            self.name, self.folder = engine.id.get("name", name), cache_folder(cache) / "labels"
            if "MultiPV" not in engine.options:
                raise TiltyardError(f"--teacher: {self.name} cannot value several moves (MultiPV). Use Stockfish.")

    def label(self, places: Array) -> Array:
        """(N, 2, moves): origin * 64 + target, then the value, best first. Spare places hold -1 and -MATE.

        A pawn promotes to a queen alone, since the model's head cannot tell promotions apart.
        """
        chunks, pool = np.split(places, range(_CHUNK, len(places), _CHUNK)), ThreadPoolExecutor(os.cpu_count())
        found = []
        try:
            with progress(f"labelling with {self.name}", len(chunks)) as advance:
                for labels in pool.map(self._cached, chunks):
                    found.append(labels)
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
        if self._refusal:
            warn_unwritable("these positions will be labelled again next time", self._refusal)
        return np.concatenate(found)

    def _cached(self, places: Array) -> Array:
        depths = self.depth + _ENDING_PLIES * ((places["cells"] != 0).sum(1) <= _ENDING_PIECES)
        asks = [f"position fen {fen}\ngo depth {depth}\n" for fen, depth in zip(fens(places), depths, strict=True)]
        kept = self.folder / f"{digest(_FORMAT, self.name, self.moves, asks)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(kept, allow_pickle=False))
        np.save(stored := io.BytesIO(), labels := self._search(asks), allow_pickle=False)
        try:
            owned.put(kept, stored.getvalue(), None)
        except CannotWrite as refusal:
            self._refusal = refusal
        return labels

    def _search(self, asks: Sequence[str]) -> Array:
        labels = np.empty((len(asks), 2, self.moves), np.int16)
        labels[:, 0], labels[:, 1] = -1, -MATE
        with self._running() as engine:
            self._ask(engine, f"uci\nsetoption name MultiPV value {self.moves}\nucinewgame\nisready\n", b"readyok")
            for row, ask in zip(labels, asks, strict=True):
                said = self._ask(engine, ask, b"bestmove")
                lines = _LINE.findall(said, max(0, said.rfind(b"multipv 1 ")))[: self.moves]
                row[0, : len(lines)] = [_PAIRS[move] for _, _, move in lines]
                row[1, : len(lines)] = [_value(kind, int(number)) for kind, number, _ in lines]
        if 2 * (labels[:, 0, 0] < 0).sum() > len(labels):
            raise TiltyardError(f"--teacher: {self.name} does not report its values as Stockfish does. Use Stockfish.")
        return labels

    @contextmanager
    def _running(self) -> Iterator["subprocess.Popen[bytes]"]:
        pipes = subprocess.PIPE
        # In a session of its own, so that Ctrl-C lets the chunks that are under way reach the cache.
        with subprocess.Popen([self.program], 0, stdin=pipes, stdout=pipes, start_new_session=True) as engine:
            try:
                yield engine
            finally:
                engine.kill()

    def _ask(self, engine: "subprocess.Popen[bytes]", text: str, until: bytes) -> bytes:
        assert engine.stdin and engine.stdout
        said = b""
        with suppress(BrokenPipeError):
            engine.stdin.write(text.encode())
        while until not in said or not said.endswith(b"\n"):
            if not (more := engine.stdout.read(65536)):
                raise TiltyardError(f"{self.name} stopped at `{text.splitlines()[0]}`. Repeat the command to go on.")
            said += more
        return said


def _value(kind: bytes, number: int) -> int:
    if kind == b"cp":
        return max(-MATE // 2, min(MATE // 2, number))
    return (MATE - 100 * min(abs(number), 100)) * (1 if number > 0 else -1)
