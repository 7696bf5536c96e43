"""A run's figures as a TensorBoard event file.

torch's `SummaryWriter` writes from a thread of its own, which dies with a traceback when the disk is full. So the
events are written here, by the training loop's thread.
"""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tiltyard.core import safe_files
from tiltyard.core.disk import append_whole, writing
from tiltyard.core.errors import require


def open_event_file(folder: Path, step: int) -> Callable[[dict[str, Any]], None]:
    """Begin a file for the steps after `step`, and return a function that adds a row of metrics to it."""
    require("torch.utils.tensorboard", "tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    def record(**fields: Any) -> bytes:
        buffer = io.BytesIO()
        RecordWriter(buffer).write(Event(wall_time=time.time(), **fields).SerializeToString())
        return buffer.getvalue()

    def log(row: dict[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "step"]
        with writing(path):
            append_whole(path, record(step=row["step"], summary=Summary(value=values)))

    # TensorBoard reads files in the order of their names, and at a START it forgets that step and all later ones.
    path = folder / f"events.out.tfevents.{time.time():.6f}"
    start = record(step=step + 1, session_log=SessionLog(status=SessionLog.START))
    safe_files.put(path, record(file_version="brain.Event:2") + start, "named")
    return log
