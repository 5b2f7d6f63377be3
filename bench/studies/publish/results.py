"""`make bench` and `make results` start one `python -m bench experiment=NAME` after another.

`make results` works in runs/results/MACHINE/, so that it can carry on there after an interruption, and packs
each study that finishes into results/MACHINE/.
"""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import records
from bench.config.hydra_config import single
from bench.errors import BadInput, Exit, RunFailure, not_one_of
from bench.records.privacy import anonymize
from bench.report.collect import ARCHIVE
from bench.studies.archives import OVERRIDES, named_after_its_hardware, pack
from bench.studies.registry import BENCHMARKS, STUDIES

# The statuses of a study that ran to its end.
_FINISHED: dict[int, str] = {Exit.DONE: "its claims hold", Exit.CLAIM_FAILED: "a claim does not hold"}


def run_benchmarks(words: Sequence[str]) -> Exit:
    """Run the benchmarks at their published size. A missed target is printed, and is no failure."""
    overrides = [word for word in words if "=" in word]
    chosen = [word for word in words if "=" not in word]
    for name in chosen:
        if name not in BENCHMARKS:
            raise not_one_of("experiment", name, BENCHMARKS)
    chosen = chosen or [name for name, study in BENCHMARKS.items() if not study.needs_clones]
    statuses = {name: _run(name, [*arguments_for(name), *overrides]) for name in chosen}
    return Exit.FAILED if _print_outcomes(statuses) else Exit.DONE


def publish_results(
    root: Path,
    overrides: list[str],
    only: list[str],
    machine: str | None,
    size: str | None,
    data: str | None,
    clones: str | None,
) -> None:
    """Run or carry on every study and benchmark, and put the records into results/MACHINE/."""
    machine = machine or named_after_its_hardware()
    if not re.fullmatch(r"\w[\w.-]*", machine):
        raise BadInput("Name the machine with letters, digits and dashes: make results MACHINE=8xA100")
    scratch = root / "runs/results" / machine
    statuses = {}
    for name in dict.fromkeys(only or STUDIES):
        study = STUDIES[name]
        if study.is_run_once and any(root.glob(f"results/*/{name}/{ARCHIVE}")):
            print(f"\n== {name} is left out, since only its first try counts, and that is published.")
            continue
        if study.needs_clones and not (clones or only):
            print(f"\n== {name} is left out, since it needs clones. Give their folder with --clones.")
            continue
        folder, own = scratch / name, overrides_for(name, overrides)
        key = "resume" if (folder / records.SWEEP).exists() else "out"
        places = [f"{key}={folder}", *([f"clones={clones}"] if study.needs_clones and clones else [])]
        statuses[name] = _run(name, [*arguments_for(name, size, data), *own, *places])
        if statuses[name] in _FINISHED:
            (folder / OVERRIDES).write_text(shlex.join(anonymize(own)), "utf-8")
            pack(folder, root / "results" / machine / name)
    unfinished = _print_outcomes(statuses)
    if unfinished:
        raise RunFailure(f"Run this again to carry on, or delete {scratch / unfinished[0]} to start it anew.")
    # They are deleted only now, or carrying on would run them again.
    for name in statuses:
        shutil.rmtree(scratch / name)
    print(f"The records are in results/{machine}/.")


def arguments_for(name: str, size: str | None = None, data: str | None = None) -> list[str]:
    """Return the overrides that start a study at `size`, or at its published size if it lacks that one."""
    # It is not validated, since a study's keys need not make a run until one of its lines is added.
    config = single([f"experiment={name}"], None).config
    if not (size and getattr(config.experiment, size)):
        size = STUDIES[name].published_size
    reads_files = data and config.dataset.name in ("mnist", "cifar10")
    return [f"experiment={name}", f"size={size}", *([f"data_dir={data}"] if reads_files else [])]


def overrides_for(name: str, overrides: list[str]) -> list[str]:
    """Return those of the overrides for runs that a study takes. Checks of scripts and parts are no runs."""
    if name in BENCHMARKS:
        return []
    if name == "scripts" or STUDIES[name].needs_clones:
        return [override for override in overrides if override.startswith(("device=", "timeout="))]
    return overrides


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
