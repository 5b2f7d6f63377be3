"""Gives a script's job its BytePS: the build, a scheduler and servers, and each rank's variables.

It does for a script what a `Deployment` does for one of our runs, from the same `Runtime`. The first rank of
each node starts a keeper (keeper.py) for the node's services, and every rank posts a lookout (lookout.py).
"""

import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

import bench
from bench.errors import BadInput, RunFailure, format_error
from bench.parallel.byteps import keeper, lookout, notices
from bench.parallel.byteps.notices import Arrival, Duties, Premises
from bench.parallel.byteps.runtime import Runtime
from bench.parallel.engine import EngineConfig
from bench.parallel.job import Job
from bench.parallel.services import Topology
from bench.system.collectives import all_gather_object, barrier, using_group
from bench.system.heap import MALLOC_VARIABLES
from bench.system.membership import card_of
from bench.system.processes import LONGEST_SLEEP, at_exit, is_ending_with_error

_SECONDS_TO_END = 5  # that a rank which has failed gives its keeper
_served: list[tuple[object, ...]] = []  # the layout for which this process has joined BytePS, once it has


def serve_byteps(job: Job, colocate: bool = True, archive: str | None = None) -> EngineConfig:
    """Start BytePS's services for the job, and return its options with their hosts. Every rank must call it.

    With `colocate` each node has a server, and otherwise only the first. A later call shares those services.
    """
    nodes = len(job.options.ranks_per_node)
    options = replace(job.options, server_hosts=tuple(range(nodes if colocate else 1)))
    layout = (options.ranks, options.ranks_per_node, options.server_hosts)
    if not _served:
        runtime = Runtime(tuned=True, archive=archive)
        _build_on_every_node(job, runtime.prepare)
        with using_group(job.group):
            _start(job, runtime, options.server_hosts)
        _served.append(layout)
    elif layout not in _served:
        raise BadInput(
            "A process can join only one BytePS job, and this one's has other ranks or servers. "
            'Give each call of parallelize the same ranks and colocate, or use backend="bucketed".'
        )
    return options


def _build_on_every_node(job: Job, build: Callable[[], object]) -> None:
    """Build on each node's first rank, and raise the first failure on all ranks.

    A build may take longer than the job's timeout. So a thread of each rank keeps asking the others whether
    they are done, and only a rank that is lost or frozen fails to answer in time.
    """
    is_done = threading.Event()
    failure = ""

    def ask_until_all_are_done() -> list[str | None]:
        with using_group(job.group):
            while True:
                answers = all_gather_object(failure if is_done.wait(LONGEST_SLEEP) else None)
                if None not in answers:
                    return answers

    with ThreadPoolExecutor(1) as asker:
        failures = asker.submit(ask_until_all_are_done)
        try:
            if job.options.ranks[0] in _first_ranks(job):
                build()
        except BaseException as error:
            failure = format_error(error)
            if not isinstance(error, Exception):
                raise
        finally:
            is_done.set()
    for hostname, reason in zip(job.hostnames, failures.result(), strict=True):
        if reason:
            raise BadInput(f"On {hostname}: {reason}")


def _start(job: Job, runtime: Runtime, server_hosts: tuple[int, ...]) -> None:
    rank, first_ranks = job.options.ranks[0], _first_ranks(job)
    worker_hosts = tuple(node for node, ranks in enumerate(job.options.ranks_per_node) for _ in range(ranks))
    node = worker_hosts[rank]
    with ExitStack() as until_started:
        process = premises = None
        if rank in first_ranks:
            process = _start_keeper(job.address)
            assert process.stdin
            assert process.stdout
            until_started.enter_context(process.stdin)  # A keeper that has no duties by then ends.
            with process.stdout:
                said = process.stdout.readline()
            premises = msgspec.json.decode(said, type=Premises) if said else None
        by_rank = all_gather_object((job.address, premises), tuple[str, Premises | None])
        addresses, by_node = zip(*(by_rank[first] for first in first_ranks), strict=True)
        if None in by_node:
            hostname = job.hostnames[first_ranks[by_node.index(None)]]
            raise RunFailure(f"BytePS's servers could not be started on {hostname}. Its output says why.")
        scratch = Path(by_node[node].scratch)
        topology = Topology(
            interface=card_of(job.address),
            addresses=addresses,
            worker_hosts=worker_hosts,
            server_hosts=server_hosts,
            free_port=by_node[0].scheduler_port,
            scratch=scratch,
            node_scratch=scratch,
            gpus=(),
        )
        first_keeper = addresses[0], by_node[0].port
        name = f"rank {rank} ({job.hostnames[rank]})"
        line = notices.connect(first_keeper, Arrival(name, is_rank=True))
        barrier()  # From here on, the first keeper hears of any rank's end.
        if process and process.stdin:
            services = [
                replace(service, environment={**service.environment, **MALLOC_VARIABLES})
                for service in runtime.services(topology)
                if service.host == node
            ]
            duties = Duties(
                name=_keeper_name(job, rank),
                services=services,
                shared_memory=runtime.shared_memory(topology),
                ranks=job.options.world_size,
                first_keeper=first_keeper if node else None,
            )
            process.stdin.write(msgspec.json.encode(duties) + b"\n")
    os.environ.update(runtime.worker_environment(topology, rank))
    own_lookout = lookout.Lookout(line, name, _keeper_name(job, 0))
    lookout.post(own_lookout)
    at_exit(lambda: _leave(own_lookout, process, job.options.timeout.total_seconds()))


def _start_keeper(address: str) -> subprocess.Popen[bytes]:
    # It finds its modules where this process does, but runs none of the site's start-up code.
    path = os.pathsep.join([*map(str, sys.path), str(Path(bench.__file__).parents[1])])
    return subprocess.Popen(
        [sys.executable, "-S", "-P", "-m", keeper.__name__, address],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Launchers kill a rank's whole process group, and it must still clean up.
    )


def _leave(own_lookout: lookout.Lookout, process: subprocess.Popen[bytes] | None, timeout: float) -> None:
    """Finish this rank's part of the exchange, and stay until its keeper has ended.

    Slurm, and a container, would kill a keeper that outlived the node's ranks. It ends as soon as the other
    ranks have received what this one has, whatever else they go on to do.
    """
    has_failed = is_ending_with_error()
    own_lookout.leave(0 if has_failed else timeout)
    if process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END if has_failed else timeout)


def _first_ranks(job: Job) -> list[int]:
    return [0, *itertools.accumulate(job.options.ranks_per_node[:-1])]


def _keeper_name(job: Job, rank: int) -> str:
    return f"the process that keeps BytePS's servers on {job.hostnames[rank]}"
