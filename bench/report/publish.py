"""`python -m bench report`: the tables in four formats, the plots, and one page that holds them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.errors import BadInput, Exit
from bench.records import DAMAGE
from bench.report import plots, sameness_plots, speed_plots
from bench.report.collect import collected
from bench.report.formats import Table, one_line
from bench.report.page import PLOTS, page
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Run, grouped
from bench.report.sections import RIVALS, Sections
from bench.system.progress import print_stderr

PAGE = "index.html"
_TABLES = ("runs", "findings", "scaling", "split", "bandwidth", "failed", "unreadable", "machines")
_MOST_CURVES = 60


def report(roots: Sequence[Path], out: Path) -> Exit:
    own = [PAGE, *(f"{name}.png" for name in PLOTS)]
    own += [f"{name}.{ending}" for name in _TABLES for ending in ("md", "csv", "json", "tex")]
    is_a_report = (out / PAGE).is_file() and b'content="Lockstep"' in (out / PAGE).read_bytes()[:500]
    if not is_a_report and (taken := [name for name in own if (out / name).exists()]):
        raise BadInput(
            f"{out / taken[0]} is not from a report, and would be overwritten. Choose another --out."
        )
    with collected(roots) as found, _staging(out) as staged:
        tables = _write(Sections(found), staged)
        for name in own:  # the page first, by which a report is known
            if (staged / name).exists():
                (staged / name).replace(out / name)
            else:
                (out / name).unlink(missing_ok=True)
    for name, why in found.unreadable.items():
        print_stderr(one_line(f"{name}: {why}"))
    copies = f", and {found.copies:,} copies of them that are left out" * bool(found.copies)
    print(f"{len(found.runs):,} runs{copies}: {', '.join(table.name for table in tables)}. Open {out / PAGE}")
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


def _write(sections: Sections, out: Path) -> list[Table]:
    _draw(sections, out)
    tables = sections.tables()
    for name, text in (entry for table in tables for entry in table.files().items()):
        (out / name).write_text(text, "utf-8")
    images = {path.stem: path.read_bytes() for path in out.glob("*.png")}
    (out / PAGE).write_text(page(tables, images, len(sections.found.runs)), "utf-8")
    return tables


def _draw(sections: Sections, out: Path) -> None:
    sameness_plots.verdict_counts(sections.found.runs, out / "verdicts.png")
    if curves := _curves(sections):
        sameness_plots.curves_over_bands(curves, out / "loss.png")
    if given := [own for own in sections.efficiencies if not own.obstacle]:
        speed_plots.efficiency_curves(given, out / "scaling.png")
    if timed := [variant for variant in sections.variants if variant.timed]:
        rivals = grouped(timed, lambda variant: variant.first.work_but(*RIVALS))
        speed_plots.step_splits(rivals, out / "split.png")
    if sections.bandwidths:
        speed_plots.bandwidth_curves(sections.bandwidths, out / "bandwidth.png")


def _curves(sections: Sections) -> dict[str, list[Run]]:
    """The computations that have the most references, and then the most runs."""
    trained = (variant.first for variant in sections.variants if variant.first.has_curve)
    alike = (*ROUNDING_ONLY, *SPEED_ONLY, "fault")
    groups = grouped(trained, lambda run: (run.work_but(*alike), run.config.samples_per_step))
    groups.sort(key=lambda runs: (-sum(run["backend"] == "serial" for run in runs), -len(runs)))
    groups, found = groups[: plots.MOST_PANELS], {}
    apart = plots.distinctions(
        [runs[0] for runs in groups], *alike, "model", "dataset.name", "steps", "epochs"
    )
    for number, (runs, own) in enumerate(zip(groups, apart, strict=True), 1):
        readable = []
        # The band first, then what went wrong, so that neither is cut off.
        runs.sort(key=lambda run: (run["backend"] != "serial", not run.record.is_different))
        for run in runs[:_MOST_CURVES]:
            try:
                readable += [run] * bool(len(run.steps["loss"]))
            except DAMAGE as error:
                sections.lacks_steps(run, error)
        if readable:
            run = readable[0]
            work = f"{run['model']} on {run['dataset']}, batch {run.config.samples_per_step}"
            found[f"{number}.{plots.short(' '.join([work, *own]), 110)}"] = readable
    return found
