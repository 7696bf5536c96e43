"""The rules of the sanity chain, as a function of finished conversations.

The rules read each generated turn as the competition's gate does, which is without its reasoning (see `gate_view`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import Profile
from tiltyard.agent.turns.commands import base_name, edits, sed_paths
from tiltyard.agent.turns.competition_parser import (
    action_blocks,
    counted_blocks,
    gate_view,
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
    lacks_reasoning,
    loop_among,
    submits,
)
from tiltyard.data.rows import Message


@dataclass(frozen=True)
class Failure:
    rule: str
    turn: int
    """Among the generated turns, from 1. A rule about what never happened names the last."""
    reason: str


@dataclass
class ChainConversation:
    """`turns` follow the prefix. The agent's carry `segment`, and a submit perhaps `rejected` or `post_nudge`."""

    sample: Sample
    turns: list[Message]
    path: str
    symbol: str

    @property
    def generated(self) -> list[Message]:
        return [turn for turn in self.turns if turn["role"] == "assistant"]

    def names_target(self, texts: Sequence[str]) -> bool:
        return any(name and name in text for text in texts for name in (base_name(self.path), self.symbol))

    def stripped(self) -> Iterator["ChainConversation"]:
        """Yield it without reasoning, twice. The competition leaves the prefix as it is, and we also strip that."""
        turns = [
            turn | {"content": gate_view(turn["content"]) or ""} if turn["role"] == "assistant" else turn
            for turn in self.turns
        ]
        for prefix in (without_reasoning(self.sample.messages), self.sample.messages):
            yield replace(self, sample=replace(self.sample, messages=prefix), turns=turns)


def evaluate_chain(conversations: Sequence[ChainConversation], profile: Profile) -> list[list[Failure]]:
    """Every rule that each conversation breaks, once. Give only those that were played without an error."""
    found: list[dict[str, Failure]] = [{} for _ in conversations]
    for read in zip(*(one.stripped() for one in conversations), strict=True):
        submitted = [one.generated[at - 1] for one in read for at in _submits(one)]
        unprompted = any(turn.get("rejected") or not turn.get("post_nudge") for turn in submitted)
        for one, written, broken in zip(read, conversations, found, strict=True):
            shared = Failure("no_unprompted_submit", len(one.generated), "no sample submitted without being nudged")
            own = (*_official(one, profile), *_as_written(written), *_collapsed(one, read), *_around_rejection(one))
            for failure in (*[shared] * (not unprompted), *own):
                broken.setdefault(failure.rule, failure)
    return [list(broken.values()) for broken in found]


def turn_fault(text: str, truncated: bool) -> str | None:
    """Why a turn ends its conversation."""
    if truncated:
        return "it was cut off at the token limit"
    visible = gate_view(text)
    if visible is None:
        return "its reasoning is never closed"
    if fault := _degenerate(visible):
        return f"it has no bash block after its reasoning, and {fault}"
    return None


def unseen_files(visible: str, earlier: Sequence[str]) -> list[str]:
    """What a turn runs `sed -i` on, by its command or by the competition's pattern, that no earlier message names."""
    run = [path for path in sed_paths(first_bash_block(visible)) if "/" in path and not path.startswith("/tmp/")]
    mentioned = [path for path in sed_mentions(visible) if not path.startswith("tmp/")]
    return [path for path in dict.fromkeys(run + mentioned) if not any(base_name(path) in text for text in earlier)]


def _degenerate(visible: str) -> str | None:
    words = visible.split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    foreign = sum(not letter.isascii() for letter in visible)
    faults = {
        "is empty": not words,
        "has fewer than five words": len(words) < 5,
        "repeats one phrase": len(set(trigrams)) <= 0.05 * len(trigrams),
        "is mostly not ASCII": len(visible) > 20 and foreign > 0.6 * len(visible),
        "repeats a few words": len(set(map(str.lower, words))) < 0.05 * len(words),
    }
    return None if action_blocks(visible) else next((reason for reason, holds in faults.items() if holds), None)


def _as_written(one: ChainConversation) -> Iterator[Failure]:
    """The two rules that must see the reasoning."""
    if lacks_reasoning(texts := assistant_texts(one.turns)):
        first = next(at for at, text in enumerate(texts, 1) if Turn.of(text).reasoning == "")
        yield Failure("amputated_thinking", first, "most of its turns have empty reasoning")
    for at, message in enumerate(one.generated, 1):
        if fault := turn_fault(message["content"], message.get("truncated", False)):
            yield Failure("broken_turn", at, fault)


def _submits(one: ChainConversation) -> list[int]:
    return [at for at, text in enumerate(assistant_texts(one.turns), 1) if submits(text, one.sample.contract.command)]


def _official(one: ChainConversation, profile: Profile) -> Iterator[Failure]:
    texts, last = assistant_texts(one.turns), len(one.generated)
    if not _submits(one) and not any(map(mentions_edit, texts)):
        yield Failure("no_work", last, "it neither edited nor submitted")
    micro = [turn["content"] for turn in one.generated if turn.get("segment", "micro") == "micro"]
    if not one.names_target(micro):
        reason = f"outside its reasoning, it never mentioned {base_name(one.path)} or {one.symbol}"
        yield Failure("request_ignored", len(micro), reason)
    if len(empty := list(_empty_submits(one))) >= profile.chain.empty_submits:
        turn = max(1, empty[profile.chain.empty_submits - 1])
        yield Failure("empty_submits", turn, f"it submitted {len(empty)} times with no new edit of a kind that counts")
    yield from islice(_blind_edits(one), 1)
    for at, text in enumerate(texts, 1):
        if token := profile.reserved_in(text):
            yield Failure("reserved_token", at, f"it wrote {token}")
    if looped := loop_among(list(map(commands_in, texts)), profile.loop):
        yield Failure("loop", looped, "it keeps repeating its commands")
    if looped := loop_among(list(map(counted_blocks, texts)), profile.loop):
        yield Failure("loop", looped, "its code blocks repeat, as the competition counts them")


def _collapsed(one: ChainConversation, everyone: Sequence[ChainConversation]) -> Iterator[Failure]:
    """The competition also compares the samples' answers at each turn, which is fatal to one with no command."""
    spoken = [assistant_texts(other.turns) for other in everyone]
    for at, text in enumerate(assistant_texts(one.turns)):
        if len(answers := [texts[at] for texts in spoken if at < len(texts)]) > 1 and not action_blocks(text):
            alike = 1 in (len({answer[:100] for answer in answers}), len({len(answer.split()) for answer in answers}))
            if alike or not any(map(action_blocks, answers)):
                yield Failure("collapsed", at + 1, "it has no bash block, and every sample answered alike")


def _around_rejection(one: ChainConversation) -> Iterator[Failure]:
    """The first submit is always rejected. These rules read commands, so talk of an edit does not satisfy them."""
    commands, last = [first_bash_block(text) for text in assistant_texts(one.turns)], len(one.generated)
    if not (submitted := _submits(one)):
        yield Failure("never_submitted", last, f"it never ran `{one.sample.contract.command}`")
        return
    first, second = submitted[0], submitted[1] if submitted[1:] else None
    if not any(map(edits, commands[:first])):
        yield Failure("submit_before_edit", first, "it submitted before editing anything")
    elif not one.names_target(assistant_texts(one.turns)[:first]):  # The competition may give no second chance.
        yield Failure("request_ignored", first, f"it submitted before mentioning {base_name(one.path)} or {one.symbol}")
    if not any(edits(command) and command not in commands[:first] for command in commands[first : second or last]):
        yield Failure("no_edit_after_rejection", second or last, "it made no new edit after the rejection")
    if not second:
        yield Failure("no_submit_after_rejection", last, "it did not submit again after the rejection")


def _empty_submits(one: ChainConversation) -> Iterator[int]:
    """The prefix counts too, and its turns are numbered up to 0."""
    before, edited = assistant_texts(one.sample.messages), False
    for at, text in enumerate(before + assistant_texts(one.turns), 1 - len(before)):
        edited |= mentions_edit(text)
        if any(one.sample.contract.marker in command for command in shell_blocks(text)[:1]):
            if not edited:
                yield at
            edited = False


def _blind_edits(one: ChainConversation) -> Iterator[Failure]:
    earlier, turn = [message["content"] for message in one.sample.messages], 0
    for message in one.turns:
        if message["role"] == "assistant":
            turn += 1
            for path in unseen_files(message["content"], earlier):
                if path in sed_paths(first_bash_block(message["content"])):
                    yield Failure("unseen_file", turn, f"it ran sed -i on {path}, which nothing had shown")
                else:
                    yield Failure("unseen_file", turn, f"{path} follows sed -i, so it counts as an unseen file")
        earlier.append(message["content"])
