"""A run, a sweep and a study, from their configs to what is printed."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from bench import records
from bench.config.compose import Variant
from bench.config.schema import Config, DatasetConfig
from bench.errors import BadInput, Exit, Inapplicable
from bench.launch.job import Job, prepare
from bench.launch.run import describe, execute
from bench.progress import tell
from bench.records import Status
from bench.report import plots, summary
from bench.report.runs import Run, by_config
from bench.report.tables import print_table
from bench.studies.registry import STUDIES
from bench.workloads.datasets import load_images
from bench.workloads.images import Images


def run_one(config: Config) -> Exit:
    if config.repeats > 1:
        return run_sweep([Variant(config)])
    _refuse_taken_out(config)
    job = prepare(config)
    if config.dry_run:
        print(*describe(job), sep="\n")
        return Exit.DONE
    if job.backend.runtime:
        job.backend.runtime.prepare(config)
    folder = _folder(config, config.backend.name)
    tell(f"Training {job.headline}: {job.plan.total_steps} steps, into {folder}")
    run = _finished(job, folder, "Step", ())
    print(summary.of_run(run))
    return run.record.exit_status


def run_sweep(variants: Sequence[Variant]) -> Exit:
    return _sweep_and_show(variants, skip_inapplicable=False)


def run_study(variants: Sequence[Variant]) -> Exit:
    name = variants[0].config.experiment.name
    if name not in STUDIES or variants[0].config.dry_run:
        return _sweep_and_show(variants, skip_inapplicable=True)
    folder, runs, left_undone = _sweep(_jobs(variants, skip_inapplicable=True), name)
    if failed := [run for run in runs if run.record.status in (Status.FAILED, Status.INTERRUPTED)]:
        print(*summary.remarks(failed), sep="\n")
    if failed or left_undone:
        print(f"The study is incomplete, so it draws no conclusion. Its runs are in {folder}")
        return left_undone or Exit.FAILED
    outcome = STUDIES[name](runs, folder)
    for title, table in outcome.tables.items():
        table.to_csv(folder / f"{title}.csv", index=False)
        print_table(table)
    print(*outcome.remarks, *outcome.claims, f"Runs, tables and plots are in {folder}", sep="\n")
    return Exit.DONE if all(claim.holds for claim in outcome.claims) else Exit.CLAIM_FAILED


def _sweep_and_show(variants: Sequence[Variant], skip_inapplicable: bool) -> Exit:
    jobs = _jobs(variants, skip_inapplicable)
    if any(variant.config.dry_run for variant in variants):
        for variant, job in jobs:
            print(f"# {' '.join(variant.varied)}", *describe(job), sep="\n")
        return Exit.DONE
    folder, runs, left_undone = _sweep(jobs, "sweep")
    if runs:
        print_table(summary.sweep_table(runs))
        closing = [summary.INTERVALS] if any(run["repeats"] > 1 for run in runs) else []
        if trained := [launches.first for launches in by_config(runs) if _has_curve(launches.first)]:
            plots.loss_curves(trained, folder / records.PLOT)
        print(*closing, *summary.remarks(runs), f"Runs{' and loss.png' * bool(trained)}: {folder}", sep="\n")
    return max([left_undone, *(run.record.exit_status for run in runs)])


def _jobs(variants: Sequence[Variant], skip_inapplicable: bool) -> list[tuple[Variant, Job]]:
    _refuse_taken_out(variants[0].config)
    loaded = {}

    def load(dataset: DatasetConfig, data_dir: str | None) -> Images:
        if (key := repr((dataset, data_dir))) not in loaded:
            loaded[key] = load_images(dataset, data_dir)
        return loaded[key]

    jobs, refusals = [], []
    for variant in variants:
        try:
            jobs.append((variant, prepare(variant.config, load)))
        except Inapplicable as reason:
            if not skip_inapplicable:
                raise
            refusals.append(reason)
            tell(f"Leaving out {' '.join(variant.varied)}: {reason}")
    if not jobs:
        raise refusals[0]
    return jobs


def _sweep(jobs: Sequence[tuple[Variant, Job]], kind: str) -> tuple[Path, list[Run], Exit]:
    """The sweep's folder, its runs, and the status for whatever could not be run."""
    ready, refusal = [], None
    for variant, job in jobs:
        try:
            if job.backend.runtime:
                if refusal:
                    continue
                job.backend.runtime.prepare(job.config)
            ready.append((variant, job))
        except BadInput as error:  # BytePS cannot be built here; the other backends still work
            refusal = error
    if refusal and not ready:
        raise refusal
    folder = _folder(jobs[0][1].config, kind)
    records.claim(folder, records.SWEEP_TABLE)
    runs, left_undone = [], Exit.BAD_INPUT if refusal else Exit.DONE
    try:
        for number, (variant, job) in enumerate(launches := _interleaved(ready)):
            name = re.sub(r"[^\w=.+-]+", "_", "_".join(variant.varied))[:100]
            title = f"Run {number + 1} of {len(launches)}"
            tell(f"{title}: {' '.join(variant.varied) or job.headline}")
            runs.append(_finished(job, folder / f"{number:03d}_{name}".rstrip("_"), title, variant.varied))
            if runs[-1].record.status == Status.INTERRUPTED:
                break
    except KeyboardInterrupt:
        tell("Interrupted.")
        left_undone = Exit.FAILED
    finally:
        summary.sweep_figures(runs).to_csv(folder / records.SWEEP_TABLE, index=False)
    if refusal:
        tell(f"error: {len(jobs) - len(ready)} of {len(jobs)} runs could not start. {refusal}")
    return folder, runs, left_undone


def _finished(job: Job, folder: Path, title: str, varied: tuple[str, ...]) -> Run:
    run = Run(folder, execute(job, folder, title), varied)
    if _has_curve(run) and run.record.status != Status.INTERRUPTED:
        plots.loss_curves([run], folder / records.PLOT)
    return run


def _has_curve(run: Run) -> bool:
    return bool(run.record.steps) and not run["paced"] and run["model"] != "payload"


def _interleaved(jobs: Sequence[tuple[Variant, Job]]) -> list[tuple[Variant, Job]]:
    """Round after round of all the jobs, each round starting one later, so that a drift hits all alike."""
    rounds = range(max(job.config.repeats for _, job in jobs))
    turns = ((turn, jobs[(turn + n) % len(jobs)]) for turn in rounds for n in range(len(jobs)))
    return [(variant, job) for turn, (variant, job) in turns if turn < job.config.repeats]


def _refuse_taken_out(config: Config) -> None:
    records.refuse_if_taken(Path(config.out or "runs/new").expanduser())


def _folder(config: Config, kind: str) -> Path:
    if config.out:
        return Path(config.out).expanduser()
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{kind}"
    for attempt in itertools.count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise BadInput(f"Cannot write to {folder}: {error.strerror}. Give out=FOLDER.") from error
    return folder
