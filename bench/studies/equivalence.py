"""These studies show that correct runs agree: up to rounding, and with ordered or exact sums in every bit."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from bench.errors import plural
from bench.records import Verdict
from bench.records.schema import Claim
from bench.report.plots import curves_over_bands
from bench.report.runs import ROUNDING_ONLY, Repeats, Run, by_config, group_by
from bench.report.scaling import layout_of
from bench.report.statistics import ratio
from bench.report.summary import notes
from bench.report.table import Format, Table
from bench.studies.outcome import Outcome, all_agree, true_of_all

_LAYOUT = ("backend", "nodes", "nproc_per_node", "servers")
_KEY = (
    "Share of bound: the worst rounding error in a delivered gradient, where 1 would be an alarm.\n"
    "Drift of loss: the widest gap between two of these correct runs at one step."
)
_FORMATS: dict[str, Format] = {
    "share of bound": ".2f",
    "drift of loss": lambda drift: f"{drift:.0e}" if 0 < drift < 0.001 else f"{drift:.1%}",
}


def equivalence(runs: Sequence[Run], folder: Path) -> Outcome:
    """Correct runs of every kind, of which none may be called different.

    Runs that differ only in how they round share a row. It shows how near the verifier came to an alarm, and
    how far rounding alone drove their losses apart.
    """
    rows, banded = [], {}
    for group in group_by(runs, lambda run: (run.key_without(*ROUNDING_ONLY), run.config.samples_per_step)):
        first = group[0]
        records = [run.record for run in group]
        batch = f"batch {first.config.samples_per_step}, seed {first['seed']}"
        workload = f"{first['model']}, {first['optimizer']}, {first['dtype']}, {batch}"
        losses = pd.concat([run.steps["loss"] for run in group], axis=1)
        row: dict[str, object] = {"work": workload, "runs": len(group)}
        for verdict in (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.DIFFERENT):
            row[str(verdict)] = sum(record.verdict == verdict for record in records)
        row["share of bound"] = max(
            (r.basis.worst_share_of_bound or 0 for r in records if r.basis), default=0
        )
        row["drift of loss"] = (losses.max(axis=1) / losses.min(axis=1) - 1).max()
        rows.append(row)
        if any(run["backend"] == "serial" for run in group):
            banded[workload] = group
    if banded:
        curves_over_bands(banded, folder / "equivalence.png")
    bad = [run for run in runs if not run.record.agrees]
    claims = [all_agree(runs), *_same_bits_in_rank_order(runs)]
    return Outcome({"equivalence": Table(rows, _FORMATS)}, claims, [_KEY, *notes(bad)])


def ordered(runs: Sequence[Run], folder: Path) -> Outcome:
    """Whether sums in rank order give serial's weights in every bit, on any layout.

    The table has the hash of every run's final weights. A layout is named as nodes times their ranks.
    """
    claims = list(_same_bits_in_rank_order(runs)) or [Claim("a parallel run adds in rank order", False)]
    bad = [run for run in runs if not run.record.agrees]
    return Outcome({"hashes": _hashes(runs, layout_of)}, [all_agree(runs), *claims], notes(bad))


def _same_bits_in_rank_order(runs: Sequence[Run]) -> Iterator[Claim]:
    """Claim that the runs with ordered sums are identical, and end as `serial` does on the same layout."""

    def work(run: Run) -> tuple[str, int]:
        same_bits = ("backend", "servers", "reduction", "accumulate", "global_batch")
        return run.key_without(*same_bits), run.config.samples_per_step

    in_order = [run for run in runs if run.record.environment.get("ordered")]
    references = {work(run): run.record.weights_sha256 for run in in_order if run["backend"] == "serial"}
    parallel = [run for run in in_order if run["backend"] != "serial"]
    if parallel:
        identical = [run.record.verdict == Verdict.IDENTICAL for run in parallel]
        yield true_of_all("runs that add in rank order are identical", identical)
    same = [run.record.weights_sha256 == references[work(run)] for run in parallel if work(run) in references]
    if same:
        yield true_of_all("such runs end with the hash of a serial run on their layout", same)


def exact(runs: Sequence[Run], folder: Path) -> Outcome:
    """Whether reduction=exact gives one model at every world size, and what it costs.

    One table has the hash of every run's final weights. The other sets each exact run against its native
    twin.
    """
    exact_runs = [run for run in runs if run["reduction"] == "exact"]
    claims = [] if exact_runs else [Claim("there is a run with reduction=exact", False)]
    for group in group_by(exact_runs, lambda run: run.key_without(*_LAYOUT)):
        distinct = len({run.record.weights_sha256 for run in group})
        identical = sum(run.record.verdict == Verdict.IDENTICAL for run in group)
        text = f"{len(group)} exact runs of {group[0]['model']} end with {plural(distinct, 'set')} of weights"
        holds = distinct == 1 and identical == len(group)
        claims.append(Claim(f"{text}, and {identical} are identical", holds))
    variants = {(v.first.key_without("reduction"), v.first["reduction"]): v for v in by_config(runs)}
    costs = [
        _cost(variant, variants[key, "native"])
        for (key, reduction), variant in variants.items()
        if reduction == "exact" and (key, "native") in variants
    ]
    tables = {"hashes": _hashes(runs, lambda run: plural(run.ranks, "rank"))}
    if costs:
        formats = {"time": ".2f", "bytes": ".2f", "exact accuracy": ".1%", "native accuracy": ".1%"}
        tables["costs"] = Table(costs, formats)
    key = "Time and bytes: exact over native; repeats=6 adds an interval. Crowded cores give no time."
    return Outcome(tables, claims, [key])


def _hashes(runs: Sequence[Run], column_of: Callable[[Run], str]) -> Table:
    """Return a row for each model and backend, with the start of each run's hash in that run's column."""
    rows: dict[tuple[object, ...], dict[str, object]] = {}
    for run in sorted(runs, key=lambda run: run.ranks):
        config = {key: run[key] or 0 for key in ("model", "global_batch", "reduction", "backend")}
        row = rows.setdefault(tuple(config.values()), config)
        digest = run.record.weights_sha256
        row[column_of(run)] = digest and digest[:10]
    return Table(rows[key] for key in sorted(rows))


def _cost(exact: Repeats, native: Repeats) -> dict[str, object]:
    """Return the exact run's time and bytes over the native one's. A busy machine gives no time."""
    run = exact.first
    is_quiet = not (run.record.environment["crowded"] or exact.is_disturbed or native.is_disturbed)
    is_timed = len(exact.speeds) == len(native.speeds) > 0 and is_quiet
    above, below = (side.first.memory["sent"] for side in (exact, native))
    return {
        "model": run["model"],
        "backend": run["backend"],
        "ranks": run.ranks,
        "time": ratio(native.speeds, exact.speeds) if is_timed else None,
        "bytes": above / below if above and below else None,
        "exact accuracy": run.record.test_accuracy,
        "native accuracy": native.first.record.test_accuracy,
    }
