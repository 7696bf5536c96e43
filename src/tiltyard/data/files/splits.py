"""Choose one split from files, sheets or data sets that are named for theirs."""

import re
from collections.abc import Collection, Sequence

from tiltyard.core.errors import TiltyardError
from tiltyard.data.read_report import ReadReport, listed

_SPLITS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"),
}
_HELD_OUT_WORDS = {*_SPLITS["validation"], *_SPLITS["test"]}
# Words that say nothing of a file's subject, as in test_data_v2.csv or test-00000-of-00001-9f3a5c1e.parquet.
_FILLER = re.compile(r"data|dataset|set|split|rows|examples|samples|final|part|shard|of|v")
_SHARD_HASH = re.compile(r"(?<=\d)-[0-9a-f]{8,}\b")
_SUFFIX = re.compile(r"\.\w+(\.gz)?$", re.IGNORECASE)
_DOCUMENT_SUFFIX = re.compile(r"\.(txt|md)(\.gz)?$", re.IGNORECASE)
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")


def in_split(names: Sequence[str], split: str) -> list[str]:
    """A usual split, such as `validation`, is also found under its other spellings."""
    usual = next((words for words in _SPLITS.values() if split.lower() in words), ())
    return [name for name in names if _is_named(name, usual or [split])]


def held_out(names: Sequence[str]) -> list[str]:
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
    """Return the names to read. With no `split`, held-out ones are left out.

    `all_splits` says that each name is a split.
    """
    found = {usual: named for usual in _SPLITS if (named := in_split(names, usual))}
    # Among many documents, one on training and one on testing are not splits.
    several = len(names) > 1 if all_splits else len(found) > 1 and 2 * sum(map(len, found.values())) >= len(names)
    wanted = split or "train"
    held = set(held_out(names))
    rest = [name for name in names if name not in held]
    if not split and not several:
        chosen = rest or list(names)
        if rest and (alike := sorted({*in_split(rest, "validation"), *in_split(rest, "test")})):
            dropped.note(f"these are read with the rest, though named like a held-out split: {listed(alike)}.", where)
    else:
        # With no train split, a file that only mentions testing is trained on, so it must not be measured on too.
        held_only = not all_splits and "train" not in found and wanted != "train" and in_split(list(held), wanted)
        candidates = [name for name in names if name in held] if held_only else names
        # An exact name goes first, so that `test` can be told from `eval`.
        chosen = [name for name in candidates if split and _is_named(name, [split])] or in_split(candidates, wanted)
        if not chosen and wanted == "train" and held and not all_splits:
            chosen = rest  # As data.jsonl is, beside test.jsonl.
    if not chosen:
        raise TiltyardError(
            f"{where} has no split named {wanted!r}. It holds {listed(names)}. Choose with --split, or name one file."
        )
    if left := sorted(set(names) - set(chosen)):
        dropped.note(f"the {wanted} split is read, which leaves out {listed(left)}. --split chooses another.", where)
    return chosen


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
    return [word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if not _FILLER.fullmatch(word)]


def _is_named(name: str, words: Collection[str]) -> bool:
    """A file's own name overrules its folder's, as in train/test.jsonl."""
    every = [*words, *(word for spellings in _SPLITS.values() for word in spellings)]
    part = next((part for part in reversed(name.split("/")) if _has(part, every)), "")
    return _has(part, words)


def _has(part: str, words: Collection[str]) -> bool:
    part += " " + re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part)  # As in testData.csv.
    return bool(re.search(rf"(?<![^\W\d_])({'|'.join(map(re.escape, words))})(?![^\W\d_])", part, re.IGNORECASE))
