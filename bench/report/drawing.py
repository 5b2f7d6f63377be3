"""Which plots a report has. Each shows the runs of one study."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_lowercase

from bench.records import READ_ERRORS
from bench.report import check_plots, loss_plots, plots, predictions, speed_plots
from bench.report.ranking import by_workload
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Repeats, Run, group_by
from bench.report.sections import Sections

MOST_CHECK_PLOTS, MOST_STUDY_PLOTS = 100, 16
_KINDS = ("scaling", "bandwidth", "loss", "split")  # the most telling first
_MOST_CURVES = 60
# By a loss plot's title and axis.
_SHOWN = ("model.factory", "dataset", "dataset.factory", "batch_size", "steps", "epochs")
# All that a report may write.
FILES = [
    *(f"{name}.png" for name in ("verdicts", "predictions", *_KINDS)),
    *(f"{kind}_{number}.png" for kind in _KINDS for number in range(2, MOST_STUDY_PLOTS + 1)),
    *(f"check_{number}.png" for number in range(1, MOST_CHECK_PLOTS + 1)),
]


@dataclass(frozen=True)
class Plot:
    kind: str
    path: Path
    study: str | None = None


@dataclass(frozen=True)
class _Choice:
    kind: str
    study: str
    size: int  # how much it sets side by side; a speed counts only with an interval
    draw: Callable[[Path], None]


def draw(sections: Sections, out: Path) -> list[Plot]:
    found, drawn = sections.found, []
    for number, check in enumerate(sections.checks[:MOST_CHECK_PLOTS], 1):
        if check.script.steps:
            drawn.append(Plot(f"check_{number}", out / f"check_{number}.png"))
            check_plots.errors_by_step(check, drawn[-1].path)
    if found.runs:  # the page has these counts as a table
        loss_plots.verdict_counts(found.runs, out / "verdicts.png")
    if found.predictions:
        drawn.append(Plot("predictions", out / "predictions.png"))
        predictions.draw(found.predictions, sections.variants, found.measurements, drawn[-1].path)
    for of_kind in group_by(_chosen(sections), lambda choice: choice.kind):
        for number, choice in enumerate(of_kind, 1):
            name = choice.kind if number == 1 else f"{choice.kind}_{number}"
            drawn.append(Plot(choice.kind, out / f"{name}.png", choice.study))
            choice.draw(drawn[-1].path)
    return drawn


def _chosen(sections: Sections) -> list[_Choice]:
    """The fullest of each kind. Then, of those that compare something, each study's first, and the others."""
    studies = group_by(sections.variants, lambda variant: variant.first.study)
    every = [choice for variants in studies for choice in _choices(sections, variants)]
    fullest = [max(alike, key=lambda c: c.size) for alike in group_by(every, lambda c: c.kind)]
    every = [choice for choice in every if choice.size]
    telling = [alike[0] for alike in group_by(every, lambda choice: choice.study)]
    chosen = list(dict.fromkeys([*fullest, *telling, *every]))[:MOST_STUDY_PLOTS]
    return sorted(chosen, key=lambda choice: _KINDS.index(choice.kind))


def _choices(sections: Sections, variants: Sequence[Repeats]) -> Iterator[_Choice]:
    study = variants[0].first.study
    if points := [p for p in sections.efficiencies if p.run.study == study and not p.caveat]:
        size = sum(len(point.variant.runs) > 1 for point in points)
        yield _Choice("scaling", study, size, partial(speed_plots.efficiency_curves, points))
    if sizes := [point for point in sections.bandwidths if point.run.study == study]:
        yield _Choice("bandwidth", study, len(sizes), partial(speed_plots.bandwidth_curves, sizes))
    if curves := _curves(sections, variants):
        size = sum(len({(run.backend, run["fault"]) for run in runs}) - 1 for runs in curves.values())
        yield _Choice("loss", study, size, partial(loss_plots.curves_over_bands, curves))
    if timed := [variant for variant in variants if variant.timed]:
        workloads = by_workload(timed)
        size = sum(
            len(v.runs) > 1 and not v.caveat for rivals in workloads if len(rivals) > 1 for v in rivals
        )
        yield _Choice("split", study, size, partial(speed_plots.step_splits, workloads))


def _curves(sections: Sections, variants: Sequence[Repeats]) -> dict[str, list[Run]]:
    """The computations that have the most references, and then the most runs."""
    trained = (variant.first for variant in variants if variant.first.has_curve)
    alike = (*ROUNDING_ONLY, *SPEED_ONLY, "fault")
    groups = group_by(trained, lambda run: (run.key_without(*alike), run.config.samples_per_step))
    groups.sort(key=lambda runs: (-sum(run["backend"] == "serial" for run in runs), -len(runs)))
    groups, curves = groups[: plots.MOST_PANELS], {}
    described = sections.settings.of_groups(groups)
    for letter, runs, settings in zip(ascii_lowercase, groups, described, strict=False):
        readable = []
        # The band first, then what went wrong, so that neither is cut off.
        runs.sort(key=lambda run: (run["backend"] != "serial", not run.record.is_different))
        for run in runs[:_MOST_CURVES]:
            try:
                if len(run.steps["loss"]):
                    readable.append(run)
            except READ_ERRORS as error:
                sections.found.lacks_steps(run, error)
        if readable:
            title = f"({letter}) {readable[0].task}, batch {readable[0].config.samples_per_step}"
            words = [word for word in settings.split() if word.partition("=")[0] not in (*alike, *_SHOWN)]
            curves[" ".join([title, *words])] = readable
    return curves
