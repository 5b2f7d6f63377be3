"""The columns that any table may show of a config, and the two tables of a sweep.

A sweep, a study, `compare` and a report all build a row with `cells(variant, "backend", "loss", ...)` and
print it with `FORMATS`. So a column means the same everywhere, and a new one is a line here.
"""

from collections.abc import Sequence
from statistics import median
from typing import Any

from bench.config.schema import SHARDED
from bench.records import PHASES
from bench.report.ranking import against_the_first
from bench.report.runs import MEMORY_FIGURES, Repeats, Run, by_config, varied_overrides
from bench.report.scaling import sweep_efficiencies
from bench.report.statistics import estimate
from bench.report.table import Format, Table, format_mb, format_speed

PHASE_COLUMNS = [f"{phase} ms" for phase in PHASES]
MEMORY_COLUMNS = [f"{figure} MB" for figure in MEMORY_FIGURES]
FORMATS: dict[str, Format] = {
    "loss": ".4f",
    "accuracy": ".2%",
    "off one batch by": ".2%",
    "samples/s": format_speed,
    "sustained": format_speed,
    **dict.fromkeys(["step ms", *PHASE_COLUMNS], ",.1f"),
    **dict.fromkeys(MEMORY_COLUMNS, format_mb),
    "MB": "g",
    "latency ms": ",.1f",
    "algbw MB/s": ".2f",
    "busbw MB/s": ".2f",
    "of the limit": ".0%",
    "efficiency": ".2f",
}


def cells(variant: Repeats, *columns: str) -> dict[str, Any]:
    """Return these columns of a config's row, or all. A figure is the median over its launches, or None."""
    run, whole = variant.first, variant.first.record.whole_batch
    hashes = {(launch.record.weights_sha256 or "")[:12] or None for launch in variant.runs}
    samples = {
        "loss": variant.values("loss"),
        "accuracy": variant.values("test_accuracy"),
        # These two are of the median step, unless that has no exchange, and `sustained` is samples over time.
        "step ms": [1000 * seconds for seconds in variant.values("step_seconds")],
        "samples/s": variant.values("samples_per_second"),
        "sustained": variant.speeds,
    }
    row = {
        **{key: run[key] for key in ("label", "model", "dataset")},
        "backend": run.backend,
        "ranks": run.ranks,
        "hosts": run.hosts,
        "origin": run.origin,
        "study": run.study or None,
        "launches": len(variant.runs),
        "verdict": variant.verdict,
        "caution": variant.caveat or None,
        "weights": hashes.pop() if len(hashes) == 1 else "vary",
        "off one batch by": whole.error if whole and whole.reason else None,
        **{column: estimate(values) if values else None for column, values in samples.items()},
        **{f"{phase} ms": 1000 * variant.phases[phase] if variant.phases else None for phase in PHASES},
    }
    for figure in MEMORY_FIGURES:
        sizes = (launch.memory[figure] for launch in variant.runs)
        known = [size / 1e6 for size in sizes if size is not None]
        row[f"{figure} MB"] = median(known) if known else None
    return {column: row[column] for column in columns or row}


def sweep_table(runs: Sequence[Run]) -> Table:
    """Return the table that ends a sweep, with a row for each config."""
    variants = by_config(runs)
    columns = ["ranks", "verdict", "loss", "accuracy", "samples/s", "sustained"]
    if all(run["script"] for run in runs):
        columns.remove("accuracy")
    efficiency = {id(point.variant): point.value for point in sweep_efficiencies(variants)}
    if efficiency:
        columns.append("efficiency")
    if any(run["backend"] in SHARDED for run in runs):
        columns += ["held MB", "needed MB", "peak MB", "sent MB"]
    columns += ["origin", "weights"]
    rows = []
    for variant, overrides in zip(variants, varied_overrides(variants, "backend"), strict=True):
        # A key may have the name of a figure, as `loss` has.
        swept = {f"{key}=" if key in columns else key: value for key, value in overrides.items()}
        figures = cells(variant) | {"efficiency": efficiency.get(id(variant))}
        row = {
            "backend": variant.first.name_of("backend"),
            **swept,
            **{name: figures[name] for name in columns},
        }
        if 1 < len(variants) < len(runs):
            row["against the first"] = against_the_first(variant, variants)
        rows.append(row)
    return Table(rows, FORMATS | {"against the first": "{:.2f} times as fast".format})


def launch_table(runs: Sequence[Run]) -> Table:
    """Return a sweep's summary.csv, with a row for each launch."""
    fields = ["status", "verdict", "loss", "test_accuracy", "samples_per_second", "origin", "weights_sha256"]
    fields += ["notes", "sustained_samples_per_second"]
    rows = []
    for run in runs:
        record, notes = run.record, run.record.notes
        if record.script and record.script.provisos:
            notes = [f"It is {record.verdict}, but {record.script.joined_provisos}.", *notes]
        row = {field: run.figure(field) for field in fields}
        rows.append(row | {"run": run.folder.name, "notes": " ".join(notes)})
    return Table(rows, columns=["run", *fields])
