"""The columns that any table may show of a config, and the two tables of a sweep.

A sweep, a study, `compare` and a report all build a row with `cells(variant, "backend", "loss", ...)` and
print it with `FORMATS`. So a column means the same everywhere, and a new one is a line here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

from bench.config.schema import SHARDED
from bench.records import PHASES
from bench.report.ranking import against_the_first
from bench.report.runs import MEMORY_FIGURES, Repeats, Run, by_config, varied_overrides
from bench.report.statistics import Estimate, estimate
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
}


def _estimate(values: Sequence[float], unit: float = 1) -> Estimate | None:
    return estimate([unit * value for value in values]) if values else None


def _phase_ms(phase: str, variant: Repeats) -> float | None:
    return 1000 * variant.phases[phase] if variant.phases else None


def _megabytes(figure: str, variant: Repeats) -> float | None:
    sizes = (run.memory[figure] for run in variant.runs)
    known = [size / 1e6 for size in sizes if size is not None]
    return median(known) if known else None


def _weights(variant: Repeats) -> str | None:
    hashes = {(run.record.weights_sha256 or "")[:12] or None for run in variant.runs}
    return hashes.pop() if len(hashes) == 1 else "vary"


def _off_one_batch(variant: Repeats) -> float | None:
    whole = variant.first.record.whole_batch
    return whole.error if whole and whole.reason else None


_CELLS: dict[str, Callable[[Repeats], Any]] = {
    "label": lambda variant: variant.first["label"],
    "backend": lambda variant: variant.first.backend,
    "model": lambda variant: variant.first["model"],
    "dataset": lambda variant: variant.first["dataset"],
    "ranks": lambda variant: variant.first.ranks,
    "hosts": lambda variant: variant.first.hosts,
    "origin": lambda variant: variant.first.origin,
    "study": lambda variant: variant.first.study or None,
    "launches": lambda variant: len(variant.runs),
    "verdict": lambda variant: variant.verdict,
    "caution": lambda variant: variant.caveat or None,
    "weights": _weights,
    "off one batch by": _off_one_batch,
    "loss": lambda variant: _estimate(variant.values("loss")),
    "accuracy": lambda variant: _estimate(variant.values("test_accuracy")),
    # The first two are of the median step, and `sustained` is samples over time.
    "step ms": lambda variant: _estimate(variant.values("step_seconds"), 1000),
    "samples/s": lambda variant: _estimate(variant.values("samples_per_second")),
    "sustained": lambda variant: _estimate(variant.speeds),
    **{f"{phase} ms": partial(_phase_ms, phase) for phase in PHASES},
    **{f"{figure} MB": partial(_megabytes, figure) for figure in MEMORY_FIGURES},
}


def cells(variant: Repeats, *columns: str) -> dict[str, Any]:
    """Return these columns of a config's row. A figure is the median over its launches, or None."""
    return {column: _CELLS[column](variant) for column in columns}


def sweep_table(runs: Sequence[Run]) -> Table:
    """Return the table that ends a sweep, with a row for each config."""
    variants = by_config(runs)
    columns = ["ranks", "verdict", "loss", "accuracy", "samples/s", "sustained"]
    if any(run["backend"] in SHARDED for run in runs):
        columns += ["held MB", "needed MB", "peak MB", "sent MB"]
    rows = []
    for variant, overrides in zip(variants, varied_overrides(variants, "backend"), strict=True):
        row = {"backend": variant.first.name_of("backend"), **overrides}
        row |= cells(variant, *columns, "origin", "weights")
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
        row = {field: getattr(record, field) for field in fields}
        rows.append(row | {"run": run.folder.name, "notes": " ".join(notes)})
    return Table(rows, columns=["run", *fields])
