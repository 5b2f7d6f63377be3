"""The tables of a sweep."""

from collections.abc import Sequence

from bench.config.schema import SHARDED
from bench.errors import listed
from bench.records import Record
from bench.report import memory
from bench.report.ranking import LEAST_LAUNCHES, by_workload, speed_over
from bench.report.runs import Repeats, Run, by_config, varied_overrides
from bench.report.statistics import Estimate, estimate
from bench.report.table import Format, Table, format_speed

_FIELDS = {"loss": "loss", "accuracy": "test_accuracy", "samples/s": "samples_per_second"}
FORMATS: dict[str, Format] = {"loss": ".4f", "accuracy": ".2%"}
FORMATS |= dict.fromkeys(("samples/s", "sustained"), format_speed)


def metrics(variant: Repeats, *columns: str) -> dict[str, Estimate | None]:
    """`samples/s` is the speed of the median step, and `sustained` is samples over time."""
    sustained = estimate(variant.speeds) if variant.speeds else None
    return {name: sustained if name == "sustained" else variant.estimate(_FIELDS[name]) for name in columns}


def launch_table(runs: Sequence[Run]) -> Table:
    """A sweep's summary.csv: a row for each launch."""
    fields = ["status", "verdict", "loss", "test_accuracy", "samples_per_second", "origin", "weights_sha256"]
    fields += ["notes", "sustained_samples_per_second"]
    rows = [
        {field: getattr(run.record, field) for field in fields}
        | {"run": run.folder.name, "notes": " ".join([*_provisos(run.record), *run.record.notes])}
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
        row = {"backend": run.name_of("backend"), **overrides, "ranks": run.ranks}
        row |= {"verdict": variant.verdict, **metrics(variant, *_FIELDS, "sustained")}
        if any(launch["backend"] in SHARDED for launch in runs):
            row |= memory.cells(variant, "held", "needed", "peak", "sent")
        row["origin"] = run.origin
        row["weights"] = hashes.pop() if len(hashes) == 1 else "vary"
        if 1 < len(variants) < len(runs):
            row["against the first"] = _against(variant, variants)
        rows.append(row)
    return Table(rows, FORMATS | memory.FORMATS | {"against the first": "{:.2f} times as fast".format})


def _provisos(record: Record) -> list[str]:
    provisos = record.script.provisos if record.script else []
    return [f"It is {record.verdict}, but {listed(provisos)}."] if provisos else []


def _against(variant: Repeats, variants: Sequence[Repeats]) -> Estimate | str | None:
    """Say what `report` would of this config's speed and the first one's."""
    first, rivals = variants[0], by_workload(variants)[0]
    if variant is first or not (variant.speeds and first.speeds):
        return None
    sides = (variant, first)
    if min(len(side.runs) for side in sides) < LEAST_LAUNCHES:
        return f"under {LEAST_LAUNCHES} launches, so no detectable difference"
    if variant.caveat or first.caveat:
        return (
            f"not ranked: {variant.caveat}" if variant.caveat else f"not ranked: in the first, {first.caveat}"
        )
    among = rivals if any(variant is rival for rival in rivals) else variants
    return speed_over(variant, first, among) or "no detectable difference"
