"""One check of a script, from its first record to its last."""

import dataclasses
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.prompt import Confirm

from bench import records
from bench.config.check import CheckConfig
from bench.errors import DISK_FULL, BadInput, RunFailure, format_error, plural
from bench.launch.folder import attempt, locked_folder, new_folder
from bench.launch.script.hindrances import Unprepared
from bench.launch.script.sides import ScriptSpec, launched
from bench.launch.script.standard_input import StandardInput
from bench.launch.script.supervision import Relaunch, Supervisor
from bench.probe.sandbox.keeper import sandboxed
from bench.probe.sandbox.preparations import Preparations
from bench.records import Record, Status, Verdict
from bench.records.privacy import anonymize, hide_arguments
from bench.system import environment
from bench.system.gpus import Gpu, visible_gpus
from bench.system.progress import print_stderr, progress
from bench.system.scratch import remove_tree, scratch_folder
from bench.system.signals import stop_signals_deferred
from bench.verify.twin.messages import Strategy
from bench.verify.twin.verifier import NeedsControl, TwinVerifier

_WHY_AGAIN = {
    "spawns": "The script starts its own ranks, so it is started again, once.",
    "interleaved": "As one process the script makes more backward passes, so it is started again for that.",
    "sees_all_gpus": "As one process the script ends at once. It is started again, in case it counts GPUs.",
    "with_control": "A gradient differs. The script is started again, to measure what rounding can do to it.",
}
_FOR_ITS_FILES = "The script uses a folder that its sandbox was not ready for, so it is started again."
# A kernel that allows no more namespaces gives the same error as a full disk.
_BYTES_FOR_A_SANDBOX = 2**26


def check_script(config: CheckConfig, script: Sequence[str]) -> tuple[Path, Record]:
    """A failure or an interruption is the record's status, not an exception."""
    hide_arguments([*script, *shlex.split(config.twin_args), config.label])
    gpus, notes = _gpus_for(config)
    with scratch_folder(for_sockets=False) as scratch:
        preparations = _try_sandbox(config, scratch)
        spec = ScriptSpec(config, script, [gpu.uuid for gpu in gpus], preparations, StandardInput())
        folder = new_folder(config.out, "check")
        with locked_folder(folder, records.RECORD, resume=False):
            verifiers = [TwinVerifier(config.expected_causes)]
            facts = {"device": "cuda" if gpus else "cpu", "gpus": [gpu.name for gpu in gpus]}
            record = Record(
                config=anonymize(dataclasses.asdict(config)),
                environment=environment.machine() | facts,
                started=datetime.now(UTC).isoformat(timespec="seconds"),
                world_size=config.ranks,
                notes=notes,
            )
            opening = _filled_in(record, spec, verifiers[-1])
            ending = attempt(
                folder, opening, lambda: _launch(spec, scratch, folder / records.LOGS, verifiers)
            )
            record = dataclasses.replace(record, **ending._asdict())
            with stop_signals_deferred():
                record = _filled_in(record, spec, verifiers[-1])
                records.write_record(folder, record)
    return folder, record


def _launch(spec: ScriptSpec, scratch: Path, logs: Path, verifiers: list[TwinVerifier]) -> None:
    """Launches the script as it is written, and then again for each thing that could hide a mistake."""
    strategy = _launch_until_judged(spec, Strategy(), scratch, logs, verifiers)
    verifier = verifiers[-1]
    while spot := verifier.blind_spot():
        print_stderr(f"{spot.hides} The script is started again, {spot.launch}.")
        changed = dataclasses.replace(strategy, in_float32=True, unclipped=spot.unclipped, with_control=False)
        config = dataclasses.replace(spec.config, steps=int(min(spec.config.steps, spot.most_steps)))
        further: list[TwinVerifier] = []
        failure = None
        try:
            folder = logs / ("unclipped" if spot.unclipped else "float32")
            _launch_until_judged(dataclasses.replace(spec, config=config), changed, scratch, folder, further)
        except RunFailure as error:
            failure = format_error(error)
        verifier.look_behind(spot, further[-1], failure)


def _launch_until_judged(
    spec: ScriptSpec, strategy: Strategy, scratch: Path, logs: Path, verifiers: list[TwinVerifier]
) -> Strategy:
    """Returns the strategy that the script turned out to need. Each launch adds its verifier."""
    config = spec.config
    logs.mkdir()
    while True:
        verifiers.append(verifier := TwinVerifier(config.expected_causes))
        try:
            with launched(spec, strategy, scratch, logs) as launch, progress("Checking") as advance:
                Supervisor(launch, verifier).run(config.steps, advance)
            return strategy
        except Unprepared:
            print_stderr(_FOR_ITS_FILES)
        except (Relaunch, NeedsControl) as need:
            changes = need.args[0] if isinstance(need, Relaunch) else {"with_control": True}
            strategy = dataclasses.replace(strategy, **changes)
            print_stderr(" ".join(_WHY_AGAIN[change] for change in changes))
        for log in logs.iterdir():
            log.unlink()


def _filled_in(record: Record, spec: ScriptSpec, verifier: TwinVerifier) -> Record:
    finding, summary = verifier.finding(), verifier.summary(anonymize(list(spec.script)))
    return dataclasses.replace(
        record,
        world_size=verifier.world_size or record.world_size,
        verdict=verifier.verdict() if record.status == Status.OK else Verdict.UNCHECKED,
        finding=finding and dataclasses.replace(finding, message=anonymize(finding.message)),
        notes=anonymize([*verifier.notes(), *summary.stand_ins, *record.notes]),
        steps=verifier.steps,
        script=dataclasses.replace(summary, kept_apart=["/"] if spec.preparations else []),
    )


def _gpus_for(config: CheckConfig) -> tuple[list[Gpu], list[str]]:
    """One for each rank, one for all, or none; and why any that is there goes unused."""
    visible = [] if config.device == "cpu" else visible_gpus()
    # The twin shares the first.
    usable = [gpu for gpu in visible if not (gpu.obstacle or gpu.is_exclusive)]
    if len(usable) >= config.ranks:
        return usable[: config.ranks], []
    if usable and config.device == "cuda":
        return usable[:1], []
    if usable:
        return [], [
            f"device=auto took the CPU: ranks={config.ranks} needs a GPU for each, and torch can use "
            f"{plural(len(usable), 'GPU')} here. With device=cuda the ranks share one, over gloo."
        ]
    obstacle = visible[0].obstacle or f"{visible[0].name} takes only one process" if visible else ""
    if config.device == "cuda":
        raise BadInput(f"device=cuda cannot be used: {obstacle or 'torch finds no GPU'}. Use device=cpu.")
    return [], [f"device=auto took the CPU: {obstacle}."] if obstacle else []


def _try_sandbox(config: CheckConfig, scratch: Path) -> Preparations | None:
    """Return what a sandbox starts with, or None if there can be none and the user does without."""
    preparations = Preparations()
    preparations.allow_writing_below(Path.cwd())
    shared, layers = (Path(tempfile.mkdtemp(dir=scratch)).resolve() for _ in range(2))
    try:
        with sandboxed(shared, layers, Preparations(), config.network):
            return preparations
    except OSError as error:
        if error.errno in DISK_FULL and shutil.disk_usage(scratch).free < _BYTES_FOR_A_SANDBOX:
            raise BadInput(
                f"The disk that holds {scratch.parent} is full. Set TMPDIR to a folder with more room."
            ) from error
        problem = (
            f"The kernel allows no sandbox here ({error.strerror}). The script would run several times, and "
            "could overwrite checkpoints or upload what it trains."
        )
    finally:
        remove_tree(layers)
    if config.in_place:
        return None
    if sys.stdin.isatty() and sys.stderr.isatty():
        print_stderr(problem)
        if Confirm.ask("Run it all the same?", default=False, console=Console(stderr=True)):
            return None
    raise BadInput(f"{problem} Run the check in a copy of the folder, with in_place=true.")
