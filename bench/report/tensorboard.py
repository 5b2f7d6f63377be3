"""Writes a run's curves as an event file, which TensorBoard shows under the name of the run's folder.

The file is made from steps.csv and the record once the run has ended, so it costs the steps nothing.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime

from bench.records import PHASES
from bench.report.runs import Run

# TensorBoard reads any file with "tfevents" in its name. With a fixed name, a resume replaces the file.
EVENTS = "events.out.tfevents.lockstep"
_READINGS = ("loss", "train_accuracy", "test_accuracy", "samples_per_second")


def write_events(run: Run) -> None:
    # Not by tensorboardX's SummaryWriter, which starts a thread: later workers are forked from this process.
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    started = datetime.fromisoformat(run.record.started).timestamp()
    # The path is absolute, since the library would take a folder such as "s3:runs" for an address.
    with closing(RecordWriter(str((run.folder / EVENTS).absolute()))) as writer:
        writer.write(Event(wall_time=started, file_version="brain.Event:2").SerializeToString())
        for step, seconds, scalars in _scalars(run):
            event = Event(wall_time=started + seconds, step=step)
            for tag, value in scalars.items():
                if not math.isnan(value):  # such as the loss of a paced model, which has none
                    event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())


def _scalars(run: Run) -> Iterator[tuple[int, float, dict[str, float]]]:
    """Yield each step's number, the seconds on the steps' clock at its end, and its figures by tag."""
    readings = {reading.updates - 1: reading for reading in run.record.readings}
    clock = 0.0
    for row in run.steps.to_dict("records"):
        clock += row["seconds"]
        scalars = {f"train/{name}": row[name] for name in ("lr", "noise_scale") if name in row}
        if run.has_curve:
            scalars["train/loss"] = row["loss"]
        if row["timed"]:  # a step of warm-up would dwarf the others
            scalars["speed/samples_per_second"] = row["samples"] / row["seconds"]
            scalars["speed/step_ms"] = 1000 * row["seconds"]
            scalars |= {f"phase_ms/{phase}": 1000 * row[phase] for phase in PHASES if phase in row}
        if row["step"] in readings:
            scalars |= {f"readings/{name}": getattr(readings[row["step"]], name) for name in _READINGS}
        yield row["step"], clock, scalars
