"""Rank 0's launcher. It runs the command as on one machine, and has the others start their shares."""

import dataclasses
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.config.fields import to_fields
from bench.config.schema import Config
from bench.config.validate import Allocation
from bench.errors import BadInput, Inapplicable, RunFailure, as_typed, plural
from bench.launch.cluster import protocol
from bench.launch.cluster.members import Follower, Member, RemoteProcesses, Rendezvous, followers_among
from bench.launch.deployment import Deployment, Launcher
from bench.launch.prepare import prepare
from bench.launch.prepare_script import prepare_script
from bench.launch.spec import Spec
from bench.parallel.services import BackendRuntime
from bench.system.console import print_stderr
from bench.system.membership import SERVERS, Membership, card_of
from bench.system.processes import Deadline, reserved_port

LEAST_WAIT_FOR_DATA = 30


class Lead(Launcher):
    """A launcher that prepares, builds and deploys each run on the followers as well."""

    def __init__(self, membership: Membership, rendezvous: Rendezvous) -> None:
        """Wait until all members have joined, and take their nodes as the allocation."""
        super().__init__()
        self._membership = membership
        self._rendezvous = rendezvous
        self._mpi_was_used = False
        rendezvous.wait_for_members(membership.server_hosts)
        nodes = rendezvous.nodes
        self.allocation = Allocation(tuple(map(len, nodes)), membership.server_hosts)
        for node, address in enumerate(rendezvous.addresses([members[0] for members in nodes])):
            print_stderr(f"node{node} is {nodes[node][0].info.hostname}, at {address}")

    def prepare(self, config: Config) -> Spec:
        """Prepare the run here and on each follower that has a rank, and see that all have the same data."""
        by_rank = self._by_rank(config)
        cluster = self._membership.launcher, [member.info.machine for member in by_rank]
        spec = prepare_script(config, cluster) if config.script else prepare(config, self._loaded, cluster)
        if spec.placement.transport == "mpi":
            self._validate_mpi(spec, by_rank)
        self._wait_for_servers(len(spec.hosts) - len(config.ranks_per_node))
        data = spec.facts["data"]
        followers = followers_among(by_rank[: len(spec.worker_hosts)])
        for follower in followers:
            follower.channel.send(protocol.Prepare(self._assignment(spec, follower)))
        for follower, reply in _replies(followers, max(config.timeout, LEAST_WAIT_FOR_DATA)):
            if config.script and reply.script_sha256 != spec.code["script"]:
                raise BadInput(f"{follower} has another script than rank 0. Give every host the same copy.")
            if reply.data_sha256 != (data["sha256"] or ""):
                raise BadInput(
                    f"{follower} has other data than rank 0: "
                    f"{reply.samples:,} training samples with sha256 {reply.data_sha256[:12]}, against "
                    f"{data['train']:,} with {data['sha256'][:12]}. Give every host the same copy."
                )
        return spec

    def build(self, spec: Spec) -> dict[str, Any]:
        if not spec.backend.runtime:
            return {}
        followers = followers_among([*self._by_rank(spec.config), *self._by_host(spec)])
        for follower in followers:
            follower.channel.send(protocol.BuildBackend(self._assignment(spec, follower)))
        try:
            return super().build(spec)  # while the others build theirs
        finally:
            _replies(followers, math.inf)  # unlike loading data, it takes what it takes

    @contextmanager
    def deploy(self, spec: Spec) -> Iterator[Deployment]:
        """Yield the lead's own deployment, which also holds what each follower is to start."""
        by_rank = self._by_rank(spec.config)[: len(spec.worker_hosts)]
        by_host = self._by_host(spec)
        addresses = self._rendezvous.addresses(by_host)
        lead = self._rendezvous.members[0]
        with reserved_port(addresses[0]) as port, socket.create_server((addresses[0], 0)) as store:

            def start(member: Member) -> protocol.Start:
                run = self._assignment(spec, member)
                host = spec.worker_hosts[run.ranks[0]] if run.ranks else by_host.index(member)
                return protocol.Start(
                    run=run,
                    host=host,
                    starts_services=by_host[host] is member,
                    addresses=tuple(addresses),
                    host_names=spec.hosts,
                    worker_hosts=spec.worker_hosts,
                    server_hosts=spec.server_hosts,
                    free_port=port,
                    store_port=store.getsockname()[1],
                    node_scratch=by_host[host].info.scratch,
                )

            deployment = deployment_of(start(lead), spec.backend.runtime, Path(lead.info.scratch))
            starts = {member: start(member) for member in followers_among([*by_rank, *by_host])}
            yield dataclasses.replace(
                deployment,
                store_descriptor=store.fileno(),
                remote=lambda logs: RemoteProcesses(starts, logs).started(),
            )

    def is_healthy(self) -> bool:
        return not any(follower.channel.lost for follower in self._rendezvous.followers)

    def _by_rank(self, config: Config) -> list[Member]:
        """Return the member that starts each rank. A smaller layout takes the first nodes' first members."""
        if config.launcher != "local":
            raise BadInput(
                f"launcher={config.launcher} does not go with {self._membership.launcher}, whose hosts are "
                "real. Add launcher=local link=null."
            )
        nodes, asked = self._rendezvous.nodes, config.ranks_per_node
        if self._membership.is_container:  # it forks as many ranks as are asked for
            nodes = [members * max(asked) for members in nodes]
        by_rank = [member for members, count in zip(nodes, asked, strict=False) for member in members[:count]]
        if len(by_rank) < config.world_size:
            started = as_typed([len(members) for members in self._rendezvous.nodes])
            raise Inapplicable(
                f"nodes={as_typed(config.nodes)} with nproc_per_node={as_typed(config.nproc_per_node)} is "
                f"more than {self._membership.launcher} started: {started}. Leave both out, or start more."
            )
        return by_rank

    def _by_host(self, spec: Spec) -> list[Member]:
        """Return the member that starts each host's services."""
        nodes = [members[0] for members in self._rendezvous.nodes[: len(spec.config.ranks_per_node)]]
        return [*nodes, *self._rendezvous.servers][: len(spec.hosts)]

    def _wait_for_servers(self, count: int) -> None:
        """Wait until so many server hosts have joined, and tell the user how to start them."""
        lacking = count - len(self._rendezvous.servers)
        if lacking <= 0:
            return
        if self._membership.server_hosts or self._membership.is_container:
            raise Inapplicable(
                f"The servers need {count} hosts, and {SERVERS} is {self._membership.server_hosts}. "
                "Start more (SERVERS under compose), or leave servers out."
            )
        address = f"{self._membership.lead_host}:{self._rendezvous.port}"
        hosts = plural(lacking, "server host")
        print_stderr(f"Waiting for {hosts}. On each, run: python -m bench server {address}")
        self._rendezvous.wait_for_members(count)

    def _validate_mpi(self, spec: Spec, by_rank: Sequence[Member]) -> None:
        if self._mpi_was_used or spec.config.repeats > 1:
            raise BadInput(
                "transport=mpi starts once in a job, so it cannot sweep. Give each run its own job."
            )
        if [member.info.index for member in by_rank] != list(range(self._membership.members)):
            raise BadInput(
                "transport=mpi needs all of the job's ranks, placed node by node. Leave nodes out."
            )
        self._mpi_was_used = True

    def _assignment(self, spec: Spec, member: Member) -> protocol.Assignment:
        by_rank = self._by_rank(spec.config)
        return protocol.Assignment(
            config=to_fields(spec.config),
            launcher=self._membership.launcher,
            machines=[other.info.machine for other in by_rank],
            gpus=tuple(gpu.uuid for gpu in spec.placement.gpus),
            timeline=spec.timeline if spec.config.paced else None,
            first_step=spec.steps.start,
            ranks=[rank for rank in range(len(spec.worker_hosts)) if by_rank[rank] is member],
            tests_network=spec.tests_network,
        )


def _replies(followers: Sequence[Follower], timeout: float) -> list[tuple[Follower, protocol.Reply]]:
    """Return each follower's reply, or raise the error of the first that has one or gives none."""
    deadline = Deadline(timeout)
    # All are read before any is judged, so that none is left to be taken for the reply to a later request.
    received = [(follower, follower.channel.receive(deadline)) for follower in followers]
    replies = []
    for follower, reply in received:
        if isinstance(reply, protocol.Interrupted):
            raise KeyboardInterrupt
        if not isinstance(reply, protocol.Reply):
            if follower.channel.lost:
                raise RunFailure(f"The launcher of {follower} {follower.channel.lost}.")
            raise RunFailure(
                f"{follower} has not loaded its data after {timeout:g} seconds. Look there, or raise timeout."
            )
        if reply.error:
            raise BadInput(f"On {follower}: {reply.error}")
        replies.append((follower, reply))
    return replies


def deployment_of(start: protocol.Start, runtime: BackendRuntime | None, scratch: Path) -> Deployment:
    """Return the deployment of the member for which `start` is meant."""
    card = card_of(start.addresses[start.host])
    firsts = [start.worker_hosts.index(host) for host in set(start.worker_hosts)]
    return Deployment(
        addresses=start.addresses,
        host_names=start.host_names,
        worker_hosts=start.worker_hosts,
        server_hosts=start.server_hosts,
        free_port=start.free_port,
        store_port=start.store_port,
        interface=card,
        side_interface=card,
        scratch=scratch,
        node_scratch=Path(start.node_scratch),
        gpus=start.run.gpus,
        runtime=runtime,
        local_ranks=start.run.ranks,
        local_hosts=[start.host] if start.starts_services else [],
        supervisors=firsts if start.run.config["script"] else None,
    )
