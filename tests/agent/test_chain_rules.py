"""Conversations written turn by turn, each with the rules that it breaks."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trajectories import MARKER, SUBMIT, fence, printed, turn

from tiltyard import agent
from tiltyard.agent.datasets.chain_rules import ChainConversation, evaluate_chain
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.datasets.sft_pack import gold_completion
from tiltyard.agent.gates.proxy import proxy_score, rollout_faults
from tiltyard.agent.profile import load_profile
from tiltyard.agent.turns.competition_parser import gate_view
from tiltyard.agent.turns.submit import Contract
from tiltyard.core.storage import read_log

ALBEDO, PATH = load_profile("albedo"), "shop/cart.py"
OPENING = [{"role": "user", "content": f"Tidy `subtotal` in {PATH}."}]
SAMPLE = Sample("s", "s", OPENING, Contract(MARKER, SUBMIT), "returncode", "salt")
PROSE = "I would like to look around some more."


def edit(number, path=PATH):
    return f"sed -i '{number}d' {path}"


def read(number):
    return f"head -{number} {PATH}"


def talk(*texts, sample=SAMPLE):
    turns = []
    for text in texts:
        turns.append({"role": "assistant"} | (text if isinstance(text, dict) else {"content": text}))
        turns.append({"role": "user", "content": printed("")})
    return ChainConversation(sample, turns, PATH, "subtotal")


def broken(*talks):
    return [{failure.rule for failure in failures} for failures in evaluate_chain(talks, ALBEDO)]


def then(*texts):
    """After a start that passes."""
    return [turn(edit(1)), turn(SUBMIT), turn(edit(2)), turn(SUBMIT), turn(read(9)), *texts]


def twice(text):
    """Two more submits, each after `text`, which is numbered."""
    return then(text.replace("#N", "3"), turn(SUBMIT), text.replace("#N", "4"), turn(SUBMIT))


def elsewhere(**how):
    return [turn(edit(1, "notes.md"), **how), turn(SUBMIT), turn(edit(2, "notes.md"), **how), turn(SUBMIT)]


def saying(prose, command):
    return turn(command).replace("Here is my next step.", prose)


def heredoc(label):
    return turn(f"python <<{label}\nopen('{PATH}', 'a').write('#N')\nEOF")


CASES = {
    "plain work": (then(), ""),
    "the file named only in reasoning": (elsewhere(thought=f"{PATH} and subtotal"), "request_ignored"),
    "the file named only after THOUGHT in reasoning": (elsewhere(thought=f"THOUGHT: {PATH}"), "request_ignored"),
    "the file named only in a second think block": (
        [text.replace("Here", f"< Think >{PATH}</THINK> Here") for text in elsewhere()],
        "request_ignored",
    ),
    "the file named only before a second think block": (
        [text.replace("Here", f"{PATH} <think>Wait.</think> Here") for text in elsewhere()],
        "request_ignored",
    ),
    "the file named in prose": ([text.replace("Here", "cart.py") for text in elsewhere()], ""),
    "an edit only in reasoning": (twice(turn(read("#N"), thought="I could use sed -i here.")), "empty_submits"),
    "tee at the end of a word": (twice(saying("I guarantee it.", read("#N"))), "empty_submits"),
    "cat at the end of a word": (twice(turn("zcat > /tmp/#N")), "empty_submits"),
    "tee as a word of prose": (twice(saying("A tee would do.", read("#N"))), ""),
    "a label in double quotes": (twice(heredoc('"EOF"')), "empty_submits"),
    "a label after a dash": (twice(heredoc("-EOF")), "empty_submits"),
    "a label in single quotes": (twice(heredoc("'EOF'")), ""),
    "a bare label": (twice(heredoc(" EOF")), ""),
    "an edit that the competition does not see": (twice(turn(f"sed -E -i #Nd {PATH}")), "empty_submits"),
    "empty submits in blocks tagged shell": (
        then(*[turn(f"echo {MARKER} {number}").replace("```bash", "```shell") for number in (1, 2)]),
        "empty_submits",
    ),
    "submits with Windows line ends": (
        [text.replace("\n", "\r\n") for text in then()],
        "no_unprompted_submit never_submitted",
    ),
    "an unseen path in sed's script": (then(turn(f"sed -i '1i # per wiki/prices.md' {PATH}")), "unseen_file"),
    "a script that looks like a path": (then(turn(f"sed -i 's/total/self.total/' {PATH}")), "unseen_file"),
    "an unseen path after sed -i in prose": (then(saying("No SED -I on shop/tax.py.", read(3))), "unseen_file"),
    "an unseen path in a later command": (then(turn("sed -i 3d cart.py; cat shop/tax.py")), ""),
    "a path seen only in reasoning": (
        then(turn(read(3), thought="There may be a tax.py."), turn(edit(3, "shop/tax.py"))),
        "unseen_file",
    ),
    "a path seen in a command": (then(turn("cat shop/tax.py"), turn(edit(3, "shop/tax.py"))), ""),
    "a scratch file": (then(turn(edit(3, "/tmp/try.py"))), ""),
    "a reserved token in reasoning": (then(turn(read(3), thought="No <tool_call> is needed.")), ""),
    "a reserved token in prose": (then(saying("<tool_call>", read(3))), "reserved_token"),
    "a reserved token after THOUGHT in reasoning": (then(turn(read(3), thought="THOUGHT: no <tool_call>.")), ""),
    "repeats among quoted code": (then(*[f"{turn('ls')}\n```python\nx = {n}\n```" for n in range(4)]), "loop"),
    "repeats in blocks with Windows line ends": (
        then(*[turn("ls") + "\n```shell\r\nls\r\n```"] * 2),
        "loop",
    ),
    "quoted code before each command": (
        then(*[saying(f"```python\nx = {n}\n```", read(n)) for n in range(4)]),
        "loop",
    ),
    "a command in a turn that is cut off": (then({"content": turn(read(3)), "truncated": True}), "broken_turn"),
    "a short turn whose block has no tag": (then("<think>\nSo.\n</think>\n```\nls\n```"), "broken_turn"),
    "a short turn whose block is tagged shell": (then("<think>\nSo.\n</think>\n```shell\nls\n```"), ""),
    "one word in many cases": (
        then(" ".join(("ab", "Ab", "aB", "AB")[n * n // 7 % 4] for n in range(60))),
        "broken_turn",
    ),
    "a turn of prose": (then(PROSE), ""),
    "prose that goes back to reasoning": (then(f"<think>\nSo.\n</think>\n{PROSE} <think> But"), "broken_turn"),
    "a command that goes back to reasoning": (then(f"{turn(read(3))} <think> But"), "broken_turn"),
    "a think tag in prose before the command": (then(saying("No <think> is needed.", read(3))), "broken_turn"),
    "a second think block after the command": (then(f"{turn(read(3))}\n<think>Done.</think>"), "broken_turn"),
    "a second closing tag after the command": (then(f"{turn(read(3))}\n</think>"), "broken_turn"),
    "a second think block before the command": (then(saying("<think>Wait.</think>", read(3))), ""),
    "a think tag in reasoning": (then(turn(read(3), thought="I am inside <think> now.")), ""),
    "a short turn with Windows line ends": (then("<think>\r\nSo.\r\n</think>\r\n```bash\r\nls\r\n```"), ""),
    "a think tag in a command": (then(fence(f"grep '</think>' {PATH}")), ""),
    # The competition passes these five.
    "the file named only after the rejection": ([*elsewhere()[:2], *then()[2:]], "request_ignored"),
    "empty reasoning": ([text.replace("I know what to do next.", "") for text in then()], "amputated_thinking"),
    "an unseen absolute path": (then(turn(edit(3, "/testbed/shop/tax.py"))), "unseen_file"),
    "a command in reasoning that never ends": (then(f"<think>\n{fence(read(3))}"), "broken_turn"),
    "talk of an edit after the rejection": (
        [turn(edit(1)), turn(SUBMIT), saying("I ran git apply.", read(3)), turn(SUBMIT)],
        "no_edit_after_rejection",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_conversation_breaks_these_rules_whoever_opens_its_reasoning(case):
    texts, rules = CASES[case]
    assert broken(talk(*texts)) == [set(rules.split())]
    closed = [text.removeprefix("<think>") if "</think>" in text else text for text in texts]
    assert broken(talk(*closed)) == [set(rules.split())]


def test_an_open_code_block_in_reasoning_hides_its_closing_tag():
    text = turn(read(3), thought="No <tool_call>, just ``` and a command.")
    assert broken(talk(*then(text))) == [{"broken_turn"}]
    assert broken(talk(*then(text.removeprefix("<think>")))) == [{"reserved_token"}]


def test_samples_that_all_write_windows_line_ends_have_not_collapsed():
    text = turn(read(3)).replace("\n", "\r\n")
    assert broken(talk(*then(text)), talk(*then(text))) == [set(), set()]


@given(st.lists(st.sampled_from(["<think>", "</think>", "< / Think>", "```", "`", "THOUGHT:", "a", "\n"]), max_size=12))
def test_the_gate_keeps_what_follows_the_last_closing_tag_outside_code_blocks(pieces):
    text = "".join(pieces)
    masked = re.sub(r"(?s)```.*?```", lambda block: "#" * len(block[0]), text)
    start = max((tag.end() for tag in re.finditer("</think>|< / Think>", masked)), default=0)
    assert gate_view(text) == (None if "<think>" in masked[start:] else text[start:].strip())


def test_a_packed_thought_never_hides_the_command_from_the_gate():
    recorded = f"THOUGHT: The ``` in the README is never closed.\n\n{fence(read(3))}"
    assert broken(talk(*then(gold_completion(recorded, "explore", SAMPLE, ALBEDO)))) == [set()]


@pytest.mark.parametrize(
    ("other", "rules"),
    [
        (turn(read(3)), [set(), set()]),
        (saying("Four words of prose.", "ls -l"), [{"collapsed"}, set()]),
        ("Nothing comes to mind here.", [{"collapsed"}, {"collapsed"}]),
    ],
)
def test_a_turn_without_a_command_fails_when_every_sample_answers_alike(other, rules):
    assert broken(talk(*then(PROSE)), talk(*then(other))) == rules


def test_the_proxy_score_takes_neither_reasoning_for_a_sighting_nor_quoted_code_for_a_command():
    def score(first):
        return proxy_score(SAMPLE, talk(first, turn(edit(1, "shop/tax.py"))).continuation, ALBEDO)

    assert (score(turn("ls", thought="shop/tax.py")), score(turn("ls shop/tax.py"))) == (0.3, 0.6)
    assert rollout_faults(SAMPLE, talk(*CASES["repeats among quoted code"][0]).continuation, ALBEDO) == ["loop"]


def test_the_conversations_of_chain_pack_pass_the_chain(space):
    rows = read_log(agent.chain_pack(max_groups=6, n_salts=2, **space).out)
    ends = {(row["sample_id"], row["salt"]): row for row in sorted(rows, key=lambda row: len(row["messages"]))}
    assert len(ends) == 12
    for row in ends.values():
        messages = [*row["messages"], {"role": "assistant", "content": row["completion"]}]
        start = next(at for at, one in enumerate(messages) if "Making the change." in one["content"])
        contract = Contract(row["submit_marker"], row["submit_command"])
        sample = Sample("s", "s", messages[:start], contract, "returncode", "salt")
        path = next(word for word in messages[start - 1]["content"].split() if "." in word.strip(".")).strip(".,:")
        assert broken(ChainConversation(sample, messages[start:], path, "")) == [set()]
