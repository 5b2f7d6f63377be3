"""One run, from its first record to its last."""

import dataclasses
import json
import shlex
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from bench import records
from bench.errors import RunFailure
from bench.launch import environment
from bench.launch.emulated.network import emulated_network
from bench.launch.emulated.probe import measure
from bench.launch.job import Job
from bench.launch.processes import run_processes, stop_signals_held
from bench.launch.recording import closing_record, opening_record
from bench.launch.topology import processes_of, site_of
from bench.launch.worker import Learned, work
from bench.progress import progress
from bench.records import Record, Status, StepRow


def execute(job: Job, folder: Path, title: str = "Training") -> Record:
    """Run `job` into `folder`. A failure or an interruption is the record's status, not an exception."""
    built = job.backend.runtime.prepare(job.config) if job.backend.runtime else {}
    learned: dict[str, Any] = {}
    cluster = emulated_network(job.links) if job.links else nullcontext()
    with site_of(job) as site, cluster as network, progress(title) as advance:
        processes = processes_of(job, site, partial(work, job, site, network, folder), network)
        record = opening_record(job, processes[-1].environment, built)

        def receive(message: object) -> None:
            if isinstance(message, StepRow):
                detail = "" if job.workload.timeline else f"loss {message.loss:.4f}"
                advance(message.step + 1, job.plan.total_steps, detail)
            elif isinstance(message, Learned):
                learned.update(message.fields)

        records.claim(folder)
        try:
            with stop_signals_held():
                records.append_steps(folder)
                records.write_record(folder, record)
            if job.config.paced and job.workload.timeline:
                (folder / records.TIMELINE).write_text(json.dumps(dataclasses.asdict(job.workload.timeline)))
            if network:
                learned["links"], before = measure(network), network.traffic()
            run_processes(processes, folder / records.LOGS, job.config.timeout, receive)
            if network:
                learned["links"] = [
                    dataclasses.replace(link, bytes_sent=end[0] - start[0], bytes_received=end[1] - start[1])
                    for link, start, end in zip(learned["links"], before, network.traffic(), strict=True)
                ]
        except KeyboardInterrupt:
            learned["status"] = Status.INTERRUPTED
        except (RunFailure, OSError) as failure:
            learned |= {"status": Status.FAILED, "error": environment.without_home(str(failure))}
        with stop_signals_held():
            record = closing_record(job, record, learned, records.read_steps(folder))
            records.write_record(folder, record)
    return record


def describe(job: Job) -> list[str]:
    """The links and processes that `execute` would start."""
    with site_of(job) as site:
        processes = processes_of(job, site, lambda rank, send: None)
    lines = [
        f"{'link':<10} {link.host}: {link.bits_per_second / 1e6:g} Mbit/s, {1000 * link.delay:g} ms"
        for link in job.links
    ]
    nodes = iter(job.worker_hosts)
    for process in processes:
        variables = shlex.join(f"{name}={value}" for name, value in process.environment.items())
        if callable(process.body):
            played = (
                f"all {job.config.world_size} ranks" if job.backend.single_process else f"node {next(nodes)}"
            )
            what = f"forked worker for {played}, {job.config.threads} thread(s), {job.plan.total_steps} steps"
        else:
            what = shlex.join(process.body)
        lines.append(f"{process.name:<10} {what}\n{'':<10} {variables}")
    return lines
