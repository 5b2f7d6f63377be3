"""Rank 0's launcher. It runs the command as on one machine, and has the others start their shares."""

import dataclasses
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.backends.backend import Runtime
from bench.config.fields import to_fields
from bench.config.layout import Allocation
from bench.config.schema import Config
from bench.errors import BadInput, Exit, Inapplicable, RunFailure, as_typed
from bench.launch.cluster.addresses import card_of
from bench.launch.cluster.channel import Message
from bench.launch.cluster.membership import SERVERS, Membership
from bench.launch.cluster.remote import Remote
from bench.launch.cluster.roster import Follower, Member, Roster
from bench.launch.deployment import Deployment, reserved_port
from bench.launch.launcher import Launcher
from bench.launch.prepare import prepare
from bench.launch.spec import RunSpec
from bench.system.clock import Deadline
from bench.system.progress import print_stderr

LEAST_WAIT_FOR_DATA = 30


class Lead(Launcher):
    def __init__(self, membership: Membership, roster: Roster) -> None:
        super().__init__()
        self._membership = membership
        self._roster = roster
        self._mpi_was_used = False

    def assemble(self) -> None:
        self._roster.admit(self._membership.server_hosts)
        nodes = self._roster.nodes
        self.allocation = Allocation(tuple(map(len, nodes)), self._membership.server_hosts)
        for node, address in enumerate(self._roster.addresses([members[0] for members in nodes])):
            print_stderr(f"node{node} is {nodes[node][0].greeting.hostname}, at {address}")

    def prepare(self, config: Config) -> RunSpec:
        seats = self._seats(config)
        spec = prepare(config, self._load, (self._membership.launcher, [m.greeting.machine for m in seats]))
        if spec.placement.transport == "mpi":
            self._refuse_what_mpi_cannot(spec, seats)
        self._admit_servers(len(spec.hosts) - len(config.ranks_per_node))
        own = spec.workload.data
        for follower, answer in self._ask(seats[: len(spec.worker_hosts)], "prepare", spec):
            if answer["data"] != own.sha256:
                raise BadInput(
                    f"{follower.name} ({follower.greeting.hostname}) has other data than rank 0: "
                    f"{answer['samples']:,} training samples with sha256 {answer['data'][:12]}, against "
                    f"{len(own.train):,} with {own.sha256[:12]}. Give every host the same copy."
                )
        return spec

    def build(self, spec: RunSpec) -> dict[str, Any]:
        if not spec.backend.runtime:
            return {}
        answers = self._ask([*self._seats(spec.config), *self._hosts(spec)], "build", spec)
        try:
            return super().build(spec)  # while the others build theirs
        finally:
            list(answers)

    @contextmanager
    def deploy(self, spec: RunSpec) -> Iterator[Deployment]:
        seats, hosts = self._seats(spec.config)[: len(spec.worker_hosts)], self._hosts(spec)
        addresses, own = self._roster.addresses(hosts), self._roster.members[0]
        with reserved_port(addresses[0]) as port, socket.create_server((addresses[0], 0)) as store:
            common = {
                "addresses": addresses,
                "worker_hosts": spec.worker_hosts,
                "server_hosts": spec.server_hosts,
                "host_names": spec.hosts,
                "free_port": port,
                "store_port": store.getsockname()[1],
            }
            orders = {}
            for member in dict.fromkeys([*seats, *hosts]):
                ranks = [rank for rank, seat in enumerate(seats) if seat is member]
                host = spec.worker_hosts[ranks[0]] if ranks else hosts.index(member)
                orders[member] = self._order(spec) | {
                    "topology": common,
                    "host": host,
                    "ranks": ranks,
                    "serves": hosts[host] is member,
                    "node_scratch": hosts[host].greeting.scratch,
                }
            deployment = deployment_of(orders.pop(own), spec.backend.runtime, Path(own.greeting.scratch))
            remote = Remote(
                {member: order for member, order in orders.items() if isinstance(member, Follower)}
            )
            yield dataclasses.replace(deployment, store_descriptor=store.fileno(), remote=remote)

    def is_whole(self) -> bool:
        return not any(follower.channel.lost for follower in self._roster.followers)

    def dismiss(self, status: Exit, message: str | None) -> None:
        for follower in self._roster.followers:
            follower.channel.send("end", status=int(status), message=message)

    def _seats(self, config: Config) -> list[Member]:
        """The member that starts each rank. A smaller layout takes the first nodes' first members."""
        if config.launcher != "local":
            raise BadInput(
                f"launcher={config.launcher} does not go with {self._membership.launcher}, whose hosts are "
                "real. Add launcher=local link=null."
            )
        nodes, asked = self._roster.nodes, config.ranks_per_node
        if self._membership.is_container:
            nodes = [members * max(asked) for members in nodes]
        seats = [member for members, count in zip(nodes, asked, strict=False) for member in members[:count]]
        if len(seats) < config.world_size:
            started = as_typed([len(members) for members in self._roster.nodes])
            raise Inapplicable(
                f"nodes={as_typed(config.nodes)} with nproc_per_node={as_typed(config.nproc_per_node)} is "
                f"more than {self._membership.launcher} started: {started}. Leave both out, or start more."
            )
        return seats

    def _hosts(self, spec: RunSpec) -> list[Member]:
        """The member that starts each host's services."""
        nodes = [members[0] for members in self._roster.nodes[: len(spec.config.ranks_per_node)]]
        return [*nodes, *self._roster.servers][: len(spec.hosts)]

    def _admit_servers(self, count: int) -> None:
        if (lacking := count - len(self._roster.servers)) <= 0:
            return
        if self._membership.server_hosts or self._membership.is_container:
            raise Inapplicable(
                f"The servers need {count} hosts, and {SERVERS} is {self._membership.server_hosts}. "
                "Start more (SERVERS under compose), or leave servers out."
            )
        address = f"{self._membership.lead_host}:{self._roster.port}"
        print_stderr(f"Waiting for {lacking} server host(s). On each, run: python -m bench server {address}")
        self._roster.admit(count)

    def _refuse_what_mpi_cannot(self, spec: RunSpec, seats: Sequence[Member]) -> None:
        if self._mpi_was_used or spec.config.repeats > 1:
            raise BadInput(
                "transport=mpi starts once in a job, so it cannot sweep. Give each run its own job."
            )
        if [member.greeting.index for member in seats] != list(range(self._membership.members)):
            raise BadInput(
                "transport=mpi needs all of the job's ranks, placed node by node. Leave nodes out."
            )
        self._mpi_was_used = True

    def _order(self, spec: RunSpec) -> Message:
        timeline = spec.workload.timeline if spec.config.paced else None
        return {
            "config": to_fields(spec.config),
            "launcher": self._membership.launcher,
            "machines": [dataclasses.asdict(member.greeting.machine) for member in self._seats(spec.config)],
            "gpus": [gpu.uuid for gpu in spec.placement.gpus],
            "timeline": timeline and dataclasses.asdict(timeline),
            "first_step": spec.plan.first_step,
        }

    def _ask(self, members: Sequence[Member], kind: str, spec: RunSpec) -> Iterator[tuple[Follower, Message]]:
        """Sends at once, and waits for the answers only when they are read."""
        followers, order = [m for m in dict.fromkeys(members) if isinstance(m, Follower)], self._order(spec)
        for follower in followers:
            ranks = [rank for rank, seat in enumerate(self._seats(spec.config)) if seat is follower]
            follower.channel.send(kind, **order, ranks=ranks)
        # A build takes what it takes, but data that does not load is a hang.
        return _answers(
            followers, math.inf if kind == "build" else max(spec.config.timeout, LEAST_WAIT_FOR_DATA)
        )


def _answers(followers: Sequence[Follower], patience: float) -> Iterator[tuple[Follower, Message]]:
    # All are read before any is judged, so that none is left to be taken for the answer to a later question.
    deadline = Deadline(patience)
    answers = [(follower, follower.channel.receive(deadline)) for follower in followers]
    for follower, answer in answers:
        who = f"{follower.name} ({follower.greeting.hostname})"
        if answer is None and not follower.channel.lost:
            raise RunFailure(
                f"{who} has not loaded its data after {patience:g} seconds. Look there, or raise timeout."
            )
        if answer is None:
            raise RunFailure(f"The launcher of {who} {follower.channel.lost}.")
        if answer["kind"] == "interrupted":
            raise KeyboardInterrupt
        if answer["kind"] == "refusal":
            raise BadInput(f"On {who}: {answer['message']}")
        yield follower, answer


def deployment_of(order: Message, runtime: Runtime | None, scratch: Path) -> Deployment:
    """One member's view of a run."""
    common: Message = {name: tuple(v) if isinstance(v, list) else v for name, v in order["topology"].items()}
    card = card_of(common["addresses"][order["host"]])
    return Deployment(
        **common,
        interface=card,
        side_interface=card,
        scratch=scratch,
        node_scratch=Path(order["node_scratch"]),
        gpus=tuple(order["gpus"]),
        runtime=runtime,
        local_ranks=order["ranks"],
        local_hosts=[order["host"]] if order["serves"] else [],
    )
