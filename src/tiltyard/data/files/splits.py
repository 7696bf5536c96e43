"""Choose one split from files, sheets or data sets that are named for theirs, such as train.jsonl and test.jsonl.

Training on a folder must not take in its test file, and must not lose a file that only has "test" in its name. Here a
*name* is a file's path within its folder, a sheet's title or a key of a DatasetDict.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.read_report import ReadReport, listed

# The usual splits, each with the words that may name it.
_SPLITS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"),
}
_HELD_OUT_WORDS = {*_SPLITS["validation"], *_SPLITS["test"]}
_SPLIT_WORDS = {*_SPLITS["train"], *_HELD_OUT_WORDS, "trial"}
_MAX_SPLITS = 12
# Words that say nothing of a file's subject, as in test_data_v2.csv or test-00000-of-00001-9f3a5c1e.parquet.
_FILLER = re.compile(r"data|dataset|set|split|rows|examples|samples|final|part|shard|of|v")
_SHARD_HASH = re.compile(r"(?<=\d)-[0-9a-f]{8,}\b")
_SUFFIX = re.compile(r"\.\w+(\.gz)?$", re.IGNORECASE)
_DOCUMENT_SUFFIX = re.compile(r"\.(txt|md)(\.gz)?$", re.IGNORECASE)
_LETTER = r"[^\W\d_]"
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")


def in_split(names: Sequence[str], split: str) -> list[str]:
    """Return the names that mention a split. A usual one, such as `validation`, is found under any of its words."""
    words = next((words for words in _SPLITS.values() if split.lower() in words), (split,))
    return [name for name in names if _is_named(name, words)]


def are_split_names(texts: Collection[str]) -> bool:
    """Return whether each text is the name of a split, as the cells of a column called `split` are."""
    return all(text.strip().lower() in _SPLIT_WORDS for text in texts)


def records_in_split(records: Iterable[Record], split: str, where: str) -> Iterator[Record]:
    """Yield the records of one file that a column puts in a split. The first record shows which column that is."""
    words = next((words for words in _SPLITS.values() if split.lower() in words), (split.lower(),))
    column = None
    others: set[str] = set()
    is_found = False
    for record in records:
        cells = {name: str(cell).strip().lower() for name, cell in record.fields.items()}
        if column is None and cells:
            candidates = [name for name in cells if column_key(name) == "split" or cells[name] in _SPLIT_WORDS]
            column = min(candidates, key=lambda name: column_key(name) != "split", default=None)
            if column is None:
                raise TiltyardError(
                    f"--split is for a folder, a Hub data set or a table with a column of splits, and {where} is none "
                    "of them. Leave it out."
                )
        name = cells.get(column or "", "")
        if record.fault or name in words:
            is_found = True
            yield record
        elif len(others) < _MAX_SPLITS:
            others.add(name)
    if others and not is_found:
        raise TiltyardError(
            f"{where} has no split named {split!r}. Its column {column} holds {listed(sorted(others))}."
        )


def held_out_names(names: Sequence[str]) -> list[str]:
    """Return the names that are validation or test splits.

    A name may only mention testing, as blood_test_results.jsonl does. It is a split if its form says so, or if it is
    another's name with the split's added, as test_tickets.jsonl is beside tickets.jsonl.
    """
    candidates = {*in_split(names, "validation"), *in_split(names, "test")}
    if not candidates:
        return []
    other_subjects = {_subject(name) for name in names if name not in candidates}
    splits = {name for name in candidates if _has_form_of_split(name) or _subject(name) in other_subjects}
    return [name for name in names if name in splits]


def choose_split(
    names: Sequence[str], split: str | None, where: str, dropped: ReadReport, all_splits: bool = False
) -> list[str]:
    """Return the names to read, and note those that are left out. With no `split`, held-out ones are left out.

    `all_splits` says that each name is certainly a split, as the keys of a DatasetDict are.
    """
    wanted = split or "train"
    held = set(held_out_names(names))
    rest = [name for name in names if name not in held]
    has_several_splits = len(names) > 1 if all_splits else _are_mostly_splits(names)

    if not split and not has_several_splits:
        chosen = rest or list(names)
        if doubtful := sorted({*in_split(rest, "validation"), *in_split(rest, "test")}):
            note = f"these are read with the rest, though named like a held-out split: {listed(doubtful)}."
            dropped.note(note, where)
    elif all_splits or in_split(names, "train"):
        chosen = _find_split(names, split)
    elif wanted == "train":
        # No name says "train", so the training split is what is not held out, as data.jsonl is beside test.jsonl.
        chosen = rest if held else []
    else:
        # A file that only mentions testing is then trained on, so it must not be measured on too.
        chosen = _find_split([name for name in names if name in held], split) or _find_split(names, split)

    if not chosen:
        raise TiltyardError(
            f"{where} has no split named {wanted!r}. It holds {listed(names)}. Choose with --split, or name one file."
        )
    if left_out := sorted(set(names) - set(chosen)):
        note = f"the {wanted} split is read, which leaves out {listed(left_out)}. --split chooses another."
        dropped.note(note, where)
    return chosen


def _are_mostly_splits(names: Sequence[str]) -> bool:
    """Return whether the names mention several splits, and at least half of them mention one.

    Among many documents, one on training and one on testing are not splits.
    """
    counts = [len(in_split(names, split)) for split in _SPLITS]
    splits_mentioned = sum(1 for count in counts if count)
    return splits_mentioned > 1 and 2 * sum(counts) >= len(names)


def _find_split(names: Sequence[str], split: str | None) -> list[str]:
    """Return the names in a split, by default `train`. Its exact word goes first, so `test` can be told from `eval`."""
    if not split:
        return in_split(names, "train")
    return [name for name in names if _is_named(name, [split])] or in_split(names, split)


def _has_form_of_split(name: str) -> bool:
    """Return whether a file or one of its folders is named as held-out splits are.

    A table's name may end in the split's, as sales_test.csv does. A document's must be the split's alone, since
    unit-testing.md is about testing.
    """
    is_document = bool(_DOCUMENT_SUFFIX.search(name))
    for part in re.split(r"[/.]", _SUFFIX.sub("", name)):
        words = _words(part)
        if words and words[-1] in _HELD_OUT_WORDS and (len(words) == 1 or not is_document):
            return True
    return False


def _subject(name: str) -> tuple[str, ...]:
    """Return the words of a name, less its suffix and any that name a held-out split."""
    return tuple(word for word in _words(_SUFFIX.sub("", name)) if word not in _HELD_OUT_WORDS)


def _words(name: str) -> list[str]:
    """Return the words of a name in lower case, without numbers and filler."""
    spaced = _CAMEL_CASE_BREAK.sub(" ", _SHARD_HASH.sub("", name))
    return [word for word in re.findall(f"{_LETTER}+", spaced.lower()) if not _FILLER.fullmatch(word)]


def _is_named(name: str, words: Collection[str]) -> bool:
    """Return whether a name has one of these words. A file's name overrules its folder's, as in train/test.jsonl."""
    any_split_words = [*words, *_SPLITS["train"], *_SPLITS["validation"], *_SPLITS["test"]]
    deciding_part = next((part for part in reversed(name.split("/")) if _has_word(part, any_split_words)), "")
    return _has_word(deciding_part, words)


def _has_word(text: str, words: Collection[str]) -> bool:
    """Return whether a text has one of these as a whole word, as test_1 and testData have "test" and latest has not."""
    both_spellings = f"{text} {_CAMEL_CASE_BREAK.sub(' ', text)}"
    alternatives = "|".join(map(re.escape, words))
    return bool(re.search(rf"(?<!{_LETTER})({alternatives})(?!{_LETTER})", both_spellings, re.IGNORECASE))
