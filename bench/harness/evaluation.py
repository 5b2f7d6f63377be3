"""What rank 0 notes during a run when asked: the accuracy now and then, and each micro-batch's samples."""

import csv
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from bench.harness.callback import Callback
from bench.harness.trainer import Trainer
from bench.harness.workloads.plan import Place, Step
from bench.records import SAMPLES, Reading, StepRow, write_atomically
from bench.system.collectives import barrier


class Evaluator(Callback):
    checkpoint_key = "readings"

    def __init__(self, trainer: Trainer, every: float) -> None:
        """`every` is in epochs."""
        self._trainer = trainer
        self._every = every
        self._readings: list[Reading] = []
        self._since = dict.fromkeys(("seconds", "samples", "loss"), 0.0)

    def needs_barrier(self, step: int) -> bool:
        return self._is_due(self._trainer.spec.plan.place(step))

    def after_step(self, step: Step) -> None:
        if not self._is_due(step.place):
            return
        self._trainer.journal.flush()
        if self._trainer.journal.diverged:
            return
        since, self._since = self._since, dict.fromkeys(self._since, 0.0)
        accuracies = self._accuracy(test=False), self._accuracy(test=True)
        if dist.get_rank() == 0:
            seconds = since["seconds"] + (self._readings[-1].seconds if self._readings else 0)
            loss, speed = since["loss"] / since["samples"], since["samples"] / since["seconds"]
            _, epochs = self._epochs_around(step.place)
            self._readings.append(Reading(step.index + 1, epochs, seconds, loss, speed, *accuracies))
            self._trainer.record(readings=self._readings)
        barrier()  # so that no rank times its wait for the test

    def state_dict(self) -> dict[str, Any]:
        return {"readings": [vars(reading) for reading in self._readings], "since": self._since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readings, self._since = [Reading(**fields) for fields in state["readings"]], state["since"]
        self._trainer.record(readings=self._readings)

    def _accuracy(self, test: bool) -> float:
        """On as many samples as the test set has."""
        workload = self._trainer.spec.workload
        samples = min(len(workload.data.test), len(workload.data.test if test else workload.data.train))
        return self._trainer.accuracy(samples, test) or 0.0

    def _epochs_around(self, place: Place) -> tuple[float, float]:
        whole = self._trainer.spec.plan.samples_per_epoch
        done = 1 if place.ends_epoch else (place.start + place.samples) / whole
        return place.epoch + place.start / whole, place.epoch + done

    def _is_due(self, place: Place) -> bool:
        before, after = (math.floor(epochs / self._every + 1e-9) for epochs in self._epochs_around(place))
        return before != after or place.ends_run

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        for row in rows:
            self._since["seconds"] += row.seconds
            self._since["samples"] += row.samples
            self._since["loss"] += row.loss * row.samples


class SampleLog(Callback):
    """The plan's samples, which the verifier holds against what each rank drew."""

    def __init__(self, trainer: Trainer) -> None:
        self._path, first_step = trainer.folder / SAMPLES, trainer.spec.plan.first_step
        lines = self._path.read_text().splitlines(keepends=True)[1:] if self._path.exists() else []
        kept = (line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) < first_step)
        write_atomically(self._path, "".join(["step,epoch,rank,seed,samples\n", *kept]).encode())

    def after_step(self, step: Step) -> None:
        with self._path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                (step.index, step.epoch, batch.rank, batch.seed, " ".join(map(str, batch.indices.tolist())))
                for batch in step.batches
            )
