"""What sharding saves in memory, and what it costs in bytes and speed.

There are two tables. A paced model has no activations, so memory comes from the runs that really compute.
Ranks that share the cores have no meaningful speed, so that comes from the paced ones.
"""

from collections.abc import Sequence
from pathlib import Path

from bench.records.schema import Claim
from bench.report.columns import FORMATS, MEMORY_COLUMNS, cells
from bench.report.runs import Run, by_config, group_by
from bench.report.summary import describe_setup, notes
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree

_PADDING = 1.05  # FSDP's shards are whole rows


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    variants = by_config(runs)
    first = ("model", "backend", "ranks", "verdict")
    speeds = ("sustained", "exchange ms", "held MB", "sent MB", "to send MB")
    rows = {
        "memory": [cells(v, *first, *MEMORY_COLUMNS, "origin") for v in variants if not v.first["paced"]],
        "speed": [cells(v, *first, *speeds, "origin") for v in variants if not v.caveat],
    }
    tables = {name: Table(own, FORMATS | {"exchange ms": ",.0f"}) for name, own in rows.items() if own}
    return Outcome(tables, [all_agree(runs), *_claims(runs)], [describe_setup(runs), *notes(runs)])


def _claims(runs: Sequence[Run]) -> list[Claim]:
    """Claim that every sharded run holds less than DDP's, and that FSDP holds hardly more than it must."""
    lower, tight = [], []
    real = (run for run in runs if run.record.memory and not run["paced"])
    for alike in group_by(real, lambda run: run.key_without("backend")):
        found = [(run["backend"], run.memory) for run in alike]
        replicated = next((figures["held"] for name, figures in found if name == "ddp"), None)
        for name, figures in found:
            if name != "ddp" and replicated:
                lower.append((figures["held"] or 0) < replicated)
            if name == "fsdp":
                tight.append((figures["held"] or 0) <= _PADDING * (figures["needed"] or 0))
    return [
        Claim(
            f"{sum(lower)} of {len(lower)} sharded runs hold less on every rank than DDP",
            bool(lower) and all(lower),
        ),
        Claim(
            f"{sum(tight)} of {len(tight)} FSDP runs hold within 5% of an even share",
            bool(tight) and all(tight),
        ),
    ]
