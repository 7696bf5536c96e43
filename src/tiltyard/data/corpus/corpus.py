"""A corpus of any size: surveyed once, tokenised once, and then read from a memory-mapped file.

Everything is cached under a hash of the data's content, so a moved file is not read again and an edited one is.
"""

import hashlib
import heapq
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from tokenizers import Tokenizer

from tiltyard.core import ranks, safe_files
from tiltyard.core.console import progress, say, warn
from tiltyard.core.disk import TEMPORARY, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import present
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.caches import survey_shows_same_text
from tiltyard.core.storage import Damaged, read_record, write_record, write_text
from tiltyard.data.cache.entries import Entry, Layout, SourceFile, home, reader_hash, sweep, warn_unwritable
from tiltyard.data.cache.row_cache import sweep_row_caches
from tiltyard.data.corpus.bpe import train_bpe
from tiltyard.data.corpus.passages import Passage, read_passages, source_files
from tiltyard.data.corpus.windows import Tokens, encode
from tiltyard.data.files.sources import choose_files, file_kind
from tiltyard.data.rows.holdout import holdout_size, set_aside
from tiltyard.data.rows.layouts import ReadReport
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, Source

# The sample that trains the tokenizer and gives the held-out passages. Each passage also counts for its upkeep.
_SAMPLE_BYTES, _UPKEEP = 2**24, 128
_MEGABYTE = 10**6
_VERSION = 1  # Part of every stored run's data hash: raising it stops those runs resuming.
_SURVEY = "survey.json"
_HASH = "[0-9a-f]" * 16
_LAYOUT = Layout(
    index=_SURVEY,
    files=("bpe-[0-9]*.json", f"tokens-{_HASH}.json", f"tokens-{_HASH}.bin"),
)


@dataclass
class CorpusStats:
    """What one pass over a corpus finds."""

    passages: int
    size: int
    """In bytes, held-out passages included."""
    held: list[tuple[int, str, bool]]
    """Each held-out passage's number, its text, and whether it ends a document."""
    sample: list[str]
    prompts: list[str]
    """Hashes of the sample's prompts."""
    dropped: list[str]
    text_hash: str
    """Of every passage as it was read."""

    def has_the_text_of(self, stored: dict[str, Any]) -> bool:
        """Tell whether a stored survey saw the same passages, and held out the same ones."""
        own = json.loads(json.dumps(asdict(self)))
        compared = ["passages", "size", "held", "sample"]
        return all(own[name] == stored.get(name) for name in compared) and survey_shows_same_text(stored, own)


class Corpus:
    """A corpus and its entry in the cache. Where that cannot be written, what it lacks is made for this run alone."""

    def __init__(
        self, source: Source, settings: ReadSettings, holdout: float | None, seed: int, cache: Path | None
    ) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source  # It is read more than once.
        self.settings = settings
        self.dropped = ReadReport()
        content, sources = self._content()
        self.key = digest(_VERSION, content, settings.only(ReadSettings).identity(), holdout, seed)
        self.folder = (cache.expanduser() if cache else home("corpora")) / self.key
        self._entry = Entry(self.folder, _LAYOUT, sources)
        self._cache_holds = True
        """False if the entry's tokens are of other text, and could not be deleted."""
        sweep_corpora(self.folder.parent)
        sweep_row_caches()
        with self._entry.locked(), ranks.alone():
            self.survey = self._current_survey(holdout, seed)
        self.held_out = [Passage(text, ends) for _, text, ends in self.survey.held]
        for line in self.survey.dropped:
            warn(f"dropped {line}.")

    def tokenizer(self, size: int) -> Tokenizer:
        """A tokenizer that was trained on none of the held-out text."""
        path = self.folder / f"bpe-{size}.json"
        with self._entry.locked(), ranks.alone():
            if self._cache_holds and os.access(path, os.R_OK):
                return Tokenizer.from_file(str(path))
            say(f"Training a tokenizer of up to {size:,} tokens.")
            saved = train_bpe(self.survey.sample, size).to_str()
            if not self._entry.refusal:
                write_text(path, saved, cached=True)
        return Tokenizer.from_str(saved)

    def tokens(self, tokenizer: Any) -> Tokens:
        """All but the held-out passages, mapped from disk."""
        name = digest(tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id)
        path = self.folder / f"tokens-{name}.bin"
        facts = path.with_suffix(".json")
        dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")

        def write(file: IO[bytes]) -> None:
            file.writelines(ids.astype(dtype).tobytes() for ids in encode(self._training(), tokenizer))
            file.flush()

        with self._entry.locked(), ranks.alone():
            if self._cache_holds and _is_whole(path, facts):
                say(f"Reusing the tokens in {self.folder}.")
            elif self._entry.refusal:
                warn_unwritable("the tokens go to a temporary file", self._entry.refusal)
                with writing(TEMPORARY), TemporaryFile() as temporary:
                    write(temporary)
                    return np.memmap(temporary, dtype, "r")
            else:
                with safe_files.replacing(path) as file:
                    write(file)
                write_record(facts, {"bytes": path.stat().st_size}, cached=True)
            return np.memmap(path, dtype, "r")

    def _current_survey(self, holdout: float | None, seed: int) -> CorpusStats:
        """Return the stored survey if this very code made it, and otherwise read the data.

        The key is the data's hash in every stored run, so it cannot change with the reader. Instead, the tokens that
        another reader made are kept only if this one finds the same text.
        """
        path = self.folder / _SURVEY
        stored: dict[str, Any] = {}
        with suppress(OSError, Damaged):
            stored = read_record(path)
        if stored.get("reader") == reader_hash():
            return CorpusStats(**stored["survey"])
        survey = self._survey(holdout, seed)
        same_text = survey.has_the_text_of(stored.get("survey", {}))
        if self._entry.refusal:
            self._cache_holds = same_text
            return survey
        if not same_text:
            for outdated in present(self.folder, _LAYOUT.files):
                outdated.unlink()
        record = {"reader": reader_hash(), "survey": asdict(survey)}
        write_record(path, record, cached=True)
        return survey

    def _read(self, dropped: ReadReport | None = None) -> Iterator[Passage]:
        return read_passages(self.source, self.settings, dropped or ReadReport(quiet=True))

    def _content(self) -> tuple[Any, list[SourceFile]]:
        """Return what identifies the data, and the files that hold it."""
        if files := source_files(self.source):
            # Only the split that is read counts.
            chosen = choose_files(str(self.source), self.settings.split, self.dropped) if files[1:] else files
            sources = [SourceFile.of(file) for file in chosen]
            return [(file_kind(file), source.sha256) for file, source in zip(chosen, sources, strict=True)], sources
        content = hashlib.sha256()
        for passage in self._read():
            content.update(hashlib.sha256(passage.text.encode()).digest())
        return content.hexdigest(), []

    def _survey(self, holdout: float | None, seed: int) -> CorpusStats:
        say("Reading the data.")
        dropped = self.dropped
        sample = _Sample(self._read(dropped), seed)
        if not sample.passages:
            name = self.settings._name_source(self.source)
            raise TiltyardError(f"{name} has no text to train on. {'; '.join(dropped.lines()) or 'It is empty'}.")
        size = holdout_size(holdout, sample.passages)
        rows = {number: passage.row or Row(text=passage.text) for number, passage in sample.whole.items()}
        if len(rows) < sample.passages and size > len(rows) // 2:
            if holdout is not None:
                raise TiltyardError(
                    f"--holdout {holdout:g} asks for {size:,} passages, and at most {len(rows) // 2:,} of this corpus "
                    "can be held out. Lower it, or give a file of your own as --eval-data."
                )
            size = len(rows) // 2
        chosen = {id(row) for row in set_aside(list(rows.values()), size, seed)[1]}
        held = {number for number, row in rows.items() if id(row) in chosen}
        rest = [passage for number, passage in sample.kept.items() if number not in held]
        return CorpusStats(
            sample.passages,
            sample.size,
            [(number, sample.kept[number].text, sample.kept[number].ends) for number in sorted(held)],
            [passage.text for passage in rest],
            sorted({key for passage in rest if passage.row for key in passage.row.prompt_keys()}),
            dropped.lines(),
            sample.text_hash.hexdigest(),
        )

    def _training(self) -> Iterator[Passage]:
        held, size = {number for number, _, _ in self.survey.held}, 0
        with progress("tokenise (MB)", math.ceil(self.survey.size / _MEGABYTE)) as advance:
            for number, passage in enumerate(self._read()):
                before, size = size, size + passage.size
                if done := math.ceil(size / _MEGABYTE) - math.ceil(before / _MEGABYTE):
                    advance(done)
                # Where a document's last passage is held out, the document still ends.
                yield Passage("", passage.ends) if number in held else passage
        if size != self.survey.size:
            raise TiltyardError("The data changed while it was being read. Repeat the command.")


def sweep_corpora(root: Path | None = None) -> None:
    """Delete the stale entries of the cache of corpora, which is in its usual place unless `root` is given."""
    sweep(root or home("corpora"), _LAYOUT)


def _is_whole(tokens: Path, facts: Path) -> bool:
    """Tell whether a file of tokens has the size that was recorded for it."""
    with suppress(OSError, Damaged):
        return bool(read_record(facts)["bytes"] == tokens.stat().st_size)
    return False


class _Sample:
    """The passages with the lowest hashes. That is a uniform sample, and equal passages or prompts enter together."""

    def __init__(self, passages: Iterable[Passage], seed: int) -> None:
        self.passages = self.size = 0
        self.text_hash = hashlib.sha256()
        heap: list[tuple[int, int, Passage]] = []
        load, ceiling = 0, math.inf
        for number, passage in enumerate(passages):
            self.passages, self.size = number + 1, self.size + passage.size
            self.text_hash.update(f"{len(passage.text)} {passage.ends} {passage.text}".encode())
            key = next(passage.row.prompt_keys()) if passage.row else " ".join(passage.text.casefold().split())
            rank = int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8])
            if rank < ceiling:
                heapq.heappush(heap, (-rank, number, passage))
                load += passage.size + _UPKEEP
            while load > _SAMPLE_BYTES and len(heap) > 1:
                highest, _, dropped = heapq.heappop(heap)
                load, ceiling = load - dropped.size - _UPKEEP, -highest
        heap.sort(key=lambda entry: entry[1])
        self.kept = {number: passage for _, number, passage in heap}
        self.whole = {number: passage for rank, number, passage in heap if -rank < ceiling}
        """Those with no twin outside the sample."""
