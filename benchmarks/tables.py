"""`make tables`: all of results/ but the records, and the figures that the README and docs/ quote from it."""

import re
import shutil
import sys
import tempfile
from collections import ChainMap
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from bench import records
from bench.config.fields import identity_fields
from bench.predict.calibration import EMULATED, ON_GPUS
from bench.records.claims import Claim
from bench.report import publish, summary, sweeps
from bench.report.collect import ARCHIVE, unpacked
from bench.report.formats import Link, escape_markdown, to_markdown
from bench.report.plots import with_palette
from bench.report.runs import Run, group_by
from bench.report.table import MISSING, Table, one_line
from bench.studies.outcome import Outcome, all_agree
from bench.studies.registry import STUDIES, conclude
from benchmarks import ROOT, figures, pollux, published
from benchmarks.headlines import headlines
from benchmarks.kit import page as kit
from benchmarks.results import COMMAND, OVERRIDES, SIZE_OF

# The README and docs/ quote each study and benchmark from the first of these machines that has it.
_QUOTED_MACHINES = ("2-cores-AMD-EPYC", "2-cores-Intel-Xeon")
# <!-- STUDY/TABLE: columns | a pandas query -->, <!-- STUDY/claims --> or <!-- headlines -->,
# and all up to <!-- end -->. STUDY may be `benchmarks` or `clusters`, and TABLE+TABLE joins their rows.
# A benchmark has two tables, NAME and NAME_by_case.
_QUOTE = re.compile(r"(<!-- (?!end)([\w/+]+)(?:: ([^|>]*?)(?: \| (.*?))?)? -->\n)(?s:.*?)(<!-- end -->)")
_NO_SPEEDS = dict.fromkeys(("samples_per_second", "sustained_samples_per_second", "straggler", "shift"))
_INDEX = """# Results

[index.html](index.html) shows all of them on one page, which can be served or opened as it is.
`make tables` writes everything here from each study's `records.tar.xz`.
`make results` reruns the studies.
[Reports](../docs/reports.md#published-results) says how to add your machine.
"""
_BENCHMARKS = """# Benchmarks

`make bench ARGS=NAME` repeats one. A figure is the median of its rounds, with its
[interval](../../../docs/speed.md#repeats).
"""
_PUBLISHED = """# `predict` beside published runs

Other people measured these steps. `benchmarks/published.py` names each source, and
[Predicting](../docs/predicting.md#its-error) has the method. Each run is predicted with its source left out.

"""


@dataclass(frozen=True)
class Study:
    folder: Path
    records: list[records.Record]
    outcome: Outcome
    size: str
    overrides: str
    command: str = ""  # of a kit's case

    @property
    def machine(self):
        facts = self.records[0].environment
        gpus = [f"{len(same)} {same[0]}" for same in group_by(facts["gpus"], str)]
        return ", ".join([f"{facts['cores']} cores of {facts['cpu']}", *gpus, f"torch {facts['torch']}"])

    @property
    def commits(self):
        found = (record.environment["commit"] or "unknown" for record in self.records)
        return ", ".join(dict.fromkeys(re.sub(r"^(\w{7})\w*", r"\1", commit) for commit in found))


def quoted_folders(root):
    """By the study's name."""
    folders = (root / "results" / machine / name for machine in _QUOTED_MACHINES[::-1] for name in SIZE_OF)
    return {folder.name: folder for folder in folders if (folder / ARCHIVE).exists()}


def rebuild(root):
    archives = sorted((root / "results").glob(f"*/*/{ARCHIVE}"))
    studies = [study for archive in archives if (study := _analysed(archive)).records]
    for study in studies:
        _write_page(study)
    for cases in (root / "results").glob(f"*/{kit.CASES}"):
        kit.write_page(cases.parent)
    benchmarks = {path.parent.name: _benchmarks(path) for path in root.glob(f"results/*/{figures.FOLDER}")}
    (root / "results/README.md").write_text(_index(studies), "utf-8")
    by_folder = {study.folder: study for study in studies}
    quoted = {name: by_folder[folder] for name, folder in quoted_folders(root).items()}
    shutil.copy(quoted["prediction"].folder / "calibration.json", root / EMULATED.relative_to(ROOT))
    outcomes = {name: study.outcome for name, study in quoted.items()}
    outcomes["clusters"] = _real_clusters(root, outcomes["scaling"].tables["scaling"])
    outcomes["benchmarks"] = Outcome(
        dict(ChainMap(*(benchmarks.get(one, {}) for one in _QUOTED_MACHINES))), []
    )
    for page in (root / "README.md", *root.glob("docs/**/*.md")):
        page.write_text(
            _QUOTE.sub(lambda match: _quotation(match, outcomes), page.read_text("utf-8")), "utf-8"
        )


def write_page(root):
    """`report`'s page of all the records."""
    with tempfile.TemporaryDirectory() as scratch:
        publish.report([root / "results"], Path(scratch))
        shutil.copy(Path(scratch, publish.PAGE), root / "results")


def _benchmarks(folder):
    """Writes their page, and returns their tables."""
    found = {path.stem: figures.BenchmarkRecord.read(path) for path in sorted(folder.glob("*.json"))}
    parts = [_BENCHMARKS]
    for name, record in found.items():
        where = "On {cores} cores of {cpu}, at commit {commit:.7}".format(**record.environment)
        parts += [f"## {name}\n", f"{record.about}. {escape_markdown(where)}.\n", to_markdown(record.table)]
    (folder / "README.md").write_text("\n".join(parts), "utf-8")
    tables = {name: record.table for name, record in found.items()}
    return tables | {f"{name}_by_case": record.by_case for name, record in found.items()}


def _real_clusters(root, scaling):
    """`predict`'s calibration on published runs, and the tables of its errors."""
    calibration, tables = published.calibrated()
    calibration.write(root / ON_GPUS.relative_to(ROOT))
    (root / "results/published.md").write_text(_PUBLISHED + to_markdown(tables["runs"]), "utf-8")
    errors = pd.read_csv(root / pollux.ERRORS)
    tables["pollux"] = Table(errors.to_dict("records"), dict.fromkeys(errors.select_dtypes(float), ".1%"))
    tables["real_tcp"] = published.beside_real_tcp(scaling)
    return Outcome(tables, [])


def _claims(outcome):
    return "".join(f"- {escape_markdown(str(claim))}\n" for claim in outcome.claims)


def _quotation(match, outcomes):
    opening, source, columns, query, end = match.groups()
    if source == "headlines":
        return opening + headlines({name: outcome.tables for name, outcome in outcomes.items()}) + end
    name, title = source.split("/")
    if title == "claims":
        return opening + _claims(outcomes[name]) + end
    tables = [outcomes[name].tables[one] for one in title.split("+")]
    table, rows = tables[0], [row for table in tables for row in table.rows]
    if query:  # on the raw values
        frame = pd.DataFrame(rows, dtype=object).fillna(MISSING)
        rows = [rows[index] for index in frame.query(query).index]
    assert rows, f"{opening} selects no row"
    return (
        opening
        + to_markdown(Table(rows, table.formats, columns.split(", ") if columns else table.columns))
        + end
    )


def _analysed(archive):
    folder = archive.parent
    with tempfile.TemporaryDirectory() as scratch:
        sweep, made = unpacked(archive, Path(scratch, "sweep")), Path(scratch, "made")
        made.mkdir()
        planned = records.read_json(sweep / records.SWEEP)["runs"]
        varied = {repr(identity_fields(run["config"])): tuple(run["varied"]) for run in planned}
        runs = []
        for path in sorted(
            sweep.glob(f"*/{records.RECORD}"), key=lambda path: int(path.parent.name.partition("_")[0])
        ):
            record = records.read_record(path.parent)
            record = replace(record, **_NO_SPEEDS) if kit.shared_the_machine(folder) else record
            overrides = () if record.script else varied[repr(identity_fields(record.config))]
            runs.append(Run(path.parent, record, overrides))
        launches = sum(run["config"].get("repeats", 1) for run in planned)
        if folder.name in STUDIES and sum(run.record.is_finished for run in runs) == launches:
            outcome = conclude(folder.name, runs, made)
        else:
            outcome = _of_a_sweep(runs, launches)
        for stale in (*folder.glob("*.csv"), *folder.glob("*.png"), *folder.glob(records.CLAIMS)):
            stale.unlink()
        for plot in made.glob("*.png"):
            plot.write_bytes(with_palette(plot))
        shutil.copytree(made, folder, dirs_exist_ok=True)
        texts = [
            path.read_text("utf-8") if path.exists() else "" for path in (sweep / OVERRIDES, sweep / COMMAND)
        ]
    return Study(folder, [run.record for run in runs], outcome, planned[0]["config"]["size"], *texts)


def _of_a_sweep(runs, launches):
    """Also of a study that was cut short, which draws no conclusion."""
    finished = [run for run in runs if run.record.is_finished]
    claims = [Claim(f"{len(finished)} of {launches} runs finished", len(finished) == launches)]
    if any(run.record.script for run in runs):
        return Outcome({}, claims)
    claims.append(all_agree([run for run in finished if run["fault"] == "none"]))
    return Outcome({"runs": sweeps.sweep_table(runs)} if runs else {}, claims, summary.notes(runs))


def _write_page(study):
    folder, name = study.folder, study.folder.name
    command = (
        study.command or f"python -m bench experiment={name} size={study.size} {study.overrides}".strip()
    )
    parts = [
        f"# {name}\n",
        f"    {one_line(command)}\n",
        f"{len(study.records)} runs on {escape_markdown(study.machine)}, at commit {study.commits}.\n",
        _claims(study.outcome),
    ]
    if kit.shared_the_machine(folder):
        parts.append("Other cases may have run beside this one, so it gives no speeds.\n")
    study.outcome.write_tables(folder)
    parts += map(to_markdown, study.outcome.tables.values())
    parts += [f"![{plot.stem}]({plot.name})\n" for plot in sorted(folder.glob("*.png"))]
    parts += [
        escape_markdown(" ".join(note.replace("\n  ", ": ").split())) + "\n" for note in study.outcome.notes
    ]
    (folder / "README.md").write_text("\n".join(parts), "utf-8")


def _index(studies):
    parts = [_INDEX]
    for group in group_by(studies, lambda study: study.folder.parent):
        machine = group[0].folder.parent.name
        order = [*SIZE_OF, *(study.folder.name for study in group)]
        group.sort(key=lambda study: order.index(study.folder.name))
        hardware = sorted({f"- {escape_markdown(study.machine)}\n" for study in group})
        parts += [
            f"## {machine}\n",
            "Each study ran on one of these, which its page names:\n",
            "".join(hardware),
        ]
        parts.append(to_markdown(Table(map(_entry, group))))
        if (group[0].folder.parent / figures.FOLDER).exists():
            parts.append(f"[Benchmarks]({machine}/{figures.FOLDER}/README.md)\n")
        if (group[0].folder.parent / kit.CASES).exists():
            parts.append(f"[The kit's cases and costs]({machine}/README.md)\n")
    return "\n".join(parts)


def _entry(study):
    def every(key):
        names = (record.config[key]["name"] for record in study.records if not record.script)
        return ", ".join(dict.fromkeys(names)) or "the scripts' own"

    holding = [claim.holds for claim in study.outcome.claims]
    return {
        "study": Link(study.folder.name, f"{study.folder.parent.name}/{study.folder.name}/README.md"),
        "size": study.size,
        "runs": len(study.records),
        "models": every("model"),
        "data": every("dataset"),
        "origin": ", ".join(dict.fromkeys(record.origin for record in study.records)),
        "claims that hold": f"{sum(holding)} of {len(holding)}",
        "commit": study.commits,
    }


if __name__ == "__main__":
    for archive in sys.argv[1:]:
        kit.unpack(archive, ROOT)
    rebuild(ROOT)
    write_page(ROOT)
