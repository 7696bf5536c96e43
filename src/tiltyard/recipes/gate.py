"""A recipe's duel stage. A challenger that beats the king and passes every guard becomes the king.

A guard is a further duel, on other data, in which the challenger must be no worse by more than a tolerance. A `distill`
stage that no duel follows crowns its student on a proven threshold instead.
"""

from pathlib import Path
from typing import Any

from tiltyard.arena.proof import Proof
from tiltyard.arena.settings import DuelSettings
from tiltyard.arena.text import duel_from_settings
from tiltyard.core.console import say, warn
from tiltyard.core.hashing import digest
from tiltyard.models.locate import locate
from tiltyard.recipes.ledger import Ledger, full_name, stored_name
from tiltyard.recipes.plan import Stage

# An entry of the ledger.
Event = dict[str, Any]


def play_duel_stage(stage: Stage, challenger: str, start: str, out: Path) -> Event:
    """Play a duel stage, update the ledger in `out`, and return the duel's entry there.

    `start` is the king while the ledger has no other. A duel that was played before is scored again from its stored
    answers, and gets a new entry only if that changes its result.
    """
    ledger = Ledger.read(out)
    challenger_name = stored_name(challenger, out)
    other_kings = [name for name in ledger.kings if name != challenger_name]
    default_king = other_kings[-1] if other_kings else stored_name(start, out)
    king_name = str(stage.options.get("king") or default_king)

    # A stage whose folder was deleted may since have trained other weights under the same name.
    weights = locate(challenger).fingerprint
    stage_events = [event for event in ledger.events if event.get("stage") == stage.name]
    same_weights = [event for event in stage_events if event.get("weights", weights) == weights]
    earlier = _earlier_duel(same_weights, king_name)
    tries = _try_number(ledger, stage, weights)

    if earlier is None:
        suffix = digest(king_name) if same_weights == stage_events else digest(king_name, weights)
        folder = str(Path("stages", f"{stage.name}-{suffix[:4]}"))
        result = _play_with_guards(stage, challenger, king_name, folder, out, tries)
    else:
        result = earlier
        if _can_rescore(earlier, out):
            result = _play_with_guards(stage, challenger, earlier["king"], earlier["folder"], out, tries)
        if result["verdict"] == earlier["verdict"] and result["won"] == earlier["won"]:
            say(f"{stage.name} has been played.")
            return earlier | result
        if earlier["won"] and ledger.is_king(challenger_name):
            ledger.kings.pop()
            warn(f"{challenger_name} no longer wins {stage.name}, so {earlier['king']} is the king again.")

    event = {
        "event": "duel",
        "stage": stage.name,
        "challenger": challenger_name,
        "items": stage.items_hash,
        "weights": weights,
        **result,
    }
    if event["won"] and not ledger.is_king(challenger_name):
        if not ledger.kings:
            ledger.kings.append(king_name)  # So that it can be restored.
        ledger.kings.append(challenger_name)
    ledger.record(out, event)
    return event


def crown_if_proven(stage: Stage, proof: Proof | None, student: Path, out: Path) -> Event:
    """Make a student the king if a threshold was proven for it, and return the entry that the ledger gets.

    It need not beat the king before, whose own proof was about earlier traffic.
    """
    ledger = Ledger.read(out)
    name = stored_name(str(student), out)
    event = {
        "event": "proof",
        "stage": stage.name,
        "challenger": name,
        "summary": proof.summary if proof else "No threshold is proven, since that needs labels and held-out rows.",
        "won": proof is not None and proof.threshold is not None,
    }
    if event["won"] and not ledger.is_king(name):
        ledger.kings.append(name)
    ledger.record(out, event)
    return event


def _earlier_duel(events: list[Event], king_name: str) -> Event | None:
    """Return the duel among `events` that this one repeats: one that was won, or was against this king."""
    latest_by_king = {event["king"]: event for event in events}
    for event in latest_by_king.values():
        if event["won"] or event["king"] == king_name:
            return event
    return None


def _can_rescore(event: Event, out: Path) -> bool:
    """Return whether a recorded duel's answers, and its king, are still on disk."""
    king_deleted = event["king"].startswith("stages/") and not (out / event["king"]).is_dir()
    return not king_deleted and (out / event["folder"] / "duel.json").exists()


def _play_with_guards(stage: Stage, challenger: str, king_name: str, folder: str, out: Path, tries: int) -> Event:
    """Play the duel in `folder` and, after a `go`, each guard. Return what the ledger records of them."""
    sides = {"challenger": challenger, "king": full_name(king_name, out)}
    settings = DuelSettings.parse(stage.options | sides | {"out": out / folder})
    result = duel_from_settings(settings, refresh=True, tries=tries)

    guards = []
    if result.verdict == "go":
        for number, (tolerance, options) in enumerate(stage.guards, start=1):
            of_guard = {"margin": 0, "tolerance": tolerance, "out": out / folder / f"guard-{number}"}
            guard_result = duel_from_settings(DuelSettings.parse(options | sides | of_guard), refresh=True)
            # Escaping a `no-go` is too little, since a few items could never show that the challenger is worse.
            passed = guard_result.verdict == "go"
            _, _, reason = guard_result.summary.partition(": ")
            guards.append({"passed": passed, "summary": f"guard {number} {'holds' if passed else 'fails'}: {reason}"})
    return {
        "king": king_name,
        "folder": folder,
        "try": tries,
        "verdict": result.verdict,
        "summary": result.summary,
        "guards": guards,
        "won": result.verdict == "go" and all(guard["passed"] for guard in guards),
    }


def _try_number(ledger: Ledger, stage: Stage, weights: str) -> int:
    """Return how many tries there have been on the stage's items, up to the first with these weights and settings.

    Each try has its own chance of a `go` by luck, so a later one must show more. One that is repeated keeps its number.
    """
    on_these_items = [event for event in ledger.events if event.get("items") == stage.items_hash]
    tries = [(event["stage"], event.get("weights", weights)) for event in on_these_items]
    this_try = (stage.name, weights)
    return list(dict.fromkeys([*tries, this_try])).index(this_try) + 1
