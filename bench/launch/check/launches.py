"""Carries out one check of a script, from its first record to its last.

What a script needs shows only once it runs, so it is launched again until its `LaunchStrategy` suits it.
Unless its gradient is then known to be wrong, it is launched once more for each thing that could have hidden
a mistake.
"""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from bench import records
from bench.config.check import DEFAULT_RANKS, CheckConfig
from bench.errors import BadInput, RunFailure, format_error
from bench.launch.check import blame
from bench.launch.check.judging import Referee
from bench.launch.folder import attempt, locked_folder, new_folder
from bench.launch.script.devices import choose_devices
from bench.launch.script.launch import FOR_ITS_FILES, NeedsBuild, Relaunch, Role, Script, try_sandbox
from bench.launch.script.starting import launched
from bench.parallel.own_scripts import build_of
from bench.records import Record, Status, Verdict
from bench.records.privacy import anonymize, hide_arguments, hide_words
from bench.system import environment
from bench.system.console import print_stderr, progress
from bench.system.scratch import scratch_folder
from bench.system.signals import stop_signals_deferred
from bench.verify.ledger import Doubt
from bench.verify.twin.protocol import LaunchStrategy, Side
from bench.verify.twin.verifier import TwinVerifier

_LISTENER = "bench.verify.twin.listener:install"
_WITHOUT_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}  # its coarse rounding would hide mistakes
_WHY_AGAIN = {
    "interleaved": "As one process the script makes more backward passes, so it is started again for that.",
    "sees_all_gpus": "As one process the script ends at once. It is started again, in case it counts GPUs.",
    "byteps_archive": "The script needs BytePS. That is built outside its sandbox, and it is started again.",
    "with_control": "A gradient differs. The script is started again, to measure what rounding can do to it.",
}


def check_script(config: CheckConfig, command: Sequence[str]) -> tuple[Path, Record]:
    """Check a script, and return its folder and its record. A failure or an interruption is not raised."""
    hide_arguments([*shlex.split(config.twin_args), config.label])
    hide_words(command)
    ranks = config.ranks or DEFAULT_RANKS
    devices = choose_devices(config.device, ranks)
    with scratch_folder(for_sockets=False) as scratch:
        preparations = try_sandbox(scratch, config.network, config.in_place)
        script = Script(command, ranks, devices, config.timeout, config.network, preparations, scratch)
        script = replace(script, insists_on_ranks=config.ranks is not None, device=config.device)
        folder = new_folder(config.out, "check")
        with locked_folder(folder, records.RECORD, resume=False):
            record = Record(
                config=anonymize(asdict(config)),
                environment=environment.machine(),
                started=datetime.now(UTC).isoformat(timespec="seconds"),
                world_size=ranks,
            )
            check = _Check(config, script, LaunchStrategy(), folder / records.LOGS)
            status, error = attempt(folder, check.filled_in(check.placed(record)), check.run)
            with stop_signals_deferred():
                record = check.filled_in(check.placed(replace(record, status=status, error=error)))
                records.write_record(folder, record)
    return folder, record


class _Check:
    """The launches that give one verdict. It keeps the strategy and the verifier of the latest."""

    def __init__(self, config: CheckConfig, script: Script, strategy: LaunchStrategy, logs: Path) -> None:
        self._config = config
        self._script = script
        self._strategy = strategy
        self._logs = logs
        self.verifier = TwinVerifier(config.expected_causes)

    def run(self) -> None:
        """Give the verdict. An error in our own code leaves it `unchecked`, and keeps any findings."""
        try:
            self._judge()
        except (RunFailure, BadInput, OSError):
            raise
        except Exception as error:
            self.verifier.ledger.add(Doubt(blame.in_launcher(error, self._logs)))

    def _judge(self) -> None:
        """Judge the script as it is written, and then look behind each of its blind spots."""
        self.launch_until_judged()
        while spot := self.verifier.blind_spot():
            print_stderr(f"{spot.hides} The script is started again, {spot.launch}.")
            further = _Check(
                replace(self._config, steps=int(min(self._config.steps, spot.most_steps))),
                self._script,
                replace(self._strategy, in_float32=True, unclipped=spot.unclipped, with_control=False),
                self._logs / ("unclipped" if spot.unclipped else "float32"),
            )
            failure = None
            try:
                further.launch_until_judged()
            except RunFailure as error:
                failure = format_error(error)
            self.verifier.look_behind(spot, further.verifier, failure)

    def launch_until_judged(self) -> None:
        """Launch the script, and again with a new verifier for as long as it asks for another launch."""
        while True:
            try:
                with (
                    launched(self._script, self._roles(), self._logs) as launch,
                    progress("Checking") as advance,
                ):
                    self._script = launch.script
                    Referee(launch, self._strategy, self.verifier, self._config.steps).run(advance)
                return
            except Relaunch as need:
                reasons = " ".join(_WHY_AGAIN[change] for change in need.changes)
                print_stderr(need.reason or reasons or FOR_ITS_FILES)
                self._strategy = replace(self._strategy, **need.changes)
                self.verifier = TwinVerifier(self._config.expected_causes)
                if "byteps_archive" in need.changes:
                    _build("byteps", self._strategy.byteps_archive)
            except NeedsBuild as need:
                print_stderr(f"The script imports {need.package}. That is built, and it is started again.")
                self._script.route.builds[need.package] = str(_build(need.package))
                self.verifier = TwinVerifier(self._config.expected_causes)

    def placed(self, record: Record) -> Record:
        """Return the record with the ranks and the devices of the latest launch."""
        devices = self._script.devices
        facts = {"device": devices.kind, "gpus": [gpu.name for gpu in devices.gpus]}
        record = replace(record, environment=record.environment | facts, world_size=self._script.ranks)
        return replace(record, notes=list(devices.notes))

    def filled_in(self, record: Record) -> Record:
        """Return the record with all that the verifier has found so far."""
        verifier = self.verifier
        findings = [replace(found, message=anonymize(found.message)) for found in verifier.findings()]
        summary = verifier.summary(anonymize(list(self._script.command)))
        if summary.device and self._script.devices.kind == "simulated":
            summary = replace(summary, device=summary.device.replace("cuda", "simulated"))
        return replace(
            record,
            world_size=verifier.world_size or record.world_size,
            verdict=verifier.verdict() if record.status == Status.OK else Verdict.UNCHECKED,
            finding=findings[0] if findings else None,
            further_findings=findings[1:],
            notes=anonymize(list(dict.fromkeys([*verifier.notes(), *summary.stand_ins, *record.notes]))),
            steps=verifier.steps,
            script=replace(
                summary,
                doubts=anonymize(summary.doubts),
                kept_apart=["/"] if self._script.preparations else [],
            ),
        )

    def _roles(self) -> list[Role]:
        config, strategy = self._config, self._strategy

        def role(side: Side, arguments: Sequence[str] = ()) -> Role:
            settings = {"steps": config.steps, "strategy": asdict(strategy)}
            return Role(side, _LISTENER, settings, arguments, _WITHOUT_TF32, strategy.sees_all_gpus)

        twins = [Side.TWIN, Side.CONTROL] if strategy.with_control else [Side.TWIN]
        arguments = shlex.split(config.twin_args)
        return [role(Side.RANKS), *(role(twin, arguments) for twin in twins)]


def _build(package: str, archive: str | None = None) -> Path:
    """Build a library into the real cache. If that cannot be done, the script would fail of it too."""
    try:
        return build_of(package).ensure(archive)
    except BadInput as error:
        raise RunFailure(str(error)) from error
