"""`make tables`: all of results/ but the records, and the tables that the README and docs/ quote from it."""

import re
import shutil
import tempfile
from pathlib import Path

from bench import records
from bench.analysis.calibration import PACKAGED
from bench.config.fields import work_of
from bench.report.collect import ARCHIVE, unpacked
from bench.report.formats import csv, markdown, markdown_text
from bench.report.runs import Run
from bench.studies.registry import STUDIES
from benchmarks.results import ROOT

QUOTED_MACHINE = "2-cores-AMD-EPYC"
# <!-- STUDY/TABLE: columns | a pandas query -->, or <!-- STUDY/claims -->, up to <!-- end -->.
_QUOTE = re.compile(r"(<!-- (\w+)/(\w+)(?:: ([^|>]*?)(?: \| (.*?))?)? -->\n)(?s:.*?)(<!-- end -->)")


def rebuild(root):
    outcomes = {}
    for archive in sorted((root / "results").glob(f"*/*/{ARCHIVE}")):
        outcomes[archive.parent.parent.name, archive.parent.name] = _analysed(archive)
    shutil.copy(
        root / "results" / QUOTED_MACHINE / "prediction/calibration.json", root / PACKAGED.relative_to(ROOT)
    )

    def quoted(match):
        opening, study, name, columns, query, end = match.groups()
        outcome = outcomes[QUOTED_MACHINE, study]
        if name == "claims":
            return opening + _claims(outcome) + end
        table = outcome.tables[name].query(query) if query else outcome.tables[name]
        return opening + markdown(table[columns.split(", ")] if columns else table) + end

    for page in (root / "README.md", *root.glob("docs/**/*.md")):
        page.write_text(_QUOTE.sub(quoted, page.read_text("utf-8")), "utf-8")


def _analysed(archive):
    folder, name = archive.parent, archive.parent.name
    for stale in set(folder.iterdir()) - {archive}:
        stale.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        sweep = unpacked(archive, Path(scratch))
        varied = {
            repr(work_of(run["config"])): run["varied"]
            for run in records.read_json(sweep / records.SWEEP)["runs"]
        }
        found = {
            path.parent: records.read_record(path.parent)
            for path in sorted(sweep.glob(f"*/{records.RECORD}"))
        }
        runs = [
            Run(own, record, tuple(varied[repr(work_of(record.config))])) for own, record in found.items()
        ]
        outcome = STUDIES[name](runs, folder)
    facts = runs[0].record.environment
    machine = ", ".join(
        [f"{facts['cores']} cores of {facts['cpu']}", *facts["gpus"], f"torch {facts['torch']}"]
    )
    parts = [
        f"# {name}\n",
        f"`python -m bench experiment={name} size={runs[0]['size']}`: {len(runs)} runs on {machine}.\n",
    ]
    parts.append(_claims(outcome))
    for title, table in outcome.tables.items():
        (folder / f"{title}.csv").write_text(csv(table), "utf-8")
        parts.append(markdown(table))
    parts += [f"![{plot.stem}]({plot.name})\n" for plot in sorted(folder.glob("*.png"))]
    parts += [
        markdown_text(" ".join(remark.replace("\n  ", ": ").split())) + "\n" for remark in outcome.remarks
    ]
    (folder / "README.md").write_text("\n".join(parts), "utf-8")
    return outcome


def _claims(outcome):
    return "".join(f"- {markdown_text(str(claim))}\n" for claim in outcome.claims)


if __name__ == "__main__":
    rebuild(ROOT)
