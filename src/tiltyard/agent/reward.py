"""The reward of `agent rl`: rules over one turn. It shares nothing with the proxy score that the duel reports."""

from tiltyard.agent.datasets.chain_rules import unseen_files
from tiltyard.agent.datasets.packs import PackRow
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import (
    PATCH_FILE,
    base_name,
    edits,
    named_paths,
    sed_paths,
    simple_commands,
    turn_edits,
    written_paths,
)
from tiltyard.agent.turns.competition_parser import gate_view, mentions_edit
from tiltyard.agent.turns.context_window import without_reasoning
from tiltyard.agent.turns.protocol import (
    Turn,
    assistant_texts,
    code_blocks,
    collapse_whitespace,
    command_of,
    first_bash_block,
    submits,
)


def turn_reward(text: str, truncated: bool, row: PackRow, profile: Profile) -> float:
    """From -1 to 1. `row` is the pack row whose prefix the turn continues.

    The turn is read as `chain` reads it, so a command that the gate would not see earns nothing.
    """
    if truncated or profile.reserved_in(text):
        return -1.0
    visible = gate_view(text) or ""
    command = first_bash_block(visible)
    earlier = assistant_texts(row["messages"])
    context = "\n".join(message["content"] for message in without_reasoning(row["messages"]))
    marked = bool(profile.any_marker.search(command))
    exact = submits(visible, row.get("submit_command") or "")
    last = max((at + 1 for at, one in enumerate(earlier) if profile.any_marker.search(command_of(one))), default=0)
    fresh = any(map(turn_edits, earlier[last:]))
    # Submitting, and the steps of writing a patch, are the same commands every time.
    routine = marked or PATCH_FILE in command
    repeat = (
        bool(command)
        and not routine
        and collapse_whitespace(command) in {collapse_whitespace(command_of(one)) for one in earlier}
    )

    def seen(paths: list[str]) -> bool:
        return any(base_name(path) in context for path in paths)

    called_for = {
        "submit": exact and fresh,
        "edit": not marked and not repeat and mentions_edit(command) and seen(written_paths(command)),
        "patch": simple_commands(command) == simple_commands(command_of(row["completion"])),
    }.get(row["kind"], not marked and not repeat and not edits(command) and seen(named_paths(command)))
    one_block = [tag for tag, _ in code_blocks(visible)] in (["bash"], ["sh"]) and bool(command)
    blind = [one for one in sed_paths(command) if not seen([one])]
    blind += unseen_files(visible, [context])
    wrongs = [marked and not exact, marked and not fresh, repeat, bool(blind)]
    return max(-1.0, 0.2 * bool(Turn.of(text).reasoning) + 0.2 * one_block + 0.6 * called_for - 0.5 * sum(wrongs))
