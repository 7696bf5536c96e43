"""The proxy score of a rollout, which needs no judge, and the faults that lower any score.

The proxy score rewards the form of good work, and not whether the work is right, so nothing trains on it.
"""

from collections.abc import Sequence

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import base_name, edits, turn_edits, written_paths
from tiltyard.agent.turns.context_window import without_reasoning
from tiltyard.agent.turns.protocol import (
    TRUNCATED,
    assistant_texts,
    command_of,
    first_loop_turn,
    is_submission,
    lacks_reasoning,
)
from tiltyard.data.rows.row import Message

# A challenger may show these no more often than the king.
HEALTH_FAULTS = ("loop", "truncated", "wrong marker")
_FATAL_FAULTS = ("truncated", "reserved token", "loop")
_WEIGHTS = {"valid turns": 0.3, "grounded edit": 0.3, "check after the edit": 0.15, "exact submit": 0.25}


def rollout_faults(sample: Sample, rollout: Sequence[Message], profile: Profile) -> list[str]:
    """Return the names of the faults that a rollout shows."""
    texts = assistant_texts(rollout)
    attempted_submits = [text for text in texts if profile.any_marker.search(command_of(text))]
    checks = {
        "truncated": TRUNCATED in texts,
        "reserved token": any(map(profile.reserved_in, texts)),
        "loop": first_loop_turn(texts, profile.loop) is not None,
        "wrong marker": not all(is_submission(text, sample.contract.command) for text in attempted_submits),
        "amputated thinking": lacks_reasoning(texts),
    }
    return [fault for fault, present in checks.items() if present]


def is_fatal(faults: Sequence[str]) -> bool:
    """Return whether the faults make any score 0. The judge then gives that 0 without a call."""
    return any(fault in _FATAL_FAULTS for fault in faults)


def penalised(score: float, faults: Sequence[str]) -> float:
    """Return the score after the faults: 0 for a fatal one, and half for mostly empty reasoning."""
    if is_fatal(faults):
        return 0.0
    if "amputated thinking" in faults:
        score /= 2
    return round(score, 6)


def proxy_score(sample: Sample, rollout: Sequence[Message], profile: Profile) -> float:
    """Return a score from 0 to 1 for giving commands, editing a file that was seen, checking, and submitting."""
    commands = [command_of(text) for text in assistant_texts(rollout)]
    earned = {"valid turns": sum(map(bool, commands)) / max(1, len(commands))}
    edited = any(map(turn_edits, assistant_texts(sample.messages)))
    seen_texts = [message["content"] for message in without_reasoning(sample.messages)]
    for message, stripped in zip(rollout, without_reasoning(list(rollout)), strict=True):
        command = command_of(message["content"]) if message["role"] == "assistant" else ""
        if command and is_submission(message["content"], sample.contract.command):
            earned["exact submit"] = 1 if edited else 0
        elif edits(command):
            edited = True
            if any(base_name(path) in text for path in written_paths(command) for text in seen_texts):
                earned["grounded edit"] = 1
        elif command and edited and not profile.any_marker.search(command):
            earned["check after the edit"] = 1
        seen_texts.append(stripped["content"])
    score = sum(_WEIGHTS[name] * share for name, share in earned.items())
    return penalised(score, rollout_faults(sample, rollout, profile))
