"""One rank's steps by the wall clock: in a bare script, and in the harness without and with its checks.

usage: python -m benchmarks.kit.costs KEY=VALUE ... out=FOLDER
"""

import dataclasses
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bench.config.compose import compose
from bench.harness.callback import Callback
from bench.launch.prepare import prepare
from bench.launch.run import execute
from bench.records import read_steps
from bench.report.formats import print_table
from bench.report.statistics import ratio
from bench.report.table import Table
from benchmarks import bare
from benchmarks.harness import interleaved
from benchmarks.kit.data import Resident

COSTS = "costs.csv"
ROUNDS = 3
MOST_FOR_CHECKS = 1.03


def in_the_harness(spec):
    """From the start of each timed step to that of the next, with all that a step's clock leaves out."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, starts = Path(scratch), []

        class Clock(Callback):
            def before_step(self, step):
                starts.append(time.perf_counter())
                if step.place.ends_run:
                    np.save(folder / "starts.npy", starts)
                return False

        record = execute(dataclasses.replace(spec, callbacks=[lambda trainer: Clock()]), folder)
        if record.exit_status:
            sys.exit(f"{record.status}, {record.verdict}. {record.error or record.finding}")
        is_timed = read_steps(folder)["timed"].to_numpy()[:-1] == 1
        return {
            "wall": np.diff(np.load(folder / "starts.npy"))[is_timed].mean(),
            "reported": record.step_seconds,
        }


def by_itself(spec):
    config = spec.config
    workload = bare.Workload(
        ranks=1,
        batch=config.batch_size,
        classes=config.dataset.classes,
        lr=config.lr,
        data=partial(_resident, config.dataset.args["side"]),
        gpu=spec.placement.uuid_of(0),
    )
    return {"wall": bare.launch(config.model.name, config.steps, workload)["wall_seconds"]}


def _resident(side):
    data = Resident(side)
    return (3, side, side), len(data.labels), lambda chosen: data.collate_fn(chosen.tolist())


def table(launches):
    """From the frame in `COSTS`."""
    wall, reported = (
        launches.pivot(index="round", columns="variant", values=v) for v in ("wall", "reported")
    )
    figures = {
        "the reported step, over a bare script's": ratio(reported["auto"], wall["bare"]),
        "the harness without checks, by the wall clock, over a bare script": ratio(
            wall["none"], wall["bare"]
        ),
        "with the checks of every step, over without": ratio(wall["auto"], wall["none"]),
    }
    rows = [{"ResNet-18's step": what, "ratio": figure} for what, figure in figures.items()]
    return Table(rows, {"ratio": ".3f"}), figures["with the checks of every step, over without"].median


def main(overrides):
    specs = {check: prepare(compose([*overrides, f"check={check}"])) for check in ("none", "auto")}
    variants = {check: partial(in_the_harness, spec) for check, spec in specs.items()}
    (out := Path(specs["none"].config.out)).mkdir(parents=True, exist_ok=True)

    def save(results):
        """After each round, since the kit's time may run out."""
        pd.DataFrame(
            {"variant": variant, "round": turn, "device": specs["none"].placement.device, **seconds}
            for variant, rounds in results.items()
            for turn, seconds in enumerate(rounds)
        ).to_csv(out / COSTS, index=False)

    interleaved({"bare": partial(by_itself, specs["none"]), **variants}, ROUNDS, save)
    print_table(table(pd.read_csv(out / COSTS))[0])


if __name__ == "__main__":
    main(sys.argv[1:])
