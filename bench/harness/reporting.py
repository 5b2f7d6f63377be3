"""What a rank tells its launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from bench.harness.callback import Callback
from bench.harness.workloads.plan import Plan, Step
from bench.records import StepRow, append_steps


class Reporter(Protocol):
    def __call__(self, message: object = None) -> None:
        """Any message is also a sign of progress."""

    def entering(self, stage: str, step: int | None = None) -> None: ...


@dataclass(frozen=True)
class RecordUpdate:
    """Fields of the record, sent as soon as they are known so that a later failure keeps them."""

    fields: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    row: StepRow
    share: float  # of the run that is done


@dataclass(frozen=True)
class ProgressLog(Callback):
    """Writes steps.csv. With the stopwatch, it also lets the launcher say who was waiting for whom."""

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
