"""How a command is run: on how many processes, and for real or as a dry run."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from cyclopts import App

from tiltyard.cli.output import show
from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError

_TRAINING = {"pretrain", "sft", "dpo", "kto", "reward", "grpo"}
_TRAINING |= {"chess train", "robot train", "agent sft", "agent dpo", "agent rl"}
# Under a launcher, every rank takes part in these. Any other command is left to rank 0.
_SHARED = {*_TRAINING, "distill", "tune", "run", "duel", "chess duel", "robot duel"}
_DRY_RUN = "Add --dry-run to time a few steps, print the run's size and duration, and write nothing."


def launch(app: App, words: list[str]) -> Any:
    def run(given: list[str] = words) -> Any:
        return app(given, exit_on_error=False, print_error=False)

    command = next((name for name in _SHARED if name.split() == words[: name.count(" ") + 1]), None)
    app.help_epilogue = _DRY_RUN if command in _TRAINING else None
    if {"--help", "-h"} & set(words):
        return run()
    with redirect_stdout(sys.stdout if ranks.is_main() else StringIO()):
        if command in _TRAINING or command == "run":
            real = [word for word in words if word != "--dry-run" or command == "run"]
            # A usage error should not wait for torch.
            given = app.parse_args(real, exit_on_error=False, print_error=False)[1].arguments
            if not _asks_for_cpu(given) and (count := _gpus_to_launch_on()) > 1:
                return _relaunch(words, count)
            if real != words:
                return _dry_run(lambda: run(real), "--json" in words)
        code = run() if command else ranks.on_main(run)
        return code if ranks.is_main() else 0  # A launcher would stop rank 0 before it has printed.


def _dry_run(run: Callable[[], Any], as_json: bool) -> None:
    from tiltyard.training.estimate import dry_run

    estimate = dry_run(run)
    show(estimate, as_json, estimate.lines())


def _asks_for_cpu(given: dict[str, Any]) -> bool:
    """By its flag, in a GRPO config, or in each stage of a recipe that would use a GPU."""
    from tiltyard.core.yaml_files import read_yaml, with_changes
    from tiltyard.models.settings import DeviceSettings
    from tiltyard.recipes.settings import Recipe

    if not (path := given.get("config") or given.get("recipe")):
        return bool(given.get("settings") and given["settings"].cpu)
    file = with_changes(read_yaml(path), given.get("changes", ()))
    try:
        stages = [{"grpo": file}] if "config" in given else Recipe.parse(file).stages
        parts = [
            own["trainer"] if kind == "grpo" else own for one in stages for kind, own in one.items() if kind in _SHARED
        ]
        return all(DeviceSettings.parse({"cpu": part.get("cpu", False)}).cpu for part in parts)
    except (TiltyardError, KeyError, AttributeError):  # The command itself says what is wrong with the file.
        return False


def _gpus_to_launch_on() -> int:
    if "LOCAL_RANK" in os.environ or os.environ.get("ALBEDO_NO_ACCELERATE"):
        return 0
    import torch

    return torch.cuda.device_count()


def _relaunch(words: list[str], count: int) -> int:
    """torchrun, called from here so that the command's own exit code survives."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    try:
        run.run(run.parse_args([*launcher, "-m", "--", "tiltyard", *words]))
    except ChildFailedError as error:
        return max(1, error.get_first_failure()[1].exitcode)
    except SignalException as error:
        return 128 + error.sigval
    return 0
