"""Where a gate or a duel leaves its results, and how it writes a conversation out."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from tiltyard.data.rows import Message

_RULE = "------"


def new_folder(parent: Path) -> Path:
    return parent / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def transcript(turns: Sequence[Message]) -> str:
    """The competition's labelled blocks."""
    blocks, number = [], 0
    for turn in turns:
        number += bool(turn.get("score_target"))
        label = "ENVIRONMENT OBSERVATION" if turn.get("environment_observation") else f"CONTEXT {turn['role'].upper()}"
        label = f"CANDIDATE OUTPUT {number}" if turn.get("score_target") else label
        blocks.append(f"{label}\n{_RULE}\n{turn['content']}\n{_RULE}")
    return "\n\n".join(blocks)
