# /// script
# requires-python = ">=3.11"
# dependencies = ["tiltyard @ file:///wheels/tiltyard-0.1.0-py3-none-any.whl"]
# ///
"""Run a Tiltyard command as a Hugging Face Job. docs/pretrain.md has the `hf jobs` command.

Tiltyard is not on PyPI, so the job installs the wheel that you build and mount at /wheels.
With no command, or with flags alone, this runs `pretrain`.
"""

import sys

from tiltyard.cli.main import main

if __name__ == "__main__":
    words = sys.argv[1:]
    sys.exit(main(words if words and not words[0].startswith("-") else ["pretrain", *words]))
