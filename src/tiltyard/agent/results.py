"""Where a gate or a duel leaves its results, and how it writes a conversation out."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from tiltyard.data.rows.row import Message

_SEPARATOR = "------"


def new_folder(parent: Path) -> Path:
    """Return a path under `parent` for a new run: the time, and a random suffix. The folder is not made."""
    return parent / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"


def competition_transcript(messages: Sequence[Message]) -> str:
    """Return a conversation as text, in the competition's labelled blocks."""
    blocks = []
    output_count = 0
    for message in messages:
        if message.get("score_target"):
            output_count += 1
            label = f"CANDIDATE OUTPUT {output_count}"
        elif message.get("environment_observation"):
            label = "ENVIRONMENT OBSERVATION"
        else:
            label = f"CONTEXT {message['role'].upper()}"
        blocks.append(f"{label}\n{_SEPARATOR}\n{message['content']}\n{_SEPARATOR}")
    return "\n\n".join(blocks)
