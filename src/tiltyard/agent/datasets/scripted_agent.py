"""An agent that writes the right turn from templates. The chain and preference packs are made of its turns."""

import re
from dataclasses import dataclass

from tiltyard.agent.datasets.requests import EditRequest, TargetFile
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.turns.commands import PATCH_FILE
from tiltyard.agent.turns.protocol import completion, observation
from tiltyard.agent.turns.templates import EDIT_THOUGHT, PROSE, READ_THOUGHT, REASONING
from tiltyard.data.rows.row import Message


@dataclass(frozen=True)
class ScriptedTurn:
    """One of the scripted agent's turns, with the conversation before it."""

    kind: str
    prefix: list[Message]
    completion: str


class ScriptedAgent:
    """Continues a sample. `messages` is the whole conversation, and `turns` are the agent's additions to it."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.messages = list(sample.messages)
        self.turns: list[ScriptedTurn] = []

    @property
    def continuation(self) -> list[Message]:
        """The messages after the sample's prefix."""
        return self.messages[len(self.sample.messages) :]

    def receive(self, text: str) -> None:
        """Add a message to the agent: a request or an observation."""
        self.messages.append({"role": "user", "content": text})

    def add_turn(self, kind: str, text: str, output: str | None = None) -> ScriptedTurn:
        """Add a turn, and an observation if its command's `output` is given."""
        turn = ScriptedTurn(kind, prefix=list(self.messages), completion=text)
        self.turns.append(turn)
        self.messages.append({"role": "assistant", "content": text})
        if output is not None:
            self.receive(observation(self.sample.format, output))
        return turn

    def read(self, target: TargetFile, symbol: str) -> ScriptedTurn:
        """Search the file for a symbol."""
        matches = "\n".join(f"{number}:{line}" for number, line in target.lines.items() if symbol in line)
        text = completion(READ_THOUGHT.format(symbol=symbol), PROSE["explore"], f"grep -n {symbol} {target.path}")
        return self.add_turn("explore", text, output=matches)

    def edit(self, request: EditRequest) -> ScriptedTurn:
        """Make the edit that was asked for."""
        text = completion(EDIT_THOUGHT.format(ask=request.ask), PROSE["edit"], request.command)
        return self.add_turn("edit", text, output="")

    def submit(self, path: str) -> ScriptedTurn:
        """Submit the changes to a file. The requester answers a submit, so it has no observation."""
        name = re.sub(r"^\.?/", "", path)
        self.prepare_patch(f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}")
        return self.add_turn("submit", _standard_turn("submit", self.sample.contract.command))

    def prepare_patch(self, diff: str) -> None:
        """Write the patch file and read it, if the contract needs one.

        Later rounds are numbered, since the same two commands in every round would break the chain's rule on loops.
        """
        if not self.sample.contract.needs_patch:
            return
        earlier_submits = sum(turn.kind == "submit" for turn in self.turns)
        comment = f"  # revision {earlier_submits + 1}" if earlier_submits else ""
        self.add_turn("patch", _standard_turn("write_patch", f"git diff > {PATCH_FILE}{comment}"), output="")
        self.add_turn("patch", _standard_turn("read_patch", f"cat {PATCH_FILE}{comment}"), output=diff)


def _standard_turn(kind: str, command: str) -> str:
    return completion(REASONING[kind], PROSE[kind], command)
