"""Test `predict measured=...` against Pollux's runs, and write its errors to results/pollux.csv.

The traces (Qiao et al., OSDI 2021) are too large to keep here. They have step times on up to 4 nodes of four
T4s, from which those on 6 to 16 nodes are predicted.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bench.predict.calibration import ON_GPUS, Calibration
from bench.predict.extrapolation import FittedSteps
from bench.records.predictions import JobSize, Measurement
from bench.report.runs import group_by
from bench.report.table import Row
from bench.studies.real_runs import published

ERRORS = "results/pollux.csv"
_MODELS = {"cifar10": "ResNet-18", "imagenet": "ResNet-50", "deepspeech2": "DeepSpeech 2"}
_GPUS = 4  # in a full node


class _Trace(NamedTuple):
    """One model's measured steps."""

    small: list[Measurement]  # on up to 4 nodes
    large: list[Measurement]  # on 6 to 16


def write_errors(root: Path, folder: Path) -> None:
    """Test `predict` on DIR, which is simulator/traces of the branch osdi21-artifact of petuum/adaptdl."""
    traces = {name: _read_trace(folder / name) for name in _MODELS}
    table = pd.DataFrame(list(_errors(traces))).round(4)
    table.to_csv(root / ERRORS, index=False)
    print(table.to_string(index=False))


def _read_trace(folder: Path) -> _Trace:
    def steps(table: pd.DataFrame) -> list[Measurement]:
        rows = table[["num_nodes", "num_replicas", "local_bsz", "step_time"]].itertuples(index=False)
        return [Measurement(JobSize(*size), seconds) for *size, seconds in rows]

    # A placement has a digit for each node, which is the number of its GPUs in use.
    small = pd.read_csv(folder / "placements.csv", dtype={"placement": str})
    small["num_nodes"] = small["placement"].str.len()
    small["num_replicas"] = [sum(map(int, placement)) for placement in small["placement"]]
    return _Trace(steps(small), steps(pd.read_csv(folder / "scalability.csv")))


def _errors(traces: dict[str, _Trace]) -> Iterator[Row]:
    for most in (4, 2):
        for name, trace in traces.items():
            seen = [step for step in trace.small if step.layout.nodes <= most]
            title = f"{_MODELS[name]}, from {len(seen):,} runs on up to {most} nodes"
            yield _judged(title, _predicted(seen, trace))
    rows = [row for trace in traces.values() for row in _from_three_runs(trace)]
    yield _judged("all three, each from one run on 1, 2 and 4 full nodes", rows)
    yield _judged("both ResNets, from the specification", _from_the_specification(traces))


def _judged(title: str, rows: Sequence[Row]) -> Row:
    badly = list(filter(published.scales_badly, rows))
    return {
        **published.summary(title, rows),
        **published.coverage(rows),
        f"scale worse than {published.BADLY:.0%}": len(badly),
        **{f"{key}, of those": value for key, value in published.coverage(badly).items()},
    }


def _predicted(seen: list[Measurement], trace: _Trace) -> list[Row]:
    """Predict the large runs from those `seen`. Perfect scaling is the step of one GPU at that batch."""
    alone = {step.layout.batch_size: step.seconds for step in trace.small if step.layout.ranks == 1}
    predictions = FittedSteps.of(seen).at([step.layout for step in trace.large])
    return [
        {
            "step ms": step.seconds,
            "predicted ms": predicted.seconds,
            "low": predicted.low,
            "high": predicted.high,
            "error": predicted.seconds / step.seconds - 1,
            "perfect scaling's error": alone[step.layout.batch_size] / step.seconds - 1,
        }
        for step, predicted in zip(trace.large, predictions, strict=True)
    ]


def _from_three_runs(trace: _Trace) -> Iterator[Row]:
    """Predict full nodes at each batch size from one step each on 1, 2 and 4 of them."""
    for large in group_by(filter(_is_full, trace.large), lambda step: step.layout.batch_size):
        small = [step for step in trace.small if step.layout.batch_size == large[0].layout.batch_size]
        three = {step.layout.nodes: step for step in small if _is_full(step) and step.layout.nodes != 3}
        yield from _predicted(list(three.values()), _Trace(small, large))


def _from_the_specification(traces: dict[str, _Trace]) -> list[Row]:
    """Predict full nodes from one node's speed and the instance type's nominal rate."""
    series: list[published.Series] = []
    for name, model in (("cifar10", "resnet18"), ("imagenet", "resnet50")):
        full = filter(_is_full, traces[name].small + traces[name].large)
        for steps in group_by(full, lambda step: step.layout.batch_size):
            batch_size = steps[0].layout.batch_size
            speeds = {step.layout.nodes: step.layout.ranks * batch_size / step.seconds for step in steps}
            large = {nodes: speed for nodes, speed in speeds.items() if nodes > 4}
            series.append((model, batch_size, None, speeds[1], large))
    runs = published.runs_of({published.Testbed("Pollux", _GPUS, "50gbit", "tcp"): series})
    return [published.compared(run, Calibration.read(ON_GPUS)) for run in runs]


def _is_full(step: Measurement) -> bool:
    return step.layout.ranks == _GPUS * step.layout.nodes
