"""What a report opens with: who trained the same model, who is fastest where, and what went wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence

from bench.errors import listed, plural
from bench.records import Status, Verdict
from bench.report.collect import Collection
from bench.report.ranking import LEAST_LAUNCHES, Place
from bench.report.runs import Run, conflicts, group_by
from bench.report.settings import Settings
from bench.report.table import Row, Table

_VERDICTS = [str(verdict) for verdict in Verdict]


def verdicts(runs: Sequence[Run]) -> Table:
    """A mistake that was injected says nothing of the backend, and `serial` is the reference."""
    judged = (run for run in runs if not run.has_injected_mistake and run["backend"] != "serial")
    rows = []
    for group in group_by(judged, lambda run: run.backend_and_release):
        counts = Counter(str(run.record.verdict) for run in group)
        rows.append({"backend": group[0].backend_and_release} | {v: counts[v] or None for v in _VERDICTS})
    return Table(sorted(rows, key=lambda row: str(row["backend"]))).without_empty_columns()


def on_verdicts(table: Table) -> Iterator[str]:
    def kind(row: Row) -> str:
        if row[Verdict.DIFFERENT]:
            return "trained another model than one process, in at least one run"
        if row[Verdict.APPROXIMATE]:
            return "trained approximately the same model: lossy by design"
        if row[Verdict.IDENTICAL] or row[Verdict.EQUIVALENT]:
            return "trained the same model as one process, in every run that was checked"
        return "had no run that was checked to its end"

    for rows in sorted(group_by(table.rows, kind), key=lambda rows: not rows[0][Verdict.DIFFERENT]):
        yield f"{listed(row['backend'] for row in rows)} {kind(rows[0])}."


def fastest(workloads: Sequence[Sequence[Place]], settings: Settings) -> Table:
    """A row for each workload in which two backends or more have a rank."""
    contests = [sorted((p for p in workload if p.rank), key=_speed, reverse=True) for workload in workloads]
    contests = [ranked for ranked in contests if len(set(map(_name, ranked))) > 1]
    described = settings.of_groups([[place.variant.first for place in ranked] for ranked in contests])
    rows = []
    for ranked, words in zip(contests, described, strict=True):
        best = {_name(place): place for place in reversed(ranked)}
        run, winners = ranked[0].variant.first, sorted(name for name, p in best.items() if p.rank == 1)
        slower = [place for place in ranked if place.rank != 1 and best[_name(place)] is place]
        rows.append(
            {
                "study": run.study or None,
                "model": run.name_of("model"),
                "nodes": len(run.config.ranks_per_node),
                "ranks": run.ranks,
            }
            | {"settings": words or None}
            | {"fastest": ", ".join(winners), "winners": winners, "origin": run.origin}
            | {"slower": ", ".join(f"{_name(p)} {_speed(p) / _speed(ranked[0]):.2f}" for p in slower) or None}
        )
    columns = ["study", "model", "nodes", "ranks", "fastest", "slower", "origin", "settings"]
    return Table(rows, columns=columns).without_empty_columns()


def on_speed(table: Table) -> str:
    if not table.rows:
        return (
            f"No backends can be ranked. That takes two lossless ones on the same workload, with "
            f"{LEAST_LAUNCHES} launches each: add repeats={LEAST_LAUNCHES}."
        )
    origins = listed(sorted({origin.partition(",")[0] for origin in table["origin"]}))
    (first, most), *others = Counter(name for winners in table["winners"] for name in winners).most_common()
    if len(table.rows) == 1:
        level = "cannot be told apart, and none is faster" if others else "is the fastest"
        return f"{listed(table['winners'][0])} {level} ({origins})."
    rest = "".join(f"; {name} in {count}" for name, count in others)
    return f"{first} is fastest, alone or level, in {most} of {len(table.rows)} workloads{rest} ({origins})."


def problems(found: Collection) -> Iterator[tuple[str, str]]:
    """Each with the table that has the details."""
    runs, checks = found.runs, [check.record for check in found.checks]
    injected = Counter(run.has_injected_mistake for run in runs if run.record.is_different)
    unchecked = sum(
        run.record.status == Status.OK and run.record.verdict == Verdict.UNCHECKED for run in runs
    )
    open_checks = Counter(bool(c.config.get("expect")) for c in checks if not (c.is_different or c.agrees))
    counts = [
        (injected[False], "run", "trained another model", "findings"),
        (sum(map(len, conflicts(runs))), "run", "should share their weights, and do not", "conflicts"),
        (
            sum(run.record.status != Status.OK for run in runs),
            "run",
            "failed, diverged or did not end",
            "failed",
        ),
        (sum(check.is_different for check in checks), "check", "of a script found a mistake", "checks"),
        (open_checks[False], "check", "reached no verdict", "checks"),
        (len(found.unreadable), "record", "could not be read", "unreadable"),
        (injected[True], "run", "had a mistake injected on purpose, which was caught", "findings"),
        (unchecked, "run", "ended unchecked", "runs"),
        (open_checks[True], "check", "ended unchecked, having been told to expect a mistake", "checks"),
    ]
    for count, noun, what, table in counts:
        if count:
            yield f"{plural(count, noun)} {what}.", table


def _name(place: Place) -> str:
    run = place.variant.first
    return f"{run.backend} + server hosts" if run.further_hosts else run.backend


def _speed(place: Place) -> float:
    return place.variant.median("samples_per_second")
