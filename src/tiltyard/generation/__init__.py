"""The two commands that put a contestant to use: `chat` and `predict`."""
