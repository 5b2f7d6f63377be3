"""`python -m bench network`: a run's ranks measure their cluster in place of training."""

import dataclasses
import itertools
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

import torch

from bench import records
from bench.config.fields import to_fields
from bench.config.schema import NETWORK_KEYS
from bench.errors import listed, plural
from bench.harness.workloads.workload import take_device
from bench.launch.deployment import Deployment
from bench.launch.folder import locked_folder
from bench.launch.launcher import Launcher
from bench.launch.processes import WorkerPipe
from bench.launch.recording import LEAST_SHARE_OF_RATE
from bench.launch.spec import RunSpec
from bench.launch.worker import process_group
from bench.network import compute, outliers
from bench.network.collectives import measure_collectives
from bench.network.links import measure_links
from bench.network.schedule import rounds
from bench.network.wire import Wire
from bench.records import Outlier
from bench.records.network import Collective, Host, Links, NetworkRecord
from bench.records.privacy import anonymize
from bench.system import environment
from bench.system.collectives import all_gather_object
from bench.system.progress import progress

_MOST_PAIRS_NAMED = 3


@dataclass(frozen=True)
class _Measured:
    hostnames: list[str]  # by rank
    speeds: list[float]  # likewise; none if they would mean nothing
    links: Links
    collectives: list[Collective]


def run_network_test(spec: RunSpec, folder: Path, launcher: Launcher) -> NetworkRecord:
    spec, started = dataclasses.replace(spec, tests_network=True), datetime.now(UTC)
    parts, done = len(list(rounds(len(spec.hosts)))) + 2, itertools.count(1)
    results: list[_Measured] = []
    with _locked(folder), launcher.deploy(spec) as deployment:
        with progress("Measuring") as advance:

            def receive(message: object) -> None:
                if isinstance(message, _Measured):
                    results.append(message)
                elif isinstance(message, str):
                    advance(next(done), parts, message)

            worker = partial(run_network_worker, spec, deployment)
            deployment.run(worker, folder / records.LOGS, spec.config.timeout, receive)
        record = _judged(spec, deployment, results[0], started)
        record.write(folder)
    return record


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A test that fails leaves its logs, and no empty record."""
    with locked_folder(folder, records.NETWORK, resume=False):
        try:
            yield
        finally:
            if not (folder / records.NETWORK).stat().st_size:
                (folder / records.NETWORK).unlink()


def run_network_worker(spec: RunSpec, deployment: Deployment, rank: int, send: WorkerPipe) -> None:
    def finished(part: str) -> None:
        send(None if rank else part)

    torch.set_num_threads(spec.config.threads)
    take_device(spec.config, spec.workload, spec.placement.uuid_of(rank))
    with process_group(spec, deployment, rank):
        send.entering("network")
        wire = Wire(spec.placement.transport)
        speeds = [] if _why_not_compute(spec) else _speeds(spec, rank)
        finished("compute")
        links = measure_links(wire, spec.worker_hosts, partial(finished, "pairs of hosts"))
        collectives = list(measure_collectives(wire, send))
        finished("collectives")
        measured = _Measured(all_gather_object(socket.gethostname()), speeds, links, collectives)
        send(None if rank else measured)


def _speeds(spec: RunSpec, rank: int) -> list[float]:
    """Collective. Of all ranks."""
    if not (timeline := spec.workload.timeline):
        return compute.confirmed(partial(compute.flops, torch.device(spec.placement.device)))
    slowness = [1, *(change.times for change in spec.pace_changes if change.rank == rank)][-1]
    pace = compute.calls_per_second(partial(time.sleep, slowness * timeline.seconds))
    return all_gather_object(timeline.samples * pace)


def _why_not_compute(spec: RunSpec) -> str | None:
    placement = spec.placement
    if spec.config.paced:
        return None
    if placement.gpus:
        return "ranks share a GPU" if placement.shares_gpus else None
    places = zip(placement.machines, spec.worker_hosts, strict=True)
    users = {(machine.id, core, host) for machine, host in places for core in machine.cores}
    if len(users) > len({(machine, core) for machine, core, _ in users}):
        return "the hosts share cores"
    busy, cores = placement.crowding(spec.config.threads)
    return f"{busy} busy threads would share {plural(cores, 'core')}" if busy > cores else None


def _why_not_links(deployment: Deployment) -> str | None:
    if len(set(deployment.addresses)) == 1:
        return "the nodes are all on one machine, and talk over loopback"
    if len(deployment.addresses) < outliers.LEAST_HOSTS:
        return "between two hosts a slow link could be either's, so add a third"
    return None


def _judged(spec: RunSpec, deployment: Deployment, measured: _Measured, started: datetime) -> NetworkRecord:
    links, hosts = measured.links, range(len(spec.hosts))
    names = [measured.hostnames[spec.worker_hosts.index(host)] for host in hosts]
    names = names if len(set(names)) == len(names) > 1 else spec.hosts
    why_not_links, why_not_compute = _why_not_links(deployment), _why_not_compute(spec)
    found = [] if why_not_links else outliers.link_outliers(links, names)
    if not why_not_compute:
        found += outliers.compute_outliers(measured.speeds, spec.worker_hosts, names)
    reasons = {"link": why_not_links, "latency": why_not_links, "compute": why_not_compute}
    bad_paths = {} if why_not_links else outliers.bad_paths(links, found)
    notes = [*_on_paths(bad_paths, names), *spec.placement.notes, *_on_emulation(spec, links, found)]
    fields = to_fields(spec.config)
    return NetworkRecord(
        config=anonymize({key: fields[key] for key in NETWORK_KEYS}),
        environment=environment.machine()
        | {
            "launcher": spec.placement.launcher,
            "gpus": [gpu.name for gpu in dict.fromkeys(spec.placement.gpus)],
            "settings": environment.settings(deployment.inherited_environment()),
        },
        started=started.isoformat(timespec="seconds"),
        origin=spec.origin,
        transport=spec.placement.transport,
        hosts=[_host(host, names[host], spec.worker_hosts, measured) for host in hosts],
        outliers=found,
        unchecked={what: reason for what, reason in reasons.items() if reason},
        links=links,
        collectives=measured.collectives,
        notes=[*notes, *_on_transport(spec.placement.transport)],
    )


def _host(host: int, name: str, worker_hosts: Sequence[int], measured: _Measured) -> Host:
    def typical(values: Iterable[float | None]) -> float | None:
        return median(known) if (known := [value for value in values if value is not None]) else None

    rates = measured.links.bits_per_second
    return Host(
        host,
        name,
        worker_hosts.count(host),
        typical(rates[host]),
        typical(row[host] for row in rates),
        typical(measured.links.latency[host]),
        [speed for speed, where in zip(measured.speeds, worker_hosts, strict=False) if where == host],
    )


def _on_paths(bad: Mapping[str, outliers.Costs], names: Sequence[str]) -> Iterator[str]:
    for what, paths in bad.items():
        worst, typical = sorted(paths, key=lambda pair: -paths[pair]), median(paths.values())
        named = listed(f"{names[source]} to {names[target]}" for source, target in worst[:_MOST_PAIRS_NAMED])
        size = (
            f"{1 / typical:.2f} of the bandwidth" if what == "link" else f"{typical:,.1f} times the latency"
        )
        yield (
            f"The network is uneven: {len(paths)} of its {len(names) * (len(names) - 1)} paths have "
            f"about {size} of a host's best, above all {named}. Look at the matrix, and at the switches "
            "between them."
        )


def _on_transport(transport: str) -> Iterator[str]:
    if transport == "gloo":
        yield "gloo makes a reduce-scatter of all-reduces, so expect half the bus bandwidth of the other two."


def _on_emulation(spec: RunSpec, links: Links, found: Sequence[Outlier]) -> Iterator[str]:
    delayed = {outlier.host for outlier in found if outlier.what == "latency"}
    shares = [
        rate / min(spec.links[source].bits_per_second, spec.links[target].bits_per_second)
        for source, row in enumerate(links.bits_per_second if spec.links else ())
        for target, rate in enumerate(row)
        if rate and delayed.isdisjoint((source, target))
    ]
    if shares and (share := median(shares)) < LEAST_SHARE_OF_RATE:
        yield (
            f"The emulated links carried only {share:.0%} of their rate. This machine is too slow or busy "
            "for them, and a slow link may go unseen. Use a lower rate."
        )
