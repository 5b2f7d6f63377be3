"""`make tables` writes all of results/ but the archives, and the figures that the docs quote.

Every archive is unpacked and analysed by the code that concluded its study, so no published figure is ever
typed in. The two calibrations that `predict` ships are written here too.
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bench import records
from bench.config.fields import identity_fields
from bench.predict.calibration import EMULATED, ON_GPUS
from bench.records.benchmark import read_benchmarks
from bench.records.schema import Claim
from bench.report import publish, summary
from bench.report.collect import ARCHIVE, unpacked
from bench.report.columns import sweep_table
from bench.report.plots import with_palette
from bench.report.runs import Run, group_by
from bench.report.table import Hyperlink, Row, Table, escape_markdown, one_line, to_markdown
from bench.studies import checkout
from bench.studies.archives import COMMAND, OVERRIDES, migrate_benchmarks
from bench.studies.kit import archive as kit
from bench.studies.outcome import Outcome, all_agree, rows_of
from bench.studies.publish.quotes import claims_as_markdown, with_quotes
from bench.studies.real_runs import pollux, published
from bench.studies.registry import STUDIES, conclude, has_its_result
from bench.system.scratch import scratch_folder

# The README and docs/ quote each study from the first of these machines that has it.
_QUOTED_MACHINES = ("2-cores-AMD-EPYC", "2-cores-Intel-Xeon")
_SPEEDS = ("samples_per_second", "sustained_samples_per_second", "straggler", "shift")
_NO_SPEEDS: dict[str, Any] = dict.fromkeys(_SPEEDS)
_INDEX = """# Results

[index.html](index.html) shows all of them on one page, which can be served or opened from this folder.
`make tables` writes everything here from each study's `records.tar.xz`.
`make results` reruns the studies.
[Reports](../docs/reports.md#published-results) says how to add your machine.
"""
_PUBLISHED = """# `predict` beside published runs

Other people measured these steps. `bench/studies/real_runs/published.py` names each source, and
[Predicting](../docs/predicting.md#its-error) has the method. Each run is predicted with its source left out.

"""


@dataclass(frozen=True)
class PublishedStudy:
    """An archive in results/, analysed."""

    folder: Path
    records: list[records.Record]  # a benchmark's parts keep none
    environments: list[dict[str, Any]]  # of those records, or of the parts
    outcome: Outcome
    size: str
    command: str

    @property
    def machine(self) -> str:
        facts = self.environments[0]
        if not facts:
            return "a machine that was not recorded"
        gpus = [f"{len(same)} {same[0]}" for same in group_by(facts.get("gpus", []), str)]
        return ", ".join([f"{facts['cores']} cores of {facts['cpu']}", *gpus, f"torch {facts['torch']}"])

    @property
    def commits(self) -> str:
        found = (facts.get("commit") or "unknown" for facts in self.environments)
        return ", ".join(dict.fromkeys(re.sub(r"^(\w{7})\w*", r"\1", commit) for commit in found))


def publish_tables(root: Path, kits: Sequence[Path]) -> None:
    """Add any archives of the GPU kit, and rebuild all that follows from the records in results/."""
    for archive in kits:
        kit.unpack(archive, root)
    rebuild(root)
    write_report(root)


def quoted_folders(root: Path) -> dict[str, Path]:
    """Return, by its name, the folder from which the docs quote each study."""
    folders = (root / "results" / machine / name for machine in _QUOTED_MACHINES[::-1] for name in STUDIES)
    return {folder.name: folder for folder in folders if (folder / ARCHIVE).exists()}


def rebuild(root: Path) -> None:
    """Write everything that follows from the archives under `root`, but for index.html."""
    results = root / "results"
    migrate_benchmarks(results)
    for cases in results.glob(f"*/{kit.CASES}"):
        kit.migrate_costs(cases.parent)
        kit.write_page(cases.parent)
    studies = {path.parent: analyse_archive(path) for path in sorted(results.glob(f"*/*/{ARCHIVE}"))}
    started = [study for study in studies.values() if study.environments]
    for study in started:
        write_page(study)
    (results / "README.md").write_text(index_of(started), "utf-8")

    quoted = quoted_folders(root)
    shutil.copy(quoted["prediction"] / "calibration.json", root / EMULATED.relative_to(checkout()))
    outcomes = {name: studies[folder].outcome for name, folder in quoted.items()}
    outcomes["clusters"] = _real_clusters(root, outcomes["scaling"].tables["scaling"])
    for page in (root / "README.md", *root.glob("docs/**/*.md")):
        page.write_text(with_quotes(page.read_text("utf-8"), outcomes), "utf-8")


def write_report(root: Path) -> None:
    """Write results/index.html, which is `report`'s page of all the records, and its results/plots/."""
    publish.write_published_page(root / "results")


def _real_clusters(root: Path, scaling: Table) -> Outcome:
    """Write `predict`'s calibration on other people's runs, and return the tables of its errors."""
    calibration, tables = published.calibrated()
    calibration.write(root / ON_GPUS.relative_to(checkout()))
    (root / "results/published.md").write_text(_PUBLISHED + to_markdown(tables["runs"]), "utf-8")
    errors = pd.read_csv(root / pollux.ERRORS)
    shares = dict.fromkeys(map(str, errors.select_dtypes(float)), ".1%")
    tables["pollux"] = Table(rows_of(errors), shares)
    tables["real_tcp"] = published.beside_real_tcp(scaling)
    return Outcome(tables, [])


def analyse_archive(archive: Path) -> PublishedStudy:
    """Draw a study's conclusion from its archive, and replace the claims, tables and plots beside that."""
    folder, name = archive.parent, archive.parent.name
    with scratch_folder(for_sockets=False) as scratch:
        sweep = unpacked(archive, scratch)
        stored = set(sweep.iterdir())
        # The kit's costs, and the benchmarks of the first release, stored only their figures.
        planned = records.read_json(sweep / records.SWEEP)["runs"] if sweep / records.SWEEP in stored else []
        parts, runs = read_benchmarks(sweep), _runs_in(sweep, planned)
        if kit.shared_the_machine(folder):
            runs = [replace(run, record=replace(run.record, **_NO_SPEEDS)) for run in runs]
        launches = sum(run["config"].get("repeats", 1) for run in planned)
        is_whole = name in STUDIES and sum(has_its_result(name, run.record) for run in runs) == launches
        outcome = conclude(name, runs, sweep) if parts or is_whole else _outcome_of_a_sweep(runs, launches)
        outcome.write_tables(sweep)

        for stale in (*folder.glob("*.csv"), *folder.glob("*.png"), *folder.glob(records.CLAIMS)):
            stale.unlink()
        for made in set(sweep.iterdir()) - stored:
            if made.suffix in (".pdf", ".svg"):  # they are second copies of a PNG, and room is short
                continue
            content = with_palette(made) if made.suffix == ".png" else made.read_bytes()
            (folder / made.name).write_bytes(content)
        texts = {path.name: path.read_text("utf-8") for path in stored if path.name in (OVERRIDES, COMMAND)}
    size = planned[0]["config"]["size"] if planned else "full"
    usual = f"python -m bench experiment={name} size={size} {texts.get(OVERRIDES, '')}"
    if name in STUDIES and STUDIES[name].needs_clones:
        usual = f"{usual.strip()} clones=FOLDER"
    command = texts.get(COMMAND, usual).strip()
    environments = [run.record.environment for run in runs] + [part.environment for part in parts]
    return PublishedStudy(folder, [run.record for run in runs], environments, outcome, size, command)


def _runs_in(sweep: Path, planned: Sequence[dict[str, Any]]) -> list[Run]:
    """Return a sweep's runs in the order of their launches, each with the overrides that tell it apart."""
    varied = {repr(identity_fields(run["config"])): tuple(run["varied"]) for run in planned}
    folders = [path.parent for path in sweep.glob(f"*/{records.RECORD}")]
    runs = []
    for folder in sorted(folders, key=lambda folder: int(folder.name.partition("_")[0])):
        record = records.read_record(folder)
        overrides = () if record.script else varied[repr(identity_fields(record.config))]
        runs.append(Run(folder, record, overrides))
    return runs


def _outcome_of_a_sweep(runs: Sequence[Run], launches: int) -> Outcome:
    """Summarise a plain sweep of the kit's, or a study that was cut short and so draws no conclusion."""
    finished = [run for run in runs if run.record.is_finished]
    claims = [Claim(f"{len(finished)} of {launches} runs finished", len(finished) == launches)]
    if any(run.record.script for run in runs):
        return Outcome({}, claims)
    claims.append(all_agree([run for run in finished if run["fault"] == "none"]))
    return Outcome({"runs": sweep_table(runs)} if runs else {}, claims, summary.notes(runs))


def write_page(study: PublishedStudy) -> None:
    folder, outcome = study.folder, study.outcome
    what = f"{len(study.records)} runs" if study.records else "Measured"
    parts = [
        f"# {folder.name}\n",
        f"    {one_line(study.command)}\n",
        f"{what} on {escape_markdown(study.machine)}, at commit {study.commits}.\n",
        claims_as_markdown(outcome),
    ]
    if kit.shared_the_machine(folder):
        parts.append("Other cases may have run beside this one, so it gives no speeds.\n")
    parts += map(to_markdown, outcome.tables.values())
    parts += [f"![{plot.stem}]({plot.name})\n" for plot in sorted(folder.glob("*.png"))]
    parts += [escape_markdown(" ".join(note.replace("\n  ", ": ").split())) + "\n" for note in outcome.notes]
    (folder / "README.md").write_text("\n".join(filter(None, parts)), "utf-8")


def index_of(studies: Sequence[PublishedStudy]) -> str:
    """Return results/README.md, with a table of the studies of each machine, in the registry's order."""
    parts = [_INDEX]
    for group in group_by(studies, lambda study: study.folder.parent):
        machine = group[0].folder.parent
        order = [*STUDIES, *(study.folder.name for study in group)]
        group.sort(key=lambda study: order.index(study.folder.name))
        parts += [
            f"## {machine.name}\n",
            "Each study ran on one of these, which its page names:\n",
            "".join(sorted({f"- {escape_markdown(study.machine)}\n" for study in group})),
            to_markdown(Table(map(_index_row, group))),
        ]
        if (machine / kit.CASES).exists():
            parts.append(f"[The kit's cases]({machine.name}/README.md)\n")
    return "\n".join(parts)


def _index_row(study: PublishedStudy) -> Row:
    def every(group: str) -> str:
        names = (record.config[group]["name"] for record in study.records if not record.script)
        return ", ".join(dict.fromkeys(names)) or "the scripts' own"

    folder, holding = study.folder, [claim.holds for claim in study.outcome.claims]
    return {
        "study": Hyperlink(folder.name, f"{folder.parent.name}/{folder.name}/README.md"),
        "size": study.size,
        "runs": len(study.records) or None,
        "models": every("model") if study.records else None,
        "data": every("dataset") if study.records else None,
        "origin": ", ".join(dict.fromkeys(record.origin for record in study.records)) or None,
        "claims that hold": f"{sum(holding)} of {len(holding)}" if holding else None,
        "commit": study.commits,
    }
