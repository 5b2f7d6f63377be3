"""`test_every`: readings of the accuracy during a run, taken while the clock is stopped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from bench.harness.callback import Callback
from bench.harness.journal import Journal
from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Place, Step
from bench.records import Reading, StepRow
from bench.system.collectives import barrier


@dataclass
class Evaluator(Callback):
    """Takes a reading after `every` so many epochs, and after the last step."""

    checkpoint_key = "readings"

    spec: TrainSpec
    every: float
    journal: Journal
    accuracy: Callable[[int, bool], float | None]
    bytes_sent: Callable[[], int | None]
    record: Callable[..., None]

    def __post_init__(self) -> None:
        self._readings: list[Reading] = []
        self._since = dict.fromkeys(("seconds", "samples", "loss"), 0.0)  # sums since the last reading

    def needs_barrier(self, step: int) -> bool:
        return self._is_due(self.spec.plan.place(step))

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        for row in rows:
            self._since["seconds"] += row.seconds
            self._since["samples"] += row.samples
            self._since["loss"] += row.loss * row.samples

    def after_step(self, step: Step) -> None:
        if not self._is_due(step.place):
            return
        self.journal.flush()
        if self.journal.diverged:
            return
        since, self._since = self._since, dict.fromkeys(self._since, 0.0)
        data, sent = self.spec.workload.data, self.bytes_sent()
        # The training accuracy is of as many samples as the test set has.
        on_train = self.accuracy(min(len(data.test), len(data.train)), False) or 0.0
        on_test = self.accuracy(len(data.test), True) or 0.0
        if dist.get_rank() == 0:
            seconds = since["seconds"] + (self._readings[-1].seconds if self._readings else 0)
            loss = since["loss"] / since["samples"]
            speed = since["samples"] / since["seconds"]
            _, epochs = self._epochs_around(step.place)
            reading = Reading(step.index + 1, epochs, seconds, loss, speed, on_train, on_test, sent)
            self._readings.append(reading)
            self.record(readings=self._readings)
        barrier()  # so that no rank times its wait for the test

    def state_dict(self) -> dict[str, Any]:
        return {"readings": [vars(reading) for reading in self._readings], "since": self._since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings = [Reading(**fields) for fields in state["readings"]]
        self._since = state["since"]
        self.record(readings=self._readings)

    def _epochs_around(self, place: Place) -> tuple[float, float]:
        """Return the epochs that are done before that step, and after it."""
        whole = self.spec.plan.samples_per_epoch
        done = 1 if place.ends_epoch else (place.start + place.samples) / whole
        return place.epoch + place.start / whole, place.epoch + done

    def _is_due(self, place: Place) -> bool:
        before, after = (math.floor(epochs / self.every + 1e-9) for epochs in self._epochs_around(place))
        return before != after or place.ends_run
