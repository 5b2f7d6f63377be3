"""When the network has slowed a run down, its ranks test their links afterwards, to find out whose it was."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from bench.launch.recording import hosts_of, timed_steps
from bench.launch.spec import RunSpec
from bench.network.links import measure_links
from bench.network.outliers import LEAST_HOSTS, link_outliers
from bench.network.wire import Wire
from bench.records import Outlier, Shift, read_steps
from bench.report.step_times import find_shift
from bench.system.collectives import all_gather_object

# Enough for a sound host to meet another, even beside two bad ones and with a round to sit out.
_ROUNDS = 4
_SLACK = 1.25


def name_slow_hosts(
    spec: RunSpec, folder: Path, record: Callable[..., None], after_round: Callable[[], None]
) -> None:
    """Collective. Only rank 0 uses `folder`. A shift on record tells the launcher that training is over."""
    hosts = hosts_of(spec)
    if not hosts.have_network or len(set(spec.worker_hosts)) < LEAST_HOSTS:
        return
    shift = None if dist.get_rank() else find_shift(timed_steps(spec, read_steps(folder)), hosts)
    if has_slowed := bool(shift and shift.cause == "network" and shift.seconds_after > shift.seconds_before):
        record(shift=shift)
    if not all_gather_object(has_slowed)[0]:
        return
    links = measure_links(Wire(spec.placement.transport), spec.worker_hosts, after_round, _ROUNDS)
    if shift:
        record(shift=with_outliers(shift, link_outliers(links, spec.hosts)))


def with_outliers(shift: Shift, found: list[Outlier]) -> Shift:
    """A host is blamed only if its link is slow enough to explain the whole slowdown."""
    most = _SLACK * shift.seconds_before / shift.seconds_after
    blamed = next((outlier for outlier in found if outlier.what == "link" and outlier.ratio <= most), None)
    shift = replace(shift, outliers=found)
    return replace(shift, host=blamed.name, ratio=blamed.ratio) if blamed else shift
