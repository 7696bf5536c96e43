"""Run each command of a JSON list in turn, so that ranks start up only once."""

import gc
import json
import sys
from unittest.mock import patch

import torch

from tiltyard.cli.main import main


def run_all(commands):
    """Return the highest exit code."""
    set_mode = torch.nn.Module.train
    with (
        # The chess template has dropout, whose draws depend on how a step is cut. Evaluation mode turns it off.
        patch.object(torch.nn.Module, "train", lambda module, mode=True: set_mode(module, False)),
        patch("tiltyard.report.charts.curves", return_value=""),
        patch("gc.collect"),
    ):
        return max(main(words) for words in commands)


if __name__ == "__main__":
    gc.disable()  # The imports make many objects and little garbage.
    torch.set_num_threads(1)
    exit_code = run_all(json.loads(sys.argv[1]))
    gc.freeze()
    sys.exit(exit_code)
