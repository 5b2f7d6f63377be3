"""What a rank tells its launcher, and the logs that rank 0 writes into the run's folder."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from bench.harness.callback import Callback
from bench.harness.workloads.plan import Plan, Step
from bench.records import SAMPLES, StepRow, append_steps, write_atomically


class Reporter(Protocol):
    """A rank's line to its launcher."""

    def __call__(self, message: object = None) -> None:
        """Send a message. Any message, or none, is also a sign of progress."""

    def entering(self, stage: str, step: int | None = None) -> None:
        """Say where this rank is, so that the launcher can tell who is waiting for whom if the run stalls."""


@dataclass(frozen=True)
class RecordUpdate:
    """Fields of the record, sent as soon as they are known so that a later failure keeps them."""

    fields: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    """The latest step that all ranks have finished."""

    row: StepRow
    share: float  # of the run that is done


@dataclass(frozen=True)
class ProgressLog(Callback):
    """Writes steps.csv, and tells the launcher of the stages that lie outside the stopwatch's phases."""

    reporter: Reporter
    plan: Plan
    folder: Path

    def before_step(self, step: Step) -> bool:
        self.reporter.entering("data", step.index)
        return False

    def after_update(self) -> None:
        self.reporter.entering("bookkeeping")

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        if dist.get_rank() == 0:
            append_steps(self.folder, rows)
            self.reporter(Progress(rows[-1], self.plan.progress(rows[-1].step + 1)))


class SampleLog(Callback):
    """Writes samples.csv: the plan's samples, which the verifier holds against what each rank drew."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / SAMPLES
        # A resumed run keeps the lines from before its checkpoint.
        lines = self._path.read_text().splitlines(keepends=True)[1:] if self._path.exists() else []
        kept = (line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) < first_step)
        write_atomically(self._path, "".join(["step,epoch,rank,seed,samples\n", *kept]).encode())

    def after_step(self, step: Step) -> None:
        with self._path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                (step.index, step.epoch, batch.rank, batch.seed, " ".join(map(str, batch.indices.tolist())))
                for batch in step.batches
            )
