"""Where a step's figures go: always metrics.jsonl, and TensorBoard or Weights & Biases on request."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.core.hashing import digest
from tiltyard.core.storage import append_log, read_log, write_log
from tiltyard.training.event_file import open_event_file
from tiltyard.training.run import Run

Log = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(run: Run, step: int, services: Sequence[str]) -> Iterator[Log]:
    """Rows after `step` belong to work that was lost, and are about to be written again."""
    write_log(run.metrics, (row for row in read_log(run.metrics) if row["step"] <= step))
    with ExitStack() as stack:
        sinks = [stack.enter_context(_SERVICES[name](run, step)) for name in services]

        def log(row: dict[str, Any]) -> None:
            append_log(run.metrics, row)
            for sink in sinks:
                sink(row)

        yield log


@contextmanager
def _tensorboard(run: Run, step: int) -> Iterator[Log]:
    yield open_event_file(run.path / "tensorboard", step)


@contextmanager
def _wandb(run: Run, step: int) -> Iterator[Log]:
    wandb = require("wandb", "wandb")
    name = run.record.get("name", run.path.name)
    run.update(wandb_id=run.record.get("wandb_id") or digest(str(run.path.resolve()), run.metrics.stat().st_mtime))
    try:
        remote = wandb.init(
            id=run.record["wandb_id"],
            name=name,
            resume="allow",
            dir=run.path,
            config=run.record["settings"],
            # Its metadata holds the command line as typed, with any key in it.
            settings=wandb.Settings(x_disable_meta=True),
        )
    except wandb.Error as error:
        raise TiltyardError(f"wandb did not start: {first_line(error)}. Log in, or set WANDB_MODE=offline.") from error
    with remote:
        yield lambda row: remote.log(row, step=row["step"])


_SERVICES = {"tensorboard": _tensorboard, "wandb": _wandb}
