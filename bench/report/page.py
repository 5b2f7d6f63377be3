"""A report's index.html, which needs no other file.

It opens with three conclusions: who trained the same model, who is fastest where, and what went wrong. Each
study follows with its tables and plots. This module finds the words, and page.html lays them out.
"""

import base64
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2

from bench.errors import listed, plural
from bench.records import Status, Verdict
from bench.report.answer.diagnosis import answers
from bench.report.answer.text import labelled_lines
from bench.report.checks import Check
from bench.report.collect import Collection
from bench.report.convergence import convergence_notes
from bench.report.plots import MOST_PANELS, with_palette
from bench.report.ranking import LEAST_LAUNCHES, WITHIN_A_WORKLOAD, Standing
from bench.report.runs import Run, conflicts, group_by
from bench.report.sections import TITLES, Sections
from bench.report.table import Row, Table, one_line

MOST_CHECK_PLOTS = 100
_BY_STUDY = ("runs", "scaling", "bandwidth", "split", "memory")
_BY_CHECK = ("check_notes", "check_tensors")
# Where all of a study's rows agree in one of these columns, or in the model, the page says so once.
_COUNTED = {"ranks": "rank", "hosts": "host", "launches": "launch"}
_NAMED = {"origin": "The speeds are {}.", "machine": "All ran on machine {}, which Method describes."}
_OTHER_PACE = "ran at another pace"


class Plot(NamedTuple):
    """A plot that has been drawn. One that belongs to no study's section has the study None."""

    kind: str
    path: Path
    study: str | None = None


class Problem(NamedTuple):
    """A line under "What went wrong?", which links to a table or else to a study's section."""

    sentence: str
    table: str | None = None
    study: str | None = None


def render_page(
    sections: Sections,
    tables: Mapping[str, Table],
    plots: Sequence[Plot],
    files: str = "",
    beside: Path | None = None,
) -> str:
    """Return the page, which lists the `files` that come with it.

    It holds its images, except those that already lie under the folder `beside`, where it is to be kept.
    """
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    helpers = {"zip": zip, "one_line": one_line, "plural": plural, "source": partial(_source, beside)}
    found = sections.found
    verdicts, fastest = verdict_table(found.runs), _fastest_table(sections)
    problems, on_purpose = _problems(found)
    with_checks = set(map(found.study_of, found.checks))
    return environment.get_template("page.html", globals=helpers).render(
        files=files,
        runs=len(found.runs),
        has_scripts=any(run["script"] for run in found.runs),
        # A packaged study has claims of its own.
        answers=list(map(labelled_lines, answers([v for v in sections.variants if not v.first.study]))),
        checks=len(found.checks),
        on_accuracy=convergence_notes(sections.convergences),
        verdicts=verdicts,
        on_verdicts=list(_on_verdicts(verdicts)),
        fastest=fastest,
        on_speed=_on_speed(fastest),
        problems=problems,
        on_purpose=on_purpose,
        left_out=found.left_out,
        of_checks=[study for study in found.studies if study.name in with_checks],
        studies=list(_studies(sections, tables, plots)),
        tables=tables,
        by_check={name: tables[name].split_by("check") if name in tables else {} for name in _BY_CHECK},
        titles=TITLES,
        plots={plot.kind: plot for plot in plots if plot.study is None},
        most_panels=MOST_PANELS,
        most_check_plots=MOST_CHECK_PLOTS,
    )


def _source(beside: Path | None, plot: Path) -> str:
    if beside and plot.is_relative_to(beside):
        return quote(plot.relative_to(beside).as_posix())
    return f"data:image/webp;base64,{base64.b64encode(with_palette(plot, 'WebP')).decode()}"


def _studies(sections: Sections, tables: Mapping[str, Table], plots: Sequence[Plot]) -> Iterator[Row]:
    """Yield what each study's section shows: first those with the most runs, and last those with none."""
    found = sections.found
    by_study = {kind: tables[kind].split_by("study") for kind in _BY_STUDY if kind in tables}
    for runs in sorted(group_by(found.runs, lambda run: run.study), key=len, reverse=True):
        name = runs[0].study
        own = {kind: parts[name or None] for kind, parts in by_study.items() if (name or None) in parts}
        values = {column: set(own["runs"][column]) for column in ("model", *_COUNTED, *_NAMED) if own}
        constant = {column: cells.pop() for column, cells in values.items() if len(cells) == 1}
        outcomes = [study for study in found.studies if study.name == name]
        yield {
            "name": name,
            "outcomes": outcomes,
            "summary": _describe_runs(runs, constant),
            "shared": {model: words for study, model, words in sections.settings.shared() if study == name},
            "tables": {k: own[k].without(*constant, "dataset").without_empty_columns() for k in own},
            # A finished study brings its own plot.
            "plots": [p for p in plots if p.study == name and (p.kind == "split" or not outcomes)],
        }
    with_records = {run.study for run in found.runs} | set(map(found.study_of, found.checks))
    for outcomes in group_by(found.studies, lambda study: study.name):
        if outcomes[0].name not in with_records:
            yield {"name": outcomes[0].name, "outcomes": outcomes, "shared": {}, "tables": {}}


def _describe_runs(runs: Sequence[Run], constant: Mapping[str, Any]) -> str:
    """Return what a study's runs trained, and the cells that are `constant` in all its rows."""
    tasks = list(dict.fromkeys(run.task for run in runs))
    tasks = tasks if len(tasks) <= MOST_PANELS else [*tasks[: MOST_PANELS - 1], "more"]
    alike = [plural(constant[column], noun) for column, noun in _COUNTED.items() if column in constant]
    sentences = [f"{plural(len(runs), 'run')} of {listed(tasks)}."]
    sentences += [f"Every row has {listed(alike)}."] if alike else []
    sentences += [text.format(constant[column]) for column, text in _NAMED.items() if column in constant]
    return " ".join(sentences)


def verdict_table(runs: Sequence[Run]) -> Table:
    """Count each backend's verdicts. Injected mistakes say nothing of it, and `serial` is the reference."""
    judged = [run for run in runs if not run.has_injected_mistake and run["backend"] != "serial"]
    judged = [run for run in judged if not run.is_lone_script]
    counts = Counter((run.backend_and_release, run.record.verdict) for run in judged)
    rows = (
        {"backend": backend} | {str(verdict): counts[backend, verdict] or None for verdict in Verdict}
        for backend in sorted({backend for backend, _ in counts})
    )
    return Table(rows).without_empty_columns()


def _on_verdicts(table: Table) -> Iterator[str]:
    def kind(row: Row) -> str:
        if row[Verdict.DIFFERENT]:
            return "trained a different model from one process, in at least one run"
        if row[Verdict.APPROXIMATE]:
            return "trained approximately the same model: lossy by design"
        if row[Verdict.IDENTICAL] or row[Verdict.EQUIVALENT]:
            return "trained the same model as one process, in every run that was checked"
        if row[Verdict.CONSISTENT]:
            return "kept a script's replicas equal, and gave its optimizer the mean gradient"
        return "had no run that was checked to its end"

    for rows in sorted(group_by(table.rows, kind), key=lambda rows: not rows[0][Verdict.DIFFERENT]):
        yield f"{listed(row['backend'] for row in rows)} {kind(rows[0])}."


def _fastest_table(sections: Sections) -> Table:
    """Return a row for each workload in which two backends or more have a rank."""
    contests = []
    for workload in sections.standings:
        ranked = sorted((one for one in workload if one.rank), key=lambda one: -one.variant.speed)
        if len(set(map(_entrant, ranked))) > 1:
            contests.append(ranked)
    settings = sections.settings.of_groups([[one.variant.first for one in ranked] for ranked in contests])
    rivals = {_at_any_pace(group[0]): group for group in group_by(chain(*sections.standings), _at_any_pace)}
    rows = [
        _contest_row(ranked, rivals[_at_any_pace(ranked[0])]) | {"settings": words or None}
        for ranked, words in zip(contests, settings, strict=True)
    ]
    columns = ["model", "nodes", "ranks", "fastest", "slower", "not ranked", "study", "origin", "settings"]
    return Table(rows, columns=columns).without_empty_columns()


def _contest_row(ranked: Sequence[Standing], rivals: Sequence[Standing]) -> dict[str, Any]:
    """Return a workload's row. `ranked` has the fastest first, and `rivals` also those without a rank."""
    run, top = ranked[0].variant.first, ranked[0].variant.speed
    best = {_entrant(alike[0]): alike[0] for alike in group_by(ranked, _entrant)}
    winners = sorted(name for name, one in best.items() if one.rank == 1)
    slower = [f"{name} ({one.variant.speed / top:.2f})" for name, one in best.items() if one.rank != 1]
    reasons = {_entrant(one): one.why_none or _OTHER_PACE for one in rivals}
    absent = {name: why for name, why in reasons.items() if name not in (*best, "serial")}
    return {
        "model": run.name_of("model"),
        "nodes": run.nodes,
        "ranks": run.ranks,
        "fastest": ", ".join(winners),
        "slower": ", ".join(slower) or None,
        "not ranked": ", ".join(f"{name} ({why})" for name, why in absent.items()) or None,
        "study": run.study or None,
        "origin": run.origin,
        # These two are not shown, and serve `_on_speed`.
        "winners": winners,
        "is_partial": _OTHER_PACE in absent.values(),
    }


def _entrant(standing: Standing) -> str:
    """Return the name under which a config competes. Further hosts cost money, so they enter apart."""
    run = standing.variant.first
    return f"{run.backend} + server hosts" if run.further_hosts else run.backend


def _at_any_pace(standing: Standing) -> str:
    """Return a key for its workload, which runs also share if their pace and links were slowed down alike."""
    run = standing.variant.first
    clock = ("link", "paced_speed") if run.bits_a_sample else ()
    return f"{run.key_without(*WITHIN_A_WORKLOAD, *clock)}, {run.bits_a_sample}"


def _on_speed(table: Table) -> str:
    """Sum up the table of the fastest backends in a sentence."""
    if not table.rows:
        return (
            f"No backends can be ranked. That takes two lossless ones on the same workload, with "
            f"{LEAST_LAUNCHES} launches each: add repeats={LEAST_LAUNCHES}."
        )
    origins = listed(sorted({origin.partition(",")[0] for origin in table["origin"]}))
    (first, most), *others = Counter(chain(*table["winners"])).most_common()
    caution = ""
    if any(table["is_partial"]):
        workloads = plural(sum(table["is_partial"]), "workload")
        caution = f" In {workloads} a backend {_OTHER_PACE}, and is not ranked."
        caution += " Compare it by its scaling efficiency, which takes a serial run at that pace."
    if len(table.rows) == 1:
        level = "are level: no difference in speed was detected" if others else "is the fastest"
        return f"{listed(table['winners'][0])} {level} ({origins}).{caution}"
    rest = "".join(f"; {name} in {count}" for name, count in others)
    count = f"{most} of {len(table.rows)} workloads{rest}"
    return f"{first} is fastest, alone or level, in {count} ({origins}).{caution}"


def _problems(found: Collection) -> tuple[list[Problem], list[Problem]]:
    """Return what went wrong, the gravest first, and what would have, had it not been asked for."""
    problems, on_purpose = list[Problem](), list[Problem]()

    def count(into: list[Problem], items: Sequence[Run | Check], what: str, table: str | None = None) -> None:
        """Add a sentence such as "2 runs failed, in the study exact.", if there are any items."""
        if items:
            studies = list(dict.fromkeys(map(found.study_of, items)))
            kind = "studies" if len(studies) > 1 else "study"
            where = f", in the {kind} {listed(studies)}" if all(studies) else ""
            noun = "run" if isinstance(items[0], Run) else "check"
            into.append(Problem(f"{plural(len(items), noun)} {what}{where}.", table, studies[0]))

    runs, checks = found.runs, found.checks
    wrong = [run for run in runs if run.record.is_different and not run.has_injected_mistake]
    count(problems, wrong, "trained a different model from one process", "findings")
    count(problems, list(chain(*conflicts(runs))), "should share their weights, and do not", "conflicts")
    unfinished = [run for run in runs if run.record.status != Status.OK]
    count(problems, unfinished, "failed, diverged or did not end", "failed")
    count(problems, [c for c in checks if c.record.is_different], "of a script found a mistake", "checks")
    undecided = [c for c in checks if c.verdict == Verdict.UNCHECKED and not c.record.config.get("expect")]
    count(problems, undecided, "of a script reached no verdict", "checks")
    qualified = [check for check in checks if check.record.agrees and check.script.provisos]
    count(problems, qualified, "of a script passed only with a proviso", "checks")
    disturbed = [run for run in runs if run.is_disturbed]
    count(problems, disturbed, "had other programs on the same cores, and so no rank by speed")
    ended = [run for run in runs if run.record.status == Status.OK and not run.is_lone_script]
    unchecked = [run for run in ended if run.record.verdict == Verdict.UNCHECKED and run["check"] != "none"]
    count(problems, unchecked, "reached no verdict")
    for study in found.studies:
        for claim in study.claims.failing:
            problems.append(Problem(f"A claim of {study.name} does not hold: {claim}.", study=study.name))
    if found.unreadable:
        damaged = plural(len(found.unreadable), "record")
        problems.append(Problem(f"{damaged} could not be read.", "unreadable"))

    injected = [run for run in runs if run.record.is_different and run.has_injected_mistake]
    count(on_purpose, injected, "had a mistake injected, which was caught", "findings")
    count(on_purpose, [run for run in ended if run["check"] == "none"], "had check=none, and so no verdict")
    excused = [c for c in checks if c.verdict == Verdict.UNCHECKED and c.record.config.get("expect")]
    count(on_purpose, excused, "went on past an expected mistake, and so had no verdict", "checks")
    return problems, on_purpose
