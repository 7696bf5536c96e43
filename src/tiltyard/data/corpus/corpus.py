"""A corpus of any size, for pretraining. It is read in three passes, and its tokens are then mapped from a file.

The first pass counts the passages and draws a sample, which gives the held-out passages and trains the tokenizer. The
second finds the near-duplicates of those passages, and the third writes the tokens. Everything is cached under a hash
of the data's content, so a moved file is not read again and an edited one is.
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
from tiltyard.core.console import counted, progress, say, warn
from tiltyard.core.disk import TEMPORARY, writing
from tiltyard.core.errors import TiltyardError
from tiltyard.core.filenames import present
from tiltyard.core.hashing import digest
from tiltyard.core.migrations.caches import survey_shows_same_text
from tiltyard.core.storage import Damaged, read_record, write_record, write_text
from tiltyard.data.cache.entries import (
    CacheEntry,
    CacheLayout,
    SourceFile,
    default_cache_folder,
    reader_hash,
    sweep,
    warn_unwritable,
)
from tiltyard.data.cache.row_cache import sweep_row_caches
from tiltyard.data.corpus import near_duplicates
from tiltyard.data.corpus.bpe import train_bpe
from tiltyard.data.corpus.passages import Passage, read_passages, source_files
from tiltyard.data.corpus.windows import Tokens, encode
from tiltyard.data.files.sources import choose_files, file_kind
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.holdout import holdout_size, set_aside
from tiltyard.data.rows.row import Row
from tiltyard.data.settings import ReadSettings, Source

# The memory that the sample may take. Each passage counts for its text, and for the objects that hold it.
_SAMPLE_BYTES = 2**24
_PASSAGE_OVERHEAD_BYTES = 128
_MEGABYTE = 10**6
_VERSION = 1  # Part of every stored run's data hash: raising it stops those runs resuming.
_STATS_FILE = "survey.json"
_HASH_GLOB = "[0-9a-f]" * 16
_LAYOUT = CacheLayout(
    index=_STATS_FILE,
    files=("bpe-[0-9]*.json", f"tokens-{_HASH_GLOB}.json", f"tokens-{_HASH_GLOB}.bin"),
)


@dataclass
class CorpusStats:
    """What the first two passes over a corpus find. The cache stores it under these names."""

    passages: int
    """The number of passages, with the held-out ones."""
    size: int
    """The bytes of text, with the held-out passages."""
    held: list[tuple[int, str, bool]]
    """Each held-out passage's index, its text, and whether it ends a document."""
    unused: list[int]
    """The indices of the near-duplicates of held-out passages, which are neither trained on nor scored."""
    sample: list[str]
    """The texts that train the tokenizer. None of them is held out."""
    prompts: list[str]
    """Hashes of the sample's prompts."""
    dropped: list[str]
    """A line for each reason why rows were left out."""
    text_hash: str
    """A hash of every passage as it was read."""

    def has_the_text_of(self, stored: dict[str, Any]) -> bool:
        """Return whether stored statistics come from the same passages, with the same ones held out."""
        current = json.loads(json.dumps(asdict(self)))  # As it would be stored, with lists for its tuples.
        if any(current[name] != stored.get(name) for name in ("passages", "size", "held", "sample")):
            return False
        if self.unused != stored.get("unused", []):
            return False
        return survey_shows_same_text(stored, current)


class Corpus:
    """A corpus and its entry in the cache. If that cannot be written, what it lacks is made for this run alone.

    Without `finds_near_duplicates`, only equal passages and prompts stay on one side of the holdout.
    """

    def __init__(
        self,
        source: Source,
        settings: ReadSettings,
        holdout: float | None,
        seed: int,
        cache: Path | None,
        finds_near_duplicates: bool = True,
    ) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source  # It is read more than once.
        self.settings = settings
        self.dropped = ReadReport()
        self._finds_near_duplicates = finds_near_duplicates and holdout != 0

        content_identity, sources = self._identify_content()
        self.key = digest(_VERSION, content_identity, settings.only(ReadSettings).identity(), holdout, seed)
        if self._finds_near_duplicates:
            self.key = digest(self.key, "near-duplicates")
        cache_root = cache.expanduser() if cache else default_cache_folder("corpora")
        self.folder = cache_root / self.key
        self._entry = CacheEntry(self.folder, _LAYOUT, sources)
        self._cache_is_valid = True
        """False if the entry's tokens are of other text, and could not be deleted."""
        sweep_corpora(self.folder.parent)
        sweep_row_caches()

        with self._entry.locked(), ranks.alone():
            self.stats = self._load_or_compute_stats(holdout, seed)
        self.held_out = [Passage(text, ends) for _, text, ends in self.stats.held]
        for line in self.stats.dropped:
            warn(f"dropped {line}.")
        if self.stats.unused:
            say(f"Leaving out {counted(len(self.stats.unused), 'near-duplicate')} of held-out passages.")

    def tokenizer(self, size: int) -> Tokenizer:
        """Return a tokenizer of up to `size` tokens, trained on the sample and so on none of the held-out text."""
        path = self.folder / f"bpe-{size}.json"
        with self._entry.locked(), ranks.alone():
            if self._cache_is_valid and os.access(path, os.R_OK):
                return Tokenizer.from_file(str(path))
            say(f"Training a tokenizer of up to {size:,} tokens.")
            tokenizer_json = train_bpe(self.stats.sample, size).to_str()
            if not self._entry.write_error:
                write_text(path, tokenizer_json, cached=True)
        return Tokenizer.from_str(tokenizer_json)

    def tokens(self, tokenizer: Any) -> Tokens:
        """Return the tokens of all but the held-out passages, mapped from disk."""
        tokenizer_hash = digest(tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id)
        path = self.folder / f"tokens-{tokenizer_hash}.bin"
        size_record = path.with_suffix(".json")
        dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")

        def write_tokens(file: IO[bytes]) -> None:
            for ids in encode(self._training_passages(), tokenizer):
                file.write(ids.astype(dtype).tobytes())
            file.flush()

        with self._entry.locked(), ranks.alone():
            if self._cache_is_valid and _has_recorded_size(path, size_record):
                say(f"Reusing the tokens in {self.folder}.")
            elif self._entry.write_error:
                warn_unwritable("the tokens go to a temporary file", self._entry.write_error)
                with writing(TEMPORARY), TemporaryFile() as temporary:
                    write_tokens(temporary)
                    return np.memmap(temporary, dtype, "r")
            else:
                with safe_files.replacing(path) as file:
                    write_tokens(file)
                write_record(size_record, {"bytes": path.stat().st_size}, cached=True)
            return np.memmap(path, dtype, "r")

    def _identify_content(self) -> tuple[Any, list[SourceFile]]:
        """Return a value that changes whenever the data does, and the files that hold the data, if any."""
        files = source_files(self.source)
        if not files:
            content_hash = hashlib.sha256()
            for passage in self._read_quietly():
                content_hash.update(hashlib.sha256(passage.text.encode()).digest())
            return content_hash.hexdigest(), []
        if len(files) > 1:  # Only the split that is read counts.
            files = choose_files(str(self.source), self.settings.split, self.dropped)
        sources = [SourceFile.of(file) for file in files]
        return [(file_kind(file), source.sha256) for file, source in zip(files, sources, strict=True)], sources

    def _load_or_compute_stats(self, holdout: float | None, seed: int) -> CorpusStats:
        """Return the stored statistics if this very code made them, and otherwise read the data.

        The key is the data's hash in every stored run, so it cannot change with the code that reads the data. Instead,
        the tokens that other code made are kept only if this code finds the same text.
        """
        path = self.folder / _STATS_FILE
        stored: dict[str, Any] = {}
        with suppress(OSError, Damaged):
            stored = read_record(path)
        if stored.get("reader") == reader_hash():
            return CorpusStats(**stored["survey"])

        stats = self._compute_stats(holdout, seed)
        same_text = stats.has_the_text_of(stored.get("survey", {}))
        if self._entry.write_error:
            self._cache_is_valid = same_text
            return stats
        if not same_text:
            for outdated in present(self.folder, _LAYOUT.files):
                outdated.unlink()
        write_record(path, {"reader": reader_hash(), "survey": asdict(stats)}, cached=True)
        return stats

    def _compute_stats(self, holdout: float | None, seed: int) -> CorpusStats:
        """Make the first two passes over the data."""
        say("Reading the data.")
        sample = _HashSample(read_passages(self.source, self.settings, self.dropped), seed)
        if not sample.total_passages:
            name = self.settings._name_source(self.source)
            reasons = "; ".join(self.dropped.lines()) or "It is empty"
            raise TiltyardError(f"{name} has no text to train on. {reasons}.")

        held_indices = _choose_held_out(sample, holdout, seed)
        unused: set[int] = set()
        if held_indices and self._finds_near_duplicates:
            held_indices, unused = self._separate_near_duplicates(sample, held_indices)
        held = []
        texts = []
        prompt_keys: set[str] = set()
        for index, passage in sample.passages.items():
            if index in held_indices:
                held.append((index, passage.text, passage.ends))
                continue
            if index in unused:
                continue
            texts.append(passage.text)
            if passage.row:
                prompt_keys.update(passage.row.prompt_keys())
        return CorpusStats(
            passages=sample.total_passages,
            size=sample.total_bytes,
            held=held,
            unused=sorted(unused),
            sample=texts,
            prompts=sorted(prompt_keys),
            dropped=self.dropped.lines(),
            text_hash=sample.text_hash.hexdigest(),
        )

    def _separate_near_duplicates(self, sample: "_HashSample", candidates: set[int]) -> tuple[set[int], set[int]]:
        """Return the indices of the passages to hold out, and those of their near-duplicates."""
        is_whole = len(sample.passages) == sample.total_passages
        passages = sample.passages.values() if is_whole else self._read_quietly()
        held, unused = near_duplicates.separate({index: sample.passages[index] for index in candidates}, passages)
        if len(held) < len(candidates):
            warn(
                f"held out {counted(len(held), 'passage')}, not {len(candidates):,}: near-duplicates stay on one side."
            )
        return held, unused

    def _training_passages(self) -> Iterator[Passage]:
        """Yield every passage under a progress bar, with no text in those that are held out or unused."""
        held_indices = {index for index, _, _ in self.stats.held}.union(self.stats.unused)
        bytes_read = 0
        megabytes_shown = 0
        with progress("tokenise (MB)", math.ceil(self.stats.size / _MEGABYTE)) as advance:
            for index, passage in enumerate(self._read_quietly()):
                bytes_read += passage.size
                megabytes_read = math.ceil(bytes_read / _MEGABYTE)
                if megabytes_read > megabytes_shown:
                    advance(megabytes_read - megabytes_shown)
                    megabytes_shown = megabytes_read
                # Where a document's last passage is held out, the document still ends.
                yield Passage("", passage.ends) if index in held_indices else passage
        if bytes_read != self.stats.size:
            raise TiltyardError("The data changed while it was being read. Repeat the command.")

    def _read_quietly(self) -> Iterator[Passage]:
        """Yield the passages, without the notes that the first pass gives."""
        return read_passages(self.source, self.settings, ReadReport(quiet=True))


class _HashSample:
    """The passages with the lowest hashes, as many as fit in `_SAMPLE_BYTES`, and totals over all passages.

    That is a uniform sample which takes one pass, and which equal passages or prompts enter together.
    """

    def __init__(self, passages: Iterable[Passage], seed: int) -> None:
        self.total_passages = 0
        self.total_bytes = 0
        self.text_hash = hashlib.sha256()

        # Entries are (-hash, index, passage), so the passage with the highest hash is the first to be popped.
        heap: list[tuple[int, int, Passage]] = []
        heap_bytes = 0
        lowest_evicted_hash = math.inf
        for index, passage in enumerate(passages):
            size = passage.size
            self.total_passages += 1
            self.total_bytes += size
            self.text_hash.update(f"{len(passage.text)} {passage.ends} {passage.text}".encode())
            passage_hash = _sampling_hash(passage, seed)
            if passage_hash < lowest_evicted_hash:
                heapq.heappush(heap, (-passage_hash, index, passage))
                heap_bytes += size + _PASSAGE_OVERHEAD_BYTES
            while heap_bytes > _SAMPLE_BYTES and len(heap) > 1:
                negated_hash, _, evicted = heapq.heappop(heap)
                heap_bytes -= evicted.size + _PASSAGE_OVERHEAD_BYTES
                lowest_evicted_hash = -negated_hash

        self.passages: dict[int, Passage] = {}
        """The sample, by each passage's index, in the order of the corpus."""
        self.holdout_candidates: dict[int, Passage] = {}
        """Those with no duplicate outside the sample. Holding out any other would leave its duplicate in training."""
        for negated_hash, index, passage in sorted(heap, key=lambda entry: entry[1]):
            self.passages[index] = passage
            if -negated_hash < lowest_evicted_hash:
                self.holdout_candidates[index] = passage


def _sampling_hash(passage: Passage, seed: int) -> int:
    """Return a 64-bit hash of a passage's text or first prompt, blind to letter case and spacing."""
    key = next(passage.row.prompt_keys()) if passage.row else " ".join(passage.text.casefold().split())
    return int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8])


def _choose_held_out(sample: _HashSample, holdout: float | None, seed: int) -> set[int]:
    """Return the indices of the passages to hold out. Of a partial sample, half or more stays for the tokenizer."""
    size = holdout_size(holdout, sample.total_passages)
    rows = {index: passage.row or Row(text=passage.text) for index, passage in sample.holdout_candidates.items()}
    most = len(rows) // 2
    if len(rows) < sample.total_passages and size > most:
        if holdout is not None:
            raise TiltyardError(
                f"--holdout {holdout:g} asks for {size:,} passages, and at most {most:,} of this corpus "
                "can be held out. Lower it, or give a file of your own as --eval-data."
            )
        size = most
    _, held_rows = set_aside(list(rows.values()), size, seed)
    held_ids = {id(row) for row in held_rows}
    return {index for index, row in rows.items() if id(row) in held_ids}


def sweep_corpora(root: Path | None = None) -> None:
    """Delete the stale entries of the cache of corpora, which is in its usual place unless `root` is given."""
    sweep(root or default_cache_folder("corpora"), _LAYOUT)


def _has_recorded_size(tokens: Path, size_record: Path) -> bool:
    """Return whether a file of tokens exists, and has the size that was recorded once it was whole."""
    with suppress(OSError, Damaged):
        return bool(read_record(size_record)["bytes"] == tokens.stat().st_size)
    return False
