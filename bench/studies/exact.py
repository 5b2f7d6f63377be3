"""Whether reduction=exact gives one model at every world size, and what it costs.

One table has the hash of every run's final weights. The other sets each exact run against its native twin.
"""

from collections.abc import Sequence
from pathlib import Path

from bench.errors import plural
from bench.records import Verdict
from bench.records.schema import Claim
from bench.report.runs import Repeats, Run, by_config, group_by
from bench.report.statistics import ratio
from bench.report.table import Table
from bench.studies.outcome import Outcome

_LAYOUT = ("backend", "nodes", "nproc_per_node", "servers")
_FORMATS = {"time": ".2f", "bytes": ".2f", "exact accuracy": ".1%", "native accuracy": ".1%"}
_KEY = "Time and bytes: exact over native; repeats=6 adds an interval. Crowded cores give no time."


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    exact = [run for run in runs if run["reduction"] == "exact"]
    claims = [] if exact else [Claim("there is a run with reduction=exact", False)]
    for group in group_by(exact, lambda run: run.key_without(*_LAYOUT)):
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
    tables = {"hashes": _hashes(runs), "costs": Table(costs, _FORMATS)}
    return Outcome({name: table for name, table in tables.items() if table.rows}, claims, [_KEY])


def _hashes(runs: Sequence[Run]) -> Table:
    """Return a row for each model and backend, with a column of hashes for each number of ranks."""
    rows: dict[tuple[object, ...], dict[str, object]] = {}
    for run in sorted(runs, key=lambda run: run.ranks):
        config = {key: run[key] or 0 for key in ("model", "global_batch", "reduction", "backend")}
        row = rows.setdefault(tuple(config.values()), config)
        digest = run.record.weights_sha256
        row[plural(run.ranks, "rank")] = digest and digest[:10]
    return Table(rows[key] for key in sorted(rows))


def _cost(exact: Repeats, native: Repeats) -> dict[str, object]:
    """Return the exact run's time and bytes over the native one's. A busy machine gives no time."""
    run = exact.first
    is_quiet = not (run.record.environment["crowded"] or exact.is_disturbed or native.is_disturbed)
    is_timed = len(exact.speeds) == len(native.speeds) > 0 and is_quiet
    above, below = (
        side.first.record.basis and side.first.record.basis.bytes_sent for side in (exact, native)
    )
    return {
        "model": run["model"],
        "backend": run["backend"],
        "ranks": run.ranks,
        "time": ratio(native.speeds, exact.speeds) if is_timed else None,
        "bytes": above / below if above and below else None,
        "exact accuracy": run.record.test_accuracy,
        "native accuracy": native.first.record.test_accuracy,
    }
