"""Carries a run, a sweep, a study or a network test from its request to what is printed.

Every run is prepared before the first starts, so that all bad input is found at once. A single run ends in
its summary, a sweep in one table, and a packaged study in its own tables and claims.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.cli import document, sweep
from bench.cli.baseline import missing_baselines
from bench.cli.resume import request_to_replay, request_to_resume
from bench.config.fields import to_fields
from bench.config.hydra_config import Variant
from bench.config.request import Kind, Request
from bench.config.schema import Config
from bench.config.target import usual_test_every
from bench.errors import BadInput, Exit, Inapplicable, listed, most_serious, plural
from bench.launch.deployment import Launcher
from bench.launch.folder import new_folder, refuse_if_taken
from bench.launch.network_test import run_network_test
from bench.launch.run import describe
from bench.launch.script_run.pilot import with_paces
from bench.launch.spec import RunSpec, Spec
from bench.launch.time_scale import with_time_scale
from bench.records import Status
from bench.records.privacy import without_secrets
from bench.report import network, summary
from bench.report.answer.diagnosis import answers
from bench.report.answer.text import format_answers
from bench.report.columns import sweep_table
from bench.report.convergence import convergence_notes, convergence_table, convergences
from bench.report.plots import efficiency_curves, loss_curves
from bench.report.runs import Repeats, Run, by_config
from bench.report.scaling import sweep_efficiencies
from bench.report.table import print_table
from bench.studies.registry import STUDIES, conclude, has_its_result
from bench.system.console import print_stderr


def execute_request(request: Request, launcher: Launcher) -> Exit:
    """Carry out a request, print its results, and return the command's exit status."""
    config = request.config
    if config.resume:
        request = request_to_resume(request, Path(config.resume).expanduser(), launcher.allocation)
    else:
        if config.replay:
            request = request_to_replay(request, Path(config.replay).expanduser())
        request = request.resolved(launcher.allocation)
        refuse_if_taken(Path(request.config.out or "runs/new").expanduser())
    if request.kind == Kind.NETWORK:
        return _measure_network(request.config, launcher)
    name = request.config.experiment.name
    if request.kind in (Kind.CHECKS, Kind.CASES, Kind.BENCHMARK):
        if launcher.allocation:
            raise BadInput(f"experiment={name} starts its own ranks. Run it without a launcher.")
        jobs = sweep.jobs_of(request)
        if request.config.dry_run:
            return _plan([(variant, [_line_of_job(request.kind, variant)]) for variant in request.variants])
        return _conclude(name, *sweep.run_jobs(request, jobs))
    specs = _specs(request, launcher)
    if any(spec.config.dry_run for _, spec in specs):
        return _plan([(variant, describe(spec, launcher)) for variant, spec in specs], len(specs) > 1)
    if request.kind == Kind.RUN:
        run = sweep.run_alone(request, specs[0][1], launcher)
        if run["script"]:
            _print_answers(by_config([run]))
        print(summary.format_run(run))
        return run.record.exit_status
    if request.kind == Kind.STUDY and name in STUDIES:
        return _conclude(name, *sweep.run_sweep(request, specs, launcher, name))
    return _summarise(*sweep.run_sweep(request, specs, launcher, "sweep"))


def _specs(request: Request, launcher: Launcher) -> sweep.Specs:
    """Prepare every run, and any missing baseline. A study leaves out those that the typed keys rule out."""
    specs, refusals = [], []
    for variant in request.variants:
        try:
            specs.append((variant, _prepare(variant.config, launcher)))
        except Inapplicable as reason:
            if request.kind != Kind.STUDY or request.resumed:  # which has left those out already
                raise
            refusals.append(reason)
            print_stderr(f"Leaving out {' '.join(variant.varied)}: {reason}")
    if not specs:
        raise refusals[0]
    # Baselines come last, so that the other runs keep their numbers, and the first stays the first.
    for variant in [] if request.resumed else missing_baselines(request, launcher.allocation):
        named = " ".join(without_secrets(variant.varied))
        try:
            specs.append((variant, launcher.prepare(variant.config)))
            print_stderr(f"Adding {named}, the one process against which efficiency is measured.")
        except BadInput as reason:
            print_stderr(f"There will be no efficiency, since {named} cannot run: {reason}")
    variants, prepared = zip(*specs, strict=True)
    ready = with_time_scale(with_paces(prepared, request.resumed), request.resumed)
    return list(zip(variants, ready, strict=True))


def _prepare(config: Config, launcher: Launcher) -> Spec:
    """Prepare a run. One with a target gets readings, whose usual distance only its plan of steps tells."""
    spec = launcher.prepare(config)
    if not config.target_accuracy or config.test_every:
        return spec
    if not isinstance(spec, RunSpec) or spec.workload.timeline or not len(spec.workload.data.test):
        lacks = "model=payload has none" if config.model.name == "payload" else "this run has no test samples"
        raise BadInput(
            f"target_accuracy={config.target_accuracy:g} needs a test accuracy, and {lacks}. Use a real "
            "model and a data set with test samples, or leave it out."
        )
    usual = usual_test_every(spec.plan.nominal_steps, spec.plan.steps_per_epoch)
    return launcher.prepare(replace(config, test_every=usual))


def _plan(planned: Sequence[tuple[Variant, list[str]]], with_titles: bool = False) -> Exit:
    """Print a dry run: the lines that say what each variant would start."""
    entries = []
    for variant, lines in planned:
        if with_titles:
            print("#", *variant.varied)
        print(*lines, sep="\n")
        entries.append({"varied": variant.varied, "config": to_fields(variant.config), "lines": lines})
    document.add(planned=entries)
    return Exit.DONE


def _line_of_job(kind: Kind, variant: Variant) -> str:
    if kind == Kind.CHECKS:
        return f"python -m bench check {shlex.join(variant.varied)}"
    if kind == Kind.CASES:
        from bench.studies.repositories.cases import find_case

        case = find_case(variant.varied[0])
        return f"{case.name}: {case.line}"
    return f"repeats={variant.config.repeats} -- {' '.join(variant.varied)}"


def _conclude(name: str, folder: Path, runs: Sequence[Run], status: Exit) -> Exit:
    """Print a study's tables and claims, if all its runs ended. `status` is that of the runs not made."""
    failed = [run for run in runs if run.record.status in (Status.FAILED, Status.INTERRUPTED)]
    failed = [run for run in failed if not has_its_result(name, run.record)]
    if failed:
        print(*summary.notes(failed), sep="\n")
    if failed or status:
        print(f"The study is incomplete, so it draws no conclusion. Carry it on with resume={folder}")
        return status or Exit.FAILED
    outcome = conclude(name, runs, folder)
    outcome.write_tables(folder)
    document.add(tables=outcome.tables)
    for table in outcome.tables.values():
        print_table(table)
    print(*outcome.notes, *outcome.claims, f"Runs, tables and plots are in {folder}", sep="\n")
    # A study's claims judge its findings, its divergences and its scripts, but take the other runs on trust.
    trusted = [run for run in runs if not (run.record.went_wrong or run.record.script)]
    doubt = summary.exit_status(trusted)
    if doubt:
        print(*summary.notes(trusted), sep="\n")
    return most_serious([doubt, *(Exit.CLAIM_FAILED for claim in outcome.claims if not claim.holds)])


def _summarise(folder: Path, runs: Sequence[Run], status: Exit) -> Exit:
    """Print a sweep's answer and its table, and draw its plots. `status` is that of the runs not made."""
    if runs:
        rows, written = convergences(runs), ["Runs"]
        # The runs that give a time to accuracy are judged by that, and not by their steps.
        judged = {run.folder for row in rows for run in (*row.launches, *row.clock.launches.runs)}
        others = [run for run in runs if run.folder not in judged]
        variants = by_config(others)
        if others:
            _print_answers(variants)
            print_table(sweep_table(others))
        trained = [variant.first for variant in by_config(runs) if variant.first.has_curve]
        if trained:
            loss_curves(trained, folder / records.PLOT)
            written.append(records.PLOT)
        points = sweep_efficiencies(variants)
        if points:
            efficiency_curves(points, folder / records.SCALING_PLOT)
            written.append(records.SCALING_PLOT)
        for line in (*summary.on_the_sweep(others), *summary.notes(runs, rows)):
            print(line)
        if rows:
            table = convergence_table(rows)
            document.add(time_to_accuracy=table)
            print_table(table.without("target", "seeds").without_empty_columns())
            print(*convergence_notes(rows), sep="\n")
        print(f"{listed(written)}: {folder}")
    if not status and not all(run.record.is_finished for run in runs):
        print(f"Carry the failed runs on with resume={folder}")
    return most_serious([status, summary.exit_status(runs)])


def _print_answers(variants: Sequence[Repeats]) -> None:
    found = answers(variants)
    document.add(answers=found)
    print(format_answers(found), end="")


def _measure_network(config: Config, launcher: Launcher) -> Exit:
    """Measure the cluster, and print what was found."""
    if config.world_size == 1:
        raise BadInput("network needs two ranks or more. Start more, or use nodes=4 launcher=emulated.")
    spec = launcher.prepare(config)
    folder = new_folder(config.out, "network")
    document.add_folder(folder)
    size = f"{plural(config.world_size, 'rank')} on {plural(len(spec.hosts), 'host')}"
    print_stderr(f"Measuring {size} over {spec.placement.transport}, into {folder}")
    record = run_network_test(spec, folder, launcher)
    print("", *network.conclusions(record), sep="\n")
    print_table(network.hosts_table(record))
    print_table(network.collectives_table(record))
    drawn = ""
    if len(record.hosts) > 1:
        network.draw_matrices(record, folder / records.NETWORK_PLOT)
        drawn = f" {records.NETWORK_PLOT} there shows every pair of hosts."
    print(f"{size} ({record.origin}, {record.transport}). The record is in {folder}.{drawn}")
    return record.exit_status
