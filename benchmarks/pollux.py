"""`python -m benchmarks.pollux DIR`: `predict measured=...` against Pollux's runs, into results/pollux.csv.

DIR is simulator/traces of the branch osdi21-artifact of petuum/adaptdl (Qiao et al., OSDI 2021).
"""

import argparse
import itertools
from pathlib import Path

import pandas as pd

from bench.predict.calibration import ON_GPUS, Calibration
from bench.predict.fit import Fit
from bench.records.predictions import Layout, Measurement
from bench.report.runs import group_by
from benchmarks import ROOT
from benchmarks.published import BADLY, Page, Series, compared, coverage, runs_of, scales_badly, summary

ERRORS = "results/pollux.csv"
MODELS = {"cifar10": "ResNet-18", "imagenet": "ResNet-50", "deepspeech2": "DeepSpeech 2"}


def measurements(folder):
    """Those on up to 4 nodes, and those on 6 to 16. A placement has a digit for each node: its GPUs."""
    small = pd.read_csv(folder / "placements.csv", dtype={"placement": str})
    small["num_nodes"] = small["placement"].str.len()
    small["num_replicas"] = [sum(map(int, placement)) for placement in small["placement"]]
    return [
        [
            Measurement(Layout(r.num_nodes, r.num_replicas, r.local_bsz), r.step_time)
            for r in table.itertuples()
        ]
        for table in (small, pd.read_csv(folder / "scalability.csv"))
    ]


def rows(seen, large, small):
    """Perfect scaling is the measured step of one GPU at that batch."""
    alone = {step.layout.batch_size: step.seconds for step in small if step.layout.ranks == 1}
    return [
        {
            "step ms": step.seconds,
            "predicted ms": fitted.seconds,
            "low": fitted.low,
            "high": fitted.high,
            "error": fitted.seconds / step.seconds - 1,
            "perfect scaling's error": alone[step.layout.batch_size] / step.seconds - 1,
        }
        for step, fitted in zip(large, Fit.of(seen).at([step.layout for step in large]), strict=True)
    ]


def rows_from_three_runs(traces):
    """Of full nodes and one batch, from one step each on 1, 2 and 4 nodes."""
    for name in MODELS:
        small, large = measurements(traces / name)
        for steps in group_by((s for s in large if _is_full(s)), lambda step: step.layout.batch_size):
            alike = [step for step in small if step.layout.batch_size == steps[0].layout.batch_size]
            three = {step.layout.nodes: step for step in alike if _is_full(step) and step.layout.nodes != 3}
            yield from rows(list(three.values()), steps, alike)


def _is_full(step):
    return step.layout.ranks == 4 * step.layout.nodes


def rows_from_the_specification(traces):
    """Of full nodes, given one node's speed and the instance type's nominal rate."""
    series = []
    for name, model in (("cifar10", "resnet18"), ("imagenet", "resnet50")):
        speeds = {}
        for step in itertools.chain(*measurements(traces / name)):
            if _is_full(step):
                at = step.layout
                speeds.setdefault(at.batch_size, {})[at.nodes] = at.ranks * at.batch_size / step.seconds
        for batch_size, by_nodes in speeds.items():
            large = {nodes: speed for nodes, speed in by_nodes.items() if nodes > 4}
            series.append(Series(model, batch_size, None, by_nodes[1], large))
    runs = runs_of([Page("Pollux", 4, "50gbit", "tcp", series)])
    return [compared(run, Calibration.read(ON_GPUS)) for run in runs]


def judged(name, rows):
    badly = list(filter(scales_badly, rows))
    of_those = {f"{key}, of those": value for key, value in coverage(badly).items()}
    return summary(name, rows) | coverage(rows) | {f"scale worse than {BADLY:.0%}": len(badly)} | of_those


def errors(traces):
    for most in (4, 2):
        for name, model in MODELS.items():
            small, large = measurements(traces / name)
            seen = [step for step in small if step.layout.nodes <= most]
            yield judged(f"{model}, from {len(seen):,} runs on up to {most} nodes", rows(seen, large, small))
    yield judged("all three, each from one run on 1, 2 and 4 full nodes", list(rows_from_three_runs(traces)))
    yield judged("both ResNets, from the specification", rows_from_the_specification(traces))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, metavar="DIR")
    table = pd.DataFrame(errors(parser.parse_args().traces)).round(4)
    table.to_csv(ROOT / ERRORS, index=False)
    print(table.to_string(index=False))
