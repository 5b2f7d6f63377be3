"""The exchange alone, by message size, with bandwidths as nccl-tests defines them.

The runs have `model=payload`, which computes nothing, so that a step is one exchange of a known size.
"""

from collections.abc import Sequence
from pathlib import Path

from bench.records.schema import Claim
from bench.report.columns import FORMATS, cells
from bench.report.runs import Run, by_config, varied_overrides
from bench.report.scaling import Bandwidth
from bench.report.speed_plots import bandwidth_curves
from bench.report.summary import describe_setup, notes
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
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
