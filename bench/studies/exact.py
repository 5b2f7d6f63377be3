"""Whether `reduction=exact` gives one model at every world size, and what it costs."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.records import Verdict
from bench.report.runs import Launches, Run, by_config, grouped
from bench.report.statistics import ratio
from bench.report.summary import shown
from bench.studies.outcome import Claim, Outcome


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    hashes: dict[tuple[str, int, str, str], dict[str, str]] = {}
    for run in sorted(runs, key=lambda run: run.record.world_size):
        ranks = run.record.world_size
        row = hashes.setdefault(
            (run["model"], run["global_batch"] or 0, run["reduction"], run["backend"]), {}
        )
        row[f"{ranks} rank{'s' * (ranks > 1)}"] = (run.record.weights_sha256 or "-")[:10]
    table = pd.DataFrame(
        [
            dict(zip(("model", "global_batch", "reduction", "backend"), key, strict=True)) | row
            for key, row in sorted(hashes.items())
        ]
    )
    exact = [run for run in runs if run["reduction"] == "exact"]
    works = grouped(exact, lambda run: run.work_but("backend", "nodes", "nproc_per_node", "servers"))
    claims = [] if exact else [Claim("there is a run with reduction=exact", False)]
    for group in works:
        distinct = len({run.record.weights_sha256 for run in group})
        identical = sum(run.record.verdict == Verdict.IDENTICAL for run in group)
        text = f"{len(group)} exact runs of {group[0]['model']} end with {distinct} set(s) of weights"
        claims.append(
            Claim(f"{text}, and {identical} are identical", distinct == 1 and identical == len(group))
        )
    variants = {(v.first.work_but("reduction"), v.first["reduction"]): v for v in by_config(runs)}
    costs = [
        _cost(variant, variants[work, "native"])
        for (work, reduction), variant in variants.items()
        if reduction == "exact" and (work, "native") in variants
    ]
    key = "Time and bytes: exact over native; repeats=6 adds an interval. Crowded cores give no time."
    tables = {"hashes": table.fillna("-")} | ({"costs": pd.DataFrame(costs)} if costs else {})
    return Outcome(tables, claims, [key])


def _cost(exact: Launches, native: Launches) -> dict[str, object]:
    run, both = exact.first, (exact, native)
    seconds = [side.figures("step_seconds") for side in both]
    is_timed = len(seconds[0]) == len(seconds[1]) > 0 and not run.record.environment["crowded"]
    above, below = (side.first.record.basis and side.first.record.basis.bytes_sent for side in both)
    return {
        "model": run["model"],
        "backend": run["backend"],
        "ranks": run.record.world_size,
        "time": shown(ratio(*seconds) if is_timed else None, ".2f"),
        "bytes": shown(above / below if above and below else None, ".2f"),
        "exact accuracy": shown(run.record.test_accuracy, ".1%"),
        "native accuracy": shown(native.first.record.test_accuracy, ".1%"),
    }
