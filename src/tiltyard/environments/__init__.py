"""Episodes of several turns: environments, their tools, and the sandbox for shell commands.

Start with `episodes.py`, which defines an `Environment` and the loop that plays one. `factory.py` makes an environment
from `--environment` and `--tools`, and `tools.py` runs a model's calls to them. `sandbox.py` runs shell commands.

An episode has two sources of randomness. Its *seeds* decide what the contestant samples, and its *salt* which task the
environment draws. Episodes that must face one task, as the two sides of a duel must, get the same salt.
"""
