"""An environment as TRL defines one, and a scripted solver for its warm start."""

import random
import re

NAMES = re.findall(r"\w+", "Ada Ben Dana Eli Fay Gus Ivan Jo Kim Leo Mia Ned Omar Ray Sam Tara Val Will Zoe Max")


class Office:
    def reset(self, seed, **row):
        draw = random.Random(int(seed))
        self.links = {link: dict(zip(NAMES, draw.sample(NAMES, 20), strict=True)) for link in ("boss", "coach")}
        start, chain = draw.choice(NAMES), draw.choices(["boss", "coach"], k=draw.choice([2, 3]))
        self.wanted, self.greeted = start, []
        for link in chain:
            self.wanted = self.links[link][self.wanted]
        return "Greet " + "'s ".join([start, *chain]) + "."

    def find(self, link: str, name: str) -> str:
        """Find a person's boss or coach.

        Args:
            link: boss or coach
            name: The person
        """
        return self.links[link][name]

    def greet(self, name: str) -> str:
        """Greet one person.

        Args:
            name: The person
        """
        self.greeted.append(name)
        return "Done."

    def get_reward(self):
        return float(self.greeted == [self.wanted])


def solve(messages):
    question = next(one["content"] for one in messages if one["role"] == "user")
    known = [question.split()[1].removesuffix("'s"), *(one["content"] for one in messages if one["role"] == "tool")]
    links = re.findall("boss|coach", question)[len(known) - 1 :]
    if known[-1] == "Done.":
        return "Done."
    call = ("find", {"link": links[0], "name": known[-1]}) if links else ("greet", {"name": known[-1]})
    return {"tool_calls": [{"function": {"name": call[0], "arguments": call[1]}}]}
