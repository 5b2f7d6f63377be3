"""The archive that a kit's run leaves, and its way into results/.

It holds results/MACHINE-kit/, with a table of the cases and each one's packed records, and logs/. The logs
name the machine's paths, so they are for finding faults and are never published.
"""

import re
import shutil
import tarfile
from pathlib import Path

import pandas as pd

from bench import records
from bench.errors import BadInput, format_error
from bench.records.benchmark import BENCHMARK, BenchmarkRecord
from bench.report.table import Table, to_markdown
from bench.studies.archives import COMMAND, pack
from bench.studies.kit import costs
from bench.studies.kit.cases import KitCase, cases
from bench.studies.outcome import rows_of
from bench.system.scratch import scratch_folder

CASES = "cases.csv"  # each case's name, outcome and seconds
NOT_STARTED = "not started"
_PUBLISHED = re.compile(r"results/\w[\w.-]*-kit/(\w+/)?[\w.]+")


def write_archive(path: Path, every: list[KitCase], outcomes: pd.DataFrame, work: Path, machine: str) -> None:
    """Pack what the cases left in the folder `work`, whether or not they finished."""
    published = work / "results" / machine
    published.mkdir(parents=True)
    for case in every:
        folder = work / case.name
        if (folder / records.SWEEP).exists() or (folder / BENCHMARK).exists():
            (folder / COMMAND).write_text(f"python {case.command.replace(' out={out}', '')}", "utf-8")
            try:
                pack(folder, published / case.name, with_timelines=True)
            except records.READ_ERRORS as error:
                print(f"{case.name}: its records cannot be packed: {format_error(error)}")
    outcomes.to_csv(published / CASES, index=False)
    with tarfile.open(path, "x:gz") as tar:
        tar.add(work / "results", "results")
        for log in sorted(work.rglob("*.log")):
            tar.add(log, Path("logs", log.relative_to(work)))


def unpack(archive: Path, root: Path) -> None:
    """Add an archive to results/. Each case that it started replaces that case of the same hardware."""
    try:
        with tarfile.open(archive) as tar, scratch_folder(for_sockets=False) as scratch:
            members = [member for member in tar if member.isfile() and _PUBLISHED.fullmatch(member.name)]
            tar.extractall(scratch, members, filter="data")
            tables = list(scratch.glob(f"results/*/{CASES}"))
            if len(tables) != 1:
                raise ValueError(f"it has no {CASES}")
            migrate_costs(tables[0].parent)
            _merge(tables[0].parent, root / "results" / tables[0].parent.name)
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError) as error:
        raise BadInput(f"{archive} is not a whole archive of gpu-kit/run: {error}") from error


def _merge(source: Path, target: Path) -> None:
    new = pd.read_csv(source / CASES)
    old = pd.read_csv(target / CASES) if (target / CASES).exists() else new[:0]
    started = ~new["outcome"].str.startswith(NOT_STARTED)
    for path in target.glob("*/"):
        if path.name in set(new["case"][started]):
            shutil.rmtree(path)
    shutil.copytree(source, target, dirs_exist_ok=True)
    merged = pd.concat([old, new[started | ~new["case"].isin(old["case"])]])
    merged.groupby("case", sort=False).last().to_csv(target / CASES)


def migrate_costs(folder: Path) -> None:
    """Turn the costs.csv of the first release's kit, which has a row for each launch, into an archive."""
    path = folder / "costs.csv"
    if not path.exists():
        return
    frame = pd.read_csv(path).sort_values("round")
    launches = {str(name): rows_of(own) for name, own in frame.groupby("variant")}
    with scratch_folder() as scratch:
        figures = costs.figures_of(launches, frame["device"].iloc[0])
        BenchmarkRecord(costs.ABOUT, {}, figures).write(scratch / BENCHMARK)
        (scratch / COMMAND).write_text("gpu-kit/run --only costs", "utf-8")
        pack(scratch, folder / "costs")
    path.unlink()


def shared_the_machine(folder: Path) -> bool:
    """Say whether this folder in results/ is of a kit's case that may have run beside others."""
    untimed = [case.name for case in cases(on_gpu=True, lanes=1) if not case.is_timed]
    return (folder.parent / CASES).exists() and folder.name in untimed


def write_page(folder: Path) -> None:
    """Write the README.md of a kit's machine, which says how each case ended."""
    table = to_markdown(Table(rows_of(pd.read_csv(folder / CASES))))
    text = f"# {folder.name}\n\nWhat [the GPU kit](../../docs/gpus.md#the-kit) ran.\n\n{table}"
    (folder / "README.md").write_text(text, "utf-8")
