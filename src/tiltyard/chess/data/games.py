"""From PGN files, the challenge's text and Parquet, or a Hub data set to distinct, legal games."""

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

from tiltyard.chess.data.notation import checked
from tiltyard.chess.data.pgn import PgnGame, read_pgn
from tiltyard.core import ranks
from tiltyard.core.console import counted, say, warn
from tiltyard.core.disk import CannotWrite
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest, file_hash
from tiltyard.core.storage import Damaged, read_record, write_record
from tiltyard.data.cache import warn_unwritable
from tiltyard.data.dropped import Dropped
from tiltyard.data.files.records import Record, column_key, limited_lines, open_text
from tiltyard.data.files.sources import choose_files, file_kind, read_file, read_records
from tiltyard.data.settings import Source
from tiltyard.models.lineage import Lineage
from tiltyard.models.locate import Located

_SUFFIXES = (".pgn", ".zst", ".txt", ".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".xlsx")
_STANDARD = ("", "standard", "chess", "normal", "classical", "from position")
# Raise it when a change here would read the same input differently.
_READER = 3
_CACHED_FROM, _NOTICE_EVERY = 1000, 20_000
# Where a game stands, and a function that spells it or raises ValueError.
Entry = tuple[str, Callable[[], str]]


@dataclass
class Games:
    games: list[str]
    """As the challenge's data set spells them."""
    skipped: list[str]
    """A sentence for each reason, with its count and its first case."""


class _Skip(ValueError):
    """A game that is not broken, and is of no use."""


def read_games(source: Source, split: str | None = None, limit: int | None = None, cache: Path | None = None) -> Games:
    """`limit` stops after that many games, usable or not. Replaying is slow, so a large result is cached."""
    found = ranks.on_main(lambda: _read(source, split, limit, cache))
    if not found.games:
        name = source if isinstance(source, str | Path) else "The data"
        reasons = "".join(f"{line} " for line in found.skipped)
        raise TiltyardError(f"{name} holds no usable game. {reasons}Give standard games from the starting position.")
    for line in found.skipped:
        warn(line)
    return found


def cache_folder(given: Path | None) -> Path:
    return given or Path(constants.HF_ASSETS_CACHE, "tiltyard")


def set_aside(games: list[str], size: int, seed: int) -> tuple[list[str], list[str]]:
    """(kept, held out). The choice depends on the games and the seed, not on their order."""
    held = sorted(games, key=lambda game: digest(seed, game))[:size]
    lookup = set(held)
    return [game for game in games if game not in lookup], held


def trained_on(model: Located, games: list[str]) -> int:
    """How many of `games` a model's folder remembers from its training."""
    known = Lineage.of(model).prompts
    return sum(digest(game) in known for game in games)


def _read(source: Source, split: str | None, limit: int | None, cache: Path | None) -> Games:
    dropped = Dropped()
    files = choose_files(str(source), split, dropped, _SUFFIXES) if isinstance(source, str | Path) else []
    if files:
        key = digest([(str(file), file_hash(file)) for file in files])
        entries: Iterable[Entry] = (entry for file in files for entry in _in_file(file, dropped))
    else:
        records = list(islice(read_records(source, ["text"], split, dropped=dropped), limit))
        key, entries = digest([digest(record) for record in records]), map(_in_record, records)
    folder = cache_folder(cache)
    stored = folder / f"games-{digest(_READER, key, limit)}.json"
    with suppress(FileNotFoundError, Damaged):
        record = read_record(stored)
        return Games(record["games"], record["skipped"])
    found = _sift(islice(entries, limit))
    found.skipped += [f"Skipped {line}." for line in dropped.lines()]
    if len(found.games) >= _CACHED_FROM:
        try:
            write_record(stored, vars(found), cached=True)
        except CannotWrite as refusal:
            warn_unwritable("the games will be read again next time", refusal)
    return found


def _sift(entries: Iterable[Entry]) -> Games:
    games: dict[str, None] = {}
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for number, (where, spelled) in enumerate(entries, 1):
        try:
            game = spelled()
            if not game or game in games:
                raise _Skip("a repeat of an earlier one" if game else "empty")
            games[game] = None
        except ValueError as error:
            reason, case = (str(error), where) if isinstance(error, _Skip) else ("broken", f"{where}: {error}")
            counts[reason] += 1
            first.setdefault(reason, case.rstrip("."))
        if number % _NOTICE_EVERY == 0:
            say(f"Read {number:,} games.")
    lines = [f"Skipped {counted(counts[why], 'game')} as {why}; the first is at {first[why]}." for why in counts]
    return Games(list(games), lines)


def _in_file(path: Path, dropped: Dropped) -> Iterator[Entry]:
    kind = file_kind(path)
    if kind not in _SUFFIXES:
        raise TiltyardError(f"{path}: cannot tell its format. Name it with one of {', '.join(_SUFFIXES)}.")
    if kind not in (".pgn", ".zst"):
        yield from map(_in_record, read_file(path, ["text"], by_line=True, dropped=dropped))
        return
    try:
        with (
            open_text(path)
            if kind == ".pgn"
            else zstandard.open(path, "rt", encoding="utf-8", errors="replace") as file
        ):
            for game in read_pgn(limited_lines(file, path)):
                if any("\0" in word for word in game.words[:1]):
                    raise TiltyardError(f"{path} is binary, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
                yield f"{path}, line {game.line}", partial(_from_pgn, game)
    except (OSError, EOFError, ValueError, zlib.error, zstandard.ZstdError) as error:
        raise TiltyardError(f"{path} cannot be read as PGN: {first_line(error)}. Save or fetch it again.") from error


def _from_pgn(game: PgnGame) -> str:
    if game.tags.get("variant", "").strip().lower() not in _STANDARD:
        raise _Skip("a variant")
    if game.tags.get("fen", "").split()[:3] not in ([], chess.STARTING_FEN.split()[:3]):
        raise _Skip("played from a set-up position")
    return game.spelled()


def _in_record(record: Record) -> Entry:
    def spelled() -> str:
        fields = {column_key(name): value for name, value in record.fields.items()}
        if record.fault or "text" not in fields:
            raise ValueError(record.fault or f"it has no column named text, only {', '.join(fields)}")
        return checked("" if fields["text"] is None else str(fields["text"]))

    return record.where, spelled
