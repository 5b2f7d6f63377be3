"""`make bench` and `make results` start one `python -m bench experiment=NAME` after another.

`make results` works in runs/results/MACHINE/, so that it can carry on there after an interruption, and packs
each study that finishes into results/MACHINE/.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import records
from bench.config.hydra_config import single
from bench.config.schema import SIZES
from bench.errors import Exit, RunFailure, not_one_of
from bench.records.privacy import anonymize
from bench.studies.publish.archives import OVERRIDES, named_after_its_hardware, pack
from bench.studies.registry import STUDIES

# The statuses of a study that ran to its end.
_FINISHED: dict[int, str] = {Exit.DONE: "its claims hold", Exit.CLAIM_FAILED: "a claim does not hold"}


def run_benchmarks(arguments: Sequence[str], root: Path) -> Exit:
    """Run the benchmarks at their published size. A missed target is printed, and is no failure."""
    names = [name for name, study in STUDIES.items() if study.is_benchmark]
    parser = argparse.ArgumentParser(prog="python -m bench.studies bench", description=run_benchmarks.__doc__)
    parser.add_argument("words", nargs="*", metavar="NAME | KEY=VALUE", help=f"by default {', '.join(names)}")
    words = parser.parse_args(arguments).words
    overrides = [word for word in words if "=" in word]
    chosen = [word for word in words if "=" not in word]
    for name in chosen:
        if name not in names:
            raise not_one_of("experiment", name, names)
    statuses = {name: _run(name, [*arguments_for(name), *overrides]) for name in chosen or names}
    return Exit.FAILED if _print_outcomes(statuses) else Exit.DONE


def main(arguments: Sequence[str], root: Path) -> Exit:
    """Run or carry on every study and benchmark, and put the records into results/MACHINE/."""
    parser = argparse.ArgumentParser(prog="python -m bench.studies results", description=main.__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, but no benchmark")
    parser.add_argument("--machine", help="its folder in results/; by default named after the hardware")
    parser.add_argument("--data", help="a folder with MNIST and CIFAR-10; by default they are downloaded")
    parser.add_argument("--size", choices=SIZES, help="for every study that has it")
    parser.add_argument("--only", action="append", choices=STUDIES, help="may be repeated")
    options = parser.parse_intermixed_args(arguments)
    machine = options.machine or named_after_its_hardware()
    if not re.fullmatch(r"\w[\w.-]*", machine):
        parser.error("name the machine with letters, digits and dashes, as in: make results MACHINE=8xA100")

    scratch, statuses = root / "runs/results" / machine, {}
    for name in dict.fromkeys(options.only or STUDIES):
        overrides = [] if STUDIES[name].is_benchmark else options.overrides
        statuses[name] = run_study(name, scratch / name, options.size, options.data, overrides)
        if statuses[name] in _FINISHED:
            (scratch / name / OVERRIDES).write_text(shlex.join(anonymize(overrides)), "utf-8")
            pack(scratch / name, root / "results" / machine / name)
    unfinished = _print_outcomes(statuses)
    if unfinished:
        raise RunFailure(f"Run this again to carry on, or delete {scratch / unfinished[0]} to start it anew.")
    # They are deleted only now, or carrying on would run them again.
    for name in statuses:
        shutil.rmtree(scratch / name)
    print(f"The records are in results/{machine}/.")
    return Exit.DONE


def arguments_for(name: str, size: str | None = None, data: str | None = None) -> list[str]:
    """Return the overrides that start a study at `size`, or at its published size if it lacks that one."""
    # It is not validated, since a study's keys need not make a run until one of its lines is added.
    config = single([f"experiment={name}"], None).config
    if not (size and getattr(config.experiment, size)):
        size = STUDIES[name].published_size
    reads_files = data and config.dataset.name in ("mnist", "cifar10")
    return [f"experiment={name}", f"size={size}", *([f"data_dir={data}"] if reads_files else [])]


def run_study(
    name: str, folder: Path, size: str | None = None, data: str | None = None, overrides: Sequence[str] = ()
) -> int:
    """Start a study in `folder`, or carry it on there, and return its exit status."""
    key = "resume" if (folder / records.SWEEP).exists() else "out"
    return _run(name, [*arguments_for(name, size, data), *overrides, f"{key}={folder}"])


def _run(name: str, arguments: Sequence[str]) -> int:
    print(f"\n== {name}", flush=True)
    with subprocess.Popen([sys.executable, "-m", "bench", *arguments]) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the study got it too, and needs a moment to save its runs
            process.wait()
            raise


def _print_outcomes(statuses: Mapping[str, int]) -> list[str]:
    """Print how each study ended, and return the names of those that did not finish."""
    print()
    for name, status in statuses.items():
        print(f"{name:<18} {_FINISHED.get(status, 'did not finish')}")
    return [name for name, status in statuses.items() if status not in _FINISHED]
