"""Hashes that are the same in every process and every release. Stored folders and seeds depend on them."""

import hashlib
import json
from pathlib import Path
from typing import Any

_spelt = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(*parts: Any) -> str:
    """A short hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(_spelt(parts).encode()).hexdigest()[:16]


def seed_of(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
