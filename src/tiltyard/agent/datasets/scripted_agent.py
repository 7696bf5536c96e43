"""A conversation played by a model agent of our own making, which the chain and preference packs are cut from."""

import re
from dataclasses import dataclass

from tiltyard.agent.datasets.requests import Request, TargetFile
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.turns.commands import PATCH_FILE
from tiltyard.agent.turns.protocol import completion, observation
from tiltyard.agent.turns.templates import EDIT_THOUGHT, READ_THOUGHT, STEPS
from tiltyard.data.rows import Message


@dataclass(frozen=True)
class ScriptedTurn:
    kind: str
    prefix: list[Message]
    completion: str


class ScriptedAgent:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.messages = sample, list(sample.messages)
        self.steps: list[ScriptedTurn] = []

    @property
    def turns(self) -> list[Message]:
        return self.messages[len(self.sample.messages) :]

    def hear(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def say(self, kind: str, text: str, output: str | None = None) -> ScriptedTurn:
        self.steps.append(ScriptedTurn(kind, list(self.messages), text))
        self.messages.append({"role": "assistant", "content": text})
        if output is not None:
            self.hear(observation(self.sample.format, output))
        return self.steps[-1]

    def read(self, target: TargetFile, symbol: str) -> ScriptedTurn:
        hits = "\n".join(f"{at}:{text}" for at, text in target.lines.items() if symbol in text)
        text = completion(READ_THOUGHT.format(symbol=symbol), STEPS["explore"][1], f"grep -n {symbol} {target.path}")
        return self.say("explore", text, hits)

    def edit(self, request: Request) -> ScriptedTurn:
        return self.say("edit", completion(EDIT_THOUGHT.format(ask=request.ask), STEPS["edit"][1], request.command), "")

    def submit(self, path: str) -> ScriptedTurn:
        """The requester answers a submit, so it has no observation."""
        name = re.sub(r"^\.?/", "", path)
        self.prepare_patch(f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}")
        return self.say("submit", completion(*STEPS["submit"], self.sample.contract.command))

    def prepare_patch(self, diff: str) -> None:
        """Later rounds are numbered. The same two commands in every round would break the chain's rule on loops."""
        if self.sample.contract.needs_patch:
            done = sum(step.kind == "submit" for step in self.steps)
            note = f"  # revision {done + 1}" if done else ""
            self.say("patch", completion(*STEPS["write_patch"], f"git diff > {PATCH_FILE}{note}"), "")
            self.say("patch", completion(*STEPS["read_patch"], f"cat {PATCH_FILE}{note}"), diff)
