"""Joins a job that torchrun, Slurm, mpirun or compose has started: as its lead, or as a follower.

A follower never runs the user's command. It connects to the lead, starts what it is told to, and reports.
"""

import hashlib
import json
import math
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.config.fields import from_fields, identity_fields, to_fields, with_overrides
from bench.config.request import Request
from bench.config.schema import Config
from bench.errors import BadInput, Exit, RunFailure, format_error
from bench.harness.workloads.data import Data
from bench.launch import pacing
from bench.launch.cluster import protocol
from bench.launch.cluster.lead import Lead, deployment_of
from bench.launch.cluster.members import Rendezvous
from bench.launch.cluster.protocol import Assignment, Channel
from bench.launch.deployment import Launcher
from bench.launch.network_test import run_network_worker
from bench.launch.placement import this_machine
from bench.launch.prepare import prepare
from bench.launch.prepare_script import prepare_script
from bench.launch.processes import Process, ProcessStatus, started
from bench.launch.script_run.supervising import supervise
from bench.launch.spec import RunSpec, ScriptSpec
from bench.launch.worker import run_worker
from bench.parallel.registry import backend_for
from bench.parallel.services import BackendRuntime
from bench.system import environment
from bench.system.console import print_stderr, run_and_report
from bench.system.membership import LEAD, Membership, chosen_address, discover_containers
from bench.system.processes import LOOPBACK, Deadline
from bench.system.scratch import scratch_folder
from bench.system.signals import ignore_stop_signals

_POLL_SECONDS = 0.1
_CONNECT_TIMEOUT = 5


def join_job(membership: Membership, request: Request, command: Callable[[Launcher], Exit]) -> Exit:
    """Take part in the job. Only the lead runs `command`, and every member returns its status."""
    timeout = request.config.timeout
    if membership.is_container:
        membership = discover_containers(membership, timeout)
    has_servers = membership.server_hosts or any(variant.config.servers for variant in request.variants)
    is_private = membership.on_one_node and not has_servers
    if is_private:
        membership = replace(membership, lead_host=LOOPBACK)
    with scratch_folder() as scratch:
        info = _introduction(membership, request, scratch)
        if membership.index != 0:
            return _follow(membership, info, request.config)
        with closing(Rendezvous(membership, info, timeout, public=not is_private)) as rendezvous:
            status, message = run_and_report(lambda: command(Lead(membership, rendezvous)))
            ignore_stop_signals()
            for follower in rendezvous.followers:
                follower.channel.send(protocol.End(int(status), message))
            return status


def _introduction(membership: Membership, request: Request, scratch: Path) -> protocol.MemberInfo:
    settings = [identity_fields(to_fields(variant.config)) for variant in request.variants]
    address = error = None
    try:
        address = chosen_address(request.config.interface)
    except BadInput as refusal:  # the lead reports it, so that all members end
        error = str(refusal)
    return protocol.MemberInfo(
        index=membership.index,
        members=membership.members,
        node=membership.node,
        hostname=socket.gethostname(),
        machine=this_machine(),
        scratch=str(scratch),
        # A CPU wheel and a CUDA wheel of one release are different builds, too.
        versions={name: environment.machine()[name] for name in ("lockstep", "torch", "torchvision")},
        settings=settings[0],
        sweep_digest=hashlib.sha256(json.dumps(settings).encode()).hexdigest(),
        address=address,
        error=error,
    )


def _follow(membership: Membership, info: protocol.MemberInfo, local_config: Config) -> Exit:
    """Serve the lead, and return the job's status. `local_config` has the settings that are this host's."""
    with closing(_connect(membership, local_config.timeout)) as channel:
        channel.send(info)
        try:
            end = _Agent(channel, local_config, Path(info.scratch)).serve()
        except KeyboardInterrupt:
            channel.send(protocol.Interrupted())
            raise
    ignore_stop_signals()
    if end.status:
        print_stderr(f"The job ended with status {end.status}. {end.error or 'Rank 0 has the details.'}")
    return Exit(end.status)


def _connect(membership: Membership, timeout: float) -> Channel:
    """Wait until the lead listens. A port on which something else answers is passed over for the next."""
    host, ports = membership.lead_host, list(membership.ports)
    reason = "nothing answered"
    deadline = Deadline(timeout, longest_gap=timeout / 4)  # connecting blocks
    while ports and not deadline.has_passed():
        connection = socket.socket()  # and not `create_connection`, which would try IPv6 too
        try:
            connection.settimeout(min(timeout, _CONNECT_TIMEOUT))
            connection.connect((host, ports[0]))
        except OSError as error:
            connection.close()
            reason = error.strerror or "nothing answered"
            time.sleep(_POLL_SECONDS)
            continue
        channel = Channel(connection, timeout)
        # A server may come while the lead is busy with something else, and has no other port to try.
        first = channel.receive(Deadline(timeout if membership.index is None else _CONNECT_TIMEOUT))
        if isinstance(first, protocol.Welcome) and membership.job in ("", first.job):
            channel.start_heartbeat(first.timeout)
            return channel
        channel.close()
        ports.pop(0)
    if not ports:
        raise BadInput(
            f"Port {membership.ports[-1]} of {host} is taken by something other than this job's rank 0. "
            f"Set {LEAD}=HOST:PORT on every host, with a port that is free."
        )
    raise RunFailure(
        f"Rank 0 was not reached at {host}:{ports[0]} within timeout={timeout:g} seconds ({reason}). "
        "See its output, and that this host can reach that address."
    )


class _Agent:
    """Carries out the lead's requests on a follower."""

    def __init__(self, channel: Channel, local_config: Config, scratch: Path) -> None:
        self._channel = channel
        self._scratch = scratch
        self._loaded: dict[str, Data] = {}
        # On a resume the folder's settings reach only the lead, so its values stand unless this host has one.
        own = {"data_dir": local_config.data_dir, "backend.archive": local_config.backend.archive}
        self._overrides = {key: value for key, value in own.items() if value}

    def serve(self) -> protocol.End:
        """Answer requests until the lead ends the job."""
        while not isinstance(request := self._receive(math.inf), protocol.End):
            if isinstance(request, protocol.Start):
                self._run(request)
            elif isinstance(request, protocol.Prepare | protocol.BuildBackend):
                self._channel.send(self._reply_to(request))
        return request

    def _receive(self, timeout: float) -> protocol.Message | None:
        request = self._channel.receive(Deadline(timeout))
        if request is None and self._channel.lost:
            raise RunFailure(f"Rank 0's launcher {self._channel.lost}. Resume from the folder it printed.")
        return request

    def _reply_to(self, request: protocol.Prepare | protocol.BuildBackend) -> protocol.Reply:
        try:
            if isinstance(request, protocol.Prepare):
                spec = self._spec(request.run)
                if isinstance(spec, ScriptSpec):
                    return protocol.Reply(script_sha256=spec.code["script"])
                return protocol.Reply(spec.workload.data.sha256, len(spec.workload.data.train))
            runtime = self._runtime(request.run)
            if runtime:
                runtime.prepare()
            return protocol.Reply()
        except (BadInput, RunFailure, OSError) as error:
            return protocol.Reply(error=format_error(error))

    def _run(self, start: protocol.Start) -> None:
        """Run this member's processes until the lead stops them, and send it their statuses and output."""
        send = self._channel.send
        processes, failed, reported = [], [], None
        try:
            processes = self._processes(start)
        except (BadInput, OSError) as error:
            failed = [ProcessStatus(f"host{start.host}", start.host, True, 1, format_error(error))]
        with started(processes, lambda name, content: send(protocol.Output(name, content))) as local:
            while not isinstance(request := self._receive(_POLL_SECONDS), protocol.Stop):
                local.poll(0)
                statuses = local.statuses() + failed
                if isinstance(request, protocol.Inspect):
                    send(protocol.Report(local.statuses(detailed=True) + failed, request))
                elif statuses != reported:
                    send(protocol.Report(statuses))
                reported = statuses
        send(protocol.Report([], request))

    def _processes(self, start: protocol.Start) -> list[Process]:
        deployment = deployment_of(start, self._runtime(start.run), self._scratch)
        if not start.run.ranks:  # a server host, which needs no data
            return deployment.processes()
        spec = self._spec(start.run)
        if isinstance(spec, ScriptSpec):
            return deployment.processes(partial(supervise, spec, deployment, self._scratch))
        if start.run.tests_network:
            return deployment.processes(partial(run_network_worker, spec, deployment))
        return deployment.processes(partial(run_worker, spec, deployment, self._scratch))

    def _runtime(self, run: Assignment) -> BackendRuntime | None:
        return backend_for(with_overrides(from_fields(run.config), self._overrides), gpus=run.gpus).runtime

    def _spec(self, run: Assignment) -> RunSpec | ScriptSpec:
        config = with_overrides(from_fields(run.config), self._overrides)
        if config.script:
            return replace(prepare_script(config, (run.launcher, run.machines)), pace=run.timeline)
        if run.timeline:
            pacing.remember(config, run.timeline)
        spec = prepare(config, self._loaded, (run.launcher, run.machines), run.ranks[0])
        return spec.from_step(run.first_step)
