"""Tables, plots and a page from records."""

import gc
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.errors import Exit
from bench.system.signals import importing

USAGE = "report DIR... [--out DIR]"
# Thousands of records are millions of objects, which Python would search for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="all records under it are read")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="by default report/")


def run(options: Namespace) -> Exit:
    with importing():
        from bench.report.publish import report

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return report(options.folders, options.out.expanduser())
