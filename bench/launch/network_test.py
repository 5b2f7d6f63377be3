"""Has a run's ranks measure their cluster, with the tools of `bench.network`.

`python -m bench network` does so in place of training, and writes network.json. A training run does a short
test of its links afterwards if the network slowed it down, to find out whose link it was.
"""

import itertools
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from bench import records
from bench.config.fields import to_fields
from bench.config.schema import NETWORK_KEYS
from bench.errors import listed, plural
from bench.harness.workloads.workload import take_device
from bench.launch.deployment import Deployment, Launcher, process_group
from bench.launch.emulation import LEAST_SHARE_OF_RATE
from bench.launch.folder import locked_folder
from bench.launch.processes import WorkerPipe
from bench.launch.recording import hosts_of, timed_steps
from bench.launch.spec import RunSpec, Spec
from bench.network import compute, outliers
from bench.network.collectives import measure_collectives
from bench.network.links import Wire, measure_links, rounds
from bench.records import Outlier, Shift
from bench.records.network import Host, Links, NetworkRecord
from bench.records.privacy import anonymize
from bench.report.speed import find_shift
from bench.system import environment
from bench.system.collectives import all_gather_object
from bench.system.console import progress

_MOST_PAIRS_NAMED = 3
# Enough for a sound host to meet another, even beside two bad ones and with a round to sit out.
_ROUNDS_AFTER_A_RUN = 4
# A link may measure this much faster than the slowdown implies, and still count as its cause.
_SLACK = 1.25


def run_network_test(spec: Spec, folder: Path, launcher: Launcher) -> NetworkRecord:
    """Measure the hosts of `spec`, and write the record into `folder`."""
    assert isinstance(spec, RunSpec)
    spec = replace(spec, tests_network=True)
    marker = folder / records.NETWORK
    with locked_folder(folder, marker.name, resume=False):
        try:
            with launcher.deploy(spec) as deployment:
                record = _measure(spec, deployment, folder)
                record.write(folder)
        finally:
            if not marker.stat().st_size:  # a test that fails leaves its logs, and no empty record
                marker.unlink()
    return record


def run_network_worker(spec: RunSpec, deployment: Deployment, rank: int, send: WorkerPipe) -> None:
    """Take part in the test as one rank. Rank 0 sends the name of each part that is done, and the figures."""

    def report(message: object) -> None:
        send(message if rank == 0 else None)

    torch.set_num_threads(spec.config.threads)
    take_device(spec.config, spec.workload, spec.placement.uuid_of(rank))
    with process_group(spec, deployment, rank):
        send.entering("network")
        wire = Wire(spec.placement.transport)
        speeds = [] if _why_not_compute(spec) else _speeds(spec, rank)
        report("compute")
        links = measure_links(wire, spec.worker_hosts, partial(report, "pairs of hosts"))
        collectives = list(measure_collectives(wire, send))
        report("collectives")
        report((all_gather_object(socket.gethostname()), speeds, links, collectives))


def _speeds(spec: RunSpec, rank: int) -> list[float]:
    """Return every rank's FLOP/s, or its samples a second if it is paced. All ranks must call it."""
    timeline = spec.workload.timeline
    if not timeline:
        return compute.confirmed(partial(compute.flops, torch.device(spec.placement.device)))
    slowness = [1, *(change.times for change in spec.pace_changes if change.rank == rank)][-1]
    pace = compute.calls_per_second(partial(time.sleep, slowness * timeline.seconds))
    return all_gather_object(timeline.samples * pace)


def _why_not_compute(spec: RunSpec) -> str | None:
    """Return why the ranks' speeds cannot be compared, or None if they can."""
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
    """Return why the hosts' links cannot be compared, or None if they can."""
    if len(set(deployment.addresses)) == 1:
        return "the nodes are all on one machine, and talk over loopback"
    if len(deployment.addresses) < outliers.LEAST_HOSTS:
        return "between two hosts a slow link could be either's, so add a third"
    return None


def _measure(spec: RunSpec, deployment: Deployment, folder: Path) -> NetworkRecord:
    """Run the test. Return its figures, the hosts that stand out, and what could not be judged."""
    started, placement = datetime.now(UTC), spec.placement
    parts = len(list(rounds(len(spec.hosts)))) + 2  # the compute and the collectives are one each
    done = itertools.count(1)
    figures: list[Any] = []
    with progress("Measuring") as advance:

        def receive(message: object) -> None:
            if isinstance(message, tuple):
                figures.extend(message)
            elif isinstance(message, str):
                advance(next(done), parts, message)

        worker = partial(run_network_worker, spec, deployment)
        deployment.run(worker, folder / records.LOGS, spec.config.timeout, receive)
    hostnames, speeds, links, collectives = figures

    names = [hostnames[spec.worker_hosts.index(host)] for host in range(len(spec.hosts))]
    if not len(set(names)) == len(names) > 1:
        names = spec.hosts
    why_not_links, why_not_compute = _why_not_links(deployment), _why_not_compute(spec)
    found, notes = [], []
    if not why_not_links:
        found += outliers.link_outliers(links, names)
        notes += [_on_paths(*bad, names) for bad in outliers.bad_paths(links, found).items()]
    if not why_not_compute:
        found += outliers.compute_outliers(speeds, spec.worker_hosts, names)
    notes += [*placement.notes, *_on_emulation(spec, links, found)]
    if placement.transport == "gloo":
        notes.append(
            "gloo makes a reduce-scatter of all-reduces, so expect half the bus bandwidth of the other two."
        )
    reasons = {"link": why_not_links, "latency": why_not_links, "compute": why_not_compute}
    fields = to_fields(spec.config)
    facts = {
        "launcher": placement.launcher,
        "gpus": [gpu.name for gpu in dict.fromkeys(placement.gpus)],
        "settings": environment.settings(deployment.inherited_environment()),
    }
    return NetworkRecord(
        config=anonymize({key: fields[key] for key in NETWORK_KEYS}),
        environment=environment.machine() | facts,
        started=started.isoformat(timespec="seconds"),
        origin=spec.origin,
        transport=placement.transport,
        hosts=[_host(host, name, spec.worker_hosts, links, speeds) for host, name in enumerate(names)],
        outliers=found,
        unchecked={what: reason for what, reason in reasons.items() if reason},
        links=links,
        collectives=collectives,
        notes=notes,
    )


def _host(host: int, name: str, worker_hosts: Sequence[int], links: Links, speeds: list[float]) -> Host:
    def typical(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return median(known) if known else None

    rates = links.bits_per_second
    return Host(
        host,
        name,
        worker_hosts.count(host),
        typical(rates[host]),
        typical(row[host] for row in rates),
        typical(links.latency[host]),
        [speed for speed, where in zip(speeds, worker_hosts, strict=False) if where == host],
    )


def _on_paths(what: str, paths: outliers.Costs, names: Sequence[str]) -> str:
    """Return the note on paths that are far worse in `what` than their hosts' best."""
    worst = sorted(paths, key=lambda pair: -paths[pair])[:_MOST_PAIRS_NAMED]
    named = listed(f"{names[source]} to {names[target]}" for source, target in worst)
    typical = median(paths.values())
    size = f"{1 / typical:.2f} of the bandwidth" if what == "link" else f"{typical:,.1f} times the latency"
    return (
        f"The network is uneven: {len(paths)} of its {len(names) * (len(names) - 1)} paths have about {size} "
        f"of a host's best, above all {named}. Look at the matrix, and at the switches between them."
    )


def _on_emulation(spec: RunSpec, links: Links, found: Sequence[Outlier]) -> Iterator[str]:
    """Yield a note if this machine could not keep up with the emulated links."""
    delayed = {outlier.host for outlier in found if outlier.what == "latency"}
    shares = [
        rate / min(spec.links[source].bits_per_second, spec.links[target].bits_per_second)
        for source, row in enumerate(links.bits_per_second if spec.links else ())
        for target, rate in enumerate(row)
        if rate and delayed.isdisjoint((source, target))
    ]
    if shares and median(shares) < LEAST_SHARE_OF_RATE:
        yield (
            f"The emulated links carried only {median(shares):.0%} of their rate. This machine is too slow "
            "or busy for them, and a slow link may go unseen. Use a lower rate."
        )


def name_slow_hosts(
    spec: RunSpec, folder: Path, record: Callable[..., None], after_round: Callable[[], None]
) -> None:
    """Test the links after training, if the network slowed the run down. All ranks must call it.

    Only rank 0 uses `folder`. It records the shift before the test, which tells the launcher that training
    is over, and so that a failure of the test is not the run's.
    """
    hosts = hosts_of(spec)
    if not hosts.have_network or len(set(spec.worker_hosts)) < outliers.LEAST_HOSTS:
        return
    shift = None if dist.get_rank() else find_shift(timed_steps(spec, records.read_steps(folder)), hosts)
    has_slowed = bool(shift and shift.cause == "network" and shift.seconds_after > shift.seconds_before)
    if has_slowed:
        record(shift=shift)
    if not all_gather_object(has_slowed)[0]:
        return
    links = measure_links(Wire(spec.placement.transport), spec.worker_hosts, after_round, _ROUNDS_AFTER_A_RUN)
    if shift:
        record(shift=with_outliers(shift, outliers.link_outliers(links, spec.hosts)))


def with_outliers(shift: Shift, found: list[Outlier]) -> Shift:
    """Add the outliers to a shift. A host is blamed only if its link is slow enough to explain all of it."""
    most = _SLACK * shift.seconds_before / shift.seconds_after
    blamed = next((outlier for outlier in found if outlier.what == "link" and outlier.ratio <= most), None)
    shift = replace(shift, outliers=found)
    return replace(shift, host=blamed.name, ratio=blamed.ratio) if blamed else shift
