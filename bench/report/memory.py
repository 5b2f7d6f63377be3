from pathlib import Path

from bench.records import Record
from bench.report import columns
from bench.report.runs import MEMORY_FIGURES, Repeats, Run
from bench.report.table import Row

FORMATS = columns.FORMATS


def figures(record: Record) -> dict[str, float | None]:
    return Run(Path(), record).memory


def cells(variant: Repeats, *names: str) -> Row:
    return columns.cells(variant, *(f"{name} MB" for name in names or MEMORY_FIGURES))
