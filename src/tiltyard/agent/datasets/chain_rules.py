"""The rules of the sanity chain, as a function of finished conversations.

`agent chain` applies them to a model, and `chain-gold` to its own rows. The rules read each generated turn as the
competition's gate does, which is without its reasoning (see `gate_view`). docs/agent.md lists them by name.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import base_name, edits, sed_paths
from tiltyard.agent.turns.competition_parser import (
    action_blocks,
    gate_view,
    loop_rule_blocks,
    mentions_edit,
    sed_mentions,
    shell_blocks,
)
from tiltyard.agent.turns.context_window import without_reasoning
from tiltyard.agent.turns.protocol import (
    Turn,
    assistant_texts,
    commands_in,
    first_bash_block,
    first_loop_in_commands,
    lacks_reasoning,
    submits,
)
from tiltyard.data.rows.row import Message

# The competition's thresholds for degenerate text, and for answers that start alike.
_MIN_WORDS = 5
_MIN_DISTINCT_SHARE = 0.05
_MAX_NON_ASCII_SHARE = 0.6
_SHORT_TEXT_CHARS = 20
_COMPARED_CHARS = 100


@dataclass(frozen=True)
class Failure:
    """A rule that a conversation broke, with where and how."""

    rule: str
    turn: int
    """Among the generated turns, from 1. A rule about what never happened names the last."""
    reason: str


@dataclass
class ChainConversation:
    """A sample and its continuation, in which the agent was first asked to edit `symbol` in the file at `path`."""

    sample: Sample
    continuation: list[Message]
    """The messages after the prefix. The agent's carry `segment`, and a submit perhaps `rejected` or `post_nudge`."""
    path: str
    symbol: str

    @property
    def generated(self) -> list[Message]:
        """The agent's turns after the prefix."""
        return [message for message in self.continuation if message["role"] == "assistant"]

    @property
    def texts(self) -> list[str]:
        """The text of each generated turn."""
        return assistant_texts(self.continuation)

    @property
    def submit_turns(self) -> list[int]:
        """The generated turns that submit, counted from 1."""
        return [turn for turn, text in enumerate(self.texts, start=1) if submits(text, self.sample.contract.command)]

    def names_target(self, texts: Sequence[str]) -> bool:
        """Return whether any of the texts names the file or the symbol that was asked about."""
        names = [name for name in (base_name(self.path), self.symbol) if name]
        return any(name in text for text in texts for name in names)

    def as_gate_reads(self, strip_prefix: bool) -> "ChainConversation":
        """Return the conversation without the reasoning of its generated turns, and perhaps of its prefix."""
        continuation = [
            message | {"content": gate_view(message["content"]) or ""} if message["role"] == "assistant" else message
            for message in self.continuation
        ]
        prefix = without_reasoning(self.sample.messages) if strip_prefix else self.sample.messages
        return replace(self, sample=replace(self.sample, messages=prefix), continuation=continuation)


def evaluate_chain(conversations: Sequence[ChainConversation], profile: Profile) -> list[list[Failure]]:
    """Return every rule that each conversation breaks, once. Give only those that were played without an error."""
    failures_by_rule: list[dict[str, Failure]] = [{} for _ in conversations]
    # The competition leaves the prefix's reasoning in place. A conversation must also pass without it.
    for strip_prefix in (True, False):
        all_stripped = [conversation.as_gate_reads(strip_prefix) for conversation in conversations]
        any_unprompted = any(map(_submits_unprompted, all_stripped))
        for original, stripped, by_rule in zip(conversations, all_stripped, failures_by_rule, strict=True):
            failures = []
            if not any_unprompted:
                reason = "no sample submitted without being nudged"
                failures.append(Failure("no_unprompted_submit", len(stripped.generated), reason))
            failures += _competition_failures(stripped, profile)
            failures += _reasoning_failures(original)
            failures += _collapse_failures(stripped, all_stripped)
            failures += _rejection_failures(stripped)
            for failure in failures:
                by_rule.setdefault(failure.rule, failure)
    return [list(by_rule.values()) for by_rule in failures_by_rule]


def turn_fault(text: str, truncated: bool) -> str | None:
    """Return why a turn ends its conversation, or None if it does not."""
    if truncated:
        return "it was cut off at the token limit"
    visible = gate_view(text)
    if visible is None:
        return "its reasoning is never closed"
    if not action_blocks(visible) and (fault := _degeneracy(visible)):
        return f"it has no bash block after its reasoning, and {fault}"
    return None


def unseen_files(visible: str, earlier_texts: Sequence[str]) -> list[str]:
    """Return the files that a turn runs `sed -i` on and that no earlier message names.

    A file counts if the command edits it, or if the competition's pattern says so.
    """
    edited = [path for path in sed_paths(first_bash_block(visible)) if "/" in path and not path.startswith("/tmp/")]
    mentioned = [path for path in sed_mentions(visible) if not path.startswith("tmp/")]
    paths = dict.fromkeys(edited + mentioned)
    return [path for path in paths if not any(base_name(path) in text for text in earlier_texts)]


def _degeneracy(text: str) -> str | None:
    """Return the way in which a text is degenerate, or None if it is not."""
    words = text.split()
    if not words:
        return "is empty"
    if len(words) < _MIN_WORDS:
        return "has fewer than five words"
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    if len(set(trigrams)) <= _MIN_DISTINCT_SHARE * len(trigrams):
        return "repeats one phrase"
    non_ascii = sum(not character.isascii() for character in text)
    if len(text) > _SHORT_TEXT_CHARS and non_ascii > _MAX_NON_ASCII_SHARE * len(text):
        return "is mostly not ASCII"
    if len(set(map(str.lower, words))) < _MIN_DISTINCT_SHARE * len(words):
        return "repeats a few words"
    return None


def _submits_unprompted(conversation: ChainConversation) -> bool:
    """Return whether the agent submitted at least once before it was nudged to."""
    submissions = [conversation.generated[turn - 1] for turn in conversation.submit_turns]
    return any(message.get("rejected") or not message.get("post_nudge") for message in submissions)


def _competition_failures(conversation: ChainConversation, profile: Profile) -> Iterator[Failure]:
    """Yield failures of the rules that the competition applies to each conversation by itself."""
    texts = conversation.texts
    if not conversation.submit_turns and not any(map(mentions_edit, texts)):
        yield Failure("no_work", len(texts), "it neither edited nor submitted")

    # The competition calls the first request, up to its accepted submit, the micro task.
    micro_texts = [turn["content"] for turn in conversation.generated if turn.get("segment", "micro") == "micro"]
    if not conversation.names_target(micro_texts):
        reason = f"outside its reasoning, it never mentioned {base_name(conversation.path)} or {conversation.symbol}"
        yield Failure("request_ignored", len(micro_texts), reason)

    empty_submits = list(_empty_submit_turns(conversation))
    if len(empty_submits) >= profile.chain.empty_submits:
        turn = max(1, empty_submits[profile.chain.empty_submits - 1])
        reason = f"it submitted {len(empty_submits)} times with no new edit of a kind that counts"
        yield Failure("empty_submits", turn, reason)

    if failure := _first_unseen_file(conversation):
        yield failure

    for turn, text in enumerate(texts, start=1):
        if token := profile.reserved_in(text):
            yield Failure("reserved_token", turn, f"it wrote {token}")

    if loop_turn := first_loop_in_commands(list(map(commands_in, texts)), profile.loop):
        yield Failure("loop", loop_turn, "it keeps repeating its commands")
    if loop_turn := first_loop_in_commands(list(map(loop_rule_blocks, texts)), profile.loop):
        yield Failure("loop", loop_turn, "its code blocks repeat, as the competition counts them")


def _reasoning_failures(conversation: ChainConversation) -> Iterator[Failure]:
    """Yield failures of the two rules that must see the reasoning."""
    texts = conversation.texts
    if lacks_reasoning(texts):
        first = next(turn for turn, text in enumerate(texts, start=1) if Turn.parse(text).reasoning == "")
        yield Failure("amputated_thinking", first, "most of its turns have empty reasoning")
    for turn, message in enumerate(conversation.generated, start=1):
        if fault := turn_fault(message["content"], message.get("truncated", False)):
            yield Failure("broken_turn", turn, fault)


def _collapse_failures(conversation: ChainConversation, everyone: Sequence[ChainConversation]) -> Iterator[Failure]:
    """Yield failures of the competition's comparison of all samples at each turn, which only a command escapes."""
    all_texts = [other.texts for other in everyone]
    for index, text in enumerate(conversation.texts):
        answers = [texts[index] for texts in all_texts if index < len(texts)]
        if len(answers) < 2 or action_blocks(text):
            continue
        same_start = len({answer[:_COMPARED_CHARS] for answer in answers}) == 1
        same_length = len({len(answer.split()) for answer in answers}) == 1
        if same_start or same_length or not any(map(action_blocks, answers)):
            yield Failure("collapsed", index + 1, "it has no bash block, and every sample answered alike")


def _rejection_failures(conversation: ChainConversation) -> Iterator[Failure]:
    """Yield failures to work before and after the first submit, which is always rejected.

    These rules read commands, so talk of an edit does not satisfy them.
    """
    texts = conversation.texts
    last_turn = len(texts)
    submit_turns = conversation.submit_turns
    if not submit_turns:
        yield Failure("never_submitted", last_turn, f"it never ran `{conversation.sample.contract.command}`")
        return

    first_submit = submit_turns[0]
    resubmitted = len(submit_turns) > 1
    end = submit_turns[1] if resubmitted else last_turn
    commands = [first_bash_block(text) for text in texts]
    before = commands[:first_submit]
    after = commands[first_submit:end]
    if not any(map(edits, before)):
        yield Failure("submit_before_edit", first_submit, "it submitted before editing anything")
    elif not conversation.names_target(texts[:first_submit]):  # The competition may give no second chance.
        reason = f"it submitted before mentioning {base_name(conversation.path)} or {conversation.symbol}"
        yield Failure("request_ignored", first_submit, reason)
    if not any(edits(command) and command not in before for command in after):
        yield Failure("no_edit_after_rejection", end, "it made no new edit after the rejection")
    if not resubmitted:
        yield Failure("no_submit_after_rejection", last_turn, "it did not submit again after the rejection")


def _empty_submit_turns(conversation: ChainConversation) -> Iterator[int]:
    """Yield each turn that submits with no edit since the last submit. The prefix's turns count, numbered up to 0."""
    prefix_texts = assistant_texts(conversation.sample.messages)
    edited = False
    for turn, text in enumerate(prefix_texts + conversation.texts, start=1 - len(prefix_texts)):
        edited |= mentions_edit(text)
        commands = shell_blocks(text)
        if commands and conversation.sample.contract.marker in commands[0]:
            if not edited:
                yield turn
            edited = False


def _first_unseen_file(conversation: ChainConversation) -> Failure | None:
    earlier_texts = [message["content"] for message in conversation.sample.messages]
    turn = 0
    for message in conversation.continuation:
        text = message["content"]
        if message["role"] == "assistant":
            turn += 1
            if unseen := unseen_files(text, earlier_texts):
                path = unseen[0]
                if path in sed_paths(first_bash_block(text)):
                    return Failure("unseen_file", turn, f"it ran sed -i on {path}, which nothing had shown")
                return Failure("unseen_file", turn, f"{path} follows sed -i, so it counts as an unseen file")
        earlier_texts.append(text)
    return None
