"""One run, from its first record to its last."""

import dataclasses
import math
import os
import shlex
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import records
from bench.errors import RunFailure
from bench.launch import environment
from bench.launch.job import Job
from bench.launch.processes import Process, run_processes, stop_signals_held
from bench.launch.topology import local_site, processes_of
from bench.launch.worker import Learned, work
from bench.progress import progress
from bench.records import Record, Status, StepRow, Verdict


def execute(job: Job, folder: Path, title: str = "Training") -> Record:
    """Run `job` into `folder`. A failure or an interruption is the record's status, not an exception."""
    built = job.backend.runtime.prepare(job.config) if job.backend.runtime else {}
    learned: dict[str, Any] = {}
    with local_site(job) as site, progress(title) as advance:
        processes = processes_of(job, site, partial(work, job, site, folder))
        record = _opening_record(job, processes[-1], built)

        def receive(message: object) -> None:
            if isinstance(message, StepRow):
                advance(message.step + 1, job.plan.total_steps, f"loss {message.loss:.4f}")
            elif isinstance(message, Learned):
                learned.update(message.fields)

        records.claim(folder)
        try:
            with stop_signals_held():
                records.append_steps(folder)
                records.write_record(folder, record)
            run_processes(processes, folder / records.LOGS, job.config.timeout, receive)
        except KeyboardInterrupt:
            learned["status"] = Status.INTERRUPTED
        except (RunFailure, OSError) as failure:
            learned |= {"status": Status.FAILED, "error": environment.without_home(str(failure))}
        with stop_signals_held():
            record = _closed(record, learned, folder)
            records.write_record(folder, record)
    return record


def describe(job: Job) -> list[str]:
    """The processes that `execute` would start, one a line."""
    nodes = [node for node, ranks in enumerate(job.config.ranks_per_node) for _ in range(ranks)]
    with local_site(job) as site:
        processes = processes_of(job, site, lambda rank, send: None)
    lines, ranks = [], iter(nodes)
    for process in processes:
        variables = shlex.join(f"{name}={value}" for name, value in process.environment.items())
        if callable(process.body):
            played = f"all {len(nodes)} ranks" if job.backend.single_process else f"node {next(ranks)}"
            what = f"forked worker for {played}, {job.config.threads} thread(s), {job.plan.total_steps} steps"
        else:
            what = shlex.join(process.body)
        lines.append(f"{process.name:<10} {what}\n{'':<10} {variables}")
    return lines


def _opening_record(job: Job, worker: Process, built: dict[str, Any]) -> Record:
    config, images = job.config, job.workload.images
    notes = []
    if (busy := job.processes * config.threads) > (cores := environment.usable_cores()):
        notes.append(f"{busy} busy threads shared {cores} cores: the speed is the CPU's, not the backend's.")
    if config.pin_memory and not torch.cuda.device_count():
        notes.append("pin_memory=true had no effect: pinning needs an accelerator.")
    return Record(
        config=environment.without_home(dataclasses.asdict(config) | {"experiment": config.experiment.name}),
        environment=environment.machine()
        | {
            "device": "cpu",
            "threads": config.threads,
            "servers": job.servers,
            "data": {"sha256": images.sha256, "train": len(images.train), "test": len(images.test)},
            "settings": environment.settings({**os.environ, **worker.environment}),
            "byteps": None,
        }
        | built,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        world_size=config.world_size,
        notes=notes,
    )


def _closed(record: Record, learned: dict[str, Any], folder: Path) -> Record:
    steps = records.read_steps(folder)
    fields: dict[str, Any] = learned | {"notes": learned.get("notes", []) + record.notes, "steps": len(steps)}
    if len(steps):
        last = steps[steps["epoch"] == steps["epoch"].iloc[-1]]
        loss = float((last["loss"] * last["samples"]).sum(skipna=False) / last["samples"].sum())
        fields["loss"] = loss if math.isfinite(loss) else None
    if len(timed := steps[steps["timed"] == 1]):
        seconds = float(timed["seconds"].median())
        speed = float(timed["samples"].median()) / seconds
        fields |= {"steps_timed": len(timed), "step_seconds": seconds, "samples_per_second": speed}
    if fields["status"] != Status.OK and not fields.get("finding"):
        fields["verdict"] = Verdict.UNCHECKED
    return dataclasses.replace(record, **fields)
