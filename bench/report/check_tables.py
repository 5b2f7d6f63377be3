"""A report's tables of checks. The column `check` is a number that joins them."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.errors import listed
from bench.records import Comparison, Status
from bench.report.checks import Check
from bench.report.lines import without_paths
from bench.report.table import Row

FORMATS = {"error": ".1e", "bound": ".1e", "error/bound": ".3g"}


def worst_first(checks: Sequence[Check]) -> list[Check]:
    """Different, not ended, unchecked, and then the rest."""
    return sorted(
        checks, key=lambda c: (not c.record.is_different, c.record.status == Status.OK, c.record.agrees)
    )


def overview(checks: Sequence[Check], names: Mapping[Path, str]) -> Iterator[Row]:
    for number, check in enumerate(checks, 1):
        record, finding = check.record, check.record.finding
        has_verdict = record.status == Status.OK or record.is_different
        worst = max(check.script.steps, key=_share_of_bound, default=None)
        yield {
            "check": number,
            "label": check.label,
            "script": shlex.join(check.script.command),
            "ranks": record.world_size,
            "verdict": str(check.verdict) if has_verdict else f"({record.status})",
            "provisos": listed(check.script.provisos) if check.script.provisos else None,
            "cause": finding and str(finding.cause),
            "step": finding and finding.step,
            "compared": len(check.script.steps),
            "error/bound": worst and _finite(_share_of_bound(worst)),
            "folder": names[check.folder],
            "command": check.command,
        }


def notes(checks: Sequence[Check]) -> Iterator[Row]:
    for number, check in enumerate(checks, 1):
        for kind, text in check.lines:
            kind = "stand-in" if text in check.script.stand_ins else kind
            yield {"check": number, "kind": kind, "text": without_paths(text)}


def tensors(checks: Sequence[Check]) -> Iterator[Row]:
    for number, check in enumerate(checks, 1):
        for found in check.script.tensors:
            yield {
                "check": number,
                **{name: getattr(found, name) for name in ("tensor", "step", "error", "bound")},
                "error/bound": _finite(_share_of_bound(found)),
            }


def _share_of_bound(found: Comparison) -> float:
    return found.error and (found.error / found.bound if found.bound else math.inf)


def _finite(share: float) -> float | None:
    return share if math.isfinite(share) else None  # JSON has no infinity
