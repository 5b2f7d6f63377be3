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
from bench.launch.emulated.probe import measure
from bench.launch.folder import held, room_kept
from bench.launch.launcher import Launcher, Venue
from bench.launch.recording import closing_record, opening_record, resumed_record
from bench.launch.spec import RunSpec
from bench.launch.supervision import run_processes
from bench.launch.topology import processes_of
from bench.launch.worker import Learned, Progress, work
from bench.records import Record, Status
from bench.records.privacy import TEMPLATES, anonymous, templates
from bench.records.timeline import Timeline
from bench.report.summary import of_reading
from bench.system.progress import print_stderr, progress
from bench.system.signals import stop_signals_held
from bench.training import checkpoint


def execute(
    spec: RunSpec,
    folder: Path,
    title: str = "Training",
    launcher: Launcher | None = None,
    resume: bool = False,
) -> Record:
    """Run `job` into `folder`. A failure or an interruption is the record's status, not an exception."""
    launcher = launcher or Launcher()
    built = launcher.build(spec)
    with held(folder, records.STEPS, again=resume):
        before = records.read_record(folder) if (folder / records.RECORD).exists() else None
        if before and before.is_finished:
            return before
        spec = spec.from_step(checkpoint.first_step(folder))
        with launcher.venue(spec) as venue:
            record = opening_record(spec, venue.site, built)
            if exact := templates(to_fields(spec.config)):
                record.environment[TEMPLATES] = exact
            if before:
                record = resumed_record(before, record, spec.plan.first_step)
                print_stderr(f"Carrying on from step {spec.plan.first_step}")
            records.keep_steps(folder, spec.plan.first_step)
            learned: dict[str, Any] = {}
            try:
                with room_kept(folder):  # first, so that a record that says `running` can always be closed
                    with stop_signals_held():
                        records.write_record(folder, record)
                        records.append_steps(folder)
                    _train(spec, venue, folder, title, learned)
            except KeyboardInterrupt:
                learned["status"] = Status.INTERRUPTED
            except (RunFailure, OSError) as failure:
                learned |= {"status": Status.FAILED, "error": anonymous(format_error(failure))}
            with stop_signals_held():
                timeline = learned.pop("timeline", None)
                record = closing_record(spec, record, learned, records.read_steps(folder))
                records.write_record(folder, record)
                if timeline and record.phases and record.status == Status.OK:
                    _write_timeline(folder, _at_the_runs_speed(timeline, spec, record))
    return record


def _train(spec: RunSpec, venue: Venue, folder: Path, title: str, learned: dict[str, Any]) -> None:
    """Adds the record's fields to `learned` as they become known."""
    site, network = venue.site, venue.network
    if spec.config.paced and spec.workload.timeline:
        _write_timeline(folder, spec.workload.timeline)
    if network:
        learned["links"], before = measure(network), network.traffic()
    worker = partial(work, spec, site, network, folder)
    processes = processes_of(spec.backend.runtime, site, worker, network, venue.share)
    hosts = list(zip(site.addresses, spec.hosts, strict=True))
    with progress(title) as advance:

        def receive(message: object) -> None:
            if isinstance(message, Progress):
                done, detail = (
                    message.row.step + 1,
                    "" if spec.workload.timeline else f"loss {message.row.loss:.4f}",
                )
                # An adaptive run's total is a forecast.
                advance(done, max(done, round(done / message.share)), detail)
            elif isinstance(message, Learned):
                learned.update(message.fields)
                for reading in message.fields.get("readings", [])[-1:]:
                    print_stderr(of_reading(reading))

        run_processes(processes, folder / records.LOGS, spec.config.timeout, receive, venue.elsewhere, hosts)
    if network:
        learned["links"] = [
            dataclasses.replace(link, bytes_sent=end[0] - start[0], bytes_received=end[1] - start[1])
            for link, start, end in zip(learned["links"], before, network.traffic(), strict=True)
        ]


def _at_the_runs_speed(timeline: Timeline, spec: RunSpec, record: Record) -> Timeline:
    samples = sum(len(batch.indices) for batch in spec.plan.step(0).micro_batches(spec.ranks_of(0)))
    data, forward, backward = (
        record.phases[p]["p50"] * timeline.samples / samples for p in records.PHASES[:3]
    )
    return timeline.taking(data + forward, backward)


def _write_timeline(folder: Path, timeline: Timeline) -> None:
    records.write_atomically(folder / records.TIMELINE, json.dumps(dataclasses.asdict(timeline)).encode())


def describe(spec: RunSpec, launcher: Launcher) -> list[str]:
    """The links and processes that `execute` would start."""
    with launcher.venue(spec) as venue:
        processes = processes_of(spec.backend.runtime, venue.site, lambda rank, send: None)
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
