"""The runner's one extension: a study whose lines are no runs, but checks of scripts or a benchmark's parts.

Each line gets a folder in the study's, as a run would, and a resume skips those that have finished.
"""

import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import records
from bench.cli.sweep import run_in_turn
from bench.config.check import SCRIPTS, CheckConfig, read_check
from bench.config.hydra_config import Variant, group_options
from bench.config.request import Kind, Request
from bench.errors import Exit
from bench.launch.check.launches import check_script
from bench.launch.folder import new_folder
from bench.records.benchmark import BENCHMARK, BenchmarkRecord, Figure
from bench.records.privacy import without_secrets
from bench.report.runs import Run
from bench.studies.outcome import describe_figure
from bench.studies.registry import find_part
from bench.system.console import print_stderr
from bench.system.environment import machine
from bench.system.scratch import scratch_folder

# It does one line's work in the folder that it is given, and returns the record of a check.
_Job = Callable[[Path], records.Record | None]


def describe_lines(request: Request) -> list[str]:
    """Return what a dry run prints."""
    _jobs(request)  # refuses a bad line
    if request.kind == Kind.CHECKS:
        return [f"python -m bench check {shlex.join(variant.varied)}" for variant in request.variants]
    return [f"repeats={variant.config.repeats} -- {' '.join(variant.varied)}" for variant in request.variants]


def run_lines(request: Request, resume_folder: Path | None) -> tuple[Path, list[Run], Exit]:
    """Return the study's folder, its checks, and the status for whatever could not be run."""
    jobs = _jobs(request)
    folder = resume_folder or new_folder(request.config.out, request.config.experiment.name)
    noun = "Check" if request.kind == Kind.CHECKS else "Part"

    def launches() -> Iterator[Run]:
        for number, (variant, job) in enumerate(zip(request.variants, jobs, strict=True)):
            varied = tuple(without_secrets(variant.varied))
            print_stderr(f"{noun} {number + 1} of {len(jobs)}: {' '.join(varied)}")
            name = re.sub(r"[^\w=.]+", "_", "_".join([f"{number:03d}", *varied]).replace("--_", ""))
            record = job((folder / name).absolute())
            if record:
                yield Run(folder / name, record, varied)

    return folder, *run_in_turn(folder, request.kind, request.variants, launches(), bool(resume_folder))


def _jobs(request: Request) -> list[_Job]:
    """Read all the lines before the first starts, so that a bad one costs no time."""
    if request.kind == Kind.CHECKS:
        with chdir(SCRIPTS):
            return [partial(_check, *_read_check(variant)) for variant in request.variants]
    name = request.config.experiment.name
    parts = [find_part(name, variant.varied, variant.config.repeats) for variant in request.variants]
    about = group_options("experiment")[name].removesuffix(".")
    return [partial(_measure, part, about) for part in parts]


def _read_check(variant: Variant) -> tuple[CheckConfig, Sequence[str]]:
    end = variant.varied.index("--")
    settings = [f"device={variant.config.device}", f"timeout={variant.config.timeout}", *variant.varied[:end]]
    script = variant.varied[end + 1 :]
    return read_check(settings, script), script


def _check(config: CheckConfig, script: Sequence[str], folder: Path) -> records.Record:
    earlier = records.read_record(folder) if (folder / records.RECORD).exists() else None
    if earlier and earlier.is_finished:
        print_stderr("It has finished already.")
        return earlier
    shutil.rmtree(folder, ignore_errors=True)
    # It runs in a copy of the scripts, so that it also works where the kernel allows no sandbox.
    with scratch_folder() as scratch, chdir(shutil.copytree(SCRIPTS, scratch / "scripts")):
        return check_script(replace(config, out=str(folder), in_place=True), script)[1]


def _measure(part: Callable[[], Iterator[Figure]], about: str, folder: Path) -> None:
    """Store a part's figures once it has them all. One that was cut short starts anew."""
    if (folder / BENCHMARK).exists():
        print_stderr("It has finished already.")
        return
    facts, figures = machine(), []
    for figure in part():
        print_stderr(f"  {describe_figure(figure)}")
        figures.append(figure)
    BenchmarkRecord(about, facts, figures).write(folder / BENCHMARK)
