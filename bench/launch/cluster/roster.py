"""The lead's list of the job's members: who has joined, on which host, and at which address."""

import errno
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait

from bench.errors import BadInput, RunFailure, listed
from bench.launch.cluster.addresses import is_loopback
from bench.launch.cluster.channel import Channel
from bench.launch.cluster.greeting import Greeting
from bench.launch.cluster.membership import LEAD, Membership
from bench.launch.deployment import LOOPBACK
from bench.system.clock import LONGEST_SLEEP, Deadline
from bench.system.progress import print_stderr

_SECONDS_BEFORE_SAYING_SO = 15


@dataclass(eq=False)
class Member:
    greeting: Greeting
    # The two ends of its connection to the lead.
    came_from: str = LOOPBACK
    came_to: str = LOOPBACK
    name: str = ""


@dataclass(eq=False, kw_only=True)
class Follower(Member):
    channel: Channel


class Roster:
    def __init__(
        self, membership: Membership, own: Greeting, listener: socket.socket, timeout: float
    ) -> None:
        self.members = [Member(own)]
        self.port: int = listener.getsockname()[1]
        self._membership = membership
        self._listener = listener
        self._timeout = timeout
        self._strangers: list[Channel] = []

    @property
    def nodes(self) -> list[list[Member]]:
        """Each node's members. The lead's node is the first, and ranks are numbered in this order."""
        found: dict[str, list[Member]] = {}
        for member in sorted(self.members, key=lambda member: member.greeting.index or 0):
            if member.greeting.index is not None:
                found.setdefault(member.greeting.node, []).append(member)
        return list(found.values())

    @property
    def followers(self) -> list[Follower]:
        return [member for member in self.members if isinstance(member, Follower)]

    @property
    def servers(self) -> list[Member]:
        return [member for member in self.members if member.greeting.index is None]

    def admit(self, server_hosts: int) -> None:
        """Wait for every member and this many server hosts, and refuse any that does not fit."""
        deadline, said = Deadline(self._timeout), False
        while missing := self._missing(server_hosts):
            if deadline.has_passed():
                raise RunFailure(
                    f"{missing} did not join within timeout={self._timeout:g} seconds. See that every host "
                    f"runs its command, and can reach port {self.port} of rank 0's."
                )
            if self._timeout - deadline.seconds_left() > _SECONDS_BEFORE_SAYING_SO and not said:
                print_stderr(f"Waiting for {missing}")
                said = True
            self._hear_newcomers()
        self._name_members()
        for member in self.members:
            if objection := member.greeting.objection(self.members[0].greeting):
                raise BadInput(f"{member.name} ({member.greeting.hostname}) {objection}")

    def addresses(self, hosts: Sequence[Member]) -> list[str]:
        """The card that the user chose, or else the one whose route really reached the lead.

        Never what a host's name resolves to, which is often 127.0.1.1, nor its first card.
        """
        outside = next((m.came_to for m in self.members if not is_loopback(m.came_from)), LOOPBACK)
        routed = [outside if is_loopback(host.came_from) else host.came_from for host in hosts]
        found = [host.greeting.address or address for host, address in zip(hosts, routed, strict=True)]
        for host, address, route in zip(hosts, found, routed, strict=True):
            if any(address == other and route != its for other, its in zip(found, routed, strict=True)):
                raise BadInput(
                    f"The chosen interface has the address {address} on {host.name} and on another host, as "
                    "loopback or a container bridge does. Name the card that joins the hosts, or none."
                )
        return found

    def _missing(self, server_hosts: int) -> str:
        absent = sorted(set(range(self._membership.members)) - {m.greeting.index for m in self.members})
        kind = "container" if self._membership.is_container else "rank"
        parts = [f"{kind}{'s' * (len(absent) > 1)} {listed(absent)}"] if absent else []
        if (count := server_hosts - len(self.servers)) > 0:
            parts.append(f"{count} server host{'s' * (count > 1)}")
        return " and ".join(parts)

    def _hear_newcomers(self) -> None:
        if self._listener in wait([self._listener, *(c.connection for c in self._strangers)], LONGEST_SLEEP):
            self._strangers.append(channel := Channel(self._listener.accept()[0], self._timeout))
            channel.send("lead", job=self._membership.job, timeout=self._timeout)
        for channel in list(self._strangers):
            if (message := channel.receive()) or channel.lost:
                self._strangers.remove(channel)
                try:
                    self._enrol(Greeting.from_json((message or {})["greeting"]), channel)
                except (KeyError, TypeError, OSError):  # a port scan, or a member of another job
                    channel.close()

    def _enrol(self, greeting: Greeting, channel: Channel) -> None:
        ends = channel.connection.getpeername()[0], channel.connection.getsockname()[0]
        self.members.append(Follower(greeting, *ends, channel=channel))
        channel.keep_alive(self._timeout)
        if greeting.index is not None and [m.greeting.index for m in self.members].count(greeting.index) > 1:
            raise BadInput(
                f"Two processes joined as rank {greeting.index}. Give each node its own node rank."
            )

    def _name_members(self) -> None:
        ranks = ((node, member) for node, members in enumerate(self.nodes) for member in members)
        for rank, (node, member) in enumerate(ranks):
            member.name = f"node{node}" if self._membership.is_container else f"rank{rank} on node{node}"
        for number, member in enumerate(self.servers):
            member.name = f"server host {number}"

    def close(self) -> None:
        for channel in (*self._strangers, *(follower.channel for follower in self.followers)):
            channel.close()


@contextmanager
def listening(membership: Membership, own: Greeting, timeout: float, public: bool) -> Iterator[Roster]:
    for port in membership.ports:
        try:
            listener = socket.create_server(("" if public else LOOPBACK, port), backlog=1024)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == membership.ports[-1]:
                raise BadInput(
                    f"Rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                    f"Set {LEAD}=HOST:PORT on every host, with a port that is free."
                ) from error
    with ExitStack() as stack:
        roster = Roster(membership, own, stack.enter_context(listener), timeout)
        stack.callback(roster.close)
        yield roster
