"""`python -m bench report`: writes the tables, a paper's table, the plots, and the page that holds them.

A plot of runs shows one study. There may be more of them than anyone would look at, so the most telling are
chosen.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from bench.errors import Exit, listed, plural
from bench.records import READ_ERRORS
from bench.report import plots, predictions
from bench.report.collect import collect_runs
from bench.report.convergence import convergence_notes
from bench.report.folder import PAGE, listing, own_files, replacing_report
from bench.report.latex import to_latex
from bench.report.page import MOST_CHECK_PLOTS, Plot, render_page
from bench.report.paper.choice import paper_files
from bench.report.plots.losses import MAY_DIFFER, should_agree
from bench.report.ranking import by_workload
from bench.report.runs import Repeats, Run, group_by
from bench.report.sections import TITLES, Sections, for_people
from bench.report.table import escape_markdown, one_line, to_csv, to_json, to_markdown
from bench.system.console import print_stderr

_KINDS = ("scaling", "bandwidth", "loss", "split")  # of a study's plots, the most telling first
_OF_ACCURACY = {"accuracy_time": plots.accuracy_against_time, "accuracy_bytes": plots.accuracy_against_bytes}
_MOST_STUDY_PLOTS, _MOST_CURVES = 16, 60
# A loss plot shows these keys by its title and its axis.
_SHOWN = ("model.factory", "dataset", "dataset.factory", "batch_size", "steps", "epochs")


class _Candidate(NamedTuple):
    """A plot that could be drawn."""

    kind: str
    study: str
    size: int  # how much it sets side by side; a speed counts only with an interval
    draw: Callable[[Path], None]


def report(roots: Sequence[Path], out: Path, columns: Sequence[str] = ()) -> Exit:
    """Write the report on these folders to `out`. `columns` are those of the paper's table."""
    with collect_runs(roots) as found:
        sections = Sections(found)
        paper = paper_files(sections, columns)  # first, since it refuses an unknown column
        with replacing_report(out) as staged:
            for name, text in paper.items():
                (staged / name).write_text(text, "utf-8")
            tables = _write(sections, staged)
    for line in (*(f"{name}: {why}" for name, why in found.unreadable.items()), *found.left_out):
        print_stderr(one_line(line))
    counts = {
        "run": len(found.runs),
        "check": len(found.checks),
        "prediction": sum(map(len, found.predictions.values())),
        "benchmark": sum(bool(study.figures) for study in found.studies),
    }
    read = listed(plural(count, noun) for noun, count in counts.items() if count)
    copies = f", and {found.copies:,} copies of them that are left out" if found.copies else ""
    print(f"{read}{copies}{': ' if tables else ''}{', '.join(tables)}. Open {out / PAGE}")
    return Exit.DONE


def written_tables(out: Path) -> dict[str, Any]:
    """Return the rows of each table of the report in `out`."""
    files, own = (out / f"{name}.json" for name in TITLES), own_files(out)
    return {file.stem: json.loads(file.read_bytes()) for file in files if file.name in own}


def write_published_page(root: Path) -> None:
    """Write the page into the folder that it reports on, with its plots in plots/ there, and no tables.

    It embeds no image: that takes a third more bytes, and the studies' own plots are in the folder already.
    """
    with collect_runs([root]) as found, TemporaryDirectory(prefix="lockstep-") as scratch:
        sections = Sections(found)
        drawn, folder = [], root / "plots"
        fresh = draw_plots(sections, Path(scratch))
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*.webp"):
            stale.unlink()
        for plot in fresh:
            drawn.append(plot._replace(path=folder / f"{plot.path.stem}.webp"))
            drawn[-1].path.write_bytes(plots.with_palette(plot.path, "WebP"))
        printed = {name: for_people(table) for name, table in sections.tables().items()}
        (root / PAGE).write_text(render_page(sections, printed, drawn, beside=root), "utf-8")


def _write(sections: Sections, out: Path) -> list[str]:
    """Write the plots, the tables and the page, and return the names of its tables."""
    # They come first, since drawing may find steps that the table `unreadable` must name.
    with plots.also_as_vectors():
        drawn = draw_plots(sections, out)
    shared_settings = "".join(
        "\n" + escape_markdown(f"All {model} runs{study and f' of {study}'} have {words}") + "\n"
        for study, model, words in sections.settings.shared()
    )
    printed = {}
    for name, table in sections.tables().items():
        printed[name] = for_people(table)
        below = shared_settings if "settings" in table.columns else ""
        if name == "time_to_accuracy":
            below = "".join(
                f"\n{escape_markdown(note)}\n" for note in convergence_notes(sections.convergences)
            )
        (out / f"{name}.csv").write_text(to_csv(table), "utf-8")
        (out / f"{name}.json").write_text(to_json(table), "utf-8")
        (out / f"{name}.md").write_text(to_markdown(printed[name]) + below, "utf-8")
        (out / f"{name}.tex").write_text(to_latex(printed[name]), "utf-8")
    (out / PAGE).write_text(render_page(sections, printed, drawn, files=listing(out)), "utf-8")
    return list(printed)


def draw_plots(sections: Sections, out: Path) -> list[Plot]:
    """Draw a report's plots into a folder, and return those that the page shows."""
    found, drawn = sections.found, []
    for number, check in enumerate(sections.checks[:MOST_CHECK_PLOTS], 1):
        if check.script.steps:
            drawn.append(Plot(f"check_{number}", out / f"check_{number}.png"))
            plots.errors_by_step(check, drawn[-1].path)
    if found.predictions:
        drawn.append(Plot("predictions", out / "predictions.png"))
        predictions.draw(found.predictions, sections.variants, found.measurements, drawn[-1].path)
    for kind, draw in _OF_ACCURACY.items() if sections.convergences else ():
        drawn.append(Plot(kind, out / f"{kind}.png"))
        draw(sections.convergences, drawn[-1].path)
    chosen = _most_telling(sections)
    for kind in _KINDS:
        for number, plot in enumerate((plot for plot in chosen if plot.kind == kind), 1):
            drawn.append(Plot(kind, out / f"{kind if number == 1 else f'{kind}_{number}'}.png", plot.study))
            plot.draw(drawn[-1].path)
    return drawn


def _most_telling(sections: Sections) -> list[_Candidate]:
    """Return the fullest plot of each kind, then each study's first that compares anything, then the rest."""
    studies = group_by(sections.variants, lambda variant: variant.first.study)
    every = [plot for variants in studies for plot in _candidates(sections, variants)]
    fullest = [max(alike, key=lambda plot: plot.size) for alike in group_by(every, lambda plot: plot.kind)]
    comparing = [plot for plot in every if plot.size]
    firsts = [alike[0] for alike in group_by(comparing, lambda plot: plot.study)]
    return list(dict.fromkeys([*fullest, *firsts, *comparing]))[:_MOST_STUDY_PLOTS]


def _candidates(sections: Sections, variants: Sequence[Repeats]) -> Iterator[_Candidate]:
    """Yield the plots that one study's configs allow."""
    study = variants[0].first.study
    points = [point for point in sections.efficiencies if point.run.study == study and not point.caveat]
    if points:
        size = sum(len(point.variant.runs) > 1 for point in points)
        yield _Candidate("scaling", study, size, partial(plots.efficiency_curves, points))
    rates = [rate for rate in sections.bandwidths if rate.run.study == study]
    if rates:
        yield _Candidate("bandwidth", study, len(rates), partial(plots.bandwidth_curves, rates))
    curves = _curves(sections, variants)
    if curves:
        size = sum(len({(run.backend, run["fault"]) for run in runs}) - 1 for runs in curves.values())
        yield _Candidate("loss", study, size, partial(plots.curves_over_bands, curves))
    workloads = by_workload([variant for variant in variants if variant.timed])
    if workloads:
        rivals = (variant for workload in workloads if len(workload) > 1 for variant in workload)
        size = sum(len(variant.runs) > 1 and not variant.caveat for variant in rivals)
        yield _Candidate("split", study, size, partial(plots.step_splits, workloads))


def _curves(sections: Sections, variants: Sequence[Repeats]) -> dict[str, list[Run]]:
    """Return, by title, the runs of the computations that have the most references and then the most runs."""
    groups = should_agree([variant.first for variant in variants if variant.first.has_curve])
    groups.sort(key=lambda runs: (-sum(run["backend"] == "serial" for run in runs), -len(runs)))
    del groups[plots.MOST_PANELS :]
    curves, common = {}, sections.settings.of_groups(groups)
    for letter, runs, settings in zip(ascii_lowercase, groups, common, strict=False):
        # The band first, then what went wrong, so that neither is cut off.
        runs.sort(key=lambda run: (run["backend"] != "serial", not run.record.is_different))
        readable = []
        for run in runs[:_MOST_CURVES]:
            try:
                if len(run.steps["loss"]):
                    readable.append(run)
            except READ_ERRORS as error:
                sections.found.lacks_steps(run, error)
        if readable:
            title = f"({letter}) {readable[0].task}, batch {readable[0].samples_per_step}"
            title += f", {readable[0].backend} (lossy)" * readable[0].is_lossy
            keys = f" {settings}".partition(" -- ")[0].split()  # the title names any script
            words = [word for word in keys if word.partition("=")[0] not in (*MAY_DIFFER, *_SHOWN)]
            curves[" ".join([title, *words])] = readable
    return curves
