"""The version of each kind of stored record, and the upgrades that bring an old one up to date in memory.

To change a kind of record, append a function to its list in `_UPGRADES`. That raises its version.
"""

import shlex
from collections.abc import Callable
from typing import Any

from tiltyard.core.keys import safe_command, shown_settings
from tiltyard.core.migrations.prompts import HAS_RELEASED_KEYS

Record = dict[str, Any]

# The versions of what is stored in other forms than a JSON record.
PACK_VERSION = 1
TEACHER_LOG_VERSION = 1
ROBOT_STORE_VERSION = 1
REFERENCE_LOGPROBS_VERSION = 1

# Settings of a robot's network that no release had, with the values that build the releases' network.
RELEASED_ROBOT_INPUTS = {"last_actions": True, "keypoints": 0}

# An upgraded run has this key until it is resumed. Its value is the release that last wrote the run.
WRITTEN_BY = "written_by"
# An upgraded run has this key for good. Its command resumes it though a default has changed since.
HAS_RELEASED_DEFAULTS = "has_released_defaults"


def current_version(file_name: str) -> int:
    """Return the version in which a record with this file name is written."""
    return 1 + len(_UPGRADES.get(file_name, ()))


def upgrade(file_name: str, record: Record) -> None:
    """Change a record that has just been read, so that it has the current form."""
    for version, step in enumerate(_UPGRADES.get(file_name, ()), start=1):
        if record["format_version"] <= version:
            step(record)
            record["format_version"] = version + 1


def was_checked_for_lost_text(details: Record) -> bool:
    """Return whether a likelihood's details come from a check for text that the tokenizer loses. 0c775cb made none."""
    return "lossy" in details


def robot_model_settings(stored: Record) -> Record:
    """Return the settings in a robot policy's config.json. The record is not upgraded, since duels stored its hash."""
    return RELEASED_ROBOT_INPUTS | stored


def _run_1_to_2(record: Record) -> None:
    # Only baec5b2 wrote `reading`.
    record[WRITTEN_BY] = "baec5b2" if record.pop("reading", None) else "0c775cb"
    # 0c775cb kept only equal prompts on one side of the holdout, and gave an adapter no weights for the terminator.
    record.setdefault("split", "exact")
    record.setdefault("frees_terminator", False)
    # baec5b2 wrote this when it resumed a run whose rows had changed.
    if record.pop("reread", None):
        record["rows_changed"] = True
    if record.get("kind") == "robot":
        record["settings"] = robot_model_settings(record["settings"])
    if record.get("kind") == "chess":
        settings = record["settings"]
        settings.pop("practice", None)
        if settings.get("teacher") and not settings.get("max_steps"):
            record["released_length"] = {"epochs": settings.get("epochs"), "steps": record.get("steps")}
    record[HAS_RELEASED_DEFAULTS] = True
    _hide_keys_in_command(record)


def _hide_keys_in_command(record: Record) -> None:
    """Take out of the stored command any value that may be a key. Both releases stored some as they were typed."""
    if not record.get("command"):
        return
    try:
        words = shlex.split(record["command"])
    except ValueError:  # The record was edited, and a quote is left open.
        record["command"] = None
    else:
        record["command"] = shlex.join(safe_command(words, declared=set(shown_settings(record))))


def _finished_stage_1_to_2(record: Record) -> None:
    # 0c775cb stored no hash of the user's code. None means that it is not known.
    record.setdefault("code", None)


def _lineage_1_to_2(record: Record) -> None:
    if record.get("prompts"):
        record["prompts"] += f" {HAS_RELEASED_KEYS}"


# By file name. The first function upgrades version 1 to 2. A record that is not listed is at version 1.
_UPGRADES: dict[str, list[Callable[[Record], None]]] = {
    "run.json": [_run_1_to_2],
    "duel.json": [_hide_keys_in_command],
    "lineage.json": [_lineage_1_to_2],
    ".finished.json": [_finished_stage_1_to_2],
}
