"""One page that needs no other file: the conclusions, each study's tables and plots, and the method."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from bench.errors import listed, plural
from bench.report import conclusions, problems
from bench.report.collect import FinishedStudy
from bench.report.drawing import MOST_CHECK_PLOTS, Plot
from bench.report.plots import MOST_PANELS, with_palette
from bench.report.runs import Run, group_by
from bench.report.sections import TITLES, Sections
from bench.report.table import Table, one_line

_BY_STUDY = ("runs", "scaling", "bandwidth", "split", "memory")
_BY_CHECK = ("check_notes", "check_tensors")
# Where all of a study's rows agree in one of these, the page says so once.
_COUNTED = {"ranks": "rank", "hosts": "host", "launches": "launch"}
_NAMED = {"origin": "The speeds are {}.", "machine": "All ran on machine {}, which Method describes."}
_SAID_ONCE = ("model", *_COUNTED, *_NAMED)


@dataclass(frozen=True)
class _Study:
    name: str
    outcomes: Sequence[FinishedStudy]
    summary: str
    shared: Mapping[str, str]  # by model
    tables: Mapping[str, Table]
    plots: Sequence[Plot]


def render_page(sections: Sections, tables: Mapping[str, Table], plots: Sequence[Plot]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    helpers = {"zip": zip, "one_line": one_line, "plural": plural, "embedded": _embedded}
    found, runs = sections.found, sections.found.runs
    verdicts, fastest = conclusions.verdicts(runs), conclusions.fastest(sections.places, sections.settings)
    studies = sorted(group_by(runs, lambda run: run.study), key=len, reverse=True)
    by_study = {name: tables[name].split_by("study") for name in _BY_STUDY if name in tables}
    return environment.get_template("page.html", globals=helpers).render(
        runs=len(runs),
        checks=len(sections.checks),
        verdicts=verdicts,
        on_verdicts=list(conclusions.on_verdicts(verdicts)),
        fastest=fastest,
        on_speed=conclusions.on_speed(fastest),
        problems=list(problems.problems(sections.found)),
        on_purpose=list(problems.on_purpose(sections.found)),
        left_out=sections.found.left_out,
        of_checks=[one for one in found.studies if one.name in map(found.study_of, found.checks)],
        studies=[_study(sections, group, by_study, plots) for group in studies],
        tables=tables,
        by_check={name: tables[name].split_by("check") if name in tables else {} for name in _BY_CHECK},
        titles=TITLES,
        plots={plot.kind: plot for plot in plots if plot.study is None},
        most_panels=MOST_PANELS,
        most_check_plots=MOST_CHECK_PLOTS,
    )


def _study(
    sections: Sections,
    runs: Sequence[Run],
    by_study: Mapping[str, Mapping[str | None, Table]],
    plots: Sequence[Plot],
) -> _Study:
    name = runs[0].study
    tables = {kind: parts[name or None] for kind, parts in by_study.items() if (name or None) in parts}
    cells = {column: set(tables["runs"][column]) for column in _SAID_ONCE} if tables else {}
    constant = {column: values.pop() for column, values in cells.items() if len(values) == 1}
    tasks = list(dict.fromkeys(run.task for run in runs))
    tasks = tasks if len(tasks) <= MOST_PANELS else [*tasks[: MOST_PANELS - 1], "more"]
    alike = [plural(constant[column], noun) for column, noun in _COUNTED.items() if column in constant]
    summary = [f"{plural(len(runs), 'run')} of {listed(tasks)}."]
    summary += [f"Every row has {listed(alike)}."] if alike else []
    summary += [text.format(constant[column]) for column, text in _NAMED.items() if column in constant]
    outcomes = [study for study in sections.found.studies if study.name == name]
    return _Study(
        name,
        outcomes,
        " ".join(summary),
        {model: words for study, model, words in sections.settings.shared() if study == name},
        {kind: table.without(*constant, "dataset").without_empty_columns() for kind, table in tables.items()},
        [plot for plot in plots if plot.study == name and (plot.kind == "split" or not outcomes)],
    )


def _embedded(plot: Path) -> str:
    return f"data:image/webp;base64,{base64.b64encode(with_palette(plot, 'WebP')).decode()}"
