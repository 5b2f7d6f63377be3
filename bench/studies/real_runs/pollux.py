"""Test `predict measured=...` against Pollux's runs, and write its errors to results/pollux.csv.

The traces (Qiao et al., OSDI 2021) are too large to keep here. They have step times on up to 4 nodes of four
T4s, from which those on 6 to 16 nodes are predicted.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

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


def write_errors(root: Path, folder: Path) -> None:
    """Test `predict` on DIR, which is simulator/traces of the branch osdi21-artifact of petuum/adaptdl."""
    traces = {name: _read_trace(folder / name) for name in _MODELS}
    table = pd.DataFrame(list(_errors(traces))).round(4)
    table.to_csv(root / ERRORS, index=False)
    print(table.to_string(index=False))


def _read_trace(folder: Path) -> list[Measurement]:
    # A placement has a digit for each node, which is the number of its GPUs in use.
    small = pd.read_csv(folder / "placements.csv", dtype={"placement": str})
    small["num_nodes"] = small["placement"].str.len()
    small["num_replicas"] = [sum(map(int, placement)) for placement in small["placement"]]
    table = pd.concat([small, pd.read_csv(folder / "scalability.csv")])
    rows = table[["num_nodes", "num_replicas", "local_bsz", "step_time"]].itertuples(index=False)
    return [Measurement(JobSize(*size), seconds) for *size, seconds in rows]


def _errors(traces: dict[str, list[Measurement]]) -> Iterator[Row]:
    for most in (4, 2):
        for name, trace in traces.items():
            seen = [step for step in trace if step.layout.nodes <= most]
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


def _predicted(seen: list[Measurement], trace: list[Measurement]) -> list[Row]:
    """Predict the large runs from those `seen`. Perfect scaling is the step of one GPU at that batch."""
    alone = {step.layout.batch_size: step.seconds for step in trace if step.layout.ranks == 1}
    large = [step for step in trace if step.layout.nodes > 4]
    predictions = FittedSteps.of(seen).at([step.layout for step in large])
    return [
        {
            "step ms": step.seconds,
            "predicted ms": predicted.seconds,
            "low": predicted.low,
            "high": predicted.high,
            "error": predicted.seconds / step.seconds - 1,
            "perfect scaling's error": alone[step.layout.batch_size] / step.seconds - 1,
        }
        for step, predicted in zip(large, predictions, strict=True)
    ]


def _from_three_runs(trace: list[Measurement]) -> Iterator[Row]:
    """Predict full nodes at each batch size from one step each on 1, 2 and 4 of them."""
    alone = [step for step in trace if step.layout.ranks == 1]
    for full in group_by(filter(_is_full, trace), lambda step: step.layout.batch_size):
        three = {step.layout.nodes: step for step in full if step.layout.nodes in (1, 2, 4)}
        if any(step.layout.nodes > 4 for step in full):
            yield from _predicted(list(three.values()), alone + full)


def _from_the_specification(traces: dict[str, list[Measurement]]) -> list[Row]:
    """Predict full nodes from one node's speed and the instance type's nominal rate."""
    series: list[published.Series] = []
    for name, model in (("cifar10", "resnet18"), ("imagenet", "resnet50")):
        for steps in group_by(filter(_is_full, traces[name]), lambda step: step.layout.batch_size):
            batch_size = steps[0].layout.batch_size
            speeds = {step.layout.nodes: step.layout.ranks * batch_size / step.seconds for step in steps}
            large = {nodes: speed for nodes, speed in speeds.items() if nodes > 4}
            series.append((model, batch_size, None, speeds[1], large))
    runs = published.runs_of({published.Testbed("Pollux", _GPUS, "50gbit", "tcp"): series})
    return [published.compared(run, Calibration.read(ON_GPUS)) for run in runs]


def _is_full(step: Measurement) -> bool:
    return step.layout.ranks == _GPUS * step.layout.nodes
