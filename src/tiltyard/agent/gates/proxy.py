"""A score for a rollout that needs no judge. It rewards the form of good work, not its truth: nothing trains on it."""

from collections.abc import Sequence

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import base_name, edits, written_paths
from tiltyard.agent.turns.context_window import without_reasoning
from tiltyard.agent.turns.protocol import (
    TRUNCATED,
    assistant_texts,
    command_of,
    is_submission,
    lacks_reasoning,
    loop_turn,
)
from tiltyard.data.rows import Message

# The judge gives these a zero as well, without a call.
FATAL = ("truncated", "reserved token", "loop")
# A challenger may show these no more often than the king.
HEALTH = ("loop", "truncated", "wrong marker")
_WEIGHTS = {"valid turns": 0.3, "grounded edit": 0.3, "check after the edit": 0.15, "exact submit": 0.25}


def rollout_faults(sample: Sample, turns: Sequence[Message], profile: Profile) -> list[str]:
    texts, command = assistant_texts(turns), sample.contract.command
    found = {
        "truncated": TRUNCATED in texts,
        "reserved token": any(map(profile.reserved_in, texts)),
        "loop": loop_turn(texts, profile.loop),
        "wrong marker": any(
            profile.any_marker.search(command_of(one)) and not is_submission(one, command) for one in texts
        ),
        "amputated thinking": lacks_reasoning(texts),
    }
    return [name for name, holds in found.items() if holds]


def penalised(score: float, found: Sequence[str]) -> float:
    return 0.0 if set(found) & set(FATAL) else round(score / (2 if "amputated thinking" in found else 1), 6)


def proxy_score(sample: Sample, turns: Sequence[Message], profile: Profile) -> float:
    texts = assistant_texts(turns)
    commands = [command_of(text) for text in texts]
    edited, earned = any(edits(command_of(text)) for text in assistant_texts(sample.messages)), {}
    earned["valid turns"] = sum(map(bool, commands)) / max(1, len(commands))
    seen = [message["content"] for message in without_reasoning(sample.messages)]
    for message, shown in zip(turns, without_reasoning(list(turns)), strict=True):
        command = command_of(message["content"]) if message["role"] == "assistant" else ""
        if command and is_submission(message["content"], sample.contract.command):
            earned["exact submit"] = edited
        elif edits(command):
            edited = True
            if any(base_name(path) in text for path in written_paths(command) for text in seen):
                earned["grounded edit"] = 1
        elif command and edited and not profile.any_marker.search(command):
            earned["check after the edit"] = 1
        seen.append(shown["content"])
    return penalised(
        sum(_WEIGHTS[name] * share for name, share in earned.items()), rollout_faults(sample, turns, profile)
    )
