"""Find and start Stockfish or another UCI engine, which training uses as a teacher and evaluation as an opponent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chess.engine

from tiltyard.core.errors import TiltyardError, first_line


def find_stockfish(name: str | Path | None = None, flag: str = "--stockfish") -> str:
    """Return the absolute path of the program `name`, or of Stockfish. An error tells the user to set `flag`."""
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/games"])
    program = shutil.which(os.path.expanduser(name or "stockfish"), path=search_path)  # noqa: PTH111 (Path drops a ./)
    if program:
        return str(Path(program).absolute())
    problem = f"{name} is not a program" if name else "Stockfish is not on PATH or in /usr/games"
    message = f"{problem}. Install it (apt-get install stockfish), or give its path to {flag}."
    if flag == "--stockfish":
        message += " With --games 0, none is needed."
    raise TiltyardError(message)


@contextmanager
def uci_engine(program: str, flag: str = "--stockfish") -> Iterator[chess.engine.SimpleEngine]:
    """Run an engine for the length of a block. If it fails, the error tells the user to check `flag`."""
    try:
        with chess.engine.SimpleEngine.popen_uci(program, timeout=60) as engine:
            yield engine
    except (chess.engine.EngineError, TimeoutError) as error:
        raise TiltyardError(f"{program} failed as an engine: {first_line(error)}. Check {flag}.") from error
