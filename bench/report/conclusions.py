"""What a report opens with: who trained the same model, and who is fastest where."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from bench.errors import listed, plural
from bench.records import Verdict
from bench.report.ranking import LEAST_LAUNCHES, WITHIN_A_WORKLOAD, Place
from bench.report.runs import Run, group_by
from bench.report.settings import Settings
from bench.report.table import Row, Table

_VERDICTS = [str(verdict) for verdict in Verdict]
_OTHER_PACE = "ran at another pace"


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
            return "trained a different model from one process, in at least one run"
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
    rivals = {_contest(group[0]): group for group in group_by(chain(*workloads), _contest)}
    rows = []
    for ranked, words in zip(contests, described, strict=True):
        best = {_name(place): place for place in reversed(ranked)}
        run, winners = ranked[0].variant.first, sorted(name for name, p in best.items() if p.rank == 1)
        slower = [place for place in ranked if place.rank != 1 and best[_name(place)] is place]
        top, others = _speed(ranked[0]), rivals[_contest(ranked[0])]
        absent = {_name(p): p.why_none or _OTHER_PACE for p in others if _name(p) not in (*best, "serial")}
        rows.append(
            {
                "study": run.study or None,
                "model": run.name_of("model"),
                "nodes": len(run.config.ranks_per_node),
                "ranks": run.ranks,
            }
            | {"settings": words or None}
            | {"fastest": ", ".join(winners), "winners": winners, "origin": run.origin}
            | {"slower": ", ".join(f"{_name(p)} ({_speed(p) / top:.2f})" for p in slower) or None}
            | {"not ranked": ", ".join(f"{name} ({why})" for name, why in absent.items()) or None}
            | {"is_partial": _OTHER_PACE in absent.values()}
        )
    columns = ["model", "nodes", "ranks", "fastest", "slower", "not ranked", "study", "origin", "settings"]
    return Table(rows, columns=columns).without_empty_columns()


def on_speed(table: Table) -> str:
    if not table.rows:
        return (
            f"No backends can be ranked. That takes two lossless ones on the same workload, with "
            f"{LEAST_LAUNCHES} launches each: add repeats={LEAST_LAUNCHES}."
        )
    origins = listed(sorted({origin.partition(",")[0] for origin in table["origin"]}))
    (first, most), *others = Counter(name for winners in table["winners"] for name in winners).most_common()
    caution = ""
    if partial := sum(table["is_partial"]):
        caution = f" In {plural(partial, 'workload')} a backend {_OTHER_PACE}, and is not ranked."
        caution += " Compare it by its scaling efficiency, which takes a serial run at that pace."
    if len(table.rows) == 1:
        level = "are level: no difference in speed was detected" if others else "is the fastest"
        return f"{listed(table['winners'][0])} {level} ({origins}).{caution}"
    rest = "".join(f"; {name} in {count}" for name, count in others)
    count = f"{most} of {len(table.rows)} workloads{rest}"
    return f"{first} is fastest, alone or level, in {count} ({origins}).{caution}"


def _contest(place: Place) -> str:
    """Like a workload, but also equal for runs whose pace and links are slowed down alike."""
    run = place.variant.first
    clock = ("link", "paced_speed") if run.bits_a_sample else ()
    return f"{run.key_without(*WITHIN_A_WORKLOAD, *clock)}, {run.bits_a_sample}"


def _name(place: Place) -> str:
    run = place.variant.first
    return f"{run.backend} + server hosts" if run.further_hosts else run.backend


def _speed(place: Place) -> float:
    return place.variant.speed
