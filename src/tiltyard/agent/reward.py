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

_LOWEST_REWARD = -1.0
_REASONING_REWARD = 0.2
_FORMAT_REWARD = 0.2
_ACTION_REWARD = 0.6
_MISTAKE_PENALTY = 0.5


def turn_reward(text: str, truncated: bool, row: PackRow, profile: Profile) -> float:
    """Return a turn's reward, from -1 to 1. `row` is the pack row whose prefix the turn continues.

    The turn is read as `chain` reads it, so a command that the gate would not see earns nothing.
    """
    if truncated or profile.reserved_in(text):
        return _LOWEST_REWARD
    visible = gate_view(text) or ""
    command = first_bash_block(visible)
    earlier_commands = [command_of(turn) for turn in assistant_texts(row["messages"])]
    context = "\n".join(message["content"] for message in without_reasoning(row["messages"]))

    def is_seen(path: str) -> bool:
        return base_name(path) in context

    tries_to_submit = bool(profile.any_marker.search(command))
    submits_exactly = submits(visible, row.get("submit_command") or "")
    has_new_edit = _edited_since_last_submit(earlier_commands, profile)
    # Submitting, and the steps of writing a patch, are the same commands every time.
    is_routine = tries_to_submit or PATCH_FILE in command
    ran_before = collapse_whitespace(command) in map(collapse_whitespace, earlier_commands)
    repeats = bool(command) and ran_before and not is_routine

    if row["kind"] == "submit":
        right_action = submits_exactly and has_new_edit
    elif row["kind"] == "patch":
        right_action = simple_commands(command) == simple_commands(command_of(row["completion"]))
    elif tries_to_submit or repeats:
        right_action = False
    elif row["kind"] == "edit":
        right_action = mentions_edit(command) and any(map(is_seen, written_paths(command)))
    else:
        right_action = not edits(command) and any(map(is_seen, named_paths(command)))

    edits_unseen_file = not all(map(is_seen, sed_paths(command))) or bool(unseen_files(visible, [context]))
    mistakes = [
        tries_to_submit and not submits_exactly,
        tries_to_submit and not has_new_edit,
        repeats,
        edits_unseen_file,
    ]

    reward = 0.0
    if Turn.parse(text).reasoning:
        reward += _REASONING_REWARD
    block_tags = [tag for tag, _ in code_blocks(visible)]
    if command and block_tags in (["bash"], ["sh"]):
        reward += _FORMAT_REWARD
    if right_action:
        reward += _ACTION_REWARD
    return max(_LOWEST_REWARD, reward - _MISTAKE_PENALTY * sum(mistakes))


def _edited_since_last_submit(commands: list[str], profile: Profile) -> bool:
    for command in reversed(commands):
        if profile.any_marker.search(command):
            return False
        if edits(command):
            return True
    return False
