"""Launches runs one after another, each into its folder.

Sweeps, studies' checks and benchmarks all go through `run_in_turn`, which keeps the sweep's own folder. A run
that fails does not stop the others. Ctrl-C, a lost host and a full disk do, and `resume=` carries on.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench import records
from bench.cli.resume import write_sweep
from bench.config.hydra_config import Variant
from bench.config.request import Kind
from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.launch.deployment import Launcher
from bench.launch.folder import locked_folder, new_folder
from bench.launch.run import execute
from bench.launch.spec import RunSpec
from bench.records import Status
from bench.records.credentials import MASK
from bench.records.privacy import anonymize, in_a_name, without_secrets
from bench.report.columns import launch_table
from bench.report.plots import loss_curves
from bench.report.runs import Run
from bench.report.table import to_csv
from bench.system.console import print_stderr

Specs = Sequence[tuple[Variant, RunSpec]]


def run_in_turn(
    folder: Path, kind: Kind, variants: Sequence[Variant], launches: Iterable[Run], resume: bool
) -> tuple[list[Run], Exit]:
    """Lock a sweep's folder, and draw `launches`, which does the work lazily, until it ends or is stopped.

    Return the runs so far, which summary.csv then lists, and a status that says whether any are missing.
    """
    runs = []
    with locked_folder(folder, records.SWEEP_TABLE, resume=resume):
        write_sweep(folder, kind, variants)
        try:
            for run in launches:
                runs.append(run)
                if run.record.status == Status.INTERRUPTED:
                    raise KeyboardInterrupt
        except (KeyboardInterrupt, RunFailure, OSError) as reason:
            why = f"error: {format_error(reason)}." if isinstance(reason, OSError) else str(reason)
            print_stderr(f"{why or 'Interrupted.'} Carry the sweep on with resume={folder}")
            return runs, Exit.FAILED
        finally:
            (folder / records.SWEEP_TABLE).write_text(to_csv(launch_table(runs)), "utf-8")
    return runs, Exit.DONE


@dataclass(frozen=True)
class Runner:
    """Launches prepared runs, into new folders or into the one that is being resumed."""

    launcher: Launcher
    resume_folder: Path | None

    def run(self, spec: RunSpec) -> Run:
        self.launcher.build(spec)
        folder = self.resume_folder or new_folder(spec.config.out, spec.config.backend.name)
        most = "at most " if spec.config.adaptive_batch else ""
        print_stderr(f"Training {spec.headline}: {most}{spec.plan.total_steps} steps, into {folder}")
        return self._execute(spec, folder, "Step", ())

    def run_sweep(self, specs: Specs, kind: Kind, name: str) -> tuple[Path, list[Run], Exit]:
        """Return the sweep's folder, its runs, and the status for whatever could not be run."""
        build_errors = {}
        for runtime, spec in {spec.backend.runtime: spec for _, spec in specs}.items():
            try:
                self.launcher.build(spec)
            except BadInput as error:  # this BytePS cannot be built here, but the other runs still work
                build_errors[runtime] = error
        unbuilt = sum(spec.backend.runtime in build_errors for _, spec in specs)
        if unbuilt == len(specs):
            raise next(iter(build_errors.values()))
        folder = self.resume_folder or new_folder(specs[0][1].config.out, name)
        variants = [variant for variant, _ in specs]
        launches = self._launches(specs, kind, folder, build_errors.keys())
        runs, status = run_in_turn(folder, kind, variants, launches, resume=bool(self.resume_folder))
        if build_errors:
            reasons = " ".join(dict.fromkeys(map(str, build_errors.values())))
            print_stderr(f"error: {unbuilt} of {len(specs)} runs could not start. {reasons}")
            return folder, runs, status or Exit.BAD_INPUT
        return folder, runs, status

    def _launches(self, specs: Specs, kind: Kind, folder: Path, unbuilt: Collection[object]) -> Iterator[Run]:
        """Launch and yield each run whose runtime was built. The others keep their numbers, for a resume."""
        order = _interleaved(specs)
        for number, (variant, spec) in enumerate(order):
            if spec.backend.runtime in unbuilt:
                continue
            if not self.launcher.is_healthy():
                raise RunFailure("A host is gone, so the other runs cannot start.")
            title = f"Run {number + 1} of {len(order)}"
            varied = tuple(without_secrets(variant.varied))
            print_stderr(f"{title}: {' '.join(varied) or spec.headline}")
            yield self._execute(spec, _run_folder(folder, number, variant, kind), title, varied)

    def _execute(self, spec: RunSpec, folder: Path, title: str, varied: tuple[str, ...]) -> Run:
        """Launch one run and plot its loss, unless a resume finds it finished."""
        if self.resume_folder and (folder / records.RECORD).exists():
            record = records.read_record(folder)
            if record.is_finished:
                print_stderr("It has finished already.")
                return Run(folder, record, varied)
        run = Run(folder, execute(spec, folder, title, self.launcher, bool(self.resume_folder)), varied)
        if run.has_curve and run.record.status != Status.INTERRUPTED:
            with suppress(OSError):  # a full disk, which the summary must still be able to name
                loss_curves([run], folder / records.PLOT)
        return run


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
