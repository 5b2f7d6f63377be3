"""The tables of a sweep."""

from collections.abc import Sequence

from bench.config.schema import SHARDED
from bench.report import memory
from bench.report.runs import Repeats, Run, by_config, varied_overrides
from bench.report.statistics import Estimate, ratio
from bench.report.table import Format, Table, format_speed

_METRICS = {
    "loss": "loss",
    "accuracy": "test_accuracy",
    "samples/s": "samples_per_second",
    "sustained": "sustained_samples_per_second",
}
FORMATS: dict[str, Format] = {"loss": ".4f", "accuracy": ".2%"}
FORMATS |= dict.fromkeys(("samples/s", "sustained"), format_speed)


def metrics(variant: Repeats, *columns: str) -> dict[str, Estimate | None]:
    return {column: variant.estimate(_METRICS[column]) for column in columns}


def launch_table(runs: Sequence[Run]) -> Table:
    """A sweep's summary.csv: a row for each launch."""
    fields = ["status", "verdict", "loss", "test_accuracy", "samples_per_second", "origin", "weights_sha256"]
    fields += ["notes", "sustained_samples_per_second"]
    rows = [
        {field: getattr(run.record, field) for field in fields}
        | {"run": run.folder.name, "notes": " ".join(run.record.notes)}
        for run in runs
    ]
    return Table(rows, columns=["run", *fields])


def sweep_table(runs: Sequence[Run]) -> Table:
    """A row for each config."""
    variants = by_config(runs)
    rows = []
    for variant, overrides in zip(variants, varied_overrides(variants, "backend"), strict=True):
        run = variant.first
        hashes = {(launch.record.weights_sha256 or "")[:12] or None for launch in variant.runs}
        row = {"backend": run["backend"], **overrides, "ranks": run.ranks}
        row |= {"verdict": variant.verdict, **metrics(variant, *_METRICS)}
        if any(launch["backend"] in SHARDED for launch in runs):
            row |= memory.cells(variant, "held", "needed", "peak", "sent")
        row["origin"] = run.origin
        row["weights"] = hashes.pop() if len(hashes) == 1 else "vary"
        if 1 < len(variants) < len(runs):
            row["against the first"] = _against(variant, variants[0])
        rows.append(row)
    return Table(rows, FORMATS | memory.FORMATS | {"against the first": "{:.2f} times as fast".format})


def _against(variant: Repeats, first: Repeats) -> Estimate | str | None:
    speeds = [side.values("samples_per_second") for side in (variant, first)]
    if variant is first or not len(speeds[0]) == len(speeds[1]) > 1:
        return None
    records = [run.record for side in (variant, first) for run in side.runs]
    if any(record.exit_status or record.environment["sends_for_each_rank"] for record in records):
        return "not ranked"
    speed = ratio(*speeds)
    return "no detectable difference" if speed.low <= 1 <= speed.high else speed
