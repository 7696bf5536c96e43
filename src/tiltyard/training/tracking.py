"""Where each step's metrics go: always to metrics.jsonl, and on request to TensorBoard or Weights & Biases."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tiltyard.core import safe_files
from tiltyard.core.disk import append_whole, writing
from tiltyard.core.errors import TiltyardError, first_line, require
from tiltyard.core.hashing import digest
from tiltyard.core.storage import append_log, read_log, write_log
from tiltyard.training.run import Run

# A function that records one step's metrics.
MetricsLogger = Callable[[dict[str, Any]], None]


@contextmanager
def tracking(run: Run, step: int, services: Sequence[str]) -> Iterator[MetricsLogger]:
    """Yield a function that logs the steps after `step`, to metrics.jsonl and to each of the `services`."""
    # Any later rows are of steps that no checkpoint kept, and those are about to be trained again.
    kept_rows = [row for row in read_log(run.metrics) if row["step"] <= step]
    write_log(run.metrics, kept_rows)

    with ExitStack() as stack:
        service_loggers = []
        for service in services:
            if service == "tensorboard":
                service_loggers.append(open_event_file(run.path / "tensorboard", step))
            else:
                service_loggers.append(stack.enter_context(_open_wandb(run)))

        def log(metrics: dict[str, Any]) -> None:
            append_log(run.metrics, metrics)
            for log_to_service in service_loggers:
                log_to_service(metrics)

        yield log


def open_event_file(folder: Path, step: int) -> MetricsLogger:
    """Begin a TensorBoard event file for the steps after `step`, and return a function that adds a step to it.

    torch's `SummaryWriter` writes from a thread of its own, which dies with a traceback when the disk is full. So the
    events are written here, by the training loop's thread.
    """
    require("torch.utils.tensorboard", "tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    def encode_event(**fields: Any) -> bytes:
        buffer = io.BytesIO()
        event = Event(wall_time=time.time(), **fields)
        RecordWriter(buffer).write(event.SerializeToString())
        return buffer.getvalue()

    # TensorBoard reads files in the order of their names, and at a START it forgets that step and all later ones.
    path = folder / f"events.out.tfevents.{time.time():.6f}"
    start = encode_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))
    safe_files.put(path, encode_event(file_version="brain.Event:2") + start, kind="named")

    def log(metrics: dict[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items() if name != "step"]
        with writing(path):
            append_whole(path, encode_event(step=metrics["step"], summary=Summary(value=values)))

    return log


@contextmanager
def _open_wandb(run: Run) -> Iterator[MetricsLogger]:
    """Yield a function that logs to Weights & Biases. The id is kept in run.json, so a resumed run goes on there."""
    wandb = require("wandb", "wandb")
    wandb_id = run.record.get("wandb_id") or digest(str(run.path.resolve()), run.metrics.stat().st_mtime)
    run.update(wandb_id=wandb_id)
    try:
        wandb_run = wandb.init(
            id=wandb_id,
            name=run.record.get("name", run.path.name),
            resume="allow",
            dir=run.path,
            config=run.record["settings"],
            # Its metadata holds the command line as typed, with any key in it.
            settings=wandb.Settings(x_disable_meta=True),
        )
    except wandb.Error as error:
        raise TiltyardError(f"wandb did not start: {first_line(error)}. Log in, or set WANDB_MODE=offline.") from error
    with wandb_run:
        yield lambda metrics: wandb_run.log(metrics, step=metrics["step"])
