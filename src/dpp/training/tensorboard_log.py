"""TensorBoard events, written synchronously. `SummaryWriter`'s thread prints a traceback on a full disk."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


def append_event(path: Path, record: Mapping[str, Any]) -> None:
    """Append the floats of a logged point to the event file `path`."""
    values = [
        {"tag": name, "simple_value": value} for name, value in record.items() if isinstance(value, float)
    ]
    event = Event(wall_time=time.time(), step=record["step"], summary={"value": values})
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())
