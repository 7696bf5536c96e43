"""Read distinct, legal games from PGN files, the challenge's text and Parquet files, or a Hub data set.

Every game is replayed to check it, and comes out as one string in the challenge's notation. Replaying is slow, so a
large result is cached by the content of its source.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import chess
import zstandard
from huggingface_hub import constants

from tiltyard.chess.data.notation import normalise_game
from tiltyard.chess.data.pgn import PgnGame, read_pgn
from tiltyard.core import ranks
from tiltyard.core.console import counted, say, warn
from tiltyard.core.disk import CannotWrite
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.storage import Damaged, read_record, write_record
from tiltyard.data.cache.entries import warn_unwritable
from tiltyard.data.files.records import Record, column_key, limited_lines, open_text
from tiltyard.data.files.sources import choose_files, file_kind, read_file, read_records
from tiltyard.data.read_report import ReadReport
from tiltyard.data.settings import Source
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import ModelRef

_SUFFIXES = (".pgn", ".zst", ".txt", ".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".xlsx")
# Values of PGN's Variant tag that mean ordinary chess.
_STANDARD_VARIANTS = ("", "standard", "chess", "normal", "classical", "from position")
# Part of the cache's key. Raise it when a change here would read the same input differently.
_READER_VERSION = 3
_MIN_GAMES_TO_CACHE = 1000
_GAMES_BETWEEN_NOTICES = 20_000


@dataclass
class Games:
    """The usable games of a source, and an account of the rest."""

    games: list[str]
    """As the challenge's data set spells them."""
    skipped: list[str]
    """A sentence for each reason, with its count and its first case."""


@dataclass
class _RawGame:
    """A game that has been found in a source, and not yet replayed."""

    where: str
    replay: Callable[[], str]
    """Returns the game as the data set spells it, or raises ValueError."""


class _UnusableGame(ValueError):
    """A game that is not broken, and is of no use."""


def read_games(source: Source, split: str | None = None, limit: int | None = None, cache: Path | None = None) -> Games:
    """Return the games in `source`, and warn of those skipped. `limit` stops after that many games, usable or not."""
    result = ranks.on_main(lambda: _read_through_cache(source, split, limit, cache))
    if not result.games:
        name = source if isinstance(source, str | Path) else "The data"
        reasons = "".join(f"{line} " for line in result.skipped)
        raise TiltyardError(f"{name} holds no usable game. {reasons}Give standard games from the starting position.")
    for line in result.skipped:
        warn(line)
    return result


def cache_folder(cache_dir: Path | None) -> Path:
    """Return the folder for cached games and labels: `cache_dir`, or one in the Hugging Face cache."""
    return cache_dir or Path(constants.HF_ASSETS_CACHE, "tiltyard")


def split_holdout(games: list[str], size: int, seed: int) -> tuple[list[str], list[str]]:
    """Return the games to train on, and `size` held out. The choice does not depend on the order of the games."""
    held_out = sorted(games, key=lambda game: digest(seed, game))[:size]
    held_out_set = set(held_out)
    return [game for game in games if game not in held_out_set], held_out


def without_trained(model: ModelRef, games: list[str]) -> list[str]:
    """Return those of `games` that the model was not trained on, by the record in its folder."""
    trained_hashes = Lineage.of(model).prompts
    return [game for game in games if digest(game) not in trained_hashes]


def _read_through_cache(source: Source, split: str | None, limit: int | None, cache: Path | None) -> Games:
    dropped = ReadReport()
    files = choose_files(str(source), split, dropped, _SUFFIXES) if isinstance(source, str | Path) else []
    raw_games: Iterable[_RawGame]
    if files:
        content_hash = digest([(str(file), file_hash(file)) for file in files])
        raw_games = (game for file in files for game in _games_in_file(file, dropped))
    else:
        records = list(islice(read_records(source, ["text"], split, dropped=dropped), limit))
        content_hash = digest([digest(record) for record in records])
        raw_games = map(_game_in_record, records)

    cache_file = cache_folder(cache) / f"games-{digest(_READER_VERSION, content_hash, limit)}.json"
    with suppress(FileNotFoundError, Damaged):
        cached = read_record(cache_file)
        return Games(cached["games"], cached["skipped"])

    result = _replay_all(islice(raw_games, limit))
    result.skipped += [f"Skipped {line}." for line in dropped.lines()]
    if len(result.games) >= _MIN_GAMES_TO_CACHE:
        try:
            write_record(cache_file, vars(result), cached=True)
        except CannotWrite as error:
            warn_unwritable("the games will be read again next time", error)
    return result


def _replay_all(raw_games: Iterable[_RawGame]) -> Games:
    """Keep each distinct, legal game, and count the others by their reason."""
    games: dict[str, None] = {}  # A set that keeps its order.
    skip_counts: Counter[str] = Counter()
    first_cases: dict[str, str] = {}

    def skip(reason: str, case: str) -> None:
        skip_counts[reason] += 1
        first_cases.setdefault(reason, case.rstrip("."))

    for number, raw_game in enumerate(raw_games, start=1):
        try:
            game = raw_game.replay()
        except _UnusableGame as error:
            skip(str(error), raw_game.where)
        except ValueError as error:
            skip("broken", f"{raw_game.where}: {error}")
        else:
            if not game:
                skip("empty", raw_game.where)
            elif game in games:
                skip("a repeat of an earlier one", raw_game.where)
            else:
                games[game] = None
        if number % _GAMES_BETWEEN_NOTICES == 0:
            say(f"Read {number:,} games.")

    skipped = [
        f"Skipped {counted(count, 'game')} as {reason}; the first is at {first_cases[reason]}."
        for reason, count in skip_counts.items()
    ]
    return Games(list(games), skipped)


def _games_in_file(path: Path, dropped: ReadReport) -> Iterator[_RawGame]:
    suffix = file_kind(path)
    if suffix not in _SUFFIXES:
        raise TiltyardError(f"{path}: cannot tell its format. Name it with one of {', '.join(_SUFFIXES)}.")
    if suffix not in (".pgn", ".zst"):
        yield from map(_game_in_record, read_file(path, ["text"], by_line=True, dropped=dropped))
        return
    open_pgn = open_text if suffix == ".pgn" else partial(zstandard.open, mode="rt", encoding="utf-8", errors="replace")
    try:
        with open_pgn(path) as file:
            for game in read_pgn(limited_lines(file, path)):
                if game.words and "\0" in game.words[0]:
                    raise TiltyardError(f"{path} is binary, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
                yield _RawGame(f"{path}, line {game.line}", partial(_replay_pgn, game))
    except (OSError, EOFError, ValueError, zlib.error, zstandard.ZstdError) as error:
        raise TiltyardError(f"{path} cannot be read as PGN: {first_line(error)}. Save or fetch it again.") from error


def _replay_pgn(game: PgnGame) -> str:
    if game.tags.get("variant", "").strip().lower() not in _STANDARD_VARIANTS:
        raise _UnusableGame("a variant")
    # A FEN's first three fields are the pieces, the side to move and the rights to castle.
    start = game.tags.get("fen", "").split()[:3]
    if start and start != chess.STARTING_FEN.split()[:3]:
        raise _UnusableGame("played from a set-up position")
    return game.spelled()


def _game_in_record(record: Record) -> _RawGame:
    return _RawGame(record.where, partial(_replay_record, record))


def _replay_record(record: Record) -> str:
    if record.fault:
        raise ValueError(record.fault)
    fields = {column_key(name): value for name, value in record.fields.items()}
    if "text" not in fields:
        raise ValueError(f"it has no column named text, only {', '.join(fields)}")
    return normalise_game("" if fields["text"] is None else str(fields["text"]))
