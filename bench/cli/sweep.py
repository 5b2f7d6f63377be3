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
from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.launch.folder import held
from bench.launch.launcher import Launcher
from bench.launch.run import execute
from bench.launch.spec import RunSpec
from bench.records import Status
from bench.records.privacy import anonymous
from bench.report import summary
from bench.report.runs import Run
from bench.report.sameness_plots import loss_curves
from bench.system.progress import print_stderr

Specs = Sequence[tuple[Variant, RunSpec]]


@dataclass(frozen=True)
class Series:
    launcher: Launcher
    resuming: Path | None

    def one(self, spec: RunSpec) -> Run:
        self.launcher.build(spec)
        folder = self.resuming or _new_folder(spec.config, spec.config.backend.name)
        most = "at most " * spec.config.adaptive_batch
        print_stderr(f"Training {spec.headline}: {most}{spec.plan.total_steps} steps, into {folder}")
        return self._finished(spec, folder, "Step", ())

    def many(self, specs: Specs, kind: Kind, name: str) -> tuple[Path, list[Run], Exit]:
        """The sweep's folder, its runs, and the status for whatever could not be run."""
        refusals = {}
        for runtime, spec in {spec.backend.runtime: spec for _, spec in specs}.items():
            try:
                self.launcher.build(spec)
            except BadInput as error:  # this BytePS cannot be built here; the other runs still work
                refusals[runtime] = error
        refused = sum(spec.backend.runtime in refusals for _, spec in specs)
        if refused == len(specs):
            raise next(iter(refusals.values()))
        folder = self.resuming or _new_folder(specs[0][1].config, name)
        runs, left_undone = [], Exit.BAD_INPUT if refusals else Exit.DONE
        with held(folder, records.SWEEP_TABLE, again=bool(self.resuming)):
            write_sweep(folder, kind, [variant for variant, _ in specs])
            try:
                for number, (variant, spec) in enumerate(launches := _interleaved(specs)):
                    if spec.backend.runtime in refusals:
                        continue
                    if not self.launcher.is_whole():
                        raise RunFailure("A host is gone, so the other runs cannot start.")
                    words = (
                        [spec.config.label] if kind == Kind.STUDY and spec.config.label else variant.varied
                    )
                    own = re.sub(r"[^\w=.+-]+", "_", "_".join(anonymous(list(words))))[:100]
                    title = f"Run {number + 1} of {len(launches)}"
                    print_stderr(f"{title}: {' '.join(variant.varied) or spec.headline}")
                    runs.append(
                        self._finished(
                            spec, folder / f"{number:03d}_{own}".rstrip("_"), title, variant.varied
                        )
                    )
                    if runs[-1].record.status == Status.INTERRUPTED:
                        raise KeyboardInterrupt
            except (KeyboardInterrupt, RunFailure, OSError) as reason:
                why = f"error: {format_error(reason)}." if isinstance(reason, OSError) else str(reason)
                print_stderr(f"{why or 'Interrupted.'} Carry the sweep on with resume={folder}")
                left_undone = Exit.FAILED
            finally:
                summary.sweep_figures(runs).to_csv(folder / records.SWEEP_TABLE, index=False)
        if refusals:
            reasons = " ".join(dict.fromkeys(map(str, refusals.values())))
            print_stderr(f"error: {refused} of {len(specs)} runs could not start. {reasons}")
        return folder, runs, left_undone

    def _finished(self, spec: RunSpec, folder: Path, title: str, varied: tuple[str, ...]) -> Run:
        record = records.read_record(folder) if self.resuming and (folder / records.RECORD).exists() else None
        if record and record.is_finished:
            print_stderr("It has finished already.")
            return Run(folder, record, varied)
        run = Run(folder, execute(spec, folder, title, self.launcher, bool(self.resuming)), varied)
        if run.has_curve and run.record.status != Status.INTERRUPTED:
            with suppress(OSError):  # a full disk, which the summary must still be able to name
                loss_curves([run], folder / records.PLOT)
        return run


def _interleaved(specs: Specs) -> Specs:
    """Round after round of all the jobs, each round starting one later, so that a drift hits all alike."""
    rounds = range(max(spec.config.repeats for _, spec in specs))
    turns = ((turn, specs[(turn + n) % len(specs)]) for turn in rounds for n in range(len(specs)))
    return [(variant, spec) for turn, (variant, spec) in turns if turn < spec.config.repeats]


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
