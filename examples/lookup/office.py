"""An environment as TRL defines one, and a scripted solver for its warm start."""

import random
import re

NAMES = re.findall(r"\w+", "Ada Ben Dana Eli Fay Gus Ivan Jo Kim Leo Mia Ned Omar Ray Sam Tara Val Will Zoe Max")


class Office:
    def reset(self, seed, **row):
        draw = random.Random(int(seed))
        self.desks = dict(zip(NAMES, map(str, draw.sample(range(100, 1000), len(NAMES))), strict=True))
        name, deputy = draw.sample(NAMES, 2)
        self.wanted, self.visited = self.desks[name], []
        if draw.random() < 0.5:
            self.wanted, self.desks[name] = self.desks[deputy], f"away, and {deputy} takes the post"
        return f"Deliver a letter to {name}."

    def find(self, name: str) -> str:
        """Find a person's desk.

        Args:
            name: The person
        """
        return f"{name}: {self.desks[name]}"

    def deliver(self, desk: int) -> str:
        """Leave the letter at a desk.

        Args:
            desk: Its number
        """
        self.visited.append(str(desk))
        return "Done."

    def get_reward(self):
        return float(self.visited == [self.wanted])


def solve(messages):
    heard = messages[-1]["content"]
    if heard == "Done.":
        return heard
    desk, names = re.search(r"\d+", heard), [word for word in re.findall(r"\w+", heard) if word in NAMES]
    name, arguments = ("deliver", {"desk": int(desk[0])}) if desk else ("find", {"name": names[-1]})
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
