"""What went wrong, as a report's conclusions say it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.errors import listed, plural
from bench.records import Status, Verdict
from bench.report.checks import Check
from bench.report.collect import Collection
from bench.report.runs import Run, conflicts


class Problem(NamedTuple):
    sentence: str
    table: str | None = None  # that has the details
    study: str | None = None  # or else the study whose section has them


def problems(found: Collection) -> Iterator[Problem]:
    runs = found.runs
    wrong = [run for run in runs if run.record.is_different and not run.has_injected_mistake]
    yield from _counted(found, wrong, "trained a different model from one process", "findings")
    clashing = [run for group in conflicts(runs) for run in group]
    yield from _counted(found, clashing, "should share their weights, and do not", "conflicts")
    unfinished = [run for run in runs if run.record.status != Status.OK]
    yield from _counted(found, unfinished, "failed, diverged or did not end", "failed")
    mistaken = [check for check in found.checks if check.record.is_different]
    yield from _counted(found, mistaken, "of a script found a mistake", "checks")
    undecided = [check for check in _without_verdict(found) if not check.record.config.get("expect")]
    yield from _counted(found, undecided, "of a script reached no verdict", "checks")
    qualified = [check for check in found.checks if check.record.agrees and check.script.provisos]
    yield from _counted(found, qualified, "of a script passed only with a proviso", "checks")
    disturbed = [run for run in runs if run.is_disturbed]
    yield from _counted(found, disturbed, "had other programs on the same cores, and so no rank by speed")
    unchecked = [r for r in runs if r.record.status == Status.OK and r.record.verdict == Verdict.UNCHECKED]
    yield from _counted(found, [run for run in unchecked if run["check"] != "none"], "reached no verdict")
    for study in found.studies:
        for claim in study.claims.failing:
            yield Problem(f"A claim of {study.name} does not hold: {claim}.", study=study.name)
    if found.unreadable:
        yield Problem(f"{plural(len(found.unreadable), 'record')} could not be read.", "unreadable")


def on_purpose(found: Collection) -> Iterator[Problem]:
    """What would be a problem, had it not been asked for."""
    injected = [run for run in found.runs if run.record.is_different and run.has_injected_mistake]
    yield from _counted(found, injected, "had a mistake injected, which was caught", "findings")
    unchecked = [run for run in found.runs if run.record.status == Status.OK and run["check"] == "none"]
    yield from _counted(found, unchecked, "had check=none, and so no verdict")
    excused = [check for check in _without_verdict(found) if check.record.config.get("expect")]
    yield from _counted(found, excused, "went on past an expected mistake, and so had no verdict", "checks")


def _without_verdict(found: Collection) -> list[Check]:
    return [check for check in found.checks if not (check.record.is_different or check.record.agrees)]


def _counted(
    found: Collection, items: Sequence[Run | Check], what: str, table: str | None = None
) -> Iterator[Problem]:
    if not items:
        return
    studies = list(dict.fromkeys(map(found.study_of, items)))
    where = f", in the {'studies' if studies[1:] else 'study'} {listed(studies)}" if all(studies) else ""
    noun = "run" if isinstance(items[0], Run) else "check"
    yield Problem(f"{plural(len(items), noun)} {what}{where}.", table, None if table else studies[0])
