"""Launches runs one after another, each into its folder. A resume skips those that have finished.

A study's lines may also be jobs that are no runs: checks of scripts, or the parts of a benchmark. All go
through `_in_turn`. One that fails does not stop the others. Ctrl-C, a lost host and a full disk do.
"""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import records
from bench.cli import document
from bench.cli.resume import write_sweep
from bench.config.check import SCRIPTS, CheckConfig, read_check
from bench.config.hydra_config import Variant, group_options
from bench.config.request import Kind, Request
from bench.errors import BadInput, Exit, Inapplicable, RunFailure, format_error
from bench.launch.check.launches import check_script
from bench.launch.deployment import Launcher
from bench.launch.folder import locked_folder, new_folder
from bench.launch.run import execute
from bench.launch.spec import Spec
from bench.records import Status
from bench.records.benchmark import BENCHMARK, BenchmarkRecord, Figure
from bench.records.credentials import MASK
from bench.records.privacy import anonymize, in_a_name, without_secrets
from bench.report.columns import launch_table
from bench.report.plots import loss_curves
from bench.report.runs import Run
from bench.report.scaling import is_baseline
from bench.report.table import to_csv
from bench.report.tensorboard import write_events
from bench.studies.outcome import describe_figure
from bench.studies.registry import find_part
from bench.system.console import print_stderr
from bench.system.environment import machine
from bench.system.scratch import scratch_folder

Specs = Sequence[tuple[Variant, Spec]]
# A job does one line's work in the folder that it is given, and returns the record of a check.
Job = Callable[[Path], records.Record | None]
# A sweep's folder, its runs so far, and the status for whatever could not be run.
Swept = tuple[Path, list[Run], Exit]


def run_alone(request: Request, spec: Spec, launcher: Launcher) -> Run:
    launcher.build(spec)
    folder = request.resumed or new_folder(spec.config.out, spec.config.backend.name)
    document.add_folder(folder)
    most = "at most " if spec.config.adaptive_batch else ""
    print_stderr(f"Training {spec.headline}: {most}{spec.steps.stop} steps, into {folder}")
    return _run(request, spec, launcher, folder, "Step")


def run_sweep(request: Request, specs: Specs, launcher: Launcher, name: str) -> Swept:
    """Launch every repeat of the runs that can start. A new folder's name ends in `name`.

    A run cannot if its backend's library cannot be built here, or if its script refuses the backend.
    """
    build_errors = {}
    for runtime, spec in {spec.backend.runtime: spec for _, spec in specs}.items():
        try:
            launcher.build(spec)
        except BadInput as error:  # this library cannot be built here, but the other runs still work
            build_errors[runtime] = error
    # Why a run cannot start, by the identity of its spec.
    refusals = {
        id(spec): build_errors[spec.backend.runtime]
        for _, spec in specs
        if spec.backend.runtime in build_errors
    }
    others = [spec.config for _, spec in specs if id(spec) not in refusals]
    # A baseline is of no use without the runs on several ranks that it is for.
    is_for_scaling = request.kind == Kind.SWEEP and any(spec.config.world_size > 1 for _, spec in specs)
    if not others or (is_for_scaling and all(map(is_baseline, others))):
        raise next(iter(build_errors.values()))

    def launches(sweep: Path) -> Iterator[Run]:
        order = _interleaved(specs)
        for number, (variant, spec) in enumerate(order):
            if id(spec) in refusals:  # it keeps its number, for a resume
                continue
            if not launcher.is_healthy():
                raise RunFailure("A host is gone, so the other runs cannot start.")
            title = f"Run {number + 1} of {len(order)}"
            varied = tuple(without_secrets(variant.varied))
            print_stderr(f"{title}: {' '.join(varied) or spec.headline}")
            folder = _run_folder(sweep, number, variant, request.kind)
            try:
                yield replace(_run(request, spec, launcher, folder, title), varied=varied)
            except Inapplicable as reason:
                refusals[id(spec)] = reason

    prepared = replace(request, variants=[variant for variant, _ in specs])
    folder, runs, status = _in_turn(prepared, name, launches)
    if refusals:
        reasons = " ".join(dict.fromkeys(map(str, refusals.values())))
        message = f"{len(refusals)} of {len(specs)} runs could not start. {reasons}"
        document.add(error=message)
        print_stderr(f"error: {message}")
        return folder, runs, status or Exit.BAD_INPUT
    return folder, runs, status


def jobs_of(request: Request) -> list[Job]:
    """Read all of a study's lines before the first starts, so that a bad one costs no time."""
    config = request.config
    if request.kind == Kind.CASES:
        from bench.studies.repositories.running import jobs_of_cases  # which an ordinary run has no need of

        return list(jobs_of_cases(request.configs))
    jobs: list[Job] = []
    for variant in request.variants:
        words = variant.varied
        if request.kind == Kind.CHECKS:
            end = words.index("--")
            settings = [f"device={config.device}", f"timeout={config.timeout}", *words[:end]]
            with chdir(SCRIPTS):
                jobs.append(partial(_check, read_check(settings, words[end + 1 :]), words[end + 1 :]))
        else:
            part = find_part(config.experiment.name, words, variant.config.repeats, config.clones)
            jobs.append(partial(_measure, part, config.experiment.name))
    return jobs


def run_jobs(request: Request, jobs: Sequence[Job]) -> Swept:
    def launches(sweep: Path) -> Iterator[Run]:
        noun = "Part" if request.kind == Kind.BENCHMARK else "Check"
        for number, (variant, job) in enumerate(zip(request.variants, jobs, strict=True)):
            varied = tuple(without_secrets(variant.varied))
            print_stderr(f"{noun} {number + 1} of {len(jobs)}: {' '.join(varied)}")
            name = re.sub(r"[^\w=.]+", "_", "_".join([f"{number:03d}", *varied]).replace("--_", ""))
            record = job((sweep / name).absolute())
            if record:
                yield Run(sweep / name, record, varied)

    return _in_turn(request, request.config.experiment.name, launches)


def _in_turn(request: Request, name: str, launches: Callable[[Path], Iterator[Run]]) -> Swept:
    """Lock the sweep's folder, draw from `launches` until it ends or is stopped, and write summary.csv."""
    folder, runs = request.resumed or new_folder(request.config.out, name), []
    with locked_folder(folder, records.SWEEP_TABLE, resume=bool(request.resumed)):
        document.add_folder(folder)
        write_sweep(folder, request)
        try:
            for run in launches(folder):
                runs.append(run)
                if run.record.status == Status.INTERRUPTED:
                    raise KeyboardInterrupt
        except (KeyboardInterrupt, RunFailure, OSError) as reason:
            why = f"error: {format_error(reason)}." if isinstance(reason, OSError) else str(reason)
            document.add(error=why.removeprefix("error: ") or document.INTERRUPTED)
            print_stderr(f"{why or 'Interrupted.'} Carry the sweep on with resume={folder}")
            return folder, runs, Exit.FAILED
        finally:
            (folder / records.SWEEP_TABLE).write_text(to_csv(launch_table(runs)), "utf-8")
    return folder, runs, Exit.DONE


def _finished(folder: Path) -> records.Record | None:
    """Return the folder's record if it has one that is finished, and say so."""
    record = records.read_record(folder) if (folder / records.RECORD).exists() else None
    if not (record and record.is_finished):
        return None
    print_stderr("It has finished already.")
    return record


def _run(request: Request, spec: Spec, launcher: Launcher, folder: Path, title: str) -> Run:
    """Launch one run and plot its loss, unless a resume finds it finished. Write its curves if asked."""
    earlier = _finished(folder) if request.resumed else None
    run = Run(folder, earlier or execute(spec, folder, title, launcher, bool(request.resumed)))
    if not earlier and run.has_curve and run.record.status != Status.INTERRUPTED:
        with suppress(OSError):  # a full disk, which the summary must still be able to name
            loss_curves([run], folder / records.PLOT)
    if spec.config.tensorboard and run.record.steps:
        with suppress(OSError) if run.record.went_wrong else nullcontext():
            write_events(run)
    return run


def _check(config: CheckConfig, script: Sequence[str], folder: Path) -> records.Record:
    earlier = _finished(folder)
    if earlier:
        return earlier
    shutil.rmtree(folder, ignore_errors=True)
    # It runs in a copy of the scripts, so that it also works where the kernel allows no sandbox.
    with scratch_folder() as scratch, chdir(shutil.copytree(SCRIPTS, scratch / "scripts")):
        return check_script(replace(config, out=str(folder), in_place=True), script)[1]


def _measure(part: Callable[[], Iterator[Figure]], study: str, folder: Path) -> None:
    """Store a part's figures once it has them all. One that was cut short starts anew."""
    if (folder / BENCHMARK).exists():
        print_stderr("It has finished already.")
        return
    facts, figures = machine(), []
    for figure in part():
        print_stderr(f"  {describe_figure(figure)}")
        figures.append(figure)
    about = group_options("experiment")[study].removesuffix(".")
    BenchmarkRecord(about, facts, figures).write(folder / BENCHMARK)


def _run_folder(sweep: Path, number: int, variant: Variant, kind: Kind) -> Path:
    """Return a run's folder, which is named after its number and what sets the run apart."""
    words = [variant.config.label] if kind == Kind.STUDY and variant.config.label else variant.varied
    text = "_".join(anonymize(list(words)))
    # An earlier version did not mask the name, and a run that it began stays where it is.
    begun = sorted(sweep.glob(f"{number:03d}_*/{records.RECORD}")) if MASK in text else []
    return begun[0].parent if begun else sweep / f"{number:03d}_{in_a_name(text)[:100]}".rstrip("_")


def _interleaved(specs: Specs) -> Specs:
    """Order the repeats in rounds of all configs, each starting one later, so that a drift hits all alike."""
    rounds = range(max(spec.config.repeats for _, spec in specs))
    turns = ((turn, specs[(turn + n) % len(specs)]) for turn in rounds for n in range(len(specs)))
    return [(variant, spec) for turn, (variant, spec) in turns if turn < spec.config.repeats]
