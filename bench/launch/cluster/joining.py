"""Join a job that torchrun, Slurm, mpirun or compose has started."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from bench.config.request import Request
from bench.errors import Exit
from bench.launch.cluster.addresses import LOOPBACK, discover_containers
from bench.launch.cluster.follower import follow
from bench.launch.cluster.lead import Lead
from bench.launch.cluster.member import local_info
from bench.launch.cluster.membership import Membership
from bench.launch.cluster.rendezvous import Rendezvous
from bench.launch.launcher import Launcher
from bench.system.exit_status import run_and_report
from bench.system.scratch import scratch_folder
from bench.system.signals import ignore_stop_signals


def join_job(membership: Membership, request: Request, command: Callable[[Launcher], Exit]) -> Exit:
    """Only the lead runs `command`. Every member exits with its status."""
    timeout = request.config.timeout
    if membership.is_container:
        membership = discover_containers(membership, timeout)
    has_servers = membership.server_hosts or any(variant.config.servers for variant in request.variants)
    if is_private := membership.on_one_node and not has_servers:
        membership = replace(membership, lead_host=LOOPBACK)
    with scratch_folder() as scratch:
        info = local_info(membership, request, scratch)
        if membership.index != 0:
            return follow(membership, info, request.config)
        with closing(Rendezvous(membership, info, timeout, public=not is_private)) as rendezvous:
            lead = Lead(membership, rendezvous)

            def lead_the_job() -> Exit:
                lead.wait_for_members()
                return command(lead)

            status, message = run_and_report(lead_the_job)
            ignore_stop_signals()
            lead.end_job(status, message)
            return status
