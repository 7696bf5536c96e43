"""A reward beside the environment's own, which alone would leave a group tied wherever all its episodes fail."""

MOST_TRIES = 4


def new_tries(completions, **_):
    """Return a quarter for each different try of an episode, or 1 if its last try exited with 0.

    A warm start tends to repeat a line that has just failed, which can never succeed. This reward does not tell a
    repair from four failed tries. The environment's does, and weighs four times as much.
    """
    return [_score(messages) for messages in completions]


def _score(messages):
    turns = zip(messages[::2], messages[1::2], strict=False)
    tries = [(command["content"], result["content"]) for command, result in turns if "new.py" in command["content"]]
    if tries and tries[-1][1].startswith("<returncode>0<"):
        return 1.0
    return len({command for command, _ in tries}) / MOST_TRIES
