"""The exchange alone, by message size, with bandwidths as nccl-tests defines them."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.report.bandwidth import Bandwidth
from bench.report.runs import Run, by_config, settings
from bench.report.speed_plots import bandwidth_curves
from bench.report.summary import remarks, set_up, shown
from bench.studies.outcome import Claim, Outcome, all_agree


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    rows, found, variants = [], [], by_config(runs)
    for variant, own in zip(variants, settings(variants, "backend", "model.mb"), strict=True):
        run = variant.first
        wrong = [r.record.basis.wrong_elements for r in variant.runs if r.record.basis]
        row = {
            "MB": shown(run["model.mb"], "g"),
            "backend": run["backend"],
            **own,
            "ranks": run.record.world_size,
        }
        row |= {"hosts": run.hosts, "verdict": variant.verdict, "wrong": sum(wrong) if wrong else "-"}
        if bandwidth := Bandwidth.of(variant):
            found.append(bandwidth)
            row |= {
                "latency ms": f"{bandwidth.latency_ms:,.1f}",
                "algbw MB/s": f"{bandwidth.algbw:.2f}",
                "busbw MB/s": f"{bandwidth.busbw:.2f}",
                "of the limit": shown(bandwidth.share_of_limit, ".0%"),
            }
        rows.append(row | {"origin": run.origin})
    if found:
        bandwidth_curves(found, folder / "collectives.png")
    claims = [all_agree(runs)]
    if best := max((own.share_of_limit or 0 for own in found), default=0):
        claims.append(Claim(f"no exchange beats its links: the best reaches {best:.0%}", best <= 1.05))
    key = "The limit is for the links' nominal rate, of which TCP's headers take 4%."
    return Outcome(
        {"collectives": pd.DataFrame(rows).fillna("-")}, claims, [set_up(runs), key, *remarks(runs)]
    )
