"""The entry point of the command line: the list of commands, and how errors and signals become exit codes.

A command's module is imported only when that command is named, so help is instant.
"""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from tiltyard import __version__
from tiltyard.cli.help import GroupedHelp
from tiltyard.cli.launch import launch, signal_exit_code
from tiltyard.cli.usage import usage_message
from tiltyard.core import ranks
from tiltyard.core.console import printable
from tiltyard.core.disk import writing
from tiltyard.core.errors import Interrupted, TiltyardError
from tiltyard.core.keys import redacted
from tiltyard.core.storage import ARGUMENTS

# Each command, with the `module:function` in this package that runs it, and its line in `--help`.
_COMMANDS = {
    "auto": ("train:auto", "From a file of examples to the smallest model that does the job. Start here."),
    "demo": ("recipe:demo", "Train, export, check and duel a small model on generated data."),
    "pretrain": ("train:pretrain", "Train a tokenizer and a language model from nothing."),
    "sft": ("train:sft", "Fine-tune a model on answers, then duel the starting model."),
    "dpo": ("train:dpo", "Tune a model on chosen and rejected answers, then duel the starting model."),
    "kto": ("train:kto", "Tune a model on answers marked good or bad, then duel the starting model."),
    "reward": ("train:reward", "Train a reward model on pairs, then duel the rule that the longer answer wins."),
    "grpo": ("train:grpo", "Train a model on rewards, as a YAML file says, then duel the starting model."),
    "distill": ("train:distill", "Train a model on what a teacher answers to your prompts, then compare the two."),
    "tune": ("train:tune", "Search for the best settings of sft, then train and duel the winner."),
    "inspect": ("data:inspect", "Show rows as the model sees them, with trained tokens marked."),
    "duel": ("duel:duel", "Decide whether a challenger beats the king. Exits 0 for go, else 2."),
    "judge": ("judge:judge", "Have a language model grade a duel's answers. Exits 0 for go, else 2."),
    "review": ("review:review", "Choose the right answer where a duel's sides disagree. Exits 0 for go, else 2."),
    "predict": ("data:predict", "Write a model's answers to a file of prompts."),
    "chat": ("chat:chat", "Talk to a model, or to two side by side."),
    "serve": (
        "serve:serve",
        "Answer OpenAI's API with a model or a recipe's king, or log what a paid endpoint answers.",
    ),
    "export": ("export:export", "Merge an adapter into plain weights."),
    "check": ("export:check", "Compare an export with the model it came from."),
    "publish": ("export:publish", "Upload a model to the Hugging Face Hub, with a model card."),
    "chess": ("chess:app", "Train, measure, duel and play a chess model of under a million parameters."),
    "agent": ("agent:app", "Train a coding agent on recorded trajectories, and put it through its gates."),
    "robot": ("robot:app", "Train a robot's policy on RGB-D demonstrations, and try it in a simulator."),
    "run": ("recipe:run", "Run the stages of a recipe. Exits 2 at a lost gate."),
    "king": ("recipe:king", "Show the duels and the king of a recipe's folder, or restore the king before."),
    "report": ("duel:report", "Draw a run's or a duel's report again, or overlay several runs."),
}

app = App(
    name="tiltyard",
    help="Train a small model, then prove whether it beats the old one.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    help_formatter=GroupedHelp(),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for _order, (_name, (_target, _summary)) in enumerate(_COMMANDS.items()):
    app.command(f"tiltyard.cli.{_target}", name=_name, help=_summary, sort_key=_order)
app.register_install_completion_command(add_to_startup=False)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default the process's own, and return its exit code.

    0 is success or go, 2 a duel not won, 1 any error, and 130 or 143 an interrupt.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        # The process is ours. Imports make a million objects that live to its end, so collecting often is wasted work.
        gc.set_threshold(200_000, 20, 20)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):
        # A pipe on Windows, or an old locale, cannot encode every answer.
        sys.stdout.reconfigure(errors="backslashreplace")

    # Repeating a recorded command must resume, and not start again.
    arguments_token = ARGUMENTS.set(tuple(word for word in words if word != "--overwrite"))
    if words[:2] == ["robot", "train"]:
        from tiltyard.cli.robot import normalise_flags

        words = normalise_flags(words)

    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupted)
    try:
        with writing():
            return int(launch(app, words) or 0)
    except CycloptsError as error:
        return _fail(usage_message(error, words))
    except TiltyardError as error:
        return _fail(str(error))
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return 1
    except OSError as error:
        return _fail(f"{error}. Check the path, its permissions and the free space, then repeat the command.")
    except KeyboardInterrupt as error:
        return signal_exit_code(getattr(error, "signal", signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        ARGUMENTS.reset(arguments_token)


def _raise_interrupted(number: int, _frame: Any) -> None:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that locks are released and partial files deleted."""
    raise Interrupted(number)


def _fail(message: str) -> int:
    """Print an error, without any key that it quotes, and return its exit code."""
    where = f" on rank {ranks.rank()}" if ranks.size() > 1 else ""
    print(printable(f"Error{where}: {redacted(message)}"), file=sys.stderr)
    return 1
