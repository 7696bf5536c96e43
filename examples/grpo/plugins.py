"""A data provider, a reward and an objective of your own. The YAML files beside this one name them."""

import random

import tiltyard


def arithmetic(count=4000, largest=60):
    """Sums and differences, each asked once."""
    problems = [(a, sign, b) for a in range(2, largest) for b in range(2, a + 1) for sign in "+-"]
    random.Random(0).shuffle(problems)
    for a, sign, b in problems[:count]:
        yield {"prompt": f"What is {a} {sign} {b}?", "answer": str(a + b if sign == "+" else a - b)}


def brevity(completions, enough=20, **columns):
    """One value for each completion, as in TRL: 0 up to `enough` characters, and then falling."""
    return [min(0, 1 - len(text) / enough) for text in completions]


class Reinforce(tiltyard.PolicyLoss):
    """The plain policy gradient, pushing less hard against bad answers than toward good ones."""

    def __init__(self, penalty=0.5):
        self.penalty = penalty

    def token_losses(self, logprobs, old_logprobs, advantage):
        return -logprobs * advantage * (1 if advantage > 0 else self.penalty)
