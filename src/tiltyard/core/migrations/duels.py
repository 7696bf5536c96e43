"""What a duel that an earlier release began needs in order to go on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tiltyard.core.storage import read_log, read_record


class Prompt(NamedTuple):
    """What a duel's folder stores of a row's prompt."""

    transcript: str
    key: str
    """The hash of the exact prompt. It is an item's cluster, unless other rows share that."""


def took_first_rows(out: Path, limit: int, first: Sequence[Prompt], sampled: Sequence[Prompt]) -> bool:
    """Return whether the duel in `out` is on the `first` rows of its data, which --limit took in both releases.

    Its items tell, and not the version of its record, since that is written anew whenever the duel is repeated.
    """
    record_file = out / "duel.json"
    if not record_file.is_file() or read_record(record_file).get("settings", {}).get("limit") != limit:
        return False
    # The items of the first row have the id "1", or "1.0", "1.1" and so on.
    items = {item["id"].partition(".")[0]: item for item in read_log(out / "items.jsonl")}

    def fit_of(prompts: Sequence[Prompt]) -> int:
        """Return how many stored items have the cluster of their prompt here, or -1 if any has another text.

        Texts alone will not do, since an environment's tasks may all have the same one.
        """
        by_id = {str(number): prompt for number, prompt in enumerate(prompts, start=1)}
        if any(row not in by_id or by_id[row].transcript != item["prompt"] for row, item in items.items()):
            return -1
        return sum(by_id[row].key == item["cluster"] for row, item in items.items())

    return fit_of(first) > fit_of(sampled)


def judged_first_items(out: Path, limit: int, first_ids: Sequence[str]) -> bool:
    """Return whether the judged duel in `out` is on the first items, which `judge --limit` took in both releases."""
    record_file = out / "duel.json"
    if not record_file.is_file() or read_record(record_file).get("settings", {}).get("limit") != limit:
        return False
    return [item["id"] for item in read_log(out / "items.jsonl")] == list(first_ids)
