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
from bench.records import Shift, read_steps
from bench.report.step_times import find_shift
from bench.system.collectives import all_gather_object

# Enough for a sound host to meet another, even beside two bad ones and with a round to sit out.
_ROUNDS = 4


def shift_with_its_hosts(spec: RunSpec, folder: Path, after_round: Callable[[], None]) -> Shift | None:
    """Collective. Only rank 0 uses `folder`, and has a result."""
    hosts = hosts_of(spec)
    if not hosts.have_network or len(set(spec.worker_hosts)) < LEAST_HOSTS:
        return None
    shift = None if dist.get_rank() else find_shift(timed_steps(spec, read_steps(folder)), hosts)
    has_slowed = shift and shift.cause == "network" and shift.seconds_after > shift.seconds_before
    if not all_gather_object(bool(has_slowed))[0]:
        return None
    links = measure_links(Wire(spec.placement.transport), spec.worker_hosts, after_round, _ROUNDS)
    if not shift or not (found := link_outliers(links, spec.hosts)):
        return None
    return replace(shift, host=found[0].name, ratio=found[0].ratio, outliers=found)
