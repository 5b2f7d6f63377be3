"""The checks of `experiment=scripts`, one after another, each into its folder."""

import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.cli.resume import write_sweep
from bench.config.check import SCRIPTS, CheckConfig, read_check
from bench.config.compose import Variant
from bench.config.request import Request
from bench.errors import Exit
from bench.launch.folder import locked_folder, new_folder
from bench.launch.script.check import check_script
from bench.records import Status
from bench.records.privacy import without_secrets
from bench.report.formats import to_csv
from bench.report.runs import Run
from bench.report.sweeps import launch_table
from bench.system.progress import print_stderr
from bench.system.scratch import scratch_folder


def describe_lines(request: Request) -> list[str]:
    """Return what a dry run prints."""
    return [f"python -m bench check {shlex.join(variant.varied)}" for variant in request.variants]


def run_lines(request: Request, resume_folder: Path | None) -> tuple[Path, list[Run], Exit]:
    """As `Runner.run_sweep` does for runs."""
    with chdir(SCRIPTS):
        checks = list(map(_read, request.variants))
    folder, runs = resume_folder or new_folder(request.config.out, "scripts"), []
    with locked_folder(folder, records.SWEEP_TABLE, resume=bool(resume_folder)):
        write_sweep(folder, request.kind, request.variants)
        for number, (variant, check) in enumerate(zip(request.variants, checks, strict=True)):
            varied = tuple(without_secrets(variant.varied))
            print_stderr(f"Check {number + 1} of {len(checks)}: {' '.join(varied)}")
            name = re.sub(r"[^\w=.]+", "_", "_".join([f"{number:03d}", *varied]).replace("--_", ""))
            runs.append(Run(folder / name, _record(*check, (folder / name).absolute()), varied))
            if runs[-1].record.status == Status.INTERRUPTED:
                break
        (folder / records.SWEEP_TABLE).write_text(to_csv(launch_table(runs)), "utf-8")
    return folder, runs, Exit.DONE


def _read(variant: Variant) -> tuple[CheckConfig, Sequence[str]]:
    words, end = variant.varied, variant.varied.index("--")
    settings = [f"device={variant.config.device}", f"timeout={variant.config.timeout}", *words[:end]]
    return read_check(settings, words[end + 1 :]), words[end + 1 :]


def _record(config: CheckConfig, script: Sequence[str], folder: Path) -> records.Record:
    if (folder / records.RECORD).exists() and (record := records.read_record(folder)).is_finished:
        print_stderr("It has finished already.")
        return record
    shutil.rmtree(folder, ignore_errors=True)
    # In a copy, so that it also runs where writes cannot be kept apart.
    with scratch_folder() as scratch, chdir(shutil.copytree(SCRIPTS, scratch / "scripts")):
        return check_script(replace(config, out=str(folder), in_place=True), script)[1]
