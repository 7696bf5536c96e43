"""Environments, tools and scripted contestants."""

import asyncio
import json
import random
import sqlite3
import threading

from tiltyard.environments.episodes import Environment

RELEASED, _OF_THREAD = threading.Event(), threading.local()


def call(name, /, **arguments):
    return {"function": {"name": name, "arguments": json.dumps(arguments)}}


class Counter:
    """As TRL's documentation would write it, with state that only its own thread may touch."""

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def reset(self, **row):
        self.target, self.total, _OF_THREAD.memory = int(row["target"]), 0, sqlite3.connect(":memory:")
        return f" Reach {self.target}."

    def add(self, step: int) -> int:
        """Add.

        Args:
            step: How much.
        """
        self.total = _OF_THREAD.memory.execute("SELECT ? + ?", [self.total, int(step)]).fetchone()[0]
        return self.total

    async def rest(self, forever: bool = False) -> str:
        """Rest.

        Args:
            forever: How long.
        """
        await asyncio.sleep(3600 * forever)
        return "Rested."

    def get_reward(self):
        return float(self.total == self.target) + self.bonus


class Broken(Counter):
    def get_reward(self):
        return 1 / 0


class Drawn(Counter):
    def reset(self, **_):
        return super().reset(target=random.randrange(10**6))


class Generated(Counter):
    def __init__(self):
        self.bonus, self.draw = 0, random.Random(0)

    def reset(self, prompt, query=None):
        return super().reset(target=self.draw.randrange(10**6))


def endless(messages):
    return {"tool_calls": [call("add", step=0)]}


class Stuck(Counter):
    def reset(self, episode=0, **_):
        return super().reset(target=random.Random(0).randrange(10**6))


def solve(messages):
    if messages[-1]["role"] == "tool":
        return "Done."
    return {"content": None, "tool_calls": [call("add", step=int(messages[-1]["content"].split()[-1][:-1]))]}


def stumble(messages):
    """It first calls a tool that does not exist, in a turn that is not to be trained."""
    if messages[-1]["role"] == "user":
        return {"tool_calls": [call("subtract")], "weight": 0}
    return solve(messages[:1]) if "error" in messages[-1]["content"] else "Done."


def solve_even(messages):
    return solve(messages) if messages[-1]["content"][-2:-1] in "02468" else "No."


def idle(messages):
    return "No."


def scripted(messages, tools):
    """It says the answers that its prompt lists."""
    script, turn = (
        json.loads(messages[0]["content"].partition(" Reach")[0]),
        sum(m["role"] == "assistant" for m in messages),
    )
    return script[min(turn, len(script) - 1)]


def wait(slow: bool) -> str:
    """Wait.

    Args:
        slow: Until the test says so.
    """
    return str(not slow or RELEASED.wait(20))


class Echo(Environment):
    """A random model calls no tool, so this answers whatever it says, for a number of turns that it decides."""

    def reset(self, row):
        self.ids = []
        return row

    def step(self, said):
        self.ids += said.ids
        return [{"role": "user", "content": f"Heard {sum(self.ids)}"}] if sum(self.ids) % 4 else None

    def reward(self):
        return sum(token < 100 for token in self.ids) / len(self.ids)
