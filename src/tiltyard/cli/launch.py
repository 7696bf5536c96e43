"""How a command is run: on how many processes, and for real or as a dry run.

On a machine with several GPUs, a training command starts itself again under torchrun, with one process for each.
"""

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

# These commands use every GPU, and take --dry-run.
_TRAINING_COMMANDS = {
    "pretrain",
    "sft",
    "dpo",
    "kto",
    "reward",
    "grpo",
    "chess train",
    "robot train",
    "agent sft",
    "agent dpo",
    "agent rl",
}
# Under a launcher, every rank takes part in these. Any other command is left to rank 0.
_DISTRIBUTED_COMMANDS = {*_TRAINING_COMMANDS, "auto", "distill", "tune", "run", "duel", "chess duel", "robot duel"}
_DRY_RUN_HELP = "Add --dry-run to time a few steps, print the run's size and duration, and write nothing."


def launch(app: App, words: list[str]) -> Any:
    """Run the command line `words`, and return its exit code or None."""

    def run(arguments: list[str]) -> Any:
        return app(arguments, exit_on_error=False, print_error=False)

    command = _distributed_command(words)
    is_training = command in _TRAINING_COMMANDS
    app.help_epilogue = _DRY_RUN_HELP if is_training else None
    if "--help" in words or "-h" in words:
        return run(words)

    # A training command's --dry-run is handled here, so its parser never sees that flag.
    is_dry_run = is_training and "--dry-run" in words
    arguments = [word for word in words if word != "--dry-run"] if is_dry_run else words

    with redirect_stdout(sys.stdout if ranks.is_main() else StringIO()):
        if is_training or command == "run":
            # Parsing comes first, because a usage error should not wait for torch to load and count the GPUs.
            parsed = app.parse_args(arguments, exit_on_error=False, print_error=False)[1].arguments
            gpus = 0 if _asks_for_cpu(parsed) else _gpus_to_launch_on()
            if gpus > 1:
                return _relaunch(words, gpus)
        if is_dry_run:
            return _show_dry_run(lambda: run(arguments), as_json="--json" in words)
        exit_code = run(words) if command else ranks.on_main(lambda: run(words))
        # If another rank exited with an error code, a launcher would stop rank 0 before it had printed.
        return exit_code if ranks.is_main() else 0


def signal_exit_code(number: int) -> int:
    """Return the exit code that shells give to a process that this signal stopped."""
    return 128 + number


def _distributed_command(words: list[str]) -> str | None:
    """Return the command that `words` begin with, or None if it is not one that every rank takes part in."""
    for command in _DISTRIBUTED_COMMANDS:
        command_words = command.split()
        if words[: len(command_words)] == command_words:
            return command
    return None


def _show_dry_run(train: Callable[[], Any], as_json: bool) -> None:
    from tiltyard.training.estimate import dry_run

    estimate = dry_run(train)
    show(estimate, as_json, estimate.lines())


def _asks_for_cpu(parsed: dict[str, Any]) -> bool:
    """Return whether a command asks for the CPU: by its flag, in a GRPO config, or in each stage of a recipe."""
    from tiltyard.core.yaml_files import read_yaml, with_changes
    from tiltyard.models.settings import DeviceSettings
    from tiltyard.recipes.settings import Recipe

    path = parsed.get("config") or parsed.get("recipe")
    if not path:
        settings = parsed.get("settings")
        return bool(settings and settings.cpu)

    config = with_changes(read_yaml(path), parsed.get("changes", ()))
    try:
        stages = [{"grpo": config}] if "config" in parsed else Recipe.parse(config).stages
        for stage in stages:
            for kind, options in stage.items():
                if kind not in _DISTRIBUTED_COMMANDS:  # This stage would use no GPU.
                    continue
                section = options["trainer"] if kind == "grpo" else options
                if not DeviceSettings.parse({"cpu": section.get("cpu", False)}).cpu:
                    return False
    except (TiltyardError, KeyError, AttributeError):  # The command itself says what is wrong with the file.
        return False
    return True


def _gpus_to_launch_on() -> int:
    """Return the number of GPUs, or 0 if this process is already under a launcher or must not start one."""
    if "LOCAL_RANK" in os.environ or os.environ.get("ALBEDO_NO_ACCELERATE"):
        return 0
    import torch

    return torch.cuda.device_count()


def _relaunch(words: list[str], processes: int) -> int:
    """Run the command again under torchrun, which is called as a function so that the command's exit code survives."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "tiltyard", *words]))
    except ChildFailedError as error:
        _, failure = error.get_first_failure()
        return max(1, failure.exitcode)  # It is negative if a signal killed the process.
    except SignalException as error:
        return signal_exit_code(error.sigval)
    return 0
