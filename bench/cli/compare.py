"""Did A and B train the same model? Is one faster?"""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.errors import BadInput, Exit
from bench.system.signals import importing

USAGE = "compare A B [--threshold 5%]"


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("A", "B"):
        parser.add_argument(name, type=Path, help="the folder of a run, or of several")
    gate = "such as 5%%: exit 4 if B is detectably slower by more than this"
    parser.add_argument("--threshold", type=_threshold, help=gate)


def run(options: Namespace) -> Exit:
    with importing():
        from bench.report.compare import compare

    return compare(options.A, options.B, options.threshold)


def _threshold(text: str) -> float:
    if not (percent := re.fullmatch(r"(\d\d?(?:\.\d+)?)%", text)):
        raise BadInput(f"--threshold {text} is not a percentage below 100. Write --threshold 5%, say.")
    return float(percent[1]) / 100
