"""`python -m bench report`: the tables in four formats, the plots, and one page that holds them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.errors import BadInput, Exit, listed, plural
from bench.records import READ_ERRORS
from bench.report import check_plots, loss_plots, plots, predictions, speed_plots
from bench.report.collect import collect_runs
from bench.report.formats import to_csv, to_json, to_latex, to_markdown
from bench.report.page import MOST_CHECK_PLOTS, render_page
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Run, group_by
from bench.report.sections import TITLES, Sections, by_workload
from bench.report.table import one_line
from bench.system.progress import print_stderr

PAGE = "index.html"
_PLOTS = ("verdicts", "loss", "scaling", "predictions", "split", "bandwidth")
_CHECK_PLOTS = [f"check_{number}" for number in range(1, MOST_CHECK_PLOTS + 1)]
_MOST_CURVES = 60


def report(roots: Sequence[Path], out: Path) -> Exit:
    files = [PAGE, *(f"{name}.png" for name in (*_PLOTS, *_CHECK_PLOTS))]
    files += [f"{name}.{suffix}" for name in TITLES for suffix in ("md", "csv", "json", "tex")]
    is_a_report = (out / PAGE).is_file() and b'content="Lockstep"' in (out / PAGE).read_bytes()[:500]
    if not is_a_report and (taken := [name for name in files if (out / name).exists()]):
        raise BadInput(
            f"{out / taken[0]} is not from a report, and would be overwritten. Choose another --out."
        )
    with collect_runs(roots) as found, _staging(out) as staged:
        tables = _write(Sections(found), staged)
        for name in files:  # the page first, by which a report is known
            if (staged / name).exists():
                (staged / name).replace(out / name)
            else:
                (out / name).unlink(missing_ok=True)
    for name, why in found.unreadable.items():
        print_stderr(one_line(f"{name}: {why}"))
    copies = f", and {found.copies:,} copies of them that are left out" if found.copies else ""
    counts = [f"{len(found.runs):,} runs"] if found.runs else []
    counts += [plural(len(found.checks), "check")] if found.checks else []
    counts += [f"{plural(len(found.predictions), 'file')} of predictions"] if found.predictions else []
    print(f"{listed(counts)}{copies}: {', '.join(tables)}. Open {out / PAGE}")
    return Exit.DONE


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """An earlier report stays until this one is whole."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as staged:
            yield Path(staged)
    except OSError as error:
        raise BadInput(f"Cannot write to --out {out}: {error.strerror}. Choose another folder.") from error


def _write(sections: Sections, out: Path) -> list[str]:
    """Returns the names of the tables."""
    _draw(sections, out)
    printed = {}
    for name, table in sections.tables().items():
        # Programs get every column, so that they can rely on them.
        printed[name] = table.without_empty_columns()
        (out / f"{name}.csv").write_text(to_csv(table), "utf-8")
        (out / f"{name}.json").write_text(to_json(table), "utf-8")
        (out / f"{name}.md").write_text(to_markdown(printed[name]), "utf-8")
        (out / f"{name}.tex").write_text(to_latex(printed[name]), "utf-8")
    images = {path.stem: path.read_bytes() for path in out.glob("*.png")}
    (out / PAGE).write_text(render_page(printed, images, len(sections.found.runs)), "utf-8")
    return list(printed)


def _draw(sections: Sections, out: Path) -> None:
    for name, check in zip(_CHECK_PLOTS, sections.checks, strict=False):
        if check.script.steps:
            check_plots.errors_by_step(check, out / f"{name}.png")
    if sections.found.runs:
        loss_plots.verdict_counts(sections.found.runs, out / "verdicts.png")
    if curves := _curves(sections):
        loss_plots.curves_over_bands(curves, out / "loss.png")
    if points := [point for point in sections.efficiencies if not point.caveat]:
        speed_plots.efficiency_curves(points, out / "scaling.png")
    if (found := sections.found).predictions:
        predictions.draw(found.predictions, sections.variants, found.measurements, out / "predictions.png")
    if timed := [variant for variant in sections.variants if variant.timed]:
        speed_plots.step_splits(by_workload(timed), out / "split.png")
    if sections.bandwidths:
        speed_plots.bandwidth_curves(sections.bandwidths, out / "bandwidth.png")


def _curves(sections: Sections) -> dict[str, list[Run]]:
    """The computations that have the most references, and then the most runs."""
    trained = (variant.first for variant in sections.variants if variant.first.has_curve)
    alike = (*ROUNDING_ONLY, *SPEED_ONLY, "fault")
    groups = group_by(trained, lambda run: (run.key_without(*alike), run.config.samples_per_step))
    groups.sort(key=lambda runs: (-sum(run["backend"] == "serial" for run in runs), -len(runs)))
    groups, curves = groups[: plots.MOST_PANELS], {}
    in_title = ("model", "dataset.name", "steps", "epochs")
    differences = plots.distinguishing_overrides([runs[0] for runs in groups], *alike, *in_title)
    for number, (runs, overrides) in enumerate(zip(groups, differences, strict=True), 1):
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
            run = readable[0]
            title = f"{run['model']} on {run['dataset']}, batch {run.config.samples_per_step}"
            curves[f"{number}.{plots.shorten(' '.join([title, *overrides]), 110)}"] = readable
    return curves
