"""Hashes that are the same in every process and every release. Stored folders and seeds depend on them."""

import hashlib
import json
from pathlib import Path
from typing import Any

_canonical_json = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(*parts: Any) -> str:
    """Return a hash of JSON-like values, as 16 hexadecimal digits. Any other value counts as its `str`."""
    return hashlib.sha256(_canonical_json(parts).encode()).hexdigest()[:16]


def seed_of(*parts: Any) -> int:
    """Return a random seed that depends on these values alone. It has 63 bits, so it fits a signed 64-bit integer."""
    return int(digest(*parts), 16) >> 1


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
