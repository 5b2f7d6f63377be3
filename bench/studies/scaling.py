"""These studies compare the backends: how they scale, how fast they exchange, and what memory they hold."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import listed
from bench.records import Verdict
from bench.records.schema import Claim
from bench.report.columns import FORMATS, MEMORY_COLUMNS, PHASE_COLUMNS, cells
from bench.report.plots import bandwidth_curves, efficiency_curves
from bench.report.runs import Run, by_config, group_by, varied_overrides
from bench.report.scaling import Bandwidth, Efficiency, by_work, efficiencies, layouts
from bench.report.summary import describe_setup, notes
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree, true_of_all

# These keys have columns of their own, or are part of the backend's name.
_SHOWN = ("model", "backend", "backend.stage", "backend.shard", "nodes", "nproc_per_node", "servers")
# A lead within this share is no lead, however narrow the ranges of three launches happen to be.
_TIE = 0.01
_PADDING = 1.05  # FSDP's shards are whole rows


def scaling(runs: Sequence[Run], folder: Path) -> Outcome:
    """Weak and strong scaling efficiency, against one plain process.

    `scaling` has a row for each configuration, `grid` lays the efficiencies out by layout, and `winners`
    names the fastest backends.
    """
    return _efficiencies(runs, folder / "scaling.png")


def rivals(runs: Sequence[Run], folder: Path) -> Outcome:
    """The scaling study's cells for the tuned backends, side by side with DDP and Horovod."""
    return _efficiencies(runs, folder / "rivals.png")


def _efficiencies(runs: Sequence[Run], plot: Path) -> Outcome:
    points = efficiencies(by_config(runs))
    varied = varied_overrides([point.variant for point in points], *_SHOWN, "global_batch")
    rows = []
    for point, overrides in zip(points, varied, strict=True):
        variant, run = point.variant, point.run
        rows.append(
            {"model": run["model"], "scaling": point.kind, "backend": point.backend, **overrides}
            | {"nodes": run.nodes, "ranks": run.ranks, "hosts": run.hosts}
            | {"verdict": variant.verdict, "efficiency": point.value or f"none: {point.caveat}"}
            | {"wire's limit": point.limit, **cells(variant, *PHASE_COLUMNS, "origin")}
        )
    formats = {"efficiency": ".2f", "wire's limit": ".2f", **dict.fromkeys(PHASE_COLUMNS, ".1f")}
    tables = {"scaling": Table(rows, formats)}
    valid = [point for point in points if point.value]
    if valid:
        efficiency_curves(valid, plot)
        tables = {"winners": _winners(valid), "grid": _grid(points)} | tables
    claims = [all_agree(runs), Claim(f"{len(valid)} of {len(rows)} layouts have an efficiency", bool(valid))]
    claims += _never_slower_than_ddp(points)
    return Outcome(tables, claims, [describe_setup(runs), *notes(runs)])


def _never_slower_than_ddp(points: Sequence[Efficiency]) -> Iterator[Claim]:
    """Claim that `bucketed`, with sums in rank order, is at least as efficient as DDP wherever both ran.

    A cell without an efficiency does not show that, so it counts against the claim.
    """
    gains = []
    for work in by_work(points):
        for cell in group_by(work, lambda point: point.layout):
            ddps = [point.value for point in cell if point.run["backend"] == "ddp"]
            for point in cell:
                if (
                    ddps
                    and point.run["backend"] == "bucketed"
                    and point.run.record.environment.get("ordered")
                ):
                    ours = point.value
                    gains.append(min(ours.median / ddp.median if ours and ddp else 0 for ddp in ddps))
    if gains:
        known = [gain for gain in gains if gain]
        span = f": {min(known):.2f} to {max(known):.2f} times its speed" if known else ""
        yield true_of_all(f"cells of bucketed are no slower than DDP{span}", [gain >= 1 for gain in gains])


def _grid(points: Sequence[Efficiency]) -> Table:
    """Return the efficiencies with a column for each layout, which is named as nodes times their ranks."""
    rows = []
    for work in by_work(points):
        for line in group_by(work, lambda point: point.line):
            first = line[0]
            verdicts = dict.fromkeys(part for point in line for part in point.variant.verdict.split("/"))
            rows.append(
                {"model": first.run["model"], "scaling": first.kind, "backend": first.backend}
                | {point.layout: point.value or f"none: {point.caveat}" for point in line}
                | {"verdicts": ", ".join(verdicts), "origin": first.run.origin}
            )
    columns = ["model", "scaling", "backend", *layouts(points), "verdicts", "origin"]
    return Table(rows, dict.fromkeys(layouts(points), ".2f"), columns)


def _winners(points: Sequence[Efficiency]) -> Table:
    """Name the fastest at each layout, among the lossless backends that need no further host."""
    rows = []
    for work in by_work(points):
        rivals = [p for p in work if p.run.record.verdict != Verdict.APPROXIMATE and not p.run.further_hosts]
        contests = {layout: [p for p in rivals if p.layout == layout] for layout in layouts(rivals)}
        leaders = {layout: _leaders(entrants) for layout, entrants in contests.items() if len(entrants) > 1}
        if leaders:
            with_one_leader = group_by(leaders, leaders.get)
            where = "; ".join(f"{leaders[some[0]]} at {listed(some)}" for some in with_one_leader)
            rows.append({"model": work[0].run["model"], "scaling": work[0].kind, "fastest": where})
    return Table(rows)


def _leaders(entrants: Sequence[Efficiency]) -> str:
    """Name the most efficient backend, and all whose range reaches its range or that tie with it."""
    values = [(point.backend, point.value) for point in entrants if point.value]
    best = max((value for _, value in values), key=lambda value: value.median)
    tied = (name for name, v in values if v.high >= best.low or v.median >= (1 - _TIE) * best.median)
    return listed(sorted(tied))


def collectives(runs: Sequence[Run], folder: Path) -> Outcome:
    """The exchange alone, by message size, with bandwidths as nccl-tests defines them.

    The runs have `model=payload`, which computes nothing, so that a step is one exchange of a known size.
    """
    variants = by_config(runs)
    rows, points = [], []
    for variant, overrides in zip(variants, varied_overrides(variants, "backend", "model.mb"), strict=True):
        run = variant.first
        wrong = [r.record.basis.wrong_elements for r in variant.runs if r.record.basis]
        row = {"MB": run["model.mb"], "backend": run["backend"], **overrides}
        row |= {**cells(variant, "ranks", "hosts", "verdict"), "wrong": sum(wrong) if wrong else None}
        point = Bandwidth.of(variant)
        if point:
            points.append(point)
            row |= point.cells
        rows.append(row | {"origin": run.origin})
    if points:
        bandwidth_curves(points, folder / "collectives.png")
    claims = [all_agree(runs)]
    best = max((point.share_of_limit or 0 for point in points), default=0)
    if best:
        claims.append(Claim(f"no exchange beats its links: the best reaches {best:.0%}", best <= 1.05))
    key = "The limit is for the links' nominal rate, of which TCP's headers take 4%."
    return Outcome({"collectives": Table(rows, FORMATS)}, claims, [describe_setup(runs), key, *notes(runs)])


def sharding(runs: Sequence[Run], folder: Path) -> Outcome:
    """What sharding saves in memory, and what it costs in bytes and speed.

    There are two tables. A paced model has no activations, so memory comes from the runs that really compute.
    Ranks that share the cores have no meaningful speed, so that comes from the paced ones.
    """
    variants = by_config(runs)
    first = ("model", "backend", "ranks", "verdict")
    speeds = ("sustained", "exchange ms", "held MB", "sent MB", "to send MB")
    rows = {
        "memory": [cells(v, *first, *MEMORY_COLUMNS, "origin") for v in variants if not v.first["paced"]],
        "speed": [cells(v, *first, *speeds, "origin") for v in variants if not v.caveat],
    }
    tables = {name: Table(own, FORMATS | {"exchange ms": ",.0f"}) for name, own in rows.items() if own}
    lower, tight = [], []
    real = (run for run in runs if run.record.memory and not run["paced"])
    for alike in group_by(real, lambda run: run.key_without("backend")):
        replicated = next((run.memory["held"] for run in alike if run["backend"] == "ddp"), None)
        for run in alike:
            held = run.memory["held"] or 0
            if run["backend"] != "ddp" and replicated:
                lower.append(held < replicated)
            if run["backend"] == "fsdp":
                tight.append(held <= _PADDING * (run.memory["needed"] or 0))
    claims = [
        all_agree(runs),
        true_of_all("sharded runs hold less on every rank than DDP", lower),
        true_of_all("FSDP runs hold within 5% of an even share", tight),
    ]
    return Outcome(tables, claims, [describe_setup(runs), *notes(runs)])
