"""Whether `reduction=exact` gives one model at every world size, and what it costs."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from bench.records import Record, Verdict
from bench.report.runs import Run
from bench.report.summary import shown
from bench.studies.outcome import Claim, Outcome, same_but_for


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
    works: dict[str, list[Run]] = {}
    for run in exact:
        works.setdefault(same_but_for(run, "backend", "nodes", "nproc_per_node", "servers"), []).append(run)
    claims = [] if exact else [Claim("there is a run with reduction=exact", False)]
    for group in works.values():
        distinct = len({run.record.weights_sha256 for run in group})
        identical = sum(run.record.verdict == Verdict.IDENTICAL for run in group)
        text = f"{len(group)} exact runs of {group[0]['model']} end with {distinct} set(s) of weights"
        claims.append(
            Claim(f"{text}, and {identical} are identical", distinct == 1 and identical == len(group))
        )
    native = {same_but_for(run, "reduction"): run.record for run in runs if run["reduction"] == "native"}
    costs = [_cost(run, native[key]) for run in exact if (key := same_but_for(run, "reduction")) in native]
    key = "Time and bytes: exact over native, one launch each. No time is given with more ranks than cores."
    tables = {"hashes": table.fillna("-")} | ({"costs": pd.DataFrame(costs)} if costs else {})
    return Outcome(tables, claims, [key])


def _cost(run: Run, native: Record) -> dict[str, object]:
    exact = run.record

    def ratio(figure: Callable[[Record], float | None]) -> float | None:
        above, below = figure(exact), figure(native)
        return above / below if above and below else None

    fits = not exact.environment["crowded"]
    return {
        "model": run["model"],
        "backend": run["backend"],
        "ranks": exact.world_size,
        "time": shown(ratio(lambda record: record.step_seconds) if fits else None, ".2f"),
        "bytes": shown(ratio(lambda record: record.basis.bytes_sent if record.basis else None), ".2f"),
        "exact accuracy": shown(exact.test_accuracy, ".1%"),
        "native accuracy": shown(native.test_accuracy, ".1%"),
    }
