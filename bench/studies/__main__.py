"""`python -m bench.studies COMMAND` maintains what Lockstep publishes. The Makefile calls it."""

import argparse
import platform
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bench.config.schema import SIZES
from bench.errors import Exit
from bench.studies import checkout
from bench.studies.kit import build, cases, running
from bench.studies.publish import layers, results, tables
from bench.studies.real_runs import pollux
from bench.studies.registry import STUDIES
from bench.system.console import run_and_report


def main(arguments: Sequence[str], root: Path) -> Exit:
    """Call a command's function, with its options as keywords."""
    parser = argparse.ArgumentParser("python -m bench.studies", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[..., Exit | None], *first: Path) -> Callable[..., object]:
        own = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        own.set_defaults(function=partial(function, *first))
        return own.add_argument

    option = command("bench", results.run_benchmarks)
    option("words", nargs="*", metavar="NAME | KEY=VALUE", help="by default all benchmarks")

    option = command("results", results.publish_results, root)
    option("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, but no benchmark")
    option("--machine", help="its folder in results/; by default named after the hardware")
    option("--data", help="a folder with MNIST and CIFAR-10; by default they are downloaded")
    option("--clones", help="a folder with clones of public repositories; without it their study is left out")
    option("--size", choices=SIZES, help="for every study that has it")
    option("--only", action="append", default=[], choices=STUDIES, help="may be repeated")

    command("tables", tables.publish_tables, root)("kits", nargs="*", type=Path, metavar="KIT")
    command("pollux", pollux.write_errors, root)("folder", type=Path, metavar="DIR")
    command("layers", layers.write_layers)

    option = command("build-kit", build.build_kit, root)
    option("--python", default="3.12", choices=("3.11", "3.12", "3.13"), help="the other machine's")
    option("--machine", default=platform.machine(), help="what uname -m prints there")

    option = command("run-kit", running.run_kit)
    option("--cpu", action="store_true", help="try the kit itself, on the CPU")
    option("--out", type=Path, default="runs", help="the archive's folder; by default runs/")
    names = [case.name for case in cases.cases(on_gpu=True, lanes=1)]
    option("--only", action="append", default=[], choices=names, help="may be repeated")
    option("--started", type=float, default=time.time(), help=argparse.SUPPRESS)

    options = vars(parser.parse_args(arguments))
    return options.pop("function")(**options) or Exit.DONE


if __name__ == "__main__":
    sys.exit(run_and_report(lambda: main(sys.argv[1:], checkout()))[0])
