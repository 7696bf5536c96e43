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


def in_split(names: Sequence[str], split: str) -> list[str]:
    """A usual split, such as `validation`, is also found under its other spellings."""
    usual = next((words for words in _SPLITS.values() if split.lower() in words), ())
    return [name for name in names if _is_named(name, usual or [split])]


def held_out(names: Sequence[str]) -> list[str]:
    """Return those that are named for validation or testing.

    A document may be about testing, as unit-testing.md is. So among many, one counts only if it has no other name.
    """
    named = {*in_split(names, "validation"), *in_split(names, "test")}
    many = 2 * len(named) < len(names)
    return [name for name in names if name in named and (not many or _is_clearly_a_split(name))]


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
        # An exact name goes first, so that `test` can be told from `eval`.
        chosen = [name for name in names if split and _is_named(name, [split])] or in_split(names, wanted)
        if not chosen and wanted == "train" and held and not all_splits:
            chosen = rest  # As data.jsonl is, beside test.jsonl.
    if not chosen:
        raise TiltyardError(
            f"{where} has no split named {wanted!r}. It holds {listed(names)}. Choose with --split, or name one file."
        )
    if left := sorted(set(names) - set(chosen)):
        dropped.note(f"the {wanted} split is read, which leaves out {listed(left)}. --split chooses another.", where)
    return chosen


def _is_clearly_a_split(name: str) -> bool:
    """A table may have more in its name, as sales_test.csv does. A document or its folder may not."""
    words = "|".join(_SPLITS["validation"] + _SPLITS["test"])
    if re.search(r"\.(txt|md)(\.gz)?$", name, re.IGNORECASE):
        return bool(re.search(rf"(^|[/.])({words})[\d_-]*[/.]", name, re.IGNORECASE))
    # Between two other words, as in pytest-dev__pytest-5809.json, this one means something else.
    return _has(re.sub(r"(?<=[a-z][_-])dev(?=[_-]+[a-z]{3})", "", name), words.split("|"))


def _is_named(name: str, words: Collection[str]) -> bool:
    """A file's own name overrules its folder's, as in train/test.jsonl."""
    every = [*words, *(word for spellings in _SPLITS.values() for word in spellings)]
    part = next((part for part in reversed(name.split("/")) if _has(part, every)), "")
    return _has(part, words)


def _has(part: str, words: Collection[str]) -> bool:
    part += " " + re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part)  # As in testData.csv.
    return bool(re.search(rf"(?<![^\W\d_])({'|'.join(map(re.escape, words))})(?![^\W\d_])", part, re.IGNORECASE))
