"""What a study's analysis returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.records.claims import Claim
from bench.report.formats import to_csv
from bench.report.runs import Run
from bench.report.table import Table


@dataclass(frozen=True)
class Outcome:
    tables: Mapping[str, Table]  # by file name
    claims: Sequence[Claim]
    notes: Sequence[str] = ()

    def write_tables(self, folder: Path) -> None:
        for name, table in self.tables.items():
            (folder / f"{name}.csv").write_text(to_csv(table, formatted=True), "utf-8")


def all_agree(runs: Sequence[Run]) -> Claim:
    bad = sum(not run.record.agrees for run in runs)
    return Claim(f"{bad} of {len(runs)} correct runs are different or unchecked", not bad)
