"""One run, from its first record to its last."""

import dataclasses
import json
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from bench import records
from bench.config.fields import to_fields
from bench.errors import RunFailure, format_error
from bench.harness import checkpoint
from bench.harness.reporting import Progress, RecordUpdate
from bench.launch.deployment import Deployment
from bench.launch.emulated.probe import measure
from bench.launch.folder import locked_folder, reserved_space
from bench.launch.launcher import Launcher
from bench.launch.recording import closing_record, opening_record, resumed_record
from bench.launch.spec import RunSpec
from bench.launch.whole_batch import whole_batch
from bench.launch.worker import run_worker
from bench.records import Record, Status
from bench.records.privacy import TEMPLATES, anonymize, hide_arguments, templates
from bench.records.timeline import Timeline
from bench.report.summary import format_reading
from bench.system.load import OtherPrograms
from bench.system.progress import print_stderr, progress
from bench.system.signals import stop_signals_deferred


def execute(
    spec: RunSpec,
    folder: Path,
    title: str = "Training",
    launcher: Launcher | None = None,
    resume: bool = False,
) -> Record:
    """Run `spec` into `folder`. A failure or an interruption is the record's status, not an exception."""
    launcher = launcher or Launcher()
    hide_arguments([to_fields(spec.config)])
    built = launcher.build(spec)
    with locked_folder(folder, records.STEPS, resume=resume):
        before = records.read_record(folder) if (folder / records.RECORD).exists() else None
        if before and before.is_finished:
            return before
        spec = spec.from_step(checkpoint.first_step(folder))
        compared = whole_batch(spec)
        with launcher.deploy(spec) as deployment:
            record = opening_record(spec, deployment, built, compared)
            if exact := templates(to_fields(spec.config)):
                record.environment[TEMPLATES] = exact
            if before:
                record = resumed_record(before, record, spec.plan.first_step)
                print_stderr(f"Resuming from step {spec.plan.first_step}")
            records.truncate_steps(folder, spec.plan.first_step)
            updates: dict[str, Any] = {}
            others = OtherPrograms()
            try:
                with reserved_space(
                    folder
                ):  # first, so that a record that says `running` can always be closed
                    with stop_signals_deferred():
                        records.write_record(folder, record)
                        records.append_steps(folder)
                    _train(spec, deployment, folder, title, updates, others)
            except KeyboardInterrupt:
                updates["status"] = Status.INTERRUPTED
            except (RunFailure, OSError) as failure:
                updates |= _after(anonymize(format_error(failure)), updates)
            with stop_signals_deferred():
                timeline = updates.pop("timeline", None)
                record = closing_record(spec, record, updates, records.read_steps(folder), others.cores)
                records.write_record(folder, record)
                if timeline and record.phases and record.status == Status.OK:
                    _write_timeline(folder, _at_the_runs_speed(timeline, spec, record))
    return record


def _train(
    spec: RunSpec,
    deployment: Deployment,
    folder: Path,
    title: str,
    updates: dict[str, Any],
    others: OtherPrograms,
) -> None:
    """Adds the record's fields to `updates` as they become known."""
    network = deployment.network
    if spec.config.paced and spec.workload.timeline:
        _write_timeline(folder, spec.workload.timeline)
    if network:
        updates["links"], before = measure(network), network.traffic()
    # The ranks of a cluster's other launchers would pass for other programs.
    starts_all_ranks = spec.placement.launcher in ("local", "emulated")
    with progress(title) as advance:

        def receive(message: object) -> None:
            if isinstance(message, Progress):
                if starts_all_ranks:
                    others.sample()
                done, detail = (
                    message.row.step + 1,
                    "" if spec.workload.timeline else f"loss {message.row.loss:.4f}",
                )
                # An adaptive run's total is a forecast.
                advance(done, max(done, round(done / message.share)), detail)
            elif isinstance(message, RecordUpdate):
                updates.update(message.fields)
                for reading in message.fields.get("readings", [])[-1:]:
                    print_stderr(format_reading(reading))

        worker = partial(run_worker, spec, deployment, folder)
        deployment.run(worker, folder / records.LOGS, spec.config.timeout, receive)
    if network:
        updates["links"] = [
            dataclasses.replace(link, bytes_sent=end[0] - start[0], bytes_received=end[1] - start[1])
            for link, start, end in zip(updates["links"], before, network.traffic(), strict=True)
        ]


def _after(error: str, updates: dict[str, Any]) -> dict[str, Any]:
    if "shift" in updates:
        return {"notes": [*updates.get("notes", []), f"The test of the links after the run failed: {error}"]}
    return {"status": Status.FAILED, "error": error}


def _at_the_runs_speed(timeline: Timeline, spec: RunSpec, record: Record) -> Timeline:
    samples = sum(len(batch.indices) for batch in spec.plan.step(0).micro_batches(spec.ranks))
    data, forward, backward = (
        record.phases[p]["p50"] * timeline.samples / samples for p in records.PHASES[:3]
    )
    return timeline.taking(data + forward, backward)


def _write_timeline(folder: Path, timeline: Timeline) -> None:
    records.write_atomically(folder / records.TIMELINE, json.dumps(dataclasses.asdict(timeline)).encode())


def describe(spec: RunSpec, launcher: Launcher) -> list[str]:
    """The links and processes that `execute` would start."""
    with launcher.deploy(spec) as deployment:
        processes = deployment.processes()
    lines = [
        f"{'link':<10} {link.host}: {link.bits_per_second / 1e6:g} Mbit/s, {1000 * link.delay:g} ms"
        for link in spec.links
    ]
    for process in processes:
        variables = shlex.join(f"{name}={value}" for name, value in process.environment.items())
        if callable(process.body):
            played = (
                f"all {spec.config.world_size} ranks"
                if spec.backend.single_process
                else f"node {process.host}"
            )
            what = (
                f"forked worker for {played}, {spec.config.threads} thread(s), {spec.plan.total_steps} steps"
            )
        else:
            what = shlex.join(process.body)
        lines.append(f"{process.name:<10} {what}\n{'':<10} {variables}")
    return lines
