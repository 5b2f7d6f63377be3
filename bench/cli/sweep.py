"""Jobs run one after another, each into its folder."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from bench import records
from bench.cli.resume import write_sweep
from bench.config.compose import Variant
from bench.config.request import Kind
from bench.config.schema import Config
from bench.errors import BadInput, Exit, RunFailure, in_words
from bench.launch.folder import held
from bench.launch.job import Job
from bench.launch.launcher import Launcher
from bench.launch.run import execute
from bench.records import Status
from bench.records.privacy import anonymous
from bench.report import summary
from bench.report.runs import Run
from bench.report.sameness_plots import loss_curves
from bench.system.progress import tell

Jobs = Sequence[tuple[Variant, Job]]


@dataclass(frozen=True)
class Series:
    launcher: Launcher
    resuming: Path | None

    def one(self, job: Job) -> Run:
        self.launcher.build(job)
        folder = self.resuming or _new_folder(job.config, job.config.backend.name)
        most = "at most " * job.config.adaptive_batch
        tell(f"Training {job.headline}: {most}{job.plan.total_steps} steps, into {folder}")
        return self._finished(job, folder, "Step", ())

    def many(self, jobs: Jobs, kind: Kind, name: str) -> tuple[Path, list[Run], Exit]:
        """The sweep's folder, its runs, and the status for whatever could not be run."""
        refusals = {}
        for runtime, job in {job.backend.runtime: job for _, job in jobs}.items():
            try:
                self.launcher.build(job)
            except BadInput as error:  # this BytePS cannot be built here; the other runs still work
                refusals[runtime] = error
        refused = sum(job.backend.runtime in refusals for _, job in jobs)
        if refused == len(jobs):
            raise next(iter(refusals.values()))
        folder = self.resuming or _new_folder(jobs[0][1].config, name)
        runs, left_undone = [], Exit.BAD_INPUT if refusals else Exit.DONE
        with held(folder, records.SWEEP_TABLE, again=bool(self.resuming)):
            write_sweep(folder, kind, [variant for variant, _ in jobs])
            try:
                for number, (variant, job) in enumerate(launches := _interleaved(jobs)):
                    if job.backend.runtime in refusals:
                        continue
                    if not self.launcher.is_whole():
                        raise RunFailure("A host is gone, so the other runs cannot start.")
                    words = [job.config.label] if kind == Kind.STUDY and job.config.label else variant.varied
                    own = re.sub(r"[^\w=.+-]+", "_", "_".join(anonymous(list(words))))[:100]
                    title = f"Run {number + 1} of {len(launches)}"
                    tell(f"{title}: {' '.join(variant.varied) or job.headline}")
                    runs.append(
                        self._finished(job, folder / f"{number:03d}_{own}".rstrip("_"), title, variant.varied)
                    )
                    if runs[-1].record.status == Status.INTERRUPTED:
                        raise KeyboardInterrupt
            except (KeyboardInterrupt, RunFailure, OSError) as reason:
                why = f"error: {in_words(reason)}." if isinstance(reason, OSError) else str(reason)
                tell(f"{why or 'Interrupted.'} Carry the sweep on with resume={folder}")
                left_undone = Exit.FAILED
            finally:
                summary.sweep_figures(runs).to_csv(folder / records.SWEEP_TABLE, index=False)
        if refusals:
            reasons = " ".join(dict.fromkeys(map(str, refusals.values())))
            tell(f"error: {refused} of {len(jobs)} runs could not start. {reasons}")
        return folder, runs, left_undone

    def _finished(self, job: Job, folder: Path, title: str, varied: tuple[str, ...]) -> Run:
        record = records.read_record(folder) if self.resuming and (folder / records.RECORD).exists() else None
        if record and record.is_finished:
            tell("It has finished already.")
            return Run(folder, record, varied)
        run = Run(folder, execute(job, folder, title, self.launcher, bool(self.resuming)), varied)
        if run.has_curve and run.record.status != Status.INTERRUPTED:
            with suppress(OSError):  # a full disk, which the summary must still be able to name
                loss_curves([run], folder / records.PLOT)
        return run


def _interleaved(jobs: Jobs) -> Jobs:
    """Round after round of all the jobs, each round starting one later, so that a drift hits all alike."""
    rounds = range(max(job.config.repeats for _, job in jobs))
    turns = ((turn, jobs[(turn + n) % len(jobs)]) for turn in rounds for n in range(len(jobs)))
    return [(variant, job) for turn, (variant, job) in turns if turn < job.config.repeats]


def _new_folder(config: Config, kind: str) -> Path:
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
