"""Time one rank's step by the wall clock: in a bare script, and in the harness without and with its checks.

usage: python -m bench.studies.kit.costs KEY=VALUE ... out=FOLDER

It writes a benchmark's record after each round, since the kit's time may run out.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from bench.config.hydra_config import compose
from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.callback import Callback
from bench.harness.workloads.plan import Step
from bench.launch import worker
from bench.launch.prepare import prepare
from bench.launch.spec import RunSpec
from bench.launch.worker import callbacks_for
from bench.records.benchmark import BENCHMARK, BenchmarkRecord, Figure
from bench.studies.benchmarks.bare import BareData, BareScript
from bench.studies.benchmarks.launching import launched, measured, order_in_round, ratios
from bench.studies.outcome import describe_figure
from bench.system.environment import machine
from bench.system.scratch import scratch_folder

ABOUT = "ResNet-18's step on one rank: in a bare DDP script, and in Lockstep's loop"
_ROUNDS, _POOL = 3, 256
# A launch's seconds a step: by the `wall` clock, and in the harness also as `reported`.
StepSeconds = Mapping[str, float | None]


class Resident(torch.utils.data.Dataset[int]):
    """Images that lie on the device, so that a step's time is not that of the loading."""

    def __init__(self, side: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.images = torch.randn(_POOL, 3, side, side).to(device)
        self.labels = torch.randint(1000, [_POOL]).to(device)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        return index % _POOL

    def collate_fn(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        chosen = torch.tensor(indices).to(self.images.device, non_blocking=True)
        return self.images[chosen], self.labels[chosen]


def _in_the_harness(spec: RunSpec) -> StepSeconds:
    """Time from each timed step's start to the next one's, with all that a step's own clock leaves out."""
    starts = []

    class WallClock(Callback):
        def before_step(self, step: Step) -> bool:
            starts.append(time.perf_counter())
            if step.place.ends_run:  # this is the worker, which leaves the times in a file for the launcher
                np.save(saved, starts)
            return False

    def with_clock(*arguments: Any) -> list[Any]:
        return [lambda trainer: WallClock(), *callbacks_for(*arguments)]

    with scratch_folder() as scratch:
        saved = scratch / "starts.npy"
        with mock.patch.object(worker, "callbacks_for", with_clock), launched(spec) as run:
            is_timed = run.steps["timed"].to_numpy()[:-1] == 1
        return {"wall": float(np.diff(np.load(saved))[is_timed].mean()), "reported": run.record.step_seconds}


def bare_script(config: Config, gpus: Sequence[str], ranks: int) -> BareScript:
    """Return the bare script that trains as a run with this config does, on `Resident` images."""
    side = config.dataset.args["side"]

    def resident() -> BareData:
        data = Resident(side)
        return (3, side, side), _POOL, lambda chosen: data.collate_fn(chosen.tolist())

    if not (config.dataset.classes and config.lr and config.steps):
        raise BadInput("The bare script has no defaults. Give dataset.classes, lr and steps.")
    return BareScript(
        config.model.name,
        config.steps,
        ranks=ranks,
        batch=config.batch_size,
        classes=config.dataset.classes,
        lr=config.lr,
        data=resident,
        gpus=gpus,
    )


def _in_a_bare_script(spec: RunSpec) -> StepSeconds:
    script = bare_script(spec.config, [gpu.uuid for gpu in spec.placement.gpus], ranks=1)
    return {"wall": script.launch()["wall_seconds"]}


def figures_of(launches: Mapping[str, Sequence[StepSeconds]], device: str) -> list[Figure]:
    """Set the launches of `bare`, and of the checks `none` and `auto`, against each other."""
    bare, plain, checked = ([one["wall"] for one in launches[name]] for name in ("bare", "none", "auto"))
    reported = [one["reported"] for one in launches["auto"]]
    harness = "the harness without checks, by the wall clock, over a bare script"
    target = 1.03 if device == "cuda" else None
    return [
        Figure("a bare script's step, in seconds", list(map(measured, bare)), ".4f"),
        Figure("the reported step, over a bare script's", ratios(reported, bare), ".3f"),
        Figure(harness, ratios(plain, bare), ".3f"),
        Figure("with the checks of every step, over without", ratios(checked, plain), ".3f", at_most=target),
    ]


def main(overrides: Sequence[str]) -> None:
    specs = {check: prepare(compose([*overrides, f"check={check}"])) for check in ("none", "auto")}
    spec = specs["none"]
    facts = machine() | {"gpus": [gpu.name for gpu in spec.placement.gpus]}
    launches: dict[str, list[StepSeconds]] = {name: [] for name in ("bare", *specs)}
    for number in range(_ROUNDS):
        for name in order_in_round(list(launches), number):
            launches[name].append(_in_a_bare_script(spec) if name == "bare" else _in_the_harness(specs[name]))
        figures = figures_of(launches, spec.placement.device)
        BenchmarkRecord(ABOUT, facts, figures).write(Path(spec.config.out or "", BENCHMARK))
        print(*map(describe_figure, figures), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
