"""Run each command of a JSON list in turn, so that ranks start up only once."""

import json
import sys

import torch

from tiltyard.cli.main import main

torch.set_num_threads(1)
# The chess template has dropout, whose draws depend on how a step is cut. Evaluation mode turns it off.
set_mode = torch.nn.Module.train
torch.nn.Module.train = lambda module, mode=True: set_mode(module, False)
sys.exit(max(main(words) for words in json.loads(sys.argv[1])))
