"""Carries out one run, from its first record to its last.

Rank 0 sends the record's fields as they become known, and the launcher collects them in `updates`. So a run
that fails or is interrupted keeps what it had found out by then.
"""

import dataclasses
import json
import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import records
from bench.config.fields import to_fields
from bench.errors import format_error, plural
from bench.harness import checkpoint
from bench.harness.preflight.child import in_trial
from bench.harness.reporting import Progress, RecordUpdate
from bench.launch.deployment import Deployment, Launcher
from bench.launch.folder import attempt, locked_folder
from bench.launch.recording import (
    closing_record,
    opening_record,
    resumed_record,
    samples_of_first_worker,
    timed_steps,
)
from bench.launch.script_run.attempts import train_script
from bench.launch.spec import RunSpec, ScriptSpec, Spec
from bench.launch.worker import run_worker
from bench.records import Record, Status, WholeBatch
from bench.records.privacy import hide_arguments, without_secrets
from bench.records.timeline import Timeline
from bench.report.summary import format_reading
from bench.system.console import discard_output, print_stderr, progress
from bench.system.environment import OtherPrograms
from bench.system.signals import stop_signals_deferred
from bench.verify.whole_batch import compare_with_whole_batch

# The runs of a sweep mostly have the same first step.
_compared: dict[str, WholeBatch] = {}


def execute(
    spec: Spec,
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
        compared = _compare_first_step(spec) if isinstance(spec, RunSpec) else None
        with launcher.deploy(spec) as deployment:
            record = opening_record(spec, deployment, built, compared)
            if before:
                record = resumed_record(before, record, spec.steps.start)
                print_stderr(f"Resuming from step {spec.steps.start}")
            records.truncate_steps(folder, spec.steps.start)
            updates: dict[str, Any] = {}
            others = OtherPrograms()
            train = partial(_train, spec, deployment, folder, title, updates, others)
            status, error = attempt(folder, record, train)
            with stop_signals_deferred():
                if error and "shift" in updates:  # a shift is recorded only once training is over
                    note = f"The test of the links after the run failed: {error}"
                    updates["notes"] = [*updates.get("notes", []), note]
                elif status != Status.OK:
                    updates |= {"status": status, "error": error}
                timeline = updates.pop("timeline", None)
                steps = records.read_steps(folder)
                record = closing_record(spec, record, updates, steps, others.cores)
                records.write_record(folder, record)
                if timeline and record.phases and record.status == Status.OK:
                    # The timeline of one pass is scaled to take as long as the run's median pass did.
                    scale = timeline.samples / samples_of_first_worker(spec, timed_steps(spec, steps))
                    data, forward, backward = (scale * record.phases[p]["p50"] for p in records.PHASES[:3])
                    _write_timeline(folder, timeline.taking(data + forward, backward))
    return record


def _train(
    spec: Spec,
    deployment: Deployment,
    folder: Path,
    title: str,
    updates: dict[str, Any],
    others: OtherPrograms,
) -> None:
    """Run the workers and show their progress. Add the record's fields to `updates` as they become known."""
    records.append_steps(folder)
    if spec.config.paced and spec.timeline:
        _write_timeline(folder, spec.timeline)
    network = deployment.network if spec.links else None
    if network:
        updates["links"] = network.measure()
        before = network.traffic()
    with progress(title) as advance:

        def receive(message: object) -> None:
            if isinstance(message, Progress):
                if not spec.is_on_a_cluster:  # whose other launchers' ranks would pass for other programs
                    others.sample()
                done = message.row.step + 1
                total = max(done, round(done / message.share))  # a forecast, in an adaptive run
                advance(done, total, "" if spec.is_mock else f"loss {message.row.loss:.4f}")
            elif isinstance(message, RecordUpdate):
                updates.update(message.fields)
                for reading in message.fields.get("readings", [])[-1:]:
                    print_stderr(format_reading(reading))

        if isinstance(spec, ScriptSpec):
            train_script(spec, deployment, folder, receive)
        else:
            assert isinstance(spec, RunSpec)
            worker = partial(run_worker, spec, deployment, folder)
            deployment.run(worker, folder / records.LOGS, spec.config.timeout, receive)
    if network:
        updates["links"] = [
            dataclasses.replace(link, bytes_sent=end[0] - start[0], bytes_received=end[1] - start[1])
            for link, start, end in zip(updates["links"], before, network.traffic(), strict=True)
        ]


def _compare_first_step(spec: RunSpec) -> WholeBatch | None:
    """Compare the first step with one pass over its batch, in a child, before the ranks take their memory.

    Return None where there is nothing to compare, or nothing is to be checked.
    """
    config, workload, step = spec.config, spec.workload, spec.plan.step(0)
    if config.check == "none" or workload.timeline or len(step.batches) == 1:
        return None

    def compare() -> WholeBatch:
        for stream in (1, 2):  # the ranks' logs will have what the model prints
            discard_output(stream)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        return compare_with_whole_batch(workload, step, config.seed)

    batches = sorted((batch.position, batch.seed, batch.indices.tolist()) for batch in step.batches)
    work = (config.model, config.loss, config.seed, config.dtype, config.augment, config.dataset, spec.code)
    key = repr((work, workload.data.sha256, workload.device.name, batches))
    if key not in _compared:
        try:
            _compared[key] = in_trial(config, workload, spec.placement.uuid_of(0), compare)
        except Exception as error:  # such as a model that has no loss in eval mode. It may still train
            return WholeBatch(step.samples, None, f"it failed with {format_error(error).rstrip('.')}")
    return _compared[key]


def _write_timeline(folder: Path, timeline: Timeline) -> None:
    records.write_atomically(folder / records.TIMELINE, json.dumps(dataclasses.asdict(timeline)).encode())


def describe(spec: Spec, launcher: Launcher) -> list[str]:
    """Return a dry run's lines: the links and the processes that `execute` would start."""
    with launcher.deploy(spec) as deployment:
        processes = deployment.processes()
    lines = [
        f"{'link':<10} {link.host}: {link.bits_per_second / 1e6:g} Mbit/s, {1000 * link.delay:g} ms"
        for link in spec.links
    ]
    config = spec.config
    for process in processes:
        played = f"all {config.world_size} ranks" if spec.backend.single_process else f"node {process.host}"
        if config.script and callable(process.body):
            words = shlex.join(without_secrets(config.script))
            what = (
                f"starts {plural(config.world_size, 'rank')} in a sandbox, for {config.steps} steps: {words}"
            )
        elif callable(process.body):
            what = f"forked worker for {played}, {config.threads} thread(s), {spec.steps.stop} steps"
        else:
            what = shlex.join(process.body)
        variables = shlex.join(f"{name}={value}" for name, value in process.environment.items())
        lines.append(f"{process.name:<10} {what}\n{'':<10} {variables}")
    return lines
